"""`shardable`: a rule for a whole function that XLA cannot split, such as a Pallas kernel."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from planner import compat
from planner.errors import PlannerError
from planner.graph.build import type_of
from planner.rules.bodies import LOOP, doubts, opened
from planner.rules.factors import Call, OpShardingRule
from planner.rules.rule import Rule, instantiate, transposed

Flat = Callable[..., Sequence[Any]]

source_info_util.register_exclusion(__file__)  # an operation's line is its caller's

# It holds the Python function rather than a jaxpr, so that it is traced again at local shapes.
_shardable_p = Primitive("shardable")
_shardable_p.multiple_results = True


def shardable(
    fn: Callable[..., Any],
    rule: str,
    *,
    whole: str = "",
    flops: Callable[..., float] | None = None,
) -> Callable[..., Any]:
    """`fn`, marked so that a plan may run it on blocks of its arguments, under `shard_map`.

    `rule`, `whole` and `flops` are as in `Rule`, with one term for each array in the positional
    arguments and in the result. Without `flops`, it is priced by the code in it. Keyword arguments
    are passed through as static values. `fn` must take its shapes from its arguments, and must not
    close over traced arrays.

    The result can be differentiated in reverse mode if `fn` can, and works outside a plan too.
    Its backward pass saves only the arguments, and runs `fn`'s own forward pass again.
    """
    if not callable(fn):
        raise PlannerError(f"shardable takes a function first, not {type(fn).__name__}.")
    parsed = Rule(rule, whole, flops)
    name = getattr(fn, "__name__", "the shardable function")

    @functools.wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(kwargs)):
            raise PlannerError(
                f"A keyword argument of {name} is a traced array. Pass arrays by position, and "
                "give each a term in the rule."
            )

        def structured(*arrays: Any) -> Any:
            return fn(*jax.tree.unflatten(tree, arrays), **kwargs)

        traced, shapes = jax.make_jaxpr(structured, return_shape=True)(*leaves)
        if any(isinstance(const, jax.core.Tracer) for const in traced.consts):
            raise PlannerError(
                f"{name} closes over a traced array, which cannot be split along with it. Pass "
                "the array as an argument, and give it a term in the rule."
            )
        sides = ([type_of(aval) for aval in side] for side in (traced.in_avals, traced.out_avals))
        instantiate(parsed, name, next(sides), next(sides))  # a wrong rule fails at the call
        call = _differentiable(lambda *arrays: jax.tree.leaves(structured(*arrays)), parsed, name)
        return jax.tree.unflatten(jax.tree.structure(shapes), call(*leaves))

    return marked


def _inexact(arrays: Sequence[Any]) -> list[int]:
    return [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.inexact)]


def _differentiable(fn: Flat, rule: Rule, name: str) -> Flat:
    """`fn` as the primitive, with a gradient that is the primitive too, so that both are split."""

    def apply(*arrays: Any) -> list[Any]:
        return _shardable_p.bind(*arrays, fn=fn, rule=rule, what=name, batch=0)

    def backward(arrays: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        inputs, outputs, count = _inexact(arrays), _inexact(cotangents), len(arrays)

        def pull_back(*blocks: Any) -> Sequence[Any]:
            def varied(*values: Any) -> list[Any]:
                given = dict(zip(inputs, values, strict=True))
                results = fn(*(given.get(i, block) for i, block in enumerate(blocks[:count])))
                return [results[i] for i in outputs]

            return jax.vjp(varied, *(blocks[i] for i in inputs))[1](list(blocks[count:]))

        call = _differentiable(pull_back, transposed(rule, inputs, outputs), f"{name}'s gradient")
        found = dict(zip(inputs, call(*arrays, *(cotangents[i] for i in outputs)), strict=True))
        return tuple(found.get(i) for i in range(count))

    call = jax.custom_vjp(apply)
    call.defvjp(lambda *arrays: (call(*arrays), arrays), backward)
    return call


def _run(*arrays: Any, fn: Flat, **_: Any) -> Sequence[Any]:
    return list(fn(*arrays))


def _shapes(*avals: Any, fn: Flat, **_: Any) -> Sequence[Any]:
    return jax.make_jaxpr(fn)(*avals).out_avals


def _batched(
    arrays: Sequence[Any], axes: Sequence[int | None], *, fn: Flat, batch: int, **params: Any
) -> tuple[Sequence[Any], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    leading = [
        jnp.broadcast_to(array, (size, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    results = _shardable_p.bind(*leading, fn=jax.vmap(fn), batch=batch + 1, **params)
    return results, [0] * len(results)


_shardable_p.def_impl(_run)
_shardable_p.def_abstract_eval(_shapes)
mlir.register_lowering(_shardable_p, mlir.lower_fun(_run, multiple_results=True))
batching.primitive_batchers[_shardable_p] = _batched


def _rule(call: Call) -> OpShardingRule:
    params, eqn = call.params, call.site.op.eqn
    rule = instantiate(params["rule"], params["what"], call.operands, call.results, params["batch"])
    avals = [var.aval for var in eqn.invars]
    with eqn.ctx.manager:
        jaxpr = compat.low_level(jax.make_jaxpr(params["fn"])(*avals), avals)
    if params["rule"].flops:
        return opened(rule, call, jaxpr)
    priced = opened(replace(rule, kernel=None, doubt=""), call, jaxpr)
    assert priced.body is not None
    if all(name == LOOP for name, _, _ in doubts(priced.body.graph, priced.body.rules)):
        return priced
    if priced.flops < rule.flops:
        priced = replace(rule, body=priced.body)
    return replace(
        priced, doubt="holds code that has no price, so its own is a guess. Give it `flops`"
    )


RULES = {"shardable": _rule}
