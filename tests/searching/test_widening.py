"""On three or more axes: the bound of the relaxed problem, and the rounds that it guides."""

import dataclasses
import math

import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama, mlp
from planner.searching import widening
from planner.searching.deadline import Deadline
from planner.searching.fit import MemoryFit
from planner.searching.preparation import prepare
from planner.searching.rounds import Candidates
from planner.tuning import BUDGETS
from tests.helpers import abstract_mesh, check, mesh_of, plain, shaped
from tests.lowering.programs import random_program
from tests.transforms.running import request_of

SEEDS = [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 9))]
UNEVEN_LINKS = plain(flops=1e8, memory_bandwidth=1e9, bandwidth=1e9, x=1e7, y=3e7)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(widening, "BUDGETS", dataclasses.replace(BUDGETS, widest=0))


def bound_and_best(request, share=None):
    """Under no limit, or under one that leaves a `share` of what the quickest plan could save."""
    fit, limit = MemoryFit(prepare(request), Deadline(math.inf), tight=True), 2**60
    rounds, whole = fit.rounds, Candidates(fit.rounds.every)
    if share:
        least, most = fit.widening.leanest().peak_bytes, rounds.solve(whole, limit).peak_bytes
        limit = int(least + share * (most - least))
    best = rounds.solve(whole, limit).solution.cost
    rounds.bounds.clear()
    rounds.relax(limit, best)
    return rounds.bounds[limit], best, rounds.space.least_seconds


@pytest.mark.parametrize("seed", SEEDS)
def test_no_answer_costs_less_than_the_relaxed_bound(seed):
    fn, args = random_program(seed, length=6, differentiated=seed % 2 == 1)
    request = request_of(fn, args, abstract_mesh(2, 2, 2), profile=UNEVEN_LINKS)
    bound, best, _ = bound_and_best(request, 0.5 * (seed % 3 == 0))
    assert bound <= best * (1 + 1e-6)


def test_the_bound_counts_the_traffic_that_a_memory_limit_forces():
    case = mlp.build(mlp.Config(layers=1, width=4096, batch=8192), abstract=True)
    cluster = planner.Cluster("h100-sxm", num_hosts=8).with_mesh(x=2, y=4, z=8)
    request = request_of(case.step, case.args, cluster, profile=None, donate_argnums=0)
    bound, best, compute = bound_and_best(request, 0.5)
    assert 2 * compute < bound <= best


def test_a_sum_that_no_plan_avoids_is_in_the_bound(as_if_large):
    """A ring of two all-reduces V bytes in V / bandwidth. Not to split the batch costs far more."""
    profile = plain(flops=1e9, bandwidth=1e15, x=1e4)
    step = planner.search(
        lambda x: jnp.dot(x.T, x),
        abstract_mesh(2, 2, 2),
        profile=profile,
        in_shardings=(P(("x", "y", "z")),),
        out_shardings=P(),
    )
    plan = step.plan(shaped(2**20, 16))
    assert plan.communication_seconds > 0.1 * plan.seconds and plan.gap < 0.05


@pytest.mark.parametrize("seed", SEEDS)
def test_guided_plans_change_no_result(seed, as_if_large):
    fn, args = random_program(seed)
    check(fn, *args, mesh=mesh_of(2, 2, 2), tolerance=1e-3)


@pytest.mark.slow
def test_guided_rounds_come_near_the_best_of_all_candidates(monkeypatch):
    case = mlp.build(mlp.Config(layers=2, width=4096, batch=8192), abstract=True)
    cluster = planner.Cluster("h100-sxm", num_hosts=8).with_mesh(x=2, y=4, z=8)

    def plan(widest):
        monkeypatch.setattr(widening, "BUDGETS", dataclasses.replace(BUDGETS, widest=widest))
        return planner.search(case.step, cluster, donate_argnums=0).plan(*case.args)

    guided, whole = plan(0), plan(math.inf)
    assert guided.seconds < 1.05 * whole.seconds
    assert guided.seconds * (1 - guided.gap) < 1.01 * whole.seconds


@pytest.mark.parametrize("mesh", [{"x": 32, "y": 8}, {"x": 4, "y": 8, "z": 8}])
def test_a_search_with_no_time_still_gives_a_sound_plan(mesh):
    case = llama.build(dataclasses.replace(llama.LLAMA_70B, batch=256), abstract=True)
    cluster = planner.Cluster("h100-sxm", num_hosts=32).with_mesh(**mesh)
    plan = planner.search(case.step, cluster, donate_argnums=0, time_limit=1e-3).plan(*case.args)
    assert plan.seconds < 1.5 * plan.compute_seconds and plan.gap < 0.35
