"""A scanned cache is updated in place, and the results stay."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import planner
from planner.graph.build import build_graph
from planner.graph.ir import Crossing
from planner.graph.stacks import update_in_place
from tests.helpers import array, at_random, check, mesh_of, shaped

LAYERS, BATCH, LENGTH, WIDTH = 3, 8, 16, 8

UPDATES = {
    "slice": lambda cache, x, at: lax.dynamic_update_slice(cache, x[:, None], (0, at, 0)),
    "narrow index": lambda cache, x, at: lax.dynamic_update_slice(
        cache, x[:, None], (jnp.int8(0), at.astype(jnp.int8), jnp.int8(0))
    ),
    "row by row": lambda cache, x, at: cache.at[jnp.arange(BATCH), at + jnp.arange(BATCH)].set(x),
    "added": lambda cache, x, at: cache.at[:, at].add(x),
}


def decoder(update, *, peeks=False, **options):
    def step(caches, weights, x, at):
        def layer(x, scanned):
            old, weight = scanned
            cache = update(old, x @ weight, at)
            return jnp.tanh((old if peeks else cache).mean(1) + x), cache

        x, caches = lax.scan(layer, x, (caches, weights), **options)
        return caches, x

    return step


def arguments(at=5):
    shapes = (LAYERS, BATCH, LENGTH, WIDTH), (LAYERS, WIDTH, WIDTH), (BATCH, WIDTH)
    return *(array(*shape) for shape in shapes), np.int32(at)


def stacks_of(fn):
    graph = update_in_place(build_graph(jax.make_jaxpr(fn)(*arguments())))
    return sum(
        graph.ports[op.port].crossing is Crossing.STACKED for op in graph.ops if op.port >= 0
    )


@pytest.mark.parametrize("seed", range(len(UPDATES)))
def test_results_stay_under_any_plan(seed):
    rng = random.Random(seed)
    options = {"reverse": seed % 2 == 1, "unroll": rng.choice([1, 2])}
    step = decoder(list(UPDATES.values())[seed], **options)
    assert stacks_of(step) == 0
    with at_random(seed):
        check(step, *arguments(rng.choice([0, 5, LENGTH + 3])))


def test_a_cache_that_is_read_after_the_scan_keeps_its_old_contents():
    def step(caches, *rest):
        new, x = decoder(UPDATES["slice"])(caches, *rest)
        return new - caches, x

    assert stacks_of(step) == 0
    check(step, *arguments())


def test_a_slice_that_is_read_before_its_update_is_left_alone():
    assert stacks_of(decoder(UPDATES["slice"], peeks=True)) > 0


def test_the_compiler_holds_one_cache_where_jit_holds_two():
    caches = shaped(32, BATCH, 1024, WIDTH)
    args = caches, shaped(32, WIDTH, WIDTH), shaped(BATCH, WIDTH), shaped(dtype=jnp.int32)
    step, nbytes = decoder(UPDATES["slice"]), 4 * caches.size
    plan = planner.search(step, mesh_of(1), donate_argnums=0).plan(*args)
    by_jit = jax.jit(step, donate_argnums=0).lower(*args).compile()
    assert by_jit.memory_analysis().temp_size_in_bytes >= nbytes
    assert plan.compile().memory_analysis().temp_size_in_bytes < nbytes / 4
    assert nbytes < plan.peak_bytes < 1.3 * nbytes
