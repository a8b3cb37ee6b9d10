"""Meshes, profiles and comparisons that the tests of the core share."""

import contextlib
import dataclasses
import math
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

import planner
from planner import solver, tuning
from planner.searching import rounds

FLOPS = 1e12
BANDWIDTH = 1e10
AS_WRITTEN = ("recomputation", "microbatching", "offload", "pipelining")
"""With these disabled, a search chooses only shardings."""


def mesh_of(*sizes, explicit=False):
    devices = np.array(jax.devices()[: math.prod(sizes)]).reshape(sizes)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(devices, tuple("xyzw"[: len(sizes)]), axis_types=(kind,) * len(sizes))


def abstract_mesh(*sizes):
    names = tuple("xyzw"[: len(sizes)])
    return AbstractMesh(sizes, names, axis_types=(AxisType.Auto,) * len(sizes))


def plain(*, flops=FLOPS, bandwidth=BANDWIDTH, latency=0.0, memory_bandwidth=1e18, **axes):
    """The plain model. By default memory traffic is free, so that closed forms are exact."""
    return planner.Profile.from_axes(
        flops=flops,
        memory_bandwidth=memory_bandwidth,
        memory_bytes=1 << 45,
        axes={name: (latency, axes.get(name, bandwidth)) for name in "xyzw"},
    )


EAGER = plain(flops=1e8, memory_bandwidth=1e9, bandwidth=1e11)
"""Slow devices on fast links: even a tiny program is worth splitting."""
SLOW_CPU = dataclasses.replace(planner.Profile.load("cpu"), flops={"default": 1e4}, extra={})
"""The same for a `Cluster` of the attached devices."""


def array(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def shaped(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def to_numpy(leaf):
    if jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    leaf = np.asarray(leaf)
    return leaf.astype(np.float32) if leaf.dtype == jnp.bfloat16 else leaf


def assert_same(result, expected, tolerance=1e-4):
    """Equal but for rounding, measured against each array's largest element."""
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(result), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        assert jnp.result_type(got) == jnp.result_type(wanted), path
        got, wanted = to_numpy(got), to_numpy(wanted)
        assert got.shape == wanted.shape, path
        if np.issubdtype(wanted.dtype, np.inexact):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-2)
            np.testing.assert_allclose(
                got, wanted, rtol=0, atol=tolerance * scale, err_msg=str(path)
            )
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=str(path))


def check(fn, *args, mesh=None, tolerance=1e-4, **options):
    """Plans and runs `fn`, compares it with one device, and returns the plan."""
    step = planner.search(fn, mesh or mesh_of(2, 4), **{"profile": EAGER, **options})
    assert_same(step(*args), jax.jit(fn)(*args), tolerance)
    return step.plan(*args)


def bytes_by_kind(collectives):
    totals = Counter()
    for each in collectives:
        totals[each.kind] += each.bytes * each.trips
    return dict(totals)


def assert_compiled_as_predicted(plan):
    found = plan.verify()
    assert bytes_by_kind(found.compiled.collectives) == bytes_by_kind(plan.collectives), str(found)


def is_split(sharding):
    return not sharding.is_fully_replicated


@contextlib.contextmanager
def preferring(preference):
    """Has searches take what `preference(costs)` makes cheapest for each node, of what is allowed.

    This reaches plans that no sane cost model would choose, and all of them must be right.
    """

    def solve(problem, **options):
        costs = tuple(np.where(np.isinf(each), np.inf, preference(each)) for each in problem.costs)
        edges = tuple(
            edge._replace(costs=np.where(np.isinf(edge.costs), np.inf, 0.0))
            for edge in problem.edges
            if np.isinf(edge.costs).any()
        )
        return solver.solve(dataclasses.replace(problem, costs=costs, edges=edges, limit=None))

    with mock.patch.object(rounds, "solve", solve):
        yield


def at_random(seed):
    generator = np.random.default_rng(seed)
    return preferring(lambda costs: generator.random(len(costs)))


def in_turn():
    """Gives the n-th of several identical nodes its n-th candidate."""
    seen = Counter()

    def preference(costs):
        seen[id(costs)] += 1
        return (np.arange(len(costs)) - seen[id(costs)]) % len(costs) * 1.0

    return preferring(preference)


def padding_everything():
    """Lets searches split every length unevenly, and not only those where that could pay."""
    return mock.patch.object(tuning, "SLIGHT_PADDING", math.inf)


def padding_nothing():
    """Keeps searches to even splits, unless a sharding constraint asks for another."""
    return mock.patch.multiple(tuning, SLIGHT_PADDING=0, WORTH_PADDING=math.inf)
