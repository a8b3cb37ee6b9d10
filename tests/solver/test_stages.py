"""Each stage keeps its own promise, checked against every answer of tiny problems."""

import math

import numpy as np
import pytest

from planner.solver import Edge, Infeasible, Problem, Usage
from planner.solver.clock import Clock
from planner.solver.dual import Dual
from planner.solver.engine import Engine
from planner.solver.incumbent import Incumbent
from planner.solver.model import build_model
from planner.solver.neighbourhoods import Neighbourhoods
from planner.solver.parts import recombine
from planner.solver.presolve import presolve
from planner.solver.restrict import restrict
from planner.solver.rounding import greedy
from planner.solver.tying import tie
from tests.solver.problems import (
    allowed_answers,
    cost_of,
    frustrated_problem,
    layered_problem,
    peak_of,
    random_problem,
)


def model_of(problem):
    return build_model(problem, problem.limit)


def valid_answers(problem):
    answers = allowed_answers(problem)
    return [(cost, np.array(choices)) for cost, peak, choices in answers if peak <= problem.limit]


def test_presolve_maps_every_valid_answer_to_one_as_good():
    checked = 0
    for seed in range(60):
        problem = random_problem(seed, max_nodes=6)
        answers = valid_answers(problem)
        try:
            reduction = presolve(model_of(problem), Clock(10))
        except Infeasible:
            assert not answers
            continue
        for cost, choices in answers[:: len(answers) // 10 + 1]:
            small = reduction.project(choices)
            back = reduction.expand(small)
            assert reduction.model.memory.fits(small)
            assert reduction.model.cost(small) == pytest.approx(
                cost_of(problem, back), rel=1e-12, abs=0
            )
            assert cost_of(problem, back) <= cost * (1 + 1e-12)
            assert peak_of(problem, back) <= problem.limit
            checked += 1
    assert checked > 100


def test_presolve_drops_a_choice_that_cannot_fit():
    usages = [Usage(0, 0, 2, np.array([6, 0])), Usage(0, 1, 3, np.array([6, 0]))]
    problem = Problem((np.array([0.0, 5.0]),), (), tuple(usages), 10)
    reduction = presolve(model_of(problem), Clock(10))
    assert (reduction.model.num_nodes, reduction.model.constant) == (0, 5)


def test_restriction_keeps_cost_and_memory():
    rng = np.random.default_rng(0)
    fitting = set()
    for seed in range(60):
        problem = random_problem(seed, forbidden=0)
        model = model_of(problem)
        choices = rng.integers(0, model.sizes)
        part = restrict(model, model.mask(choices) | (rng.random(len(model.costs)) < 0.4))
        small = part.project(choices)
        assert (part.expand(small) == choices).all()
        assert part.model.cost(small) == pytest.approx(cost_of(problem, choices), rel=1e-12, abs=0)
        fitting.add(fits := part.model.memory.fits(small))
        assert fits == (peak_of(problem, choices) <= problem.limit)
    assert fitting == {False, True}


@pytest.mark.parametrize("seed", range(5))
def test_dual_bounds_every_answer_through_every_choice(seed):
    problem = frustrated_problem(6, seed=seed, choices=3, degree=5)
    model, answers = model_of(problem), valid_answers(problem)
    dual = Dual(model, Clock(10))
    dual.heat(max(cost for cost, _ in answers), 1.0)
    for passes in 1, 2, 3, 4, 2, 3:
        dual.cool(8)
        proof = dual.bound(passes)
        for cost, choices in answers:
            assert proof.bound + max(proof.slack[model.mask(choices)].max(), 0) <= cost + 1e-9
    assert proof.bound > 0.8 * min(cost for cost, _ in answers)
    assert proof.slack.max() > 0


def test_tied_model_does_not_grow_with_the_layers_and_prices_answers_alike():
    few, many = (tie(model_of(layered_problem(n, tightness=0.5)), 3) for n in (10, 60))
    assert few.model.num_nodes == many.model.num_nodes < 40
    rng = np.random.default_rng(0)
    for _ in range(5):
        choices = rng.integers(0, many.model.sizes)
        assert many.model.cost(choices) == pytest.approx(many.whole.cost(choices[many.node]))
        assert (
            many.model.memory.excess(choices) == many.whole.memory.excess(choices[many.node])
        ).all()


def test_tying_neighbours_makes_no_loops():
    table = np.array([[1.0, 0.0], [0.0, 1.0]])
    ring = Problem((np.zeros(2),) * 9, tuple(Edge(i, (i + 1) % 9, table) for i in range(9)))
    tied = tie(model_of(ring), 3).model
    assert tied.num_nodes == 3
    assert (tied.first != tied.second).all()


def test_recombining_takes_the_best_groups_that_fit():
    same = np.array([[0.0, math.inf], [math.inf, 0.0]])
    gains, sizes = [5.0, 4.0, 3.0], [6, 4, 4]
    costs = tuple(np.array([gain / 2, 0]) for gain in gains for _ in range(2))
    edges = tuple(Edge(2 * i, 2 * i + 1, same) for i in range(3))
    usages = tuple(Usage(2 * i, 0, 1, np.array([0, size])) for i, size in enumerate(sizes))
    model = model_of(Problem(costs, edges, usages, 8))
    with Engine("highs", Clock(10)) as engine:
        mixed = recombine(model, np.zeros(6, np.int64), np.ones(6, np.int64), engine, 0.0)
    assert mixed.tolist() == [0, 0, 1, 1, 1, 1]


def test_neighbourhoods_improve_a_poor_answer():
    model = model_of(frustrated_problem(40, choices=3, degree=3))
    best = Incumbent(model)
    assert best.offer(greedy(model, frugal=True))
    poor = best.cost
    with Engine("highs", Clock(60)) as engine:
        near = Neighbourhoods(best, engine, np.ones(len(model.costs), bool))
        for _ in range(4):
            near.step()
    assert best.cost < 0.85 * poor
