"""Finds the trip counts of `while` loops.

One that counts from one constant to another has an exact count. One that may stop sooner, as with
`(i < n) & not_done`, is counted up to its bound, and any other is taken to make many trips.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from planner import tuning
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.scalars import copies

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "ne": "ne"}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne"}
_SAME_TRUTH = ("broadcast_in_dim", "convert_element_type", "copy", "reduce_and", "reduce_or")
"""Of a test that looks at the counter alone, these keep the truth, even under `vmap`."""
_DEEPEST_TEST = 12
_SAME_INTEGER = ("broadcast_in_dim", "convert_element_type", "copy", "stage")

StatedTrips = tuple[tuple[int, ...], ...]
"""The counts that the user has given. Each row is the path to a loop, and then its count. A path is
the index of each operation whose body holds the loop, outermost first, and its own first scope."""


def count_trips(graph: Graph, *, guess: bool) -> Graph:
    """`graph` with each loop's count. Without `guess`, one that is not exact is one trip."""
    counts = dict[int, dict[str, Any]]()
    for op in loops(graph):
        edges = graph.scopes[op.detail[0]].edges
        (control,) = (edge for edge in edges if graph.edges[edge].kind is EdgeKind.CONTROL)
        trips = _trips(graph, _maker(graph, graph.sunk(control)), negated=False)
        if trips is not None:
            counts[op.detail[0]] = {"trips": trips, "counted": True}
        else:
            bound = _bound(graph, graph.sunk(control), negated=False)
            trips = (tuning.MANY_TRIPS if bound is None else bound) if guess else 1
            counts[op.detail[0]] = {"trips": trips, "counted": False}
    return _with_fields(graph, counts)


def loops(graph: Graph) -> list[Op]:
    """The `while` loops. Each is known by its first scope, which is its test."""
    regions = (op for op in graph.ops if op.kind is OpKind.REGION)
    return [op for op in regions if graph.scopes[op.detail[0]].kind == "while"]


def _with_fields(graph: Graph, counts: Mapping[int, Mapping[str, Any]]) -> Graph:
    """`graph` with these fields in the scopes of some loops."""
    scopes = list(graph.scopes)
    for test, fields in counts.items():
        for number in (test, test + 1):
            scopes[number] = scopes[number]._replace(**fields)
    return replace(graph, scopes=tuple(scopes)) if counts else graph


def with_stated_trips(graph: Graph, rows: StatedTrips) -> Graph:
    """`graph` with the counts of its own loops. A body's go in its operation's `detail`."""
    own, inner = {op.detail[0] for op in loops(graph)}, dict[int, StatedTrips]()
    for first, *rest in rows:
        if len(rest) > 1:
            inner[first] = (*inner.get(first, ()), tuple(rest))
    if inner:
        ops = (
            op._replace(detail=inner[index]) if index in inner and op.primitive else op
            for index, op in enumerate(graph.ops)
        )
        graph = replace(graph, ops=tuple(ops))
    stated = (row for row in rows if len(row) == 2 and row[0] in own)
    return _with_fields(graph, {test: {"trips": n, "stated": True} for test, n in stated})


def _bound(graph: Graph, test: int, *, negated: bool, depth: int = 0) -> int | None:
    """After how many trips the boolean `test`, or its negation, is sure to be false."""
    op = _maker(graph, test)
    if op is None or depth > _DEEPEST_TEST:
        return None
    if op.primitive in (*_SAME_TRUTH, "not"):
        negated ^= op.primitive == "not"
        return _bound(graph, op.operands[0], negated=negated, depth=depth + 1)
    if op.primitive == ("or" if negated else "and"):
        bounds = (_bound(graph, each, negated=negated, depth=depth + 1) for each in op.operands)
        return min((each for each in bounds if each is not None), default=None)
    return _trips(graph, op, negated=negated)


def _trips(graph: Graph, comparison: Op | None, *, negated: bool) -> int | None:
    """For how many trips a comparison holds, if it is of a counter with a constant."""
    if comparison is None:
        return None
    name = _NEGATED.get(comparison.primitive, "") if negated else comparison.primitive
    if name not in _MIRRORED:
        return None
    counter, bound = comparison.operands
    if _constant(graph, bound) is None:
        counter, bound, name = bound, counter, _MIRRORED[name]
    source, last = _maker(graph, counter), _constant(graph, bound)
    if last is None or source is None or graph.edge_kind(source) is not EdgeKind.CARRIED:
        return None
    first, stride = _constant(graph, graph.at_edge(source.edge)), _stride(graph, source.edge)
    if first is None or not stride:
        return None
    distance = last - first + {"le": 1, "ge": -1}.get(name, 0)
    if name == "ne":
        return distance // stride if distance % stride == 0 and distance * stride >= 0 else None
    if (stride > 0) != (name in ("lt", "le")):
        return None
    return max(0, -(-distance // stride))


def _stride(graph: Graph, edge: int) -> int | None:
    """What each trip adds to a carry."""
    op = _maker(graph, graph.sunk(edge))
    if op is None or op.primitive not in ("add", "sub"):
        return None
    for counter, step in (op.operands, op.operands[::-1])[: 2 if op.primitive == "add" else 1]:
        source, size = _maker(graph, counter), _constant(graph, step)
        if source and source.edge == edge and size is not None:
            return size if op.primitive == "add" else -size
    return None


def _origin(graph: Graph, value: int) -> int:
    """An integer before the conversions, broadcasts and edges that leave it as it is."""

    def is_copy(op: Op) -> bool:
        values = op.operands + op.results
        return op.primitive in _SAME_INTEGER and all(_is_integer(graph, v) for v in values)

    return copies(graph, value, is_copy)[0]


def _is_integer(graph: Graph, value: int) -> bool:
    kind = graph.types[value]
    return isinstance(kind.dtype, np.dtype) and kind.dtype.kind in "iu"


def _maker(graph: Graph, value: int) -> Op | None:
    return graph.maker(_origin(graph, value))


def _constant(graph: Graph, value: int) -> int | None:
    value = _origin(graph, value)
    known = value in graph.constants and _is_integer(graph, value) and not graph.types[value].shape
    return int(np.asarray(graph.constants[value])) if known else None
