"""Recomputation, offload and microbatches on an NVIDIA GPU, where the host's memory is real."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import planner
from planner.backend.compiled import read_peak
from tests.helpers import array, assert_same, mesh_of
from tests.searching.test_economy import arguments, training

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU here")


def small(*shape, dtype=np.float32):
    return array(*shape, dtype=dtype) / 50


def run(limit, rows, scanned=True, **options):
    """Takes two steps under the limit, compares them with `jit`'s, and returns the plan."""
    fn = training(scanned=scanned)
    state, x = jax.tree.map(np.array, arguments(rows, 512, 8, scanned, small, jnp.float32))
    step = planner.search(fn, mesh_of(1), donate_argnums=0, memory_limit=limit, **options)
    plan, ours, theirs = step.plan(state, x), state, state
    for _ in range(2):
        ours, theirs = step(ours, x), jax.jit(fn)(theirs, x)
    assert_same(ours["moments"], theirs["moments"], 2e-2)
    assert read_peak(plan.compile()) <= limit
    return plan


@pytest.mark.parametrize("scanned", [True, False])
def test_recomputation(scanned):
    assert "recomputed" in str(run(3 * 2**30, 2**15, scanned, disable=["offload", "microbatching"]))


def test_microbatches():
    assert run(2**30, 2**15, disable=["offload"]).microbatches > 1


@pytest.mark.parametrize("scanned", [True, False])
def test_activations_wait_on_the_host(scanned):
    fast = dataclasses.replace(planner.Profile.load("h100-sxm"), host_bandwidth=5e12)
    plan = run(3 * 2**30, 2**15, scanned, disable=["microbatching"], profile=fast)
    assert plan.host_bytes > 0 and plan.compile().memory_analysis().host_temp_size_in_bytes > 0


def test_the_optimizers_state_waits_on_the_host():
    kinds = {each.memory_kind for each in jax.tree.leaves(run(380 * 2**20, 64).in_shardings)}
    assert kinds == {"device", "pinned_host"}
