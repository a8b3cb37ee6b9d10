"""Rewrites a graph so that part of it runs as a scan over parts of one dimension.

Literals stay as they are, so a mean stays that of the whole batch. Sums over the examples are added
up in float32 or wider.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from planner.graph.edit import Editor, in_scope_order
from planner.graph.ir import DataFlowEdge, EdgeKind, Graph, Op, OpKind, Phase, Scope, Type
from planner.graph.prune import prune
from planner.graph.scalars import copies, known_scalar
from planner.transforms.microbatches import resizing
from planner.transforms.microbatches.marks import Mark, Marks
from planner.transforms.microbatches.region import TERM, Form, PartsLoop

_COUNTER = Type((), np.dtype("int32"), 4)


def looped(graph: Graph, marks: Marks, loop: PartsLoop, count: int) -> Graph:
    """The new scan's scope has `Scope.parts` set."""
    return in_scope_order(prune(_Writer(graph, marks, loop, count).write()))


class _Writer(Editor):
    def __init__(self, graph: Graph, marks: Marks, loop: PartsLoop, count: int) -> None:
        super().__init__(graph)
        self.marks, self.loop, self.count, self.scope = marks, loop, count, len(graph.scopes)
        inside = [graph.ops[index] for index in loop.inside]
        self.made = {value for op in inside for value in op.results}
        self.ready = {value for index in loop.before for value in graph.ops[index].results}
        first = max((op for op in inside if op.eqn), key=lambda op: bool(op.source()))
        eqn = _scan(count).replace(source_info=first.eqn.source_info)
        phase = Phase.PLAIN if all(op.phase is Phase.PLAIN for op in inside) else Phase.FORWARD
        self.region = Op(
            OpKind.REGION, (), (), loop.scope, phase, first.context, eqn, -1, (self.scope,)
        )
        self.sinks, self.sources = list[Op](), list[Op]()
        """Those that lead into the loop."""
        self.counters: dict[int, int] = {}
        """By scope: the number of the part."""
        self.converted: dict[tuple[int, int, Form], int] = {}

    def write(self) -> Graph:
        graph, loop, first_edge = self.graph, self.loop, len(self.edges)
        own = [*loop.before, *loop.inside, *loop.after]
        self.ops += [*graph.ops[: min(own)], *(graph.ops[index] for index in loop.before)]
        numbers = self.trace(lambda: jnp.arange(self.count, dtype=np.int32), [], self.region)
        self.counters[self.scope] = self._enter(EdgeKind.SLICED, numbers, _COUNTER)
        before, self.ops = self.ops, []
        for index in loop.inside:
            self._operation(index)
        body, ends, leaving, joins = self.ops, list[Op](), list[Op](), list[Op]()
        for value in sorted(self.made & {v for n in loop.after for v in graph.ops[n].operands}):
            self._leave(value, before, body, ends, leaving, joins)
        self.ops = [
            *before,
            *self.sinks,
            self.region,
            *self.sources,
            *body,
            *ends,
            *leaving,
            *joins,
        ]
        for op in map(graph.ops.__getitem__, loop.after):
            self.add(op, operands=tuple(map(self.current, op.operands)))
        self.ops += graph.ops[max(own) + 1 :]
        nested = {edge for scope in self.scopes for edge in scope.edges}
        edges = tuple(n for n in range(first_edge, len(self.edges)) if n not in nested)
        self.scopes.append(Scope(loop.scope, "scan", self.count, edges, parts=True))
        return self.finish()

    def _edge(self, kind: EdgeKind, inner: Type) -> int:
        self.edges.append(DataFlowEdge(kind, inner))
        return len(self.edges) - 1

    def _end(self, edge: int, scope: int, value: int, kind: OpKind, at: Op | None = None) -> Op:
        ins, outs, at = (
            (value,) * (kind is OpKind.SINK),
            (value,) * (kind is OpKind.SOURCE),
            at or self.region,
        )
        return Op(kind, ins, outs, scope, at.phase, at.context, edge=edge)

    def _enter(self, kind: EdgeKind, outer: int, inner: Type) -> int:
        edge, value = self._edge(kind, inner), self.value(inner)
        self.sinks.append(self._end(edge, self.loop.scope, outer, OpKind.SINK))
        self.sources.append(self._end(edge, self.scope, value, OpKind.SOURCE))
        return value

    def _traced(self, fn: Callable[..., Any], operands: Sequence[int], at: Op, **fixed: Any) -> int:
        return self.trace(functools.partial(fn, **fixed), operands, at)

    def _read(self, value: int, form: Form, at: Op) -> int:
        """A value in the form that an operation wants."""
        if value in self.made and self.loop.forms.get(value) == form:
            return value
        if (key := (value, at.scope, form)) in self.converted:
            return self.converted[key]
        if form is None:
            is_outside = value not in self.graph.constants
            found = self._enter(EdgeKind.SHARED, value, self.types[value]) if is_outside else value
        else:
            whole = self._read(value, None, at), self.counters[at.scope]
            if isinstance(form, Mark):
                found = self._traced(resizing.take, whole, at, mark=form, count=self.count)
            elif self._is_zero(value):
                found = whole[0]
            else:
                found = self._traced(resizing.once, whole, at)
        return self.converted.setdefault(key, found)

    def _is_zero(self, value: int) -> bool:
        fills = ("broadcast_in_dim", "convert_element_type")
        chain = copies(self.graph, value, lambda op: op.kind is OpKind.PIN or op.primitive in fills)
        return bool(known_scalar(self.graph, chain[0]) == 0)

    def _operation(self, index: int) -> None:
        op, marks = self.graph.ops[index], self.marks.ops.get(index)
        op = op._replace(scope=self.scope) if op.scope == self.loop.scope else op
        if op.scope not in self.counters:  # the first operation of a nested scope
            self.counters[op.scope] = value = self.value(_COUNTER)
            self.add(self._end(self.scopes[op.scope].edges[-1], op.scope, value, OpKind.SOURCE, op))
        if op.kind is OpKind.BARRIER:
            held = (v if v in self.made else self._read(v, None, op) for v in self._known(op))
            self.add(op, operands=tuple(held))
            return
        if op.kind is OpKind.REGION:
            edge = self._edge(EdgeKind.SHARED, _COUNTER)
            self.add(self._end(edge, op.scope, self.counters[op.scope], OpKind.SINK, op))
            for scope in op.detail:
                own = self.scopes[scope]
                self.scopes[scope] = own._replace(parent=op.scope, edges=(*own.edges, edge))
        pairs = zip(op.operands, self.loop.wants[index], strict=True)
        op = op._replace(operands=tuple(self._read(value, form, op) for value, form in pairs))
        for value, mark in zip(op.results, marks.results if marks else (), strict=False):
            self.types[value] = self._shrunk(self.graph.types[value], mark)
        if marks and op.edge >= 0 and not self.graph.is_outer(self.graph.ops[index]):
            inner = self.types[(op.operands + op.results)[0]]
            self.edges[op.edge] = self.edges[op.edge]._replace(type=inner)
        if not (marks and self._counts(op, marks.results)):
            self.add(resizing.on_part(op, marks, self.count) if marks else op)

    def _known(self, barrier: Op) -> list[int]:
        return [value for value in barrier.operands if value in self.made or value in self.ready]

    def _shrunk(self, kind: Type, mark: Mark | None) -> Type:
        return kind._replace(shape=resizing.shrunk(kind.shape, mark, self.count))

    def _counts(self, op: Op, marks: Sequence[Mark | None]) -> bool:
        """Adds what stands for an operation whose elements depend on their places, if it is one."""
        if op.primitive not in ("iota", "random_bits") or (mark := marks[0]) is None:
            return False
        params, kind, part = op.eqn.params, self.types[op.results[0]], self.counters[op.scope]
        if op.primitive == "iota" and params["dimension"] == mark.dim:

            def iota(part: Any) -> Any:
                return resizing.positions(kind.shape, part, mark, self.count).astype(kind.dtype)

            made = self._traced(iota, [part], op)
        elif op.primitive == "random_bits" and mark.dim >= len(self.types[op.operands[0]].shape):
            own = {"shape": params["shape"], "bit_width": params["bit_width"], "count": self.count}
            made = self._traced(resizing.random_bits, [*op.operands, part], op, mark=mark, **own)
        else:
            return False
        last = self.ops.pop()
        assert last.results == (made,)
        self.add(last, results=op.results)
        return True

    def _leave(
        self,
        value: int,
        before: list[Op],
        body: list[Op],
        ends: list[Op],
        leaving: list[Op],
        joins: list[Op],
    ) -> None:
        """Makes the whole value after the loop, adding operations to each of these lists."""
        form, kind, maker = self.loop.forms.get(value), self.types[value], self.graph.maker(value)
        assert maker is not None
        outside, inside = maker._replace(scope=self.loop.scope), maker._replace(scope=self.scope)
        if form is TERM:
            is_narrow = jnp.issubdtype(kind.dtype, jnp.floating) and kind.itemsize < 4
            total = kind.cast(np.dtype("float32")) if is_narrow else kind
            self.ops = before
            zeros = self._traced(lambda: jnp.zeros(total.shape, total.dtype), [], outside)
            so_far, self.ops = self._enter(EdgeKind.CARRIED, zeros, total), body
            edge, outer = len(self.edges) - 1, self.value(total)
            sunk = self._traced(lambda a, b: a + b.astype(a.dtype), [so_far, value], inside)
            whole: Callable[[Any], Any] = lambda x: x.astype(kind.dtype)  # noqa: E731
        else:
            edge, sunk = self._edge(EdgeKind.STACKED, kind), value
            outer = self.value(kind._replace(shape=(self.count, *kind.shape)))
            whole = functools.partial(resizing.join, mark=form) if form else lambda x: x[0]
        ends.append(self._end(edge, self.scope, sunk, OpKind.SINK, maker))
        leaving.append(self._end(edge, self.loop.scope, outer, OpKind.SOURCE, maker))
        self.ops = joins
        self.rename(value, self._traced(whole, [outer], outside))


@functools.cache
def _scan(count: int) -> Any:
    """The equation of a scan of this length, whose body is of no account."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        traced = jax.make_jaxpr(lambda x: jax.lax.scan(lambda c, _: (-c, None), x, length=count)[0])
        return traced(np.int32(0)).eqns[-1]
