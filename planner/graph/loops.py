"""Builds a new scan in a graph that is being edited."""

from collections.abc import Sequence
from typing import Any

from planner.graph.edit import Editor
from planner.graph.ir import DataFlowEdge, EdgeKind, Op, OpKind, Scope, Type


class NewScan:
    """Collects a scan's edges. `at` is an operation where it stands, and `eqn` any scan's equation.

    It is a new scope, unless it takes the number of an old one that it replaces.
    """

    def __init__(
        self, editor: Editor, at: Op, eqn: Any, trips: int, scope: int | None = None
    ) -> None:
        self.editor, self.trips = editor, trips
        self.scope = len(editor.scopes) if scope is None else scope
        editor.scopes[self.scope : self.scope + 1] = [Scope(at.scope, "scan", trips, ())]
        eqn = eqn.replace(params={**eqn.params, "length": trips})
        self.outside = Op(OpKind.REGION, (), (), *at[3:6], eqn, detail=(self.scope,))
        self.inside = self.outside._replace(scope=self.scope)
        """These two are for `Editor.trace`."""
        self._entering, self._sources = list[Op](), list[Op]()
        self._sinks, self._leaving = list[Op](), list[Op]()
        self._edges: dict[int, int] = {}
        """By the value that the body is given."""
        self._shared: dict[int, int] = {}

    def share(self, value: int) -> int:
        """What the body gets of a value that is the same on every trip."""
        if value not in self._shared:
            self._shared[value] = self._enter(EdgeKind.SHARED, value, self.editor.types[value])
        return self._shared[value]

    def slice(self, stack: int) -> int:
        """What the body gets of a stack."""
        kind = self.editor.types[stack]
        stage = None if kind.stage is None else kind.stage - 1
        return self._enter(EdgeKind.SLICED, stack, kind._replace(shape=kind.shape[1:], stage=stage))

    def carry(self, first: int, *, by_trip: bool = False) -> int:
        """What the body gets of a carry. It must `hand_on` the next."""
        return self._enter(EdgeKind.CARRIED, first, self.editor.types[first], by_trip)

    def hand_on(self, old: int, new: int, at: Op | None = None) -> int:
        """Gives a carry its next value. Returns its last, after the scan."""
        return self._leave(self._edges[old], new, self.editor.types[old], at)

    def stack(self, value: int, at: Op | None = None) -> int:
        """The stack of one of the body's values, after the scan."""
        kind = self.editor.types[value]
        return self._leave(self._edge(EdgeKind.STACKED, kind), value, stacked(kind, self.trips), at)

    def around(self, body: Sequence[Op]) -> list[Op]:
        """All its operations."""
        inside = [*self._sources, *body, *self._sinks]
        return [*self._entering, self.outside, *inside, *self._leaving]

    def describe(self, **fields: Any) -> None:
        """Sets fields of its `Scope`."""
        self.editor.scopes[self.scope] = self.editor.scopes[self.scope]._replace(**fields)

    def _edge(self, kind: EdgeKind, inner: Type, by_trip: bool = False) -> int:
        self.editor.edges.append(DataFlowEdge(kind, inner, by_trip))
        edge = len(self.editor.edges) - 1
        self.describe(edges=(*self.editor.scopes[self.scope].edges, edge))
        return edge

    def _enter(self, kind: EdgeKind, outer: int, inner: Type, by_trip: bool = False) -> int:
        value = self.editor.value(inner)
        self._edges[value] = edge = self._edge(kind, inner, by_trip)
        self._entering.append(end_of(edge, OpKind.SINK, outer, self.outside))
        self._sources.append(end_of(edge, OpKind.SOURCE, value, self.inside))
        return value

    def _leave(self, edge: int, inner: int, outer: Type, at: Op | None) -> int:
        value, at = self.editor.value(outer), at or self.outside
        self._sinks.append(end_of(edge, OpKind.SINK, inner, at._replace(scope=self.scope)))
        self._leaving.append(
            end_of(edge, OpKind.SOURCE, value, at._replace(scope=self.outside.scope))
        )
        return value


def stacked(kind: Type, count: int) -> Type:
    """The type of `count` such arrays, along a new leading dimension."""
    stage = None if kind.stage is None else kind.stage + 1
    return kind._replace(shape=(count, *kind.shape), stage=stage)


def end_of(edge: int, kind: OpKind, value: int, at: Op) -> Op:
    """A sink or a source, with the scope, the phase and the context of `at`."""
    ins, outs = ((value,), ()) if kind is OpKind.SINK else ((), (value,))
    return Op(kind, ins, outs, at.scope, at.phase, at.context, edge=edge)
