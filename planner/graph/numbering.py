"""Gives one number to all the values of a graph that are known to hold the same elements.

A value in a scan's body stands for what it holds at a given index of the scanned arrays. So the
slice that a backward scan takes of a stacked residual has the number of the value that was stacked.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from planner import compat
from planner.graph.digest import shape_and_dtype
from planner.graph.ir import EdgeKind, Graph, Op, OpKind

_UNREPEATABLE = ("dce_sink", "inspect_sharding", "pure_callback", "rng_uniform")
_LAYOUTS = ("out_sharding", "sharding")


def is_repeatable(graph: Graph, op: Op) -> bool:
    """Whether running an operation again gives the same arrays, and does nothing else."""
    kinds = (graph.types[value] for value in op.operands + op.results)
    if op.kind not in (OpKind.PIN, OpKind.PRIMITIVE) or any(
        t.dtype is None or t.host for t in kinds
    ):
        return False
    return op.kind is OpKind.PIN or not (op.eqn.effects or mentions(op.eqn, _UNREPEATABLE))


def mentions(eqn: JaxprEqn, names: Sequence[str]) -> bool:
    """Whether it is one of these primitives, or has one in a body."""
    bodies = filter(compat.is_jaxpr, eqn.params.values())
    return eqn.primitive.name in names or any(
        compat.contains(body, lambda inner: inner.primitive.name in names) for body in bodies
    )


def value_numbers(graph: Graph) -> list[int]:
    """By value. Equal numbers are reliable. Unequal ones only mean that nothing is known."""
    table, numbers = _NumberTable(), [-1] * len(graph.types)
    for value, content in graph.constants.items():
        numbers[value] = table.constant(content, graph.types[value].dtype)
    stacked: dict[tuple[int, int], int] = {}
    """By the scope around a scan, and the number of one of its stacks: what that is a stack of."""
    offloaded: dict[int, int] = {}
    for op in graph.ops:
        given, kind = [numbers[value] for value in op.operands], graph.edge_kind(op)
        found = None
        if op.kind is OpKind.SOURCE and kind is EdgeKind.SHARED:
            found = [numbers[graph.at_edge(op.edge)]]
        elif op.kind is OpKind.SOURCE and kind is EdgeKind.SLICED:
            whole = graph.scopes[op.scope].parent, numbers[graph.at_edge(op.edge)]
            found = [stacked[whole] if whole in stacked else table.number("slice", whole)]
        elif op.kind is OpKind.SOURCE and kind is EdgeKind.STACKED:
            found = [table.number("own", op.results[0])]
            stacked[op.scope, found[0]] = numbers[graph.at_edge(op.edge)]
        elif op.primitive == "device_put" and len(given) == 1 and given[0] in offloaded:
            found = None if graph.types[op.results[0]].host else [offloaded[given[0]]]
        elif op.results and is_repeatable(graph, op):
            is_pin = op.kind is OpKind.PIN
            found = [table.number(op.detail, *given)] if is_pin else table.results(op.eqn, given)
        for position, value in enumerate(op.results):
            numbers[value] = found[position] if found else table.number("own", value)
        if op.primitive == "device_put":
            sides = [graph.types[each[0]].host for each in (op.operands, op.results)]
            offloaded.update({numbers[op.results[0]]: given[0]} if sides == [False, True] else {})
    return numbers


class _NumberTable:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._blocks: dict[Hashable, int] = {}
        self._bodies: dict[int, tuple[int, Any]] = {}
        """By identity, with the object itself, which must outlive its entry."""

    def number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def constant(self, content: Any, dtype: Any) -> int:
        if isinstance(content, jax.Array) or dtype is None or np.ndim(content):
            return self.number("object", id(content))
        return self.number("scalar", dtype, np.asarray(content, dtype).tobytes())

    def results(self, eqn: JaxprEqn, operands: Sequence[int]) -> list[int]:
        """A `shard_map`'s have numbers one by one: a checkpoint's copy of it gives more of them."""
        name, params = eqn.primitive.name, eqn.params
        if name == "shard_map":
            mesh = params["mesh"].shape_tuple, compat.manual_axes(eqn)
            blocks = zip(operands, params["in_specs"], strict=True)
            made = self._run(params["jaxpr"], [self._block(mesh, *each) for each in blocks])
            return [
                self._whole(mesh, *each) for each in zip(made, params["out_specs"], strict=True)
            ]
        own = [(k, self._parameter(v)) for k, v in sorted(params.items()) if k not in _LAYOUTS]
        settings = self._parameter(eqn.ctx) if name.startswith("random_") else None
        call = self.number(eqn.primitive, *operands, *own, settings)
        return [self.number(call, n, shape_and_dtype(var)) for n, var in enumerate(eqn.outvars)]

    def _whole(self, mesh: Hashable, block: int, spec: Any) -> int:
        """Differentiation cuts a `shard_map` in two, and hands blocks on from one to the other."""
        whole = self.number(mesh, block, spec)
        self._blocks[mesh, whole, spec] = block
        return whole

    def _block(self, mesh: Hashable, whole: int, spec: Any) -> int:
        return self._blocks.get((mesh, whole, spec), self.number("block", whole, spec))

    def _run(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr, consts = compat.opened(closed)
        env = {var: self.number("object", id(var)) for var in jaxpr.constvars}
        for var, content in zip(jaxpr.constvars, consts, strict=False):
            env[var] = self.constant(content, shape_and_dtype(var)[1])
        env.update(zip(jaxpr.invars, arguments, strict=True))

        def read(var: Any) -> int:
            is_literal = isinstance(var, Literal)
            return self.constant(var.val, shape_and_dtype(var)[1]) if is_literal else env[var]

        for eqn in jaxpr.eqns:
            operands = [read(var) for var in eqn.invars]
            if eqn.primitive.name in ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit"):
                made = self._run(compat.callee(eqn), operands)
            elif any(not isinstance(var.aval, jax.core.ShapedArray) for var in eqn.invars):
                made = [self.number("object", id(var), *arguments) for var in eqn.outvars]
            else:
                made = self.results(eqn, operands)
            env.update(zip(eqn.outvars, made, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _parameter(self, value: Any) -> Hashable:
        if isinstance(value, tuple | list):
            return tuple(map(self._parameter, value))
        if compat.is_jaxpr(value) and not compat.opened(value)[0].effects:
            if id(value) not in self._bodies:
                kinds = map(shape_and_dtype, compat.opened(value)[0].invars)
                arguments = [self.number("argument", *each) for each in enumerate(kinds)]
                self._bodies[id(value)] = self.number(*self._run(value, arguments)), value
            return "body", self._bodies[id(value)][0]
        if isinstance(value, float):
            return repr(value)
        try:
            hash(value)
        except TypeError:
            return "object", id(value)
        return value
