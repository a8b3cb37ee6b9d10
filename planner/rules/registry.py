"""Finds the rule for each operation of a graph."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from planner import compat
from planner.errors import PlannerError
from planner.graph.ir import Graph, Op, OpKind, Type
from planner.graph.known import Frame
from planner.rules import (
    accumulate,
    attention,
    collectives,
    convolutions,
    cudnn,
    dots,
    elementwise,
    foreign,
    indexing,
    linalg,
    manual,
    narrow,
    pallas,
    partitioned,
    random,
    reductions,
    resizing,
    sequences,
    shapes,
    shardable,
    sparse,
    windows,
)
from planner.rules.dtypes import can_pad
from planner.rules.factors import WHOLE, Call, Factors, OpShardingRule, Site, Work, replicated
from planner.rules.rule import Rule, instantiate

_OF_ARRAYS = (
    convolutions,
    dots,
    elementwise,
    indexing,
    linalg,
    random,
    reductions,
    resizing,
    sequences,
    shapes,
    sparse,
    windows,
)
_OF_KERNELS = (accumulate, attention, cudnn, manual, partitioned, shardable)
BUILT_IN: dict[str, Callable[[Call], OpShardingRule]] = {
    name: rule for family in _OF_ARRAYS + _OF_KERNELS for name, rule in family.RULES.items()
}
_PRICED = {**collectives.RULES, **pallas.RULES}
"""These have a price, but nothing that a plan could split."""
_STEERED = frozenset({"pallas_call", "ragged_all_to_all", "ragged_dot_general"})
"""Their price depends on their operands' values."""
_MAY_BE_EMPTY = frozenset({"concatenate", "shard_map", *cudnn.RULES, *partitioned.RULES})
"""Their rules hold although an operand is empty."""
_NOTHING = OpShardingRule((), (), (), Work.VIEW)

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
    """The rules of one search. Operations that are alike get the very same `OpShardingRule`.

    With `narrowed`, it has the rules of `narrow.py`, which only a saved plan may need.
    """

    def __init__(self, *, narrowed: bool = False) -> None:
        self._narrowed = narrowed
        self._built_in = BUILT_IN | narrow.RULES if narrowed else BUILT_IN
        self._known: dict[Any, OpShardingRule] = {}
        self._frame = functools.cache(functools.partial(Frame, is_known=self._is_known))
        self._constraint = functools.cache(manual.constraint)
        self._identity = functools.cache(_identity)

    def rule(self, graph: Graph, op: Op) -> OpShardingRule:
        return self._rule(self._frame(graph), op)

    def _is_known(self, primitive: Primitive) -> bool:
        return self._narrowed or has_rule(primitive) or primitive.name in _PRICED

    def _rules_in(self, frame: Frame) -> tuple[OpShardingRule, ...]:
        return tuple(self._rule(frame, op) for op in frame.graph.ops)

    def _rule(self, frame: Frame, op: Op) -> OpShardingRule:
        if op.kind in (OpKind.REGION, OpKind.BARRIER):
            return _NOTHING
        graph = frame.graph
        operands = tuple([graph.types[value] for value in op.operands])
        results = tuple([graph.types[value] for value in op.results])
        if op.kind is OpKind.PIN:
            pads = can_pad(results[0]) and not (self._narrowed or frame.outer)
            return self._constraint(results[0], op.detail, pads)
        if op.kind is not OpKind.PRIMITIVE:
            inner = graph.edges[op.edge].type if op.edge >= 0 else results[0]
            if op.edge >= 0 and graph.edges[op.edge].by_trip:
                inner = inner._replace(shape=inner.shape[1:])
            return self._identity(inner, operands, results)
        call = Call(op.primitive, operands, results, op.eqn.params, Site(frame, op, self._rules_in))
        if _is_steered(op, frame):
            return self._of_primitive(call)
        key = (op.eqn.primitive, operands, results, tuple(op.eqn.params.items()), op.detail)
        try:
            found = self._known.get(key)
        except TypeError:  # a parameter that cannot be hashed
            return self._of_primitive(call)
        return found or self._known.setdefault(key, self._of_primitive(call))

    def _of_primitive(self, call: Call) -> OpShardingRule:
        if (primitive := call.site.op.eqn.primitive) in _registered:
            return _users(_registered[primitive], call)
        if call.name in _PRICED:
            return _PRICED[call.name](call)
        if call.name in UNSPLIT:
            priced = call.name in foreign.RULES and not (self._narrowed or call.site.frame.outer)
            return foreign.callback(call) if priced else replicated(call)
        if call.name not in self._built_in:
            return foreign.unknown(call) if self._narrowed else foreign.propagated(call)
        if call.results and all(each.opaque for each in call.results):
            return replicated(call)
        if call.name not in _MAY_BE_EMPTY and any(t.opaque for t in call.operands + call.results):
            return replicated(call)
        return self._built_in[call.name](call)


def _identity(inner: Type, operands: tuple[Type, ...], results: tuple[Type, ...]) -> OpShardingRule:
    """The rule of a move, a sink or a source. Outside a scan, its stacked dimension stays whole."""
    factors = Factors()
    dims = factors.each(inner.shape, range(len(inner.shape)) if inner.opaque else ())
    sides = ([(WHOLE,) * (len(t.shape) - len(dims)) + dims for t in s] for s in (operands, results))
    return factors.rule(next(sides), next(sides), work=Work.VIEW, linear=(0,) * len(operands))


def _is_steered(op: Op, frame: Frame) -> bool:
    """Whether two operations that look alike may differ in price."""
    if op.primitive == "shard_map":
        return compat.contains(op.eqn.params["jaxpr"], lambda eqn: eqn.primitive.name in _STEERED)
    return op.primitive == "pallas_call" or (op.primitive in _STEERED and bool(frame.sizes))


def _users(rule: Rule | Callable[..., Rule], call: Call) -> OpShardingRule:
    what = f"{call.name} at {call.site.op.source()}"
    if not isinstance(rule, Rule):
        arrays = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in call.operands]
        rule = rule(*arrays, **call.params)
        if not isinstance(rule, Rule):
            raise PlannerError(f"The rule function for {what} must return a planner.Rule.")
    return instantiate(rule, what, call.operands, call.results)
