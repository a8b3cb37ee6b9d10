"""Runs each rule's every candidate, against one device and against what XLA compiled."""

import jax
import pytest

import planner
from planner.graph.build import build_graph
from planner.graph.ir import Role
from planner.layouts.candidates import Domain, candidates
from planner.rules.registry import RuleBook
from tests.helpers import EAGER, assert_same, bytes_by_kind, in_turn, mesh_of
from tests.rules.cases import CASES


def rules_of(primitive, fn, args):
    graph = build_graph(jax.make_jaxpr(fn)(*args))
    ops = [op for op in graph.ops if op.role is Role.PRIMITIVE]
    return [RuleBook().rule(graph, op) for op in ops if op.eqn.primitive.name == primitive]


def run_every_candidate(name, mesh):
    primitive, fn, *args = CASES[name]
    axes = [(axis,) for axis in mesh.axis_names]
    rules = rules_of(primitive, fn, args)
    count = max(len(candidates(Domain(rule.sizes), mesh.shape, axes)) for rule in rules)
    assert count > 1, f"{primitive} cannot be split"

    step = planner.search(lambda copies: [fn(*each) for each in copies], mesh, profile=EAGER)
    copies = [args] * min(count, 40)
    with in_turn():
        results = step(copies)
    assert_same(results, [jax.jit(fn)(*args)] * len(copies))

    # XLA may find that it can send less, when a candidate is as wasteful as some of these.
    found = step.plan(copies).verify()
    predicted = bytes_by_kind(found.predicted.collectives)
    for kind, compiled in bytes_by_kind(found.compiled.collectives).items():
        assert compiled <= predicted.get(kind, 0), str(found)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (n % 3 > 0)) for n, name in enumerate(CASES)],
)
def test_on_one_axis(name):
    run_every_candidate(name, mesh_of(4))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_two_axes(name):
    run_every_candidate(name, mesh_of(2, 2))
