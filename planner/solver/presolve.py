"""Exact reductions: the smaller model has the same optimum, and its answers map back.

- Choices that are forbidden, have no allowed partner, cannot fit, or are dominated go.
- A node whose choice a neighbour's determines is merged into that neighbour.
- A node with at most two neighbours, whose memory does not vary, is minimised out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.solver.algebra import Algebra
from planner.solver.arrays import Floats, Ints, join, offsets_of, segments
from planner.solver.clock import Clock
from planner.solver.memory import MemoryRows
from planner.solver.model import Model
from planner.solver.problem import Infeasible

_MAX_BRIDGE_WORK = 30_000_000
"""The most additions spent on minimising out one node, so that none holds up the rest."""
_FREE_GROWTH = 256
"""A reduction may always add this many table entries, which cost less than a node does."""
_GARBAGE = 8_000_000
"""Array elements that may pile up before unused arrays are freed, which empties the cache."""

_FORBIDDEN = "The problem is infeasible: every answer takes a forbidden choice."


class _Mapped(NamedTuple):
    """`node`'s choice is `choice[c]`, where `c` is what `source` takes in the smaller model.

    A merged node's source is its neighbour. A node that only lost choices is its own source, and
    `position` maps each of its old choices to a new one that is as good.
    """

    node: int
    source: int
    choice: Ints
    position: Ints | None = None


class _Eliminated(NamedTuple):
    """`node` takes its cheapest choice, given those of the neighbours that `tables` lists."""

    node: int
    costs: Floats
    tables: list[tuple[int, Floats]]


@dataclass(frozen=True, eq=False)
class Reduction:
    """A smaller `model`, whose node `i` was node `nodes[i]` of the original's `num_nodes`."""

    model: Model
    nodes: Ints
    num_nodes: int
    steps: list[_Mapped | _Eliminated]

    def expand(self, choices: Ints) -> Ints:
        """Returns the original's answer of the same cost and memory."""
        spread = np.zeros(self.num_nodes, np.int64)
        spread[self.nodes] = choices
        full = spread.tolist()
        for step in reversed(self.steps):
            if isinstance(step, _Mapped):
                full[step.node] = step.choice[full[step.source]]
            else:
                costs = step.costs
                for other, table in step.tables:
                    costs = costs + table[:, full[other]]
                full[step.node] = int(costs.argmin())
        return np.array(full, np.int64)

    def project(self, choices: Ints) -> Ints:
        """Maps a valid answer of the original to one of `model` that is at least as good."""
        full = choices.tolist()
        for step in self.steps:
            if isinstance(step, _Mapped) and step.position is not None:
                full[step.node] = step.position[full[step.node]]
        return np.array(full, np.int64)[self.nodes]

    def slots(self, offsets: Ints) -> Ints:
        """Returns the original's slot for each slot of `model`, given the original's offsets."""
        slots = {node: np.arange(offsets[node], offsets[node + 1]) for node in self.nodes.tolist()}
        for step in self.steps:
            if isinstance(step, _Mapped) and step.node in slots:
                slots[step.node] = slots[step.node][step.choice]
        return join(list(slots.values()), np.int64)


def presolve(model: Model, clock: Clock, *, dominance: bool = True) -> Reduction:
    """Reduces until nothing changes or time is up. Raises `Infeasible` if that becomes plain.

    Without `dominance` it keeps dominated choices, which take longest to find.
    """
    graph = _Presolver(model, dominance)
    while True:
        while graph.dirty and clock.left > 0:
            batch, graph.dirty = sorted(graph.dirty), set()
            for node in batch:
                if node in graph.costs and clock.left > 0:
                    graph.dirty.discard(node)
                    graph.visit(node)
            graph.collect_garbage()
        reduction = graph.reduction()
        if clock.left > 0:
            graph.use_memory(reduction)
        if not graph.dirty or clock.left <= 0:
            clock.work += 50 * model.num_nodes + 25 * len(graph.arrays)
            return reduction


class _Presolver:
    """A model being reduced. Its arrays are numbers in an `Algebra`. `dirty` nodes need a visit."""

    def __init__(self, model: Model, dominance: bool) -> None:
        self.dominance = dominance
        self.algebra = algebra = Algebra()
        self.arrays = algebra.arrays
        self.num_nodes = model.num_nodes
        self.constant = model.constant
        self.steps: list[_Mapped | _Eliminated] = []
        self.collected = 0
        self.dirty = set(range(model.num_nodes))
        self.costs = dict(enumerate(map(algebra.add, segments(model.costs, model.offsets))))
        # `edges[i][j]` has a row for each choice of `i`.
        self.edges: list[dict[int, int]] = [{} for _ in range(model.num_nodes)]
        tables = [algebra.add(table) for table in model.tables]
        ends = zip(model.first.tolist(), model.second.tolist(), model.table.tolist(), strict=True)
        for first, second, table in ends:
            self.connect(first, second, tables[table])
        self.set_memory(model.memory.simplified(), np.arange(model.num_nodes))

    def set_memory(self, memory: MemoryRows, nodes: Ints) -> None:
        self.room = memory.room
        self.usages: list[dict[tuple[int, int], int]] = [{} for _ in range(self.num_nodes)]
        spans = zip(memory.start.tolist(), memory.end.tolist(), strict=True)
        sizes = map(self.algebra.add, segments(memory.sizes, memory.offsets))
        for usage in zip(nodes[memory.node].tolist(), spans, sizes, strict=True):
            self.hold(*usage)

    def use_memory(self, reduction: Reduction) -> None:
        """Forbids choices too large for the room, and frees nodes whose memory is now harmless."""
        model, nodes = reduction.model, reduction.nodes
        for node, too_large in model.memory.oversized(model.offsets):
            self.charge(int(nodes[node]), self.algebra.add(np.where(too_large, np.inf, 0.0)))
            self.dirty.add(int(nodes[node]))
        freed = [
            node
            for node in np.delete(nodes, model.memory.node).tolist()
            if any(map(self.algebra.varies, self.usages[node].values()))
        ]
        if freed:
            self.set_memory(model.memory, nodes)
            self.dirty.update(freed)

    def size(self, node: int) -> int:
        return len(self.arrays[self.costs[node]])

    def connect(self, first: int, second: int, table: int) -> None:
        if second in self.edges[first]:
            table = self.algebra.plus(self.edges[first][second], table)
        self.edges[first][second] = table
        self.edges[second][first] = self.algebra.transpose(table)
        self.dirty.update((first, second))

    def disconnect(self, first: int, second: int) -> int:
        self.dirty.update((first, second))
        del self.edges[second][first]
        return self.edges[first].pop(second)

    def charge(self, node: int, costs: int) -> None:
        self.costs[node] = self.algebra.plus(self.costs[node], costs)

    def hold(self, node: int, span: tuple[int, int], sizes: int) -> None:
        usages = self.usages[node]
        usages[span] = self.algebra.plus(usages[span], sizes) if span in usages else sizes

    def visit(self, node: int) -> None:
        """Tries each reduction on a node: minimising it out, dropping edges, merging, narrowing."""
        if self.eliminate(node):
            return
        for other in list(self.edges[node]):
            table = self.edges[node].get(other)
            if table is None:
                continue
            if (costs := self.algebra.row_costs(table)) is not None:
                self.disconnect(node, other)
                self.charge(node, costs)
            elif (function := self.algebra.as_function(table)) and self.worth_merging(other, node):
                self.merge(other, node, *function)
        self.narrow(node)

    def narrow(self, node: int) -> None:
        """Drops the node's forbidden and dominated choices."""
        algebra, edges, usages = self.algebra, self.edges[node], self.usages[node]
        costs, tables = self.costs[node], tuple(sorted(edges.values()))
        if self.dominance:
            found = algebra.survivors(costs, tables, tuple(sorted(set(usages.values()))))
        else:
            found = algebra.allowed(costs, tables)
        if found is None:
            return
        kept, position = found
        if not len(self.arrays[kept]):
            raise Infeasible(_FORBIDDEN)
        self.steps.append(_Mapped(node, node, self.arrays[kept], self.arrays[position]))
        self.costs[node] = algebra.rows(self.costs[node], kept)
        for other, table in edges.items():
            edges[other] = algebra.rows(table, kept)
            self.edges[other][node] = algebra.transpose(edges[other])
        for span, sizes in usages.items():
            usages[span] = algebra.rows(sizes, kept)
        self.dirty.add(node)
        self.dirty.update(edges)

    def worth_merging(self, node: int, into: int) -> bool:
        """Says whether tables stay small. Of two equal nodes, the one with more edges stays."""
        extra = self.size(into) - self.size(node)
        if extra == 0 and len(self.edges[node]) > len(self.edges[into]):
            mutual = self.algebra.as_function(self.edges[node][into]) is not None
            if mutual:
                self.dirty.add(node)
            return not mutual
        if extra <= self.size(node):
            return True
        columns = sum(self.size(o) for o in self.edges[node] if o not in self.edges[into])
        return extra * (columns - self.size(into)) <= _FREE_GROWTH

    def merge(self, node: int, into: int, choice: int, costs: int) -> None:
        """Folds `node` into `into`, whose choice `c` forces `choice[c]` and pays `costs[c]`."""
        rows = self.algebra.rows
        self.steps.append(_Mapped(node, into, self.arrays[choice]))
        self.disconnect(node, into)
        self.charge(into, costs)
        self.charge(into, rows(self.costs.pop(node), choice))
        for other in list(self.edges[node]):
            self.connect(into, other, rows(self.disconnect(node, other), choice))
        for span, sizes in self.usages[node].items():
            self.hold(into, span, rows(sizes, choice))
        self.usages[node] = {}

    def eliminate(self, node: int) -> bool:
        """Minimises a node out, if that is exact and cheap, and says whether it did."""
        algebra, edges, size = self.algebra, self.edges[node], self.size(node)
        if size > 1 and (len(edges) > 2 or any(map(algebra.varies, self.usages[node].values()))):
            return False
        bridged = size > 1 and len(edges) == 2
        if bridged:
            left, right = edges
            area = self.size(left) * self.size(right)
            growth = area - 2 * size * (self.size(left) + self.size(right))
            if area * size > _MAX_BRIDGE_WORK or (
                growth > _FREE_GROWTH and right not in self.edges[left]
            ):
                return False
        costs = self.costs.pop(node)
        tables = [(other, self.disconnect(node, other)) for other in list(edges)]
        if size > 1:
            arrays = [(other, self.arrays[table]) for other, table in tables]
            self.steps.append(_Eliminated(node, self.arrays[costs], arrays))
        if bridged:
            self.connect(left, right, algebra.bridge(costs, tables[0][1], tables[1][1]))
        elif size > 1 and tables:
            self.charge(tables[0][0], algebra.message(costs, tables[0][1]))
        else:
            self.constant += float(self.arrays[costs].min())
            for other, table in tables:
                self.charge(other, algebra.message(algebra.add(np.zeros(1)), table))
        return True

    def collect_garbage(self) -> None:
        if self.algebra.elements > 2 * self.collected + _GARBAGE:
            live = [*self.costs.values()]
            for edges, usages in zip(self.edges, self.usages, strict=True):
                live += [*edges.values(), *usages.values()]
            self.algebra.keep_only(set(live))
            self.collected = self.algebra.elements

    def reduction(self) -> Reduction:
        """Flattens what is left into a `Model`."""
        if self.constant == np.inf:
            raise Infeasible(_FORBIDDEN)
        index = {node: i for i, node in enumerate(self.costs)}
        costs = [self.arrays[number] for number in self.costs.values()]
        tables: dict[int, int] = {}
        edges = [
            (index[node], index[other], tables.setdefault(table, len(tables)))
            for node in index
            for other, table in self.edges[node].items()
            if node < other
        ]
        first, second, table = np.array(edges, np.int64).reshape(-1, 3).T.copy()
        model = Model(
            offsets_of([len(vector) for vector in costs]),
            join(costs, np.float64),
            first,
            second,
            table,
            [np.ascontiguousarray(self.arrays[number]) for number in tables],
            self.memory(index),
            self.constant,
        )
        return Reduction(model, np.array(list(index), np.int64), self.num_nodes, self.steps)

    def memory(self, index: dict[int, int]) -> MemoryRows:
        """Flattens the usages, with the nodes renumbered by `index`."""
        # The usages of eliminated nodes do not vary, so `simplified` moves them into the room.
        spans, sizes = [], []
        for node, usages in enumerate(self.usages):
            for span, number in usages.items():
                spans.append((index.get(node, -1), *span))
                sizes.append(self.arrays[number])
        memory = MemoryRows.of(spans, sizes, self.room).simplified()
        if (memory.room < 0).any():
            raise Infeasible(
                "The problem is infeasible: even the smallest choices need "
                f"{-int(memory.room.min())} bytes more than the limit."
            )
        return memory
