"""The quickest way from one layout of a value to another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from planner.graph.ir import Type
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE
from planner.layouts.layout import Axes, Layout, Sizes
from planner.layouts.prices import Prices
from planner.layouts.steps import LOCAL, Move, step_graph

_STEP_TOLL = 1e-9
"""Every step costs this share of the time to read the value, so that ties go to fewer steps."""


class Step(NamedTuple):
    """One collective, or a local change, after which the value has `layout`."""

    kind: str
    axes: Axes
    layout: Layout
    nbytes: int
    seconds: float
    summed: bool = False
    """A gather that the compiler does by an all-reduce."""

    @property
    def collective(self) -> str:
        return ALL_REDUCE if self.summed else self.kind


class Column:
    """A value's layout under each choice of some node. Compared by identity, to key caches."""

    __slots__ = ("blocks", "layouts", "partial")

    def __init__(self, layouts: Sequence[Layout], sizes: Sizes) -> None:
        self.layouts = tuple(layouts)
        self.blocks = np.array([layout.blocks(sizes) for layout in layouts], np.int64)
        self.partial = any(layout.partial for layout in layouts)


class _Map:
    """The layouts that divide one shape, with the price of each step between them."""

    def __init__(self, router: "Router", kind: Type, partial: bool, combined: bool) -> None:
        self.sizes = sizes = router.sizes
        self.kind, self.prices, self.combined = kind, router.prices, combined
        self.kept = tuple(
            d for d, size in enumerate(kind.shape) if any(size % n == 0 for n in sizes.values())
        )
        self.graph = graph = step_graph(tuple(sizes.items()), len(self.kept), partial)
        shape = np.array([kind.shape[d] for d in self.kept], np.int64)
        divides = (shape % graph.cuts == 0).all(axis=1)
        self.numbers = np.flatnonzero(divides)
        self.rank_of = np.cumsum(divides) - 1
        usable = np.flatnonzero(divides[graph.starts] & divides[graph.ends])
        seconds = np.zeros(len(graph.moves))
        for number in np.unique(graph.move_of[usable]).tolist():
            seconds[number] = self.priced(graph.moves[number])[1]
        usable = usable[np.isfinite(seconds[graph.move_of[usable]])]
        self.move_of = graph.move_of[usable]
        toll = _STEP_TOLL * kind.nbytes / router.prices.model.topology.profile.memory_bandwidth
        count = len(self.numbers)
        starts, ends = self.rank_of[graph.starts[usable]], self.rank_of[graph.ends[usable]]
        offsets = np.searchsorted(starts, np.arange(count + 1)).astype(np.int32)
        self.ends, self.offsets = ends.astype(np.int32), offsets
        weights = seconds[self.move_of] + max(toll, 1e-30)
        self.matrix = csr_array((weights, self.ends.copy(), offsets.copy()), (count, count))
        hides = np.array([move.kind in self.prices.overlapped for move in graph.moves], bool)
        self.unhidden = np.where(hides, 0.0, seconds)[self.move_of]
        self.rows: dict[int, NDArray[np.float64]] = {}
        self.trees: dict[int, NDArray[np.int32]] = {}

    def priced(self, move: Move) -> tuple[int, float, bool]:
        if move.kind in LOCAL:
            return 0, 0.0, False
        size = self.kind.size // move.blocks
        summed = move.kind == ALL_GATHER and self.kind.size in self.kind.shape
        shard = size // math.prod(self.sizes[axis] for axis in move.axes)
        summed = summed and shard % self.prices.model.vector_tile() != 0
        kind = ALL_REDUCE if summed else move.kind
        nbytes = self.prices.nbytes(kind, size, self.kind.dtype)
        return nbytes, self.prices.seconds(kind, move.axes, nbytes, self.combined), summed

    def number(self, layout: Layout) -> int:
        """The layout's place in the step graph, which leaves out dimensions that cannot split."""
        return self.graph.index[Layout(tuple([layout.dims[d] for d in self.kept]), layout.partial)]

    def layout(self, position: int) -> Layout:
        compact = self.graph.layouts[self.numbers[position]]
        dims = dict(zip(self.kept, compact.dims, strict=True))
        return Layout(tuple(dims.get(d, ()) for d in range(len(self.kind.shape))), compact.partial)

    def distances(self, sources: NDArray[np.int64]) -> NDArray[np.float64]:
        wanted = sources.tolist()
        if missing := sorted(set(wanted) - self.rows.keys()):
            self.rows.update(zip(missing, dijkstra(self.matrix, indices=missing), strict=True))
        return np.array([self.rows[source] for source in wanted])

    def unhidden_distances(self, sources: NDArray[np.int64]) -> NDArray[np.float64]:
        """The part of each shortest route's seconds that is in steps which cannot overlap."""
        distinct, back = np.unique(sources, return_inverse=True)
        before = dijkstra(self.matrix, indices=distinct, return_predecessors=True)[1]
        here = np.broadcast_to(np.arange(before.shape[1]), before.shape)
        before = np.where(before < 0, here, before)
        steps = csr_array((self.unhidden, self.ends.copy(), self.offsets.copy()), self.matrix.shape)
        total = steps[before.ravel(), here.ravel()].reshape(before.shape)
        # Each pass doubles the length of the stretch that has been added up.
        while not np.array_equal(further := np.take_along_axis(before, before, 1), before):
            total, before = total + np.take_along_axis(total, before, 1), further
        return total[back]

    def route(self, source: Layout, target: Layout) -> tuple[Step, ...] | None:
        first, at = (int(self.rank_of[self.number(each)]) for each in (source, target))
        if first not in self.trees:
            self.trees[first] = dijkstra(self.matrix, indices=first, return_predecessors=True)[1]
        steps = []
        while at != first:
            before = int(self.trees[first][at])
            if before < 0:
                return None
            row = slice(self.offsets[before], self.offsets[before + 1])
            move = self.graph.moves[self.move_of[row][self.ends[row] == at][0]]
            steps.append(Step(move.kind, move.axes, self.layout(at), *self.priced(move)))
            at = before
        return tuple(reversed(steps))


class Router:
    """Shortest routes between layouts on one mesh, remembered by shape and element type."""

    def __init__(self, sizes: Sizes, prices: Prices) -> None:
        self.sizes = sizes
        self.prices = prices
        self._maps: dict[tuple[Type, bool, bool], _Map] = {}
        self._numbers: dict[tuple[Column, tuple[int, ...], bool], NDArray[np.int64]] = {}
        self._routes: dict[tuple[Type, Layout, Layout, bool], tuple[Step, ...] | None] = {}

    def _map(self, kind: Type, partial: bool, combined: bool) -> _Map:
        key = (kind, partial, combined and bool(self.prices.combined_bytes))
        if key not in self._maps:
            self._maps[key] = _Map(self, *key)
        return self._maps[key]

    def table(
        self,
        kind: Type,
        sources: Column,
        targets: Column,
        combined: bool = False,
        window: float = 0.0,
    ) -> NDArray[np.float64]:
        """Seconds from each of `sources` to each of `targets`: zero only where they are equal.

        Up to `window` seconds are hidden, of the collectives that can overlap.
        """
        partial = sources.partial or targets.partial
        found = self._map(kind, partial, combined)
        positions = []
        for column in (sources, targets):
            key = (column, found.kept, partial)
            if key not in self._numbers:
                self._numbers[key] = np.array([found.number(each) for each in column.layouts])
            positions.append(found.rank_of[self._numbers[key]])
        if kind.host:  # no collective reaches the host's memory
            return np.where(positions[0][:, None] == positions[1], 0.0, np.inf)
        seconds = found.distances(positions[0])[:, positions[1]]
        if not window:
            return seconds
        share = self.prices.model.hidden_share
        floor = seconds * share
        if found.unhidden.any():
            floor = floor + (1 - share) * found.unhidden_distances(positions[0])[:, positions[1]]
        return np.maximum(seconds - window, np.minimum(floor, seconds))

    def route(
        self, kind: Type, source: Layout, target: Layout, combined: bool = False
    ) -> tuple[Step, ...] | None:
        """The steps of the quickest route, or `None` if every route is forbidden."""
        if source == target:
            return ()
        key = (kind, source, target, combined)
        if key not in self._routes:
            found = self._map(kind, bool(source.partial or target.partial), combined)
            self._routes[key] = found.route(source, target)
        return self._routes[key]
