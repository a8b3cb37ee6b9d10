"""The graph: operations in program order, with loops and branches laid out flat.

Every operation belongs to one scope (the function itself, a loop's body, a branch) and touches
only that scope's values and constants. A value crosses from one scope to another along a data-flow
edge: a sink takes it on one side, and a source gives it on the other. All the sinks and sources of
an edge have one sharding. Operations, values, scopes and edges are all known by their numbers. A
region, which is a loop or a `cond`, is laid out as

    outer sinks, the REGION operation, [inner sources, operations, inner sinks] ..., outer sources
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn


class Type(NamedTuple):
    """A value's global shape and element type."""

    shape: tuple[int, ...]
    dtype: Any
    itemsize: int
    host: bool = False
    """Offloaded to the host's memory."""
    opaque: bool = False
    """A token, a reference or an empty array: nothing to lay out."""
    stage: int | None = None
    """In a pipeline: the dimension along which it has one array for each stage."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def cast(self, dtype: Any) -> "Type":
        return self._replace(dtype=dtype, itemsize=dtype.itemsize)


def spec_axes(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`, or in a collective's `axis_name`."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


class OpKind(Enum):
    """What an operation is. Saved plans hash these names."""

    PRIMITIVE = auto()
    """If it has no rule, `detail` may be its `OwnLowering`, and if it has a body, `StatedTrips`."""
    SOURCE = auto()
    SINK = auto()
    REGION = auto()
    """Runs the scopes in `detail`."""
    PIN = auto()
    """The user's sharding constraint, `detail`."""
    BARRIER = auto()
    """An optimization barrier on its operands. They keep their numbers on the other side.
    `detail` says whether it also waits for those that are not read again, as a checkpoint's
    does not."""
    MOVE = auto()
    """The identity: a place where a value may be resharded, as a partial sum must be."""


class Phase(Enum):
    """Where an operation stands in differentiation. An optimizer's update is `PLAIN`."""

    PLAIN = auto()
    FORWARD = auto()
    RECOMPUTE = auto()
    BACKWARD = auto()


class EdgeKind(Enum):
    """How an edge takes a value across."""

    ARGUMENT = auto()
    RESULT = auto()
    SHARED = auto()
    """Into a region, unchanged."""
    SLICED = auto()
    """Into a scan, one leading slice a trip."""
    CARRIED = auto()
    STACKED = auto()
    """Out of a scan, one leading slice a trip."""
    CHOSEN = auto()
    """Out of whichever branch ran."""
    CONTROL = auto()
    """A branch's index or a loop's predicate."""


class DataFlowEdge(NamedTuple):
    """A way for a value into or out of the function, a loop or a branch."""

    kind: EdgeKind
    type: Type
    """As seen from the inside."""
    by_trip: bool = False
    """A carry whose leading dimension is the loop's trips, and so stays whole."""


class Context(NamedTuple):
    """What the calls that were inlined around an operation say about it."""

    names: Any
    """Their name stack."""
    callers: tuple[JaxprEqn, ...]
    """Their equations, innermost first."""


class Op(NamedTuple):
    """One operation. `eqn` is its jaxpr equation, and `edge` is set for sinks and sources."""

    kind: OpKind
    operands: tuple[int, ...]
    results: tuple[int, ...]
    scope: int
    phase: Phase
    context: Context
    eqn: Any = None
    edge: int = -1
    detail: Any = None

    @property
    def primitive(self) -> str:
        """Its primitive's name, or an empty string if it is of another kind."""
        return self.eqn.primitive.name if self.kind is OpKind.PRIMITIVE else ""

    def located(self) -> Any:
        """The innermost equation around this operation that the user's own code wrote."""
        for eqn in (self.eqn, *self.context.callers):
            if eqn is not None and source_info_util.summarize(eqn.source_info):
                return eqn
        return self.eqn

    def source(self) -> str:
        """The user's `file:line`, or an empty string."""
        eqn = self.located()
        summary = "" if eqn is None else source_info_util.summarize(eqn.source_info)
        return summary.rpartition(" (")[0].rpartition(":")[0]


class Scope(NamedTuple):
    """A block of operations: the function, a loop's body or test, or a branch."""

    parent: int
    """-1 for the function itself."""
    kind: str
    """"function", "scan", "while" or "cond"."""
    trips: int
    """For each run of the parent. A branch has one, or none if all it does is raise an error."""
    edges: tuple[int, ...]
    """Its region's edges."""
    counted: bool = True
    """Whether the program itself fixes how many trips it makes."""
    parts: bool = False
    """Whether the planner made it, to run on microbatches or on chunks of a loss."""
    axis: str = ""
    """For a pipeline's loop of ticks: the mesh axis that its stages lie along."""
    busy: float = 1.0
    """The share of such a loop's work that is of use. The rest is its bubble."""
    stated: bool = False
    """Whether `trips` is the user's figure."""

    @property
    def is_known(self) -> bool:
        return self.counted or self.stated


@dataclass(frozen=True, eq=False)
class Graph:
    """A traced function, with its calls inlined. `graph.edit.Editor` makes changed copies."""

    ops: tuple[Op, ...]
    types: tuple[Type, ...]
    """By value."""
    constants: Mapping[int, Any]
    """Literals and closed-over arrays by value. No operation makes them, and any scope may read."""
    scopes: tuple[Scope, ...]
    edges: tuple[DataFlowEdge, ...]
    arguments: tuple[int, ...]
    """The edge of each argument."""
    results: tuple[int, ...]

    @cached_property
    def producers(self) -> list[int]:
        """The operation that makes each value, or -1."""
        producers = [-1] * len(self.types)
        for index, op in enumerate(self.ops):
            for value in op.results:
                producers[value] = index
        return producers

    @cached_property
    def uses(self) -> list[list[tuple[int, int]]]:
        """Each value's (operation, operand position) pairs, in order. Barriers do not count."""
        uses: list[list[tuple[int, int]]] = [[] for _ in self.types]
        for index, op in enumerate(self.ops):
            if op.kind is not OpKind.BARRIER:
                for position, value in enumerate(op.operands):
                    uses[value].append((index, position))
        return uses

    @cached_property
    def barred(self) -> frozenset[int]:
        """The values that pass through a barrier."""
        return frozenset(v for op in self.ops if op.kind is OpKind.BARRIER for v in op.operands)

    @cached_property
    def edge_ops(self) -> list[list[int]]:
        """Each edge's sinks and sources, in order."""
        ends: list[list[int]] = [[] for _ in self.edges]
        for index, op in enumerate(self.ops):
            if op.edge >= 0:
                ends[op.edge].append(index)
        return ends

    @cached_property
    def runs(self) -> list[int]:
        """How many times a step each scope runs, counting every branch as taken."""
        runs = [1]
        for scope in self.scopes[1:]:
            runs.append(runs[scope.parent] * scope.trips)
        return runs

    @cached_property
    def _owners(self) -> dict[int, int]:
        return {edge: scope.parent for scope in self.scopes for edge in scope.edges}

    def runs_given(self, costs: Sequence[float]) -> list[int]:
        """How many times a step each scope runs, if every `cond` takes its dearest branch.

        `costs` has the cost of one run of each operation. The other branches run zero times.
        """
        totals, trips = [0.0] * len(self.scopes), [0] * len(self.scopes)
        # Backwards, so that a region's scopes are complete by the time it is reached.
        for op, cost in zip(reversed(self.ops), reversed(costs), strict=True):
            totals[op.scope] += cost
            if op.kind is OpKind.REGION:
                taken = op.detail
                if self.scopes[taken[0]].kind == "cond":
                    taken = [max(taken, key=lambda n: (self.scopes[n].trips, totals[n]))]
                for scope in taken:
                    trips[scope] = self.scopes[scope].trips
                    totals[op.scope] += trips[scope] * totals[scope]
        runs = [1]
        for scope, count in zip(self.scopes[1:], trips[1:], strict=True):
            runs.append(runs[scope.parent] * count)
        return runs

    def maker(self, value: int) -> Op | None:
        """The operation that makes a value, or `None` for a constant."""
        return self.ops[index] if (index := self.producers[value]) >= 0 else None

    def edge_kind(self, op: Op) -> EdgeKind | None:
        """The kind of a sink's or a source's edge, or `None` for any other operation."""
        return self.edges[op.edge].kind if op.edge >= 0 else None

    def at_edge(self, edge: int) -> int:
        """The value at an edge's first end: an argument, a result, or what its first sink takes."""
        op = self.ops[self.edge_ops[edge][0]]
        return (op.operands + op.results)[0]

    def sunk(self, edge: int) -> int:
        """The value that a loop's body or test puts into an edge, from the inside."""
        ends = (self.ops[end] for end in self.edge_ops[edge])
        return next(op.operands[0] for op in ends if op.operands and not self.is_outer(op))

    def is_outer(self, op: Op) -> bool:
        """Whether a sink or source stands outside its region."""
        return self._owners.get(op.edge) == op.scope
