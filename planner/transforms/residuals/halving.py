"""Cuts a forward scan and its backward scan each in two, so that only some layers keep a value.

The parts take slices of what was scanned, and hand each other their own stacks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from planner.graph.edit import Editor, in_scope_order
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.prune import prune


class Halving(NamedTuple):
    forward: int
    backward: int
    """These are the scans' scopes."""
    trips: int
    """Of the part with the lower indices."""


def can_halve(graph: Graph, halving: Halving) -> bool:
    scopes = [graph.scopes[n] for n in halving[:2] if n < len(graph.scopes)]
    return len(scopes) == 2 and all(
        each.kind == "scan"
        and 0 < halving.trips < each.trips
        and not any(
            graph.edges[edge].type.host or graph.edges[edge].type.dtype is None
            for edge in each.edges
        )
        for each in scopes
    )


def halved(graph: Graph, halving: Halving) -> Graph:
    """The graph itself if it has no such scans, as when a saved plan is for another."""
    if not can_halve(graph, halving):
        return graph
    editor, ends = _Halver(graph, halving.trips), dict[int, int]()
    for scope in halving[:2]:
        own = [index for edge in graph.scopes[scope].edges for index in graph.edge_ops[edge]]
        ends[max(*own, *(n for n, op in enumerate(graph.ops) if op.scope == scope))] = scope
    scan: dict[int, list[Op]] = {scope: [] for scope in halving[:2]}
    roots = {scope: scope for scope in scan}
    for number, each in enumerate(graph.scopes):
        roots.update({number: roots[each.parent]} if each.parent in roots else {})
    edges = {edge: scope for scope in scan for edge in graph.scopes[scope].edges}
    for index, op in editor:
        starts = op.detail[0] if op.kind is OpKind.REGION else None
        root = roots.get(op.scope) or edges.get(op.edge) or (starts if starts in scan else None)
        if root is None:
            editor.add(op)
        else:
            scan[root].append(op)
        if index in ends:
            editor.in_two(ends[index], scan[ends[index]])
    return in_scope_order(prune(editor.finish()))


class _Halver(Editor):
    def __init__(self, graph: Graph, trips: int) -> None:
        super().__init__(graph)
        self.trips = trips
        self.parts: dict[tuple[int, int], int] = {}
        """By a stacked array and a first index: its part from there."""

    def in_two(self, scope: int, ops: Sequence[Op]) -> None:
        """Adds both parts of a scan. `ops` are its operations, with its outer sinks and sources."""
        graph = self.graph
        region = next(op for op in ops if op.kind is OpKind.REGION)
        spans = [(0, self.trips), (self.trips, graph.scopes[scope].trips)]
        made: dict[int, dict[int, int]] = {}
        carried: dict[int, int] = {}
        for start, stop in spans[:: -1 if region.eqn.params["reverse"] else 1]:
            made[start] = carried = self._part(scope, ops, start, stop, carried)
        for op in ops:
            if op.kind is OpKind.SOURCE and op.scope == region.scope:
                whole = carried[op.edge]
                if graph.edge_kind(op) is EdgeKind.STACKED:
                    parts = [made[start][op.edge] for start, _ in spans]
                    whole = self.trace(lambda *each: jax.lax.concatenate(each, 0), parts, op)
                    self.parts.update({(whole, start): made[start][op.edge] for start in made})
                self.rename(op.results[0], whole)

    def _part(
        self, scope: int, ops: Sequence[Op], start: int, stop: int, carried: dict[int, int]
    ) -> dict[int, int]:
        """Adds a copy for some trips, and returns what leaves it by each of the old edges."""
        graph, outside, leaving = self.graph, self.graph.scopes[scope].parent, {}
        values, edges, scopes = dict[int, int](), {-1: -1}, {outside: outside}
        for old in dict.fromkeys(op.edge for op in ops if op.edge >= 0):
            edges[old] = len(self.edges)
            self.edges.append(graph.edges[old])
        for op in ops:
            operands, is_outer = [values.get(v, v) for v in op.operands], op.scope == outside
            kinds = [self.types[value] for value in op.results]
            if is_outer and graph.edge_kind(op) is EdgeKind.SLICED:
                operands = [self._sliced(operands[0], start, stop, op)]
            elif is_outer and graph.edge_kind(op) is EdgeKind.STACKED:
                kinds = [kinds[0]._replace(shape=(stop - start, *kinds[0].shape[1:]))]
            elif is_outer and operands and op.edge in carried:
                operands = [carried[op.edge]]
            if op.kind is OpKind.REGION:
                for old in op.detail:
                    scopes[old], own = len(self.scopes), graph.scopes[old]
                    kept = tuple(edges[edge] for edge in own.edges if edge in edges)
                    trips = stop - start if is_outer else own.trips
                    self.scopes.append(
                        own._replace(parent=scopes[op.scope], trips=trips, edges=kept)
                    )
                op = op._replace(detail=tuple(scopes[old] for old in op.detail))
                if is_outer:
                    op = op._replace(
                        eqn=op.eqn.replace(params={**op.eqn.params, "length": stop - start})
                    )
            results = tuple(map(self.value, kinds))
            if is_outer and results:
                leaving[op.edge] = results[0]
            else:
                values.update(zip(op.results, results, strict=True))
            where = {"scope": scopes[op.scope], "edge": edges[op.edge]}
            self.add(op, operands=tuple(operands), results=results, **where)
        return leaving

    def _sliced(self, whole: int, start: int, stop: int, at: Op) -> int:
        if (whole, start) not in self.parts:
            part = self.trace(lambda x: jax.lax.slice_in_dim(x, start, stop), [whole], at)
            self.parts[whole, start] = part
        return self.parts[whole, start]
