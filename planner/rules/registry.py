"""Finds the rule for each operation of a graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive

from planner.errors import PlannerError
from planner.graph.ir import Graph, Op, Role, Type
from planner.rules import (
    dots,
    elementwise,
    indexing,
    linalg,
    manual,
    random,
    reductions,
    shapes,
    shardable,
    windows,
)
from planner.rules.einsum import WHOLE, Call, Dims, Einsum, Factors, Work, replicated
from planner.rules.rule import Rule, einsum_of

BUILT_IN: dict[str, Callable[[Call], Einsum]] = {
    **dots.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **linalg.RULES,
    **manual.RULES,
    **random.RULES,
    **reductions.RULES,
    **shapes.RULES,
    **shardable.RULES,
    **windows.RULES,
}

_UNSPLIT = {
    "it has no array to split": "after_all create_token platform_index",
    "the host is given, and gives back, whole arrays": (
        "check debug_callback debug_print io_callback pure_callback"
    ),
    "its random numbers depend on the shape that it is asked for": "rng_bit_generator rng_uniform",
    "a mutable reference has one layout that no constraint can set": (
        "addupdate empty_ref free_ref freeze get new_ref swap"
    ),
    "it only runs inside a shard_map, whose body is the user's own": (
        "all_gather all_to_all axis_index pmax pmin ppermute psum psum_invariant ragged_all_to_all"
    ),
    "it is gone once differentiation is over": "custom_lin",
}
UNSPLIT = {name: reason for reason, names in _UNSPLIT.items() for name in names.split()}
"""Primitives that have no rule on purpose, and why. They run replicated, without a warning."""

_registered: dict[Primitive, Rule | Callable[..., Rule]] = {}


def register_rule(primitive: Primitive, rule: Rule | str | Callable[..., Rule]) -> None:
    """Lets later searches split `primitive`, by binding it to blocks under `shard_map`.

    `rule` is a `Rule`, or a function that is given the operands' `ShapeDtypeStruct`s and the
    primitive's parameters as keywords, and returns one. It replaces any earlier rule.
    """
    if not isinstance(primitive, Primitive):
        raise PlannerError(
            f"register_rule takes a jax.extend.core.Primitive, not {type(primitive).__name__}. "
            "For a function, use planner.shardable."
        )
    if isinstance(rule, str):
        rule = Rule(rule)
    if not isinstance(rule, Rule) and not callable(rule):
        raise PlannerError(
            f"The rule for {primitive.name} must be a planner.Rule, or a function that returns "
            f"one, not {type(rule).__name__}."
        )
    _registered[primitive] = rule


def has_rule(primitive: Primitive) -> bool:
    """Whether a primitive can be split, or is known not to be."""
    return primitive in _registered or primitive.name in BUILT_IN or primitive.name in UNSPLIT


class RuleBook:
    """The rules of one search. Operations that are alike get the very same `Einsum`."""

    def __init__(self) -> None:
        self._known: dict[Any, Einsum] = {}

    def rule(self, graph: Graph, op: Op) -> Einsum:
        if op.role in (Role.REGION, Role.BARRIER):
            return _NOTHING
        operands = tuple([graph.types[value] for value in op.operands])
        results = tuple([graph.types[value] for value in op.results])
        if op.role is Role.PIN:
            pin = (results[0], op.detail)
            if pin not in self._known:
                self._known[pin] = manual.constraint(*pin)
            return self._known[pin]
        key: Any
        if op.role is Role.PRIMITIVE:
            key = (op.eqn.primitive, operands, results, tuple(op.eqn.params.items()))
        else:
            inner = graph.ports[op.port].type if op.port >= 0 else results[0]
            if op.port >= 0 and graph.ports[op.port].by_trip:
                inner = inner._replace(shape=inner.shape[1:])
            key = (op.role, operands, results, inner)
        try:
            found = self._known.get(key)
        except TypeError:  # a parameter that cannot be hashed
            return _primitive(op, operands, results)
        if found is None:
            if op.role is Role.PRIMITIVE:
                found = _primitive(op, operands, results)
            else:
                found = _identity(inner, operands, results)
            self._known[key] = found
        return found


_NOTHING = Einsum((), (), (), Work.VIEW)


def _identity(inner: Type, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Einsum:
    """For moves and ports. Outside a scan, a port's array has a whole leading dimension."""
    factors = Factors()
    dims = factors.each(inner.shape, range(len(inner.shape)) if inner.opaque else ())
    sides = ([(WHOLE,) * (len(t.shape) - len(dims)) + dims for t in s] for s in (operands, results))
    return factors.rule(next(sides), next(sides), work=Work.VIEW, linear=(0,) * len(operands))


def _primitive(op: Op, operands: tuple[Type, ...], results: tuple[Type, ...]) -> Einsum:
    primitive = op.eqn.primitive
    call = Call(primitive.name, operands, results, op.eqn.params)
    if primitive in _registered:
        return _users(_registered[primitive], call, op)
    empty = any(each.opaque for each in operands + results)
    if call.name not in BUILT_IN or (empty and call.name not in ("concatenate", "shard_map")):
        return replicated(call)
    rule = BUILT_IN[call.name](call)
    if empty and call.name == "concatenate":
        blank: list[Dims] = [(WHOLE,) * len(each.shape) for each in operands]
        pairs = zip(operands, blank, rule.operands, strict=True)
        rule = replace(rule, operands=tuple(no if t.opaque else dims for t, no, dims in pairs))
    return replicated(call) if results and all(each.opaque for each in results) else rule


def _users(rule: Rule | Callable[..., Rule], call: Call, op: Op) -> Einsum:
    what = f"{call.name} at {op.source()}"
    if not isinstance(rule, Rule):
        arrays = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in call.operands]
        rule = rule(*arrays, **call.params)
        if not isinstance(rule, Rule):
            raise PlannerError(f"The rule function for {what} must return a planner.Rule.")
    return einsum_of(rule, what, call.operands, call.results)
