"""The entry points agree with brute force on tiny random problems."""

import math
from dataclasses import replace

import pytest

from planner.solver import Infeasible, least_peak, solve
from tests.solver.problems import allowed_answers, assert_valid, optimum, random_problem


def check(problem, **options):
    """Returns whether the problem has an answer."""
    best = optimum(problem)
    if best == math.inf:
        with pytest.raises(Infeasible):
            solve(problem, **options)
        return False
    solution = solve(problem, **options)
    assert_valid(problem, solution)
    assert solution.cost == pytest.approx(best, rel=1e-9, abs=0)
    assert best * (1 - 1e-6) <= solution.bound <= best * (1 + 1e-12)
    assert not solution.timed_out
    return True


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("forbidden", [0.0, 0.3])
def test_finds_the_optimum(limited, forbidden):
    feasible = [
        check(random_problem(seed, limited=limited, forbidden=forbidden)) for seed in range(80)
    ]
    assert any(feasible)
    assert all(feasible) == (not forbidden)


def test_tolerance_leaves_small_problems_exact():
    assert sum(check(random_problem(seed), tolerance=0.2) for seed in range(100, 140)) > 10


def test_pulp_finds_the_optimum():
    assert sum(check(random_problem(seed), solver="pulp") for seed in range(200, 215)) > 5


def test_least_peak_is_the_smallest_limit_that_works():
    checked = 0
    for seed in range(40):
        problem = random_problem(seed)
        peaks = [peak for _, peak, _ in allowed_answers(problem)]
        if not peaks:
            with pytest.raises(Infeasible):
                least_peak(problem, time_limit=10)
            continue
        solution = least_peak(problem, time_limit=10)
        assert_valid(replace(problem, limit=None), solution)
        assert solution.peak == min(peaks)
        if solution.peak:
            with pytest.raises(Infeasible):
                solve(replace(problem, limit=solution.peak - 1))
            checked += 1
    assert checked > 10
