"""Which argument a value is a form of, and which dimensions of a program are one and the same."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from planner.analysis.program import Program
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.rules.factors import Dims, OpShardingRule

COMPUTED = -1
"""It comes out of a product, a look-up or a loop."""
FILLED = -2
"""It is made of scalars alone, as masks and zeros are."""
CLOSED_OVER = -3

_REORDERING = ("gather", "reshape", "scatter", "transpose")


def roots(program: Program) -> list[int]:
    """By value: the number of the argument that it is a cast, slice or multiple of, or one of the
    constants above."""
    graph = program.graph
    sizes = [kind.size for kind in graph.types]
    found = [CLOSED_OVER if size > 1 else FILLED for size in sizes]
    edges = {edge: number for number, edge in enumerate(graph.arguments)}
    for op, rule in zip(graph.ops, program.rules, strict=True):
        given = [value for value in op.operands if sizes[value] > 1 and found[value] != FILLED]
        looks_up = len(given) > 1 and op.primitive == "gather"
        if op.kind is OpKind.SOURCE:
            root = _across(graph, op, edges.get(op.edge, COMPUTED))
        elif not given:
            root = FILLED
        elif rule.flops or looks_up or COMPUTED in [found[value] for value in given]:
            root = COMPUTED
        else:
            root = found[max(given, key=sizes.__getitem__)]
        if op.kind is OpKind.SINK:
            edges.setdefault(op.edge, root)
        for value in op.results:
            found[value] = root
    return found


def _across(graph: Graph, source: Op, root: int) -> int:
    edge_kind = graph.edges[source.edge].kind
    changes = edge_kind is EdgeKind.CARRIED and (root == FILLED or graph.is_outer(source))
    return COMPUTED if changes or edge_kind is EdgeKind.CHOSEN else root


class Dimensions:
    """Numbers dimensions so that those which any operation lines up get the same number."""

    def __init__(self, program: Program, roots: list[int]) -> None:
        self._program, self._roots = program, roots
        graph = program.graph
        self._rank = max((len(kind.shape) for kind in graph.types), default=0)
        self._pairs: list[tuple[int, int]] = []
        parts: list[tuple[int, int]] = []
        for index, (op, rule) in enumerate(zip(graph.ops, program.rules, strict=True)):
            if op.primitive != "shard_map":  # whose factors are mesh axes
                parts += self._line_up(index)
                self._resized(op, rule)
        for ends in graph.edge_ops:
            values = [(graph.ops[end].results + graph.ops[end].operands)[0] for end in ends]
            values = [value for value in values if roots[value] != FILLED]
            for other in values[1:]:
                mine, theirs = self._slots(values[0]), self._slots(other)
                self._pairs += zip(reversed(mine), reversed(theirs), strict=False)
        count, pairs = len(graph.types) * self._rank, np.array(self._pairs, int).reshape(-1, 2)
        links = coo_array((np.ones(len(pairs)), pairs.T), (count, count))
        self._same: list[int] = connected_components(links, directed=False)[1].tolist()
        self.parts = [(self._same[part], self._same[whole]) for part, whole in parts]
        """Pairs of a minor dimension and the one that a reshape cuts it out of."""

    def of(self, value: int) -> list[int]:
        return [self._same[slot] for slot in self._slots(value)]

    def _slots(self, value: int) -> range:
        first = value * self._rank
        return range(first, first + len(self._program.graph.types[value].shape))

    def factors(self, index: int) -> dict[int, int]:
        """The dimension that each factor of an operation is, or is a part of."""
        found: dict[int, int] = {}
        for value, dims in self._arrays(index):
            for number, dim in zip(self.of(value), dims, strict=True):
                for factor in dim:
                    found.setdefault(factor, number)
        return found

    def _arrays(self, index: int) -> Iterator[tuple[int, Dims]]:
        op, rule = self._program.graph.ops[index], self._program.rules[index]
        for values, sides in (op.operands, rule.operands), (op.results, rule.results):
            for value, dims in zip(values, sides, strict=False):
                # One array of zeros may serve for many that only happen to have its shape.
                if dims and self._roots[value] != FILLED:
                    yield value, dims

    def _line_up(self, index: int) -> list[tuple[int, int]]:
        majors: dict[int, int] = {}
        minors = []
        for value, dims in self._arrays(index):
            for number, dim in enumerate(dims, value * self._rank):
                if dim:
                    if majors.setdefault(dim[0], number) != number:
                        self._pairs.append((majors[dim[0]], number))
                    minors += [(factor, number) for factor in dim[1:]]
        return [(majors[factor], number) for factor, number in minors if factor in majors]

    def _resized(self, op: Op, rule: OpShardingRule) -> None:
        """A dimension that is sliced, padded or sorted has no factor, but stays what it was."""
        if not op.results or rule.flops or op.primitive.startswith(_REORDERING):
            return
        types = self._program.graph.types
        for result, outs in zip(op.results, rule.results, strict=True):
            for operand, ins in zip(op.operands, rule.operands, strict=False):
                if len(ins) != len(outs) or self._roots[operand] == FILLED or all(ins + outs):
                    continue
                for d, sizes in enumerate(
                    zip(types[operand].shape, types[result].shape, strict=True)
                ):
                    if min(sizes) > 1 and not (ins[d] and outs[d]):
                        self._pairs.append((operand * self._rank + d, result * self._rank + d))
