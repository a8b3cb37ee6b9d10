"""Primitives of libraries, which have no rule but lower to plain JAX."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

import planner
from planner import compat
from planner.errors import PlannerWarning
from tests.helpers import FLOPS, abstract_mesh, array, check, is_split, mesh_of, plain

X, W = array(64, 8), array(8, 4)


def library_primitive(lowering, impl):
    primitive = Primitive("library_op")
    primitive.def_abstract_eval(lambda *avals: jax.make_jaxpr(lowering)(*avals).out_avals[0])
    mlir.register_lowering(primitive, mlir.lower_fun(lowering, multiple_results=False))
    if impl:
        primitive.def_impl(impl)
    return primitive


def layer(x, w):
    return jnp.tanh(x @ w)


def test_it_is_planned_inside_and_priced():
    plan = check(library_primitive(layer, layer).bind, X, W, mesh=mesh_of(8), profile=plain())
    assert plan.seconds == pytest.approx(2 * 64 * 8 * 4 / 8 / FLOPS, rel=1e-3)
    assert "uncertain" not in str(plan)


@pytest.mark.parametrize(
    "impl",
    [
        None,
        lambda x, w: np.tanh(np.asarray(x) @ w),
        jnp.matmul,
        lambda x, w: layer(x, w) * 1.0 + 1e-3,
    ],
    ids=["none", "numpy", "another function", "nearly the same"],
)
def test_an_impl_that_is_not_its_lowering_is_not_used_and_xla_splits_it(impl):
    with pytest.warns(PlannerWarning, match="library_op at .* left to XLA"):
        plan = check(library_primitive(layer, impl).bind, X, W, mesh=mesh_of(8))
    assert is_split(plan.out_shardings) and "uncertain" in str(plan)


@pytest.mark.parametrize(
    ("lowering", "impl"),
    [
        (lambda x, y: x * 2.0 + y, lambda x, y: x * 3.0 + y),
        (lambda x, y: x - y, lambda x, y: y - x),
        (lambda x, y: x[::-1] + y, lambda x, y: x[:, ::-1] + y),
    ],
)
def test_nor_is_one_that_has_the_same_kinds_of_operation(lowering, impl):
    with pytest.warns(PlannerWarning, match="left to XLA"):
        check(library_primitive(lowering, impl).bind, X, np.cos(X))


def test_one_that_lowers_to_a_foreign_call_stays_whole():
    def on_host(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    step = planner.search(library_primitive(on_host, jnp.sin).bind, mesh_of(8), profile=plain())
    with pytest.warns(PlannerWarning, match="library_op at .* runs replicated"):
        step.plan(X)


def test_a_registered_rule_wins():
    primitive = library_primitive(layer, layer)
    planner.register_rule(primitive, planner.Rule("i k, k j -> i j", whole="k"))
    ops = check(primitive.bind, X, W)._data.schedule.graph.ops
    assert "library_op" in [op.primitive for op in ops]


@pytest.mark.slow
def test_the_gradient_of_equinoxs_checkpointed_loop():
    def loss(w, x):
        loop = functools.partial(eqx.internal.while_loop, max_steps=8, kind="checkpointed")
        return loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, layer(s[1], w)), (0, x))[1].sum()

    plan = check(jax.grad(loss), array(8, 8), X, mesh=mesh_of(8))
    assert is_split(plan.in_shardings[1])


def convolved(x, w):
    return jax.lax.conv(x.reshape(64, 2, 4), w.reshape(8, 2, 2), (1,), "VALID")


@pytest.mark.parametrize(
    ("lowering", "flops"), [(layer, 2 * 64 * 8 * 4), (convolved, 2 * 64 * 8 * 3 * 2 * 2)]
)
def test_one_that_cannot_be_opened_is_priced_by_its_products(lowering, flops):
    with pytest.warns(PlannerWarning, match="left to XLA"):
        plan = check(library_primitive(lowering, None).bind, X, W, mesh=mesh_of(8), profile=plain())
    assert plan.compute_seconds == pytest.approx(flops / 8 / FLOPS, rel=1e-3)


def test_it_is_lowered_once_for_each_platform():
    lowerings = []
    primitive = library_primitive(layer, jnp.matmul)

    def counted(x, w):
        lowerings.append(x.shape)
        return layer(x, w)

    mlir.register_lowering(primitive, mlir.lower_fun(counted, multiple_results=False))
    with pytest.warns(PlannerWarning, match="left to XLA"):
        planner.search(primitive.bind, abstract_mesh(8), profile=plain()).plan(X, W)
    assert len(lowerings) == len(compat.PLATFORMS)


def test_it_is_opened_in_a_shard_map_too():
    primitive, mesh = library_primitive(layer, layer), mesh_of(8)
    specs = {"in_specs": (P("x"), P()), "out_specs": P("x"), "check_vma": False}
    plan = check(
        jax.shard_map(primitive.bind, mesh=mesh, **specs), X, W, mesh=mesh, profile=plain()
    )
    assert plan.seconds == pytest.approx(2 * 64 * 8 * 4 / 8 / FLOPS, rel=1e-3)
    assert "uncertain" not in str(plan)


def test_a_comparison_of_constants_may_be_traced_in_one_and_worked_out_in_the_other():
    def signed(test):
        return lambda x, w: jnp.where(test(), layer(x, w), -1.0)

    def traced(code):
        return signed(lambda: jax.lax.eq(np.int32(code), np.int32(0)))

    lowering = signed(lambda: np.True_)
    assert "uncertain" not in str(check(library_primitive(lowering, traced(0)).bind, X, W))
    with pytest.warns(PlannerWarning, match="left to XLA"):
        check(library_primitive(lowering, traced(1)).bind, X, W)
