"""Stencils: ghost cells, updates of the interior, and strided windows."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import planner
from planner.graph.build import build_graph
from planner.graph.ir import OpKind
from planner.graph.replay import bind
from planner.transforms.fixed_windows import fix_windows
from planner.transforms.ghost_cells import drop_ghost_cells
from tests.helpers import (
    array,
    assert_compiled_as_predicted,
    at_random,
    check,
    mesh_of,
    padding_everything,
    shaped,
)


def rewritten(transform, fn, *args):
    """The primitives of `fn` after a transform, which must leave its results as they are."""
    graph = transform(build_graph(jax.make_jaxpr(fn)(*args)))

    def run(*arrays):
        values = {**graph.constants, **dict(zip(map(graph.at_edge, graph.arguments), arrays))}  # noqa: B905
        for op in (op for op in graph.ops if op.kind is OpKind.PRIMITIVE):
            values.update(
                zip(op.results, bind(op.eqn, [values[v] for v in op.operands]), strict=True)
            )
        return [values[graph.at_edge(edge)] for edge in graph.results], jax.tree.leaves(fn(*arrays))

    for got, wanted in zip(*jax.jit(run)(*args), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-6, strict=True)
    return graph


def primitives(graph):
    return {op.primitive for op in graph.ops}


def five_points(mode):
    def stencil(u):
        p = jnp.pad(u, 1, mode=mode)
        return p[2:, 1:-1] + 2 * p[:-2, 1:-1] + 3 * p[1:-1, 2:] + 4 * p[1:-1, :-2] + 5 * p[2:, 2:]

    return stencil


@pytest.mark.parametrize("mode", ["constant", "wrap", "edge", "reflect"])
def test_a_padded_stencil_sends_one_row_each_way(mode):
    plan = check(five_points(mode), array(32, 6), mesh=mesh_of(8), in_shardings=P("x"))
    assert [(each.kind, each.bytes) for each in plan.collectives] == [("permute", 24)] * 2
    assert_compiled_as_predicted(plan)


@pytest.mark.slow
def test_it_is_right_where_the_devices_divide_neither_side():
    def stencil(u):
        return five_points("constant")(u[1:, 1:]) + five_points("symmetric")(u[1:, 1:])

    check(stencil, array(32, 32), in_shardings=P("x", "y"))


@pytest.mark.parametrize("mode", ["constant", "wrap", "edge", "reflect"])
def test_any_window_of_any_border_is_read_from_the_array_itself(mode):
    def windows(u):
        p = jnp.pad(u, ((3, 5), (0, 2)), mode=mode)
        return p[:40, 2:], p[1:41, 1:-1], p[8:, :-2], p[2:-1, 1:], p[4:-6], p[3:43, :-2]

    graph = rewritten(drop_ghost_cells, windows, array(40, 20))
    assert (48, 22) not in {graph.types[value].shape for op in graph.ops for value in op.results}


@pytest.mark.parametrize(
    "fn",
    [
        lambda u: jnp.pad(u, 1, constant_values=2.0)[2:],
        lambda u: jnp.pad(u, 1, constant_values=-0.0)[2:],
        lambda u: jnp.concatenate([-u[:1], u])[:-1],
        lambda u: (p := jnp.pad(u, 1))[2:].sum() + p.max(),
    ],
    ids=["other fill", "negative zero", "computed border", "also read whole"],
)
def test_a_border_that_is_no_copy_or_is_needed_anyway_stays(fn):
    graph = build_graph(jax.make_jaxpr(fn)(array(16, 16)))
    assert drop_ghost_cells(graph) is graph


def test_a_periodic_stencil_uses_all_of_128_devices():
    def run(u):
        return lax.fori_loop(0, 10, lambda _, u: five_points("wrap")(u), u)

    cluster = planner.Cluster("h100-sxm", num_hosts=16).with_mesh(x=16, y=8)
    assert planner.search(run, cluster).plan(shaped(2**16, 2**16)).peak_bytes < 4 * 2**34 / 128


def red_black(u):
    u = u.at[1:-1:2].set((u[:-2:2] + u[2::2]) / 2)
    return u.at[2:-1:2].add(jnp.sin(u[1:-2:2] - u[3::2]))


@pytest.mark.parametrize(
    ("fn", "permutes"), [(red_black, 4), (lambda u: u.at[1:-1].set(u[2:] / u[:-2]), 2)]
)
def test_an_update_is_computed_where_it_is_written(fn, permutes):
    plan = check(fn, array(64, 3), mesh=mesh_of(8), in_shardings=P("x"))
    assert [(each.kind, each.bytes) for each in plan.collectives] == [("permute", 12)] * permutes


@pytest.mark.slow
def test_the_gradient_of_a_strided_update_needs_only_halos():
    fn = jax.grad(lambda u: (red_black(u) ** 2).sum())
    plan = check(fn, array(64), mesh=mesh_of(8), in_shardings=P("x"))
    assert {each.kind for each in plan.collectives} == {"permute"}


@pytest.mark.parametrize(
    "fn",
    [
        lambda u: u.at[1::2, 2:-1:3].set(u[::2, :-3:3] * 2),
        lambda u: u.at[1:-1:2, 1:].max(u[:5, 1:]),
        lambda u: u.at[:, ::2].multiply(3.0),
        lambda u: u.at[::-2].set(u[:6]),
        lambda u: u.at[np.arange(1, 12, 3)].min(0.0),
        lambda u: u[jnp.arange(1, 12, 2)],
        lambda u: (u.at[1:-1].set(new := u[2:] - u[:-2]), new.max()),
        lambda u: u.reshape(2, 6, 12).at[1, ::2].set(u[:3]),
    ],
)
def test_constant_indices_in_even_steps_are_a_window(fn):
    found = primitives(rewritten(fix_windows, fn, array(12, 12)))
    assert not any(name.startswith(("scatter", "gather")) for name in found)


@pytest.mark.parametrize(
    "fn",
    [
        lambda u: u.at[jnp.arange(12), jnp.arange(12)].set(1.0),
        lambda u: u.at[np.array([0, 2, 5, 7, 11])].set(1.0),
        lambda u: u.at[jnp.arange(0, 16, 2)].set(1.0),
        lambda u: u.at[np.arange(11, 0, -2)].set(u[:6]),
        lambda u: u.at[np.zeros(6, int)].add(1.0),
        lambda u: u.at[jnp.arange(0, 12, 2), jnp.arange(0, 12, 2)[:, None]].set(u[:6, :6]),
        lambda u: u[0, :3].at[1].set(u[0, 0]),
        lambda u: u[:2].at[0].set(u[5]),
    ],
    ids=[
        "diagonal",
        "uneven steps",
        "beyond the end",
        "backwards",
        "repeated",
        "transposed",
        "one element",
        "one row",
    ],
)
def test_other_indices_are_left_to_the_scatter(fn):
    graph = build_graph(jax.make_jaxpr(fn)(array(12, 12)))
    assert fix_windows(graph) is graph


def random_stencil(rng, shape):
    """Windows of an array with any border, and then an update of any evenly spaced rows."""
    mode = rng.choice(["constant", "wrap", "edge", "reflect", "symmetric"])
    widths = [(rng.randrange(3), rng.randrange(3)) for _ in shape]
    corners = [[rng.randint(0, sum(each)) for each in widths] for _ in range(3)]
    steps = [rng.randint(1, 2) for _ in shape]
    starts = [[rng.randrange(3) for _ in shape] for _ in range(3)]
    kind = rng.choice(["set", "add", "multiply", "max"])

    def stencil(u):
        p = jnp.pad(u, widths, mode=mode)
        u = sum(lax.slice(p, at, np.add(at, shape)) * n for n, at in enumerate(corners, 1))
        written, first, second = (
            tuple(slice(a, a + n - 2, step) for a, n, step in zip(at, shape, steps, strict=True))
            for at in starts
        )
        return getattr(u.at[written], kind)(jnp.sin(u[first]) - u[second])

    return stencil


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_random_stencil_is_right_under_any_plan(seed):
    rng = random.Random(seed)
    shape = rng.choice([(24, 16), (21, 18), (33,), (8, 9, 16)])
    with at_random(seed), padding_everything():
        check(random_stencil(rng, shape), array(*shape), mesh=mesh_of(2, 4))
