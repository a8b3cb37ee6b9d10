"""Loops, branches, checkpoints, annotations, effects and offloading in the user's function."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from tests.helpers import (
    EAGER,
    abstract_mesh,
    array,
    assert_compiled_as_predicted,
    assert_same,
    at_random,
    bytes_by_kind,
    check,
    is_split,
    mesh_of,
    plain,
    shaped,
)

X, W, STACK = array(16, 8), array(8, 8) / 3, array(3, 8, 8) / 3
search = functools.partial(planner.search, profile=EAGER)


def layer(x, w):
    return jnp.tanh(x @ w)


def nested(x, stack, count):
    def branch(x, w):
        return lax.scan(lambda x, _: (jax.checkpoint(layer)(x, w), x.sum(0)), x, length=2)[0]

    def inner(x, w):
        return lax.cond(w[0, 0] > 0, branch, lambda x, w: x + 1, x, w), None

    def body(state):
        grad = jax.grad(lambda x: lax.scan(inner, x, stack)[0].sum())(state[1])
        return state[0] + 1, state[1] - 0.1 * grad

    return lax.while_loop(lambda state: state[0] < count, body, (0, x))[1]


def test_regions_nest():
    plan = check(nested, X, STACK, 2)
    assert is_split(plan.out_shardings) and "counted as 100 trips" in str(plan)
    with at_random(0):
        check(nested, X, STACK, 2)


def test_loops_with_dead_parts_no_trips_or_a_predicate_for_each_row():
    def dead(x, stack):
        (_, kept), _ = lax.scan(
            lambda c, w: ((c[0] @ w, c[1] + w[0]), c[0]), (x, x), stack, unroll=2
        )
        return kept, lax.scan(lambda x, w: (x @ w, x), x, stack[:0])

    assert check(dead, X, STACK, profile=plain()).compute_seconds < 1e-12
    halve = jax.vmap(lambda row: lax.while_loop(lambda r: r.max() > 0.1, lambda r: r / 2, row))
    check(halve, X)


def test_platform_dependent_code():
    check(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), X)


def test_a_checkpoint_stands_as_written_if_the_search_may_not_choose():
    def loss(stack, x):
        for w in stack:
            x = jax.checkpoint(lambda x, w: jnp.sin(x @ w) @ w)(x, w)
        return x.sum()

    args = list(STACK), X
    dots = [
        each.compile().as_text().count(" dot(")
        for each in (
            check(
                jax.grad(loss),
                *args,
                mesh=mesh_of(8),
                in_shardings=(P(), P("x")),
                disable=["recomputation"],
            ),
            jax.jit(jax.grad(loss)).lower(*args),
        )
    ]
    assert dots[0] >= dots[1] > 0


def test_custom_derivatives_and_other_calls():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    mapped = jax.custom_batching.sequential_vmap(jnp.sin)

    def fn(x, w):
        grad = jax.grad(lambda x: jax.nn.relu(clipped(x) @ w).sum())(x)
        return lax.composite(jnp.cos, name="my.cos")(mapped(lax.optimization_barrier((grad, w))[0]))

    assert is_split(check(fn, X, W).out_shardings)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P(None, "y"), P(("y", "x")), P(), P("x", P.UNCONSTRAINED)])
def test_the_users_constraint_holds(spec, explicit):
    seen = []

    def fn(x, w):
        y = lax.with_sharding_constraint(x @ w, spec)
        jax.debug.inspect_array_sharding(y, callback=seen.append)
        return y @ w

    mesh = mesh_of(2, 4, explicit=explicit)
    assert_same(search(fn, mesh)(X, W), X @ W @ W)
    if P.UNCONSTRAINED in spec:
        assert seen[0].spec[0] == "x"
    else:
        assert seen[0].is_equivalent_to(NamedSharding(mesh, spec), 2)


def test_a_constraint_that_does_not_divide_and_one_on_another_mesh():
    mesh = mesh_of(2, 4)

    def fn(x, mesh=mesh):
        return jnp.cos(lax.with_sharding_constraint(jnp.sin(x), NamedSharding(mesh, P(("x", "y")))))

    step = search(fn, mesh)
    assert_same(step(X[:6]), np.cos(np.sin(X[:6])))
    assert '{"x", "y"}' in step.plan(X[:6]).lower().as_text()


def test_code_written_for_explicit_axes():
    def loss(w, x):
        x = jax.reshard(x, P("x"))
        trip = lambda x, w: (jnp.einsum("bi,ij->bj", x, w, out_sharding=P("x", "y")), None)  # noqa: E731
        x, _ = lax.scan(trip, x + jnp.zeros(x.shape, out_sharding=P("x", "y")), w)
        return jax.sharding.auto_axes(jnp.sin, out_sharding=P("x"))(x).sum()

    mesh = mesh_of(2, 4, explicit=True)
    result = search(jax.value_and_grad(loss), mesh)(STACK, X)
    assert_same(result, jax.value_and_grad(lambda w: jnp.sin(X @ w[0] @ w[1] @ w[2]).sum())(STACK))
    assert result[1].sharding.mesh == mesh


def test_explicit_code_that_defers_its_own_reductions():
    def loss(w, x):
        return jnp.sum((jax.reshard(x, P("x")) @ jax.reshard(w, P(reduced={"x"}))) ** 2)

    result = search(jax.grad(loss), mesh_of(2, 4, explicit=True))(W, X)
    assert_same(result, 2 * X.T @ X @ W)

    def unreduced(x, w):
        x, w = jax.reshard((x, w), (P(None, "y"), P("y")))
        return jnp.dot(x, w, out_sharding=P(None, None, unreduced={"y"}))

    mesh = mesh_of(2, 4, explicit=True)
    assert_same(search(lambda *a: jax.reshard(unreduced(*a), P()), mesh)(X, W), X @ W)
    with pytest.raises(planner.PlannerError, match="returns an unreduced array"):
        search(unreduced, mesh)(X, W)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("names", [{"x", "y"}, {"y"}])
@pytest.mark.parametrize("named_mesh", [False, True])
def test_a_shard_map_is_respected_and_priced(explicit, names, named_mesh):
    mesh = mesh_of(2, 4, explicit=explicit)
    specs = P(None, "y"), P("y")

    def fn(x, w):
        if explicit:
            x, w = jax.reshard((x, w), specs)
        product = jax.shard_map(
            lambda x, w: jax.nn.relu(lax.psum(x @ w, "y")),
            mesh=mesh if named_mesh else None,
            in_specs=specs,
            out_specs=P(),
            axis_names=names,
        )
        return product(x, w)

    step = search(fn, mesh)
    assert_same(step(X, W), np.maximum(X @ W, 0))
    plan = step.plan(X, W)
    assert bytes_by_kind(plan.collectives) == {"all_reduce": X.nbytes // (1 if "x" in names else 2)}
    assert_compiled_as_predicted(plan)


@pytest.mark.parametrize("explicit", [False, True])
def test_callbacks_see_whole_arrays_in_order(capsys, explicit):
    seen = []

    def fn(x, stack):
        def trip(x, w):
            x = layer(x, w)
            io_callback(lambda x: seen.append(np.array(x)), None, x, ordered=True)
            jax.debug.print("corner {:.3f}", x[-1, -1])
            return x, None

        x, _ = lax.scan(trip, x, stack)
        return jax.pure_callback(lambda x: np.flip(np.asarray(x)), shaped(16, 8), x) @ W

    mesh = mesh_of(2, 4, explicit=explicit)
    result = search(fn, mesh)(X, STACK)
    assert result.sharding.mesh == mesh
    jax.effects_barrier()
    expected = [layer(X, STACK[0])]
    expected += [layer(expected[0], STACK[1]), layer(layer(expected[0], STACK[1]), STACK[2])]
    assert_same(seen, expected)
    assert_same(result, np.flip(expected[-1]) @ W)
    assert capsys.readouterr().out.count("corner") == 3


def test_ordered_debug_prints_keep_their_order(capsys):
    def fn(x):
        for n in range(3):
            jax.debug.print("print {} {}", n, (x + n).max() > 9, ordered=True)
            jax.debug.callback(lambda x, n=n: print("callback", n, x.shape), x, ordered=True)
        return x

    search(fn, mesh_of(2, 4, explicit=True))(X)
    jax.effects_barrier()
    expected = [line for n in range(3) for line in (f"print {n} False", f"callback {n} (16, 8)")]
    assert capsys.readouterr().out.splitlines() == expected


def test_functions_that_newer_jax_traces_to_high_level_primitives():
    def fn(x, w):
        solved = jax.scipy.sparse.linalg.cg(lambda v: 9 * v + v @ (w + w.T), x, maxiter=3)[0]
        return solved, jnp.searchsorted(jnp.sort(w[0]), x), jnp.linalg.solve(w + 3 * np.eye(8), x.T)

    check(fn, X, W)


def test_references_inside_the_function():
    def fn(x, stack):
        total = jax.new_ref(jnp.zeros_like(x))

        def trip(_, w):
            total[...] += x @ w
            return None, None

        lax.scan(trip, None, stack)
        return total[...]

    check(fn, X, STACK)


def test_offloaded_values_stay_on_the_host_and_do_not_count():
    def plan(offload):
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[] if offload else ["inner"],
            names_which_can_be_offloaded=["inner"] if offload else [],
            offload_src="device",
            offload_dst="pinned_host",
        )

        @functools.partial(jax.checkpoint, policy=policy)
        def block(x, w):
            return jnp.sin(checkpoint_name(x @ w, "inner")) @ w.T, None

        grad = jax.grad(lambda stack, x: lax.scan(block, x, stack)[0].sum())
        args = array(8, 8, 64) / 8, array(256, 8)
        check(grad, *args, mesh=mesh_of(8), tolerance=1e-3)
        with_a_host = dataclasses.replace(EAGER, platform="tpu")
        return search(grad, abstract_mesh(8), profile=with_a_host).plan(*args)

    offloaded, saved = plan(True), plan(False)
    assert "pinned_host" in offloaded.lower().as_text()
    assert offloaded.peak_bytes < saved.peak_bytes - 0.5 * 8 * 256 * 64 * 4 / 8
