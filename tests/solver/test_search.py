"""Problems too large for brute force, and the options of `solve`."""

import itertools
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from planner.errors import PlannerError
from planner.solver import (
    Edge,
    Infeasible,
    Problem,
    Usage,
    evaluate,
    least_peak,
    search,
    solve,
    tree,
)
from planner.solver.model import build_model
from planner.solver.rounding import greedy
from tests.solver.problems import (
    assert_valid,
    frustrated_problem,
    layered_problem,
    milp_optimum,
)


@pytest.mark.parametrize("tie", [True, False])
@pytest.mark.parametrize("tightness", [None, 0.3])
def test_layers_come_within_the_tolerance_of_the_optimum(tie, tightness, monkeypatch):
    monkeypatch.setattr(search, "LEAF_COLUMNS", 0)
    monkeypatch.setattr(search, "_EXACT_WORK", 0)
    problem = layered_problem(20, width=4, choices=3, tightness=tightness)
    solution, best = solve(problem, tolerance=0.01, tie=tie), milp_optimum(problem)
    assert_valid(problem, solution)
    assert solution.bound <= best * (1 + 1e-7)
    assert solution.cost * 0.99 <= solution.bound


def test_a_binding_limit_makes_tied_layers_differ():
    """A layer's five nodes must agree. It saves 5 by holding 5 bytes, and there is room for 150."""
    layers, differ = 400, 9 * (1 - np.eye(2))
    pairs = list(itertools.combinations(range(5), 2))
    edges = [Edge(5 * n + i, 5 * n + j, differ) for n in range(layers) for i, j in pairs]
    sizes = np.array([0, 1])
    usages = [Usage(i, i // 5, 2 * layers - i // 5, sizes) for i in range(5 * layers)]
    problem = Problem((np.array([2.0, 1.0]),) * 5 * layers, tuple(edges), tuple(usages), 5 * 150)
    solution = solve(problem, tolerance=0.002)
    assert_valid(problem, solution)
    assert solution.cost == 5 * (2 * layers - 150)
    assert solution.bound >= 0.998 * solution.cost


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tree_nodes", [0, 1000])
def test_frustrated_problems_are_solved_exactly(seed, tree_nodes, monkeypatch):
    monkeypatch.setattr(search, "_TREE_NODES", tree_nodes)
    monkeypatch.setattr(search, "LEAF_COLUMNS", 300)
    monkeypatch.setattr(tree, "LEAF_COLUMNS", 300)
    problem = frustrated_problem(20, seed=seed, choices=5)
    solution = solve(problem, time_limit=300)
    assert_valid(problem, solution)
    assert solution.cost == solution.bound == pytest.approx(milp_optimum(problem))


@pytest.mark.slow
def test_a_stalled_gap_ends_a_search_with_a_tolerance():
    problem = frustrated_problem(300, degree=6)
    solution = solve(problem, time_limit=300, tolerance=0.001)
    assert_valid(problem, solution)
    assert not solution.timed_out
    assert solution.bound < 0.999 * solution.cost


@pytest.mark.slow
def test_the_answer_is_the_same_in_another_process():
    code = (
        "from planner.solver import solve; from tests.solver.problems import layered_problem;"
        "print(solve(layered_problem(100, choices=12, tightness=0.3), tolerance=0.01))"
    )
    root = Path(__file__).parents[2]
    other = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    here = solve(layered_problem(100, choices=12, tightness=0.3), tolerance=0.01)
    assert other.stdout.strip() == str(here)


def test_a_limit_just_below_the_least_peak_is_proven_infeasible():
    """Each step alone has room, so only a bound over both can show it."""
    count = 2000
    early, late = np.array([2, 0]), np.array([0, 2])
    usages = [Usage(i, *use) for i in range(count) for use in [(0, 1, early), (1, 2, late)]]
    problem = Problem((np.array([1.0, 2.0]),) * count, (), tuple(usages), count - 2)
    with pytest.raises(Infeasible):
        solve(problem)
    assert least_peak(problem).peak == count


def test_the_least_peak_of_a_large_problem_is_near_its_floor():
    """No choice is forbidden, so the floor is reachable. Lopsided usages mislead a greedy pick."""
    problem = layered_problem(70, choices=12, tightness=0)
    late = [
        u._replace(start=200 + u.node, end=900 + u.node, sizes=(u.sizes.max() - u.sizes) // 20)
        for u in problem.usages
    ]
    problem = replace(problem, usages=(*problem.usages, *late))
    misled = greedy(build_model(problem, 0), frugal=True)
    assert evaluate(problem, misled.tolist())[1] > 1.1 * problem.limit
    solution = least_peak(problem)
    assert_valid(replace(problem, limit=None), solution)
    assert problem.limit <= solution.peak <= 1.03 * problem.limit


def test_a_limit_is_kept_to_the_byte():
    sizes = [10**12 + 1, 10**12, 10**12 + 2]
    usages = tuple(Usage(i, 0, 1, np.array([0, size])) for i, size in enumerate(sizes))
    costs = (np.array([5.0, 0]), np.array([1.0, 0]), np.array([6.0, 0]))
    assert solve(Problem(costs, (), usages, 2 * 10**12 + 3)).cost == 1
    tight = Problem(costs, (), usages, 2 * 10**12 + 2)
    assert solve(tight).choices == (0, 1, 1)


def test_huge_costs_do_not_hide_small_ones():
    problem = frustrated_problem(10, choices=4, degree=8, limited=False)
    costly = [e._replace(costs=np.where(e.costs > 90, 1e17, e.costs)) for e in problem.edges]
    dear = [e._replace(costs=np.where(e.costs > 90, 1e5, e.costs)) for e in problem.edges]
    best = milp_optimum(replace(problem, edges=tuple(dear)))
    assert best < 1e5
    assert solve(replace(problem, edges=tuple(costly))).cost == pytest.approx(best)


def test_the_answer_is_no_worse_than_a_valid_start():
    problem = layered_problem(200, choices=12, tightness=0.3)
    good = solve(problem, tolerance=0.002)
    assert solve(problem, time_limit=0, start=good.choices).cost <= good.cost * (1 + 1e-12)


@pytest.mark.parametrize("start", [[], [9] * 8, [-1] * 8, [0] * 9])
def test_an_invalid_start_is_ignored(start):
    problem = frustrated_problem(8, choices=3)
    assert solve(problem, start=start) == solve(problem)


def test_progress_only_improves_and_ends_at_the_answer():
    calls = []
    problem = layered_problem(40, choices=12)
    solution = solve(problem, tolerance=0.01, progress=lambda *call: calls.append(call))
    costs = [math.inf if cost is None else cost for cost, _ in calls]
    assert costs == sorted(costs, reverse=True)
    assert all(bound <= solution.cost * (1 + 1e-12) for _, bound in calls)
    assert costs[-1] == pytest.approx(solution.cost, rel=0.01)


def test_an_empty_problem_has_an_empty_answer():
    assert solve(Problem(())).choices == least_peak(Problem(())).choices == ()


TWO = (np.zeros(2), np.zeros(3))


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Problem((np.zeros(0),)), "Node 0 has no choices"),
        (Problem((np.zeros(2), np.array([np.nan]))), "Node 1 has a negative or NaN cost"),
        (Problem(TWO, (Edge(0, 2, np.zeros((2, 3))),)), "Edge 0 joins nodes 0 and 2"),
        (Problem(TWO, (Edge(1, 0, np.zeros((2, 3))),)), r"Edge 0 has costs of shape \(2, 3\)"),
        (Problem(TWO, (Edge(0, 1, -np.ones((2, 3))),)), "Edge 0 has a negative"),
        (Problem(TWO, (), (Usage(1, 0, 1, np.array([1, 2])),)), "Usage 0 has 2 sizes for node 1"),
        (Problem(TWO, (), (Usage(0, 0, 1, np.array([1, 2**62])),), 5), "less than 2"),
    ],
)
def test_a_malformed_problem_is_named(problem, message):
    with pytest.raises(PlannerError, match=message):
        solve(problem)


def test_bad_arguments_are_named():
    with pytest.raises(PlannerError, match="time_limit must be"):
        solve(Problem(TWO), time_limit=math.nan)
    with pytest.raises(PlannerError, match="Node 1 has no choice 3"):
        evaluate(Problem(TWO), [0, 3])
    with pytest.raises(PlannerError, match="1 choices but the problem has 2"):
        evaluate(Problem(TWO), [0])
