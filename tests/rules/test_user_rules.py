"""`register_rule`, `shardable`, and primitives that have no rule."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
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
