"""A sketch's bound holds, and its answers are of the original problem."""

import contextlib
import math

import pytest

from planner.solver import Infeasible, evaluate, sketch, solve
from tests.solver.problems import layered_problem, optimum, random_problem


@pytest.mark.parametrize("seed", range(40))
def test_the_bound_is_at_most_the_optimum(seed):
    problem = random_problem(seed)
    best = optimum(problem)
    with contextlib.suppress(*[Infeasible] * math.isinf(best)):
        assert sketch(problem, time_limit=60, scale=10.0).bound <= best * (1 + 1e-9) + 1e-9


@pytest.mark.parametrize("layers", [2, 40])
def test_repeated_layers_get_a_close_bound_and_a_good_answer(layers):
    problem = layered_problem(layers)
    best = solve(problem).cost
    found = sketch(problem, time_limit=60, scale=best)
    assert 0.9 * best <= found.bound <= best * (1 + 1e-9)
    assert min(evaluate(problem, each)[0] for each in found.answers) <= 1.2 * best
