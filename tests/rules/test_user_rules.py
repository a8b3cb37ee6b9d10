"""`register_rule`, `shardable`, and primitives that have no rule."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import mlir

import planner
from planner.errors import PlannerWarning
from tests.helpers import EAGER, array, assert_same, check, in_turn, is_split, mesh_of

X, W = array(16, 8), array(8, 4)


def new_primitive(fn):
    primitive = Primitive("my_op")
    primitive.def_abstract_eval(
        lambda *avals, **params: jax.make_jaxpr(functools.partial(fn, **params))(*avals).out_avals[
            0
        ]
    )
    mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=False))
    return primitive


def test_an_unknown_primitive_warns_once_with_its_line_and_runs():
    primitive = new_primitive(jnp.matmul)
    line = inspect.currentframe().f_lineno + 2
    with pytest.warns(PlannerWarning, match=f"my_op at .*test_user_rules.py:{line} ") as caught:
        plan = check(lambda x, w: primitive.bind(x, w) + primitive.bind(2 * x, w), X, W)
    assert len(caught) == 1 and "has no rule" in str(plan)


def test_a_registered_rule_is_right_in_every_split():
    primitive = new_primitive(jnp.matmul)
    planner.register_rule(primitive, planner.Rule("... k, k j -> ... j"))
    with in_turn():
        check(
            lambda xs, w: [primitive.bind(x, w + n) for n, x in enumerate(xs)],
            [X] * 4,
            W,
            mesh=mesh_of(4),
        )
    assert is_split(check(primitive.bind, X, W).out_shardings)


def test_a_rule_may_depend_on_the_parameters():
    primitive = new_primitive(lambda x, *, axis: jax.nn.softmax(x, axis))
    planner.register_rule(
        primitive, lambda x, *, axis: planner.Rule("a b -> a b", whole="ab"[axis])
    )
    for axis in (0, 1):
        spec = check(functools.partial(primitive.bind, axis=axis), X).out_shardings.spec
        assert len(spec) == 2 - axis and spec[1 - axis]


def attention_kernel(q, k, v, out):
    out[...] = jax.nn.softmax(q[...] @ k[...].T) @ v[...]


def attention_gradient_kernel(q, k, v, g, *grads):
    weights = jax.nn.softmax(q[...] @ k[...].T)
    into = g[...] @ v[...].T
    scores = weights * (into - (weights * into).sum(-1, keepdims=True))
    for ref, grad in zip(
        grads, (scores @ k[...], scores.T @ q[...], weights.T @ g[...]), strict=True
    ):
        ref[...] = grad


SEEN = []


def per_head(kernel, outputs, *arrays):
    shape = arrays[0].shape
    SEEN.append(shape)
    block = pl.BlockSpec((None, None, *shape[2:]), lambda b, h: (b, h, 0, 0))
    return pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(shape, arrays[0].dtype)] * outputs,
        grid=shape[:2],
        in_specs=[block] * len(arrays),
        out_specs=[block] * outputs,
        interpret=True,
    )(*arrays)


@jax.custom_vjp
def attention(q, k, v):
    return per_head(attention_kernel, 1, q, k, v)[0]


attention.defvjp(
    lambda *qkv: (attention(*qkv), qkv),
    lambda qkv, g: tuple(per_head(attention_gradient_kernel, 3, *qkv, g)),
)
QKV = [array(2, 4, 8, 16, seed=n) for n in range(3)]


def loss_and_gradients(fn):
    return jax.value_and_grad(lambda *qkv: jnp.sum(fn(*qkv) ** 2), (0, 1, 2))


def test_a_shardable_pallas_kernel_and_its_gradient_run_on_blocks():
    marked = planner.shardable(attention, "b h s d, b h s d, b h s d -> b h s d", whole="s d")
    expected = loss_and_gradients(lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v)(*QKV)
    SEEN.clear()
    step = planner.search(loss_and_gradients(marked), mesh_of(2, 4, explicit=True), profile=EAGER)
    assert_same(step(*QKV), expected)
    assert SEEN[-1] == (1, 1, 8, 16)
    assert {each.bytes for each in step.plan(*QKV).verify().compiled.collectives} == {4}
    assert_same(loss_and_gradients(marked)(*QKV), expected)


def test_a_pallas_kernel_without_a_rule_warns_and_runs():
    with pytest.warns(PlannerWarning, match=r"pallas_call at .*test_user_rules.py"):
        check(loss_and_gradients(attention), *QKV)


def test_a_shardable_function_with_shared_weights_sums_indices_keywords_and_vmap():
    def scaled(pair, ids, *, gain):
        return {"y": gain * pair[0] @ pair[1] * ids[:, None]}

    marked = planner.shardable(scaled, "b k, k j, b -> b j")

    def gradients(fn):
        def loss(x, w):
            y = jax.vmap(lambda x: fn((x, w), jnp.arange(16), gain=0.5)["y"])(x)
            return jnp.sum(jnp.sin(y))

        return lambda xs, ws: [jax.grad(loss, (0, 1))(*pair) for pair in zip(xs, ws, strict=True)]

    args = [array(4, 16, 8)] * 5, [W] * 5
    with in_turn():
        result = planner.search(gradients(marked), mesh_of(4), profile=EAGER)(*args)
    assert_same(result, gradients(scaled)(*args), 1e-3)


@pytest.mark.parametrize(
    ("rule", "whole", "message"),
    [
        ("i k, k j", "", "needs one '->'"),
        ("i k, k j -> i j", "q", "`whole` names 'q'"),
        ("i (k), k j -> i j", "", "is not a name"),
        ("i i, k j -> i j", "", "Add it to `whole`"),
        ("i k -> i k", "", "has 1 operands, but matmul has 2"),
        ("ik, kj -> ij", "", "spaces between the names"),
        ("i k, i j -> i j", "", "'i' is 16 in one array of matmul and 8 in operand 1"),
    ],
)
def test_bad_rules(rule, whole, message):
    with pytest.raises(planner.PlannerError, match=message):
        planner.shardable(jnp.matmul, rule, whole=whole)(X, W)


def test_a_function_that_ignores_its_blocks_shapes_or_closes_over_a_tracer():
    stuck = planner.shardable(lambda x: jnp.resize(x, (16, 8)), "a b -> a b")
    with pytest.raises(planner.PlannerError, match="take its shapes from its operands"):
        check(stuck, X)
    with pytest.raises(planner.PlannerError, match="closes over a traced array"):
        check(lambda x, y: planner.shardable(lambda x: x + y, "a b -> a b")(x), X, X)
    with pytest.raises(planner.PlannerError, match=r"use planner.shardable"):
        planner.register_rule(np.sin, planner.Rule("a -> a"))
