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
    assert sum(check(random_problem(seed), solver="pulp") for seed in range(200, 207)) > 2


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


@pytest.mark.usefixtures("without_shortcuts")
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 600), marks=pytest.mark.slow)])
def test_dual_and_tree_find_the_optimum(seeds):
    assert sum(check(random_problem(seed, forbidden=0.2)) for seed in seeds) > len(seeds) / 3


def test_no_single_node_can_do_as_well_at_a_lower_index():
    ties = 0
    for seed in range(60):
        problem = random_problem(seed, forbidden=0)
        coarse = replace(
            problem,
            costs=tuple(1.0 * (costs > costs.mean()) for costs in problem.costs),
            edges=tuple(e._replace(costs=1.0 * (e.costs > e.costs.mean())) for e in problem.edges),
        )
        solution = solve(coarse)
        for cost, peak, choices in allowed_answers(coarse):
            moved = sum(a != b for a, b in zip(choices, solution.choices, strict=True))
            if moved == 1 and cost == solution.cost and peak <= coarse.limit:
                assert choices > solution.choices
                ties += 1
    assert ties > 10
