"""Routes on meshes of many axes, and searches that run out of time on them."""

import time

import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama
from planner import tuning
from planner.searching import rounds
from planner.sharding import coarse, steps
from tests.helpers import assert_compiled_as_predicted, at_random, check, mesh_of
from tests.lowering.programs import random_program


@pytest.mark.parametrize("most_runs", [1, 3])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))]
)
def test_coarse_routes_are_right(seed, most_runs, monkeypatch):
    monkeypatch.setattr(coarse, "_MOST_RUNS", most_runs)
    monkeypatch.setattr(tuning, "MOST_FINE_AXES", 2)
    coarse.coarse_graph.cache_clear()
    fn, args = random_program(seed)
    with at_random(seed):
        check(fn, *args, mesh=mesh_of(2, 2, 2), tolerance=1e-3)
    coarse.coarse_graph.cache_clear()


def test_a_coarse_plan_compiles_as_predicted(monkeypatch):
    monkeypatch.setattr(rounds.Rounds, "expired", lambda self: True)
    spec = planner.Pin("w", P(("x", "y", "z")))
    arrays = [jnp.ones((64, 64))] * 2
    plan = check(
        lambda w, x: jnp.tanh(x @ w) @ w, *arrays, mesh=mesh_of(2, 2, 2), constraints=[spec]
    )
    assert plan.collectives
    assert_compiled_as_predicted(plan)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 4, 4), (2, 2, 4, 4), (2, 2, 2, 2, 4)])
@pytest.mark.parametrize("ticks", [1, 300])
def test_out_of_time_little_more_is_built(shape, ticks, monkeypatch):
    """The clock here counts how often it is read, and the work is counted in shardings.

    Each way to make two bundles may still be tried, so that the plan is sound.
    """
    readings, late = [], []
    monkeypatch.setattr(time, "monotonic", lambda: readings.append(1) or float(len(readings)))
    real = steps._steps

    def counted(*args):
        late.append(len(readings) > ticks)
        return real(*args)

    monkeypatch.setattr(steps, "_steps", counted)
    steps._kept.cache_clear()
    case = llama.build(llama.Config(layers=1, batch=64), abstract=True)
    cluster = planner.Cluster("h100-sxm", num_hosts=8).with_mesh(
        **dict(zip("abcde", shape, strict=False))
    )
    plan = planner.search(case.step, cluster, time_limit=ticks).plan(*case.args)
    assert "stopped at time_limit" in str(plan) and sum(late) < 1000 * (len(shape) - 1)
