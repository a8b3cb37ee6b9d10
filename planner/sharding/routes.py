"""The quickest way from one sharding of a value to another."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from planner import tuning
from planner.graph.ir import Type
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE
from planner.sharding.caching import cached_method
from planner.sharding.coarse import coarse_graph
from planner.sharding.prices import Prices
from planner.sharding.specs import Axes, Sizes, TensorSharding, ways
from planner.sharding.steps import LOCAL, StepGraph, Watch, mirrors, step_graph

_STEP_TOLL = 1e-9
"""Every step costs this share of the time to read the value, so that ties go to fewer steps."""
_MOST_ALIKE = 4


class Step(NamedTuple):
    """One collective, or a local change, after which the value has `sharding`."""

    kind: str
    axes: Axes
    sharding: TensorSharding
    nbytes: int
    seconds: float
    """As the router priced it, to compare routes. A plan's times are the simulator's."""
    by_all_reduce: bool = False
    """A gather that the compiler does by an all-reduce."""

    @property
    def collective(self) -> str:
        return ALL_REDUCE if self.by_all_reduce else self.kind


class Column:
    """A value's sharding under each choice of some node. Compared by identity, to key caches."""

    __slots__ = ("blocks", "cuts", "partial", "shardings")

    def __init__(self, shardings: Sequence[TensorSharding], sizes: Sizes) -> None:
        self.shardings = tuple(shardings)
        cuts = [[ways(axes, sizes) for axes in sharding.dims] for sharding in shardings]
        self.cuts = np.array(cuts, np.int64, ndmin=2)
        """By sharding and dimension: the number of blocks."""
        self.blocks = self.cuts.prod(axis=1)
        self.partial = any(sharding.partial for sharding in shardings)

    def nbytes(self, kind: Type) -> NDArray[np.int64]:
        """Of one device's block in each sharding, with any padding."""
        if not self.shardings:
            return np.zeros(0, np.int64)
        return (-(-np.array(kind.shape, np.int64) // self.cuts)).prod(axis=1) * kind.itemsize


class _Shape(NamedTuple):
    """All that routes depend on. Values whose dimensions differ only in order share one."""

    divisors: tuple[int, ...]
    """The most blocks that each dimension can be cut into, in falling order."""
    uneven: tuple[int, ...]
    """The length of each dimension that may be cut unevenly, and zero for the others."""
    size: int
    dtype: Any
    itemsize: int
    is_vector: bool


class _Map:
    """The shardings that divide one shape, with the price of each step between them."""

    def __init__(self, router: "Router", kind: _Shape, graph: StepGraph, combined: bool) -> None:
        self.sizes, self.prices = router.sizes, router.prices
        self.kind, self.graph, self.combined = kind, graph, combined
        self.mirrors = mirrors(graph, _alike(list(zip(kind.divisors, kind.uneven, strict=True))))
        divides = (np.array(kind.divisors, np.int64) % graph.cuts == 0).all(axis=1)
        self.numbers = np.flatnonzero(divides)
        self.rank_of = np.cumsum(divides) - 1
        usable = np.flatnonzero(divides[graph.starts] & divides[graph.ends])
        self.moves, move_of = graph.moves, graph.move_of[usable]
        self.elements = [kind.size] * len(graph.moves)
        """By move: the size of the value, with the padding that is sent too."""
        if any(kind.uneven):
            usable, move_of = self._with_padding(usable)
        seconds = np.zeros(len(self.moves))
        for number in np.unique(move_of).tolist():
            seconds[number] = self.priced(number)[1]
        allowed = np.isfinite(seconds[move_of])
        usable, self.move_of = usable[allowed], move_of[allowed]
        bandwidth = self.prices.model.topology.profile.memory_bandwidth
        toll = _STEP_TOLL * kind.size * kind.itemsize / bandwidth
        count = len(self.numbers)
        starts, ends = self.rank_of[graph.starts[usable]], self.rank_of[graph.ends[usable]]
        offsets = np.searchsorted(starts, np.arange(count + 1)).astype(np.int32)
        self.ends, self.offsets = ends.astype(np.int32), offsets
        weights = seconds[self.move_of] + max(toll, 1e-30)
        self.matrix = csr_array((weights, self.ends.copy(), offsets.copy()), (count, count))
        self.seconds = seconds
        self.rows: dict[int, NDArray[np.float64]] = {}
        self.unhidden_rows: dict[bool, dict[int, NDArray[np.float64]]] = {False: {}, True: {}}
        self.trees: dict[int, NDArray[np.int32]] = {}

    def _with_padding(self, usable: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """Those of the steps whose blocks nest, and their moves, which now differ by padding too.

        Cut in two, 9 rows are blocks of 5, and cut in four, of 3. Two of the latter are not one of
        the former, so no single collective leads from one to the other.
        """
        graph, dims = self.graph, np.flatnonzero(self.kind.uneven)
        lengths = np.array(self.kind.uneven)[dims]
        cuts = np.stack([graph.cuts[ends[usable]][:, dims] for ends in (graph.starts, graph.ends)])
        padded = -(-lengths // cuts) * cuts
        nest = ((padded[0] == padded[1]) | (cuts.min(axis=0) == 1)).all(axis=1)
        elements = padded.max(axis=0).prod(axis=1) * (self.kind.size // lengths.prod())
        pairs = np.stack([graph.move_of[usable], elements], axis=1)[nest]
        distinct, move_of = np.unique(pairs, axis=0, return_inverse=True)
        self.moves = [graph.moves[number] for number in distinct[:, 0]]
        self.elements = distinct[:, 1].tolist()
        return usable[nest], move_of.ravel()

    def priced(self, number: int) -> tuple[int, float, bool]:
        """A move's bytes and seconds, and whether it is done by an all-reduce."""
        if (move := self.moves[number]).kind in LOCAL:
            return 0, 0.0, False
        size = self.elements[number] // move.blocks
        by_all_reduce = move.kind == ALL_GATHER and self.kind.is_vector
        shard = size // ways(move.axes, self.sizes)
        by_all_reduce = by_all_reduce and shard % self.prices.model.vector_tile() != 0
        kind = ALL_REDUCE if by_all_reduce else move.kind
        nbytes = self.prices.nbytes(kind, size, self.kind.dtype)
        return nbytes, self.prices.seconds(kind, move.axes, nbytes, self.combined), by_all_reduce

    def between(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], in_matmul: bool | None = None
    ) -> NDArray[np.float64]:
        """The shortest routes' seconds; or if `in_matmul` is given, their part that is `unhidden`.

        Swapping two like dimensions changes no price, so each source is first swapped into its
        lowest-numbered form, and its targets with it.
        """
        swaps = self.mirrors[:, sources].argmin(axis=0)
        starts = self.rank_of[self.mirrors[swaps, sources]].tolist()
        rows = self.rows if in_matmul is None else self.unhidden_rows[in_matmul]
        if missing := sorted(set(starts) - rows.keys()):
            if in_matmul is None:
                found = dijkstra(self.matrix, indices=missing)
            else:
                found = self._unhidden(missing, in_matmul)
            rows.update(zip(missing, found, strict=True))
        ends = self.rank_of[self.mirrors[:, targets]][swaps]
        return np.array([rows[start].take(to) for start, to in zip(starts, ends, strict=True)])

    @cached_method
    def unhidden(self, in_matmul: bool) -> NDArray[np.float64]:
        """By step: its seconds, unless it can run beside other compute or else in a matmul."""
        prices = self.prices
        hides = [
            prices.joins_matmul(m.kind, m.axes) if in_matmul else m.kind in prices.overlap.kinds
            for m in self.moves
        ]
        return np.where(np.array(hides, bool), 0.0, self.seconds)[self.move_of]

    def _unhidden(self, starts: list[int], in_matmul: bool) -> NDArray[np.float64]:
        before = dijkstra(self.matrix, indices=starts, return_predecessors=True)[1]
        here = np.broadcast_to(np.arange(before.shape[1]), before.shape)
        before = np.where(before < 0, here, before)
        arrays = self.unhidden(in_matmul), self.ends.copy(), self.offsets.copy()
        steps = csr_array(arrays, self.matrix.shape)
        total = steps[before.ravel(), here.ravel()].reshape(before.shape)
        # Each pass doubles the length of the stretch that has been added up.
        while not np.array_equal(further := np.take_along_axis(before, before, 1), before):
            total, before = total + np.take_along_axis(total, before, 1), further
        return total

    def route(self, source: int, target: int) -> tuple[Step, ...] | None:
        first, at = int(self.rank_of[source]), int(self.rank_of[target])
        if first not in self.trees:
            self.trees[first] = dijkstra(self.matrix, indices=first, return_predecessors=True)[1]
        steps = []
        while at != first:
            before = int(self.trees[first][at])
            if before < 0:
                return None
            row = slice(self.offsets[before], self.offsets[before + 1])
            number = self.move_of[row][self.ends[row] == at][0]
            move, sharding = self.moves[number], self.graph.shardings[self.numbers[at]]
            steps.append(Step(move.kind, move.axes, sharding, *self.priced(number)))
            at = before
        return tuple(reversed(steps))


def _seconds(steps: Sequence[Step]) -> tuple[float, int]:
    return sum(step.seconds for step in steps), len(steps)


def _alike(divisors: list[tuple[int, int]]) -> tuple[int, ...]:
    """Some dimensions that can all be cut in the same ways."""
    commonest = max(divisors, key=divisors.count, default=None)
    return tuple(d for d, each in enumerate(divisors) if each == commonest)[:_MOST_ALIKE]


def _compact(sharding: TensorSharding, kept: tuple[int, ...]) -> TensorSharding:
    return TensorSharding(tuple([sharding.dims[d] for d in kept]), sharding.partial)


class Router:
    """Shortest routes between shardings on one mesh, remembered by shape and element type."""

    def __init__(self, sizes: Sizes, prices: Prices) -> None:
        self.sizes = sizes
        self.prices = prices
        self.coarse = len(sizes) > tuning.MOST_FINE_AXES
        """Whether routes may only go by way of shardings that are much like their ends."""
        self.watch: Watch | None = None
        self._mesh = tuple(sizes.items())
        self._tabled: dict[_Shape, dict[tuple[Column, Column, tuple[int, ...]], StepGraph]] = {}
        """The graph of each coarse table, so that a route can be the one that was priced."""
        self._uneven: dict[Type, set[frozenset[int]]] = {}
        """For each table of a type, the dimensions that some of its shardings cut unevenly."""

    @cached_method
    def _shape(self, kind: Type, uneven: frozenset[int]) -> tuple[_Shape, tuple[int, ...]]:
        """With the dimensions that it has: those that can be split, in its own order."""
        sizes, devices = self.sizes.values(), math.prod(self.sizes.values())
        lengths = [size * (d in uneven) for d, size in enumerate(kind.shape)]
        divisors = [
            devices if d in uneven else math.gcd(n, devices) for d, n in enumerate(kind.shape)
        ]
        splits = [d for d, n in enumerate(divisors) if any(n % size == 0 for size in sizes)]
        order = tuple(sorted(splits, key=lambda d: -divisors[d]))
        most, own = (tuple(each[d] for d in order) for each in (divisors, lengths))
        return _Shape(
            most, own, kind.size, kind.dtype, kind.itemsize, kind.size in kind.shape
        ), order

    @cached_method
    def _uneven_in(self, shape: tuple[int, ...], column: Column) -> frozenset[int]:
        left_over = (
            np.array(shape, np.int64) % column.cuts if column.shardings else np.zeros((1, 0))
        )
        return frozenset(np.flatnonzero(left_over.any(axis=0)).tolist())

    @cached_method
    def _map(self, shape: _Shape, graph: StepGraph, combined: bool) -> _Map:
        return _Map(self, shape, graph, combined)

    def _graph(self, ends: Sequence[TensorSharding], partial: bool) -> StepGraph:
        if self.coarse:
            return coarse_graph(self._mesh, frozenset(ends))
        return step_graph(self._mesh, len(ends[0].dims), partial, watch=self.watch)

    @cached_method
    def _shardings(self, column: Column, kept: tuple[int, ...]) -> list[TensorSharding]:
        return [_compact(each, kept) for each in column.shardings]

    @cached_method
    def _numbers(self, column: Column, kept: tuple[int, ...], graph: StepGraph) -> NDArray[Any]:
        return np.array([graph.index[each] for each in self._shardings(column, kept)])

    def table(
        self,
        kind: Type,
        sources: Column,
        targets: Column,
        combined: bool = False,
        window: float = 0.0,
        in_matmul: bool = False,
    ) -> NDArray[np.float64]:
        """Seconds from each of `sources` to each of `targets`: zero only where they are equal.

        Up to `window` seconds are hidden, of the collectives that can overlap, or run `in_matmul`.
        """
        if self.watch:
            self.watch()
        uneven = self._uneven_in(kind.shape, sources) | self._uneven_in(kind.shape, targets)
        if uneven and uneven not in self._uneven.setdefault(kind, set()):
            self._uneven[kind].add(uneven)
            self._route.cache_clear()
        shape, kept = self._shape(kind, uneven)
        shardings = self._shardings(sources, kept) + self._shardings(targets, kept)
        graph = self._graph(shardings, sources.partial or targets.partial)
        found = self._map(shape, graph, combined and self.prices.discounts)
        if self.coarse:
            self._tabled.setdefault(shape, {})[sources, targets, kept] = graph
            self._route.cache_clear()
        starts, ends = (self._numbers(column, kept, graph) for column in (sources, targets))
        if kind.host:  # no collective reaches the host's memory
            return np.where(starts[:, None] == ends, 0.0, np.inf)
        seconds = found.between(starts, ends)
        if not window:
            return seconds
        blocks = found.unhidden(in_matmul).any()
        blocking = found.between(starts, ends, in_matmul) if blocks else 0.0
        return self.prices.exposed(seconds, blocking, window)

    def _priced_on(
        self, shape: _Shape, source: TensorSharding, target: TensorSharding
    ) -> list[StepGraph]:
        tables = self._tabled.get(shape, {}).items()
        found = {
            graph: None
            for (sources, targets, kept), graph in tables
            if source in graph.index and target in graph.index
            if source in self._shardings(sources, kept) and target in self._shardings(targets, kept)
        }
        return list(found)

    def route(
        self, kind: Type, source: TensorSharding, target: TensorSharding, combined: bool = False
    ) -> tuple[Step, ...] | None:
        """The steps of the quickest route, or `None` if every route is forbidden."""
        if source == target:
            return ()
        return self._route(kind, source, target, combined and self.prices.discounts, self.coarse)

    @cached_method
    def _route(
        self, kind: Type, start: TensorSharding, end: TensorSharding, combined: bool, coarse: bool
    ) -> tuple[Step, ...] | None:
        """A table may have priced a route that is uneven on the way, so each table's are tried."""
        least = self._uneven_in(kind.shape, Column([start, end], self.sizes))
        tried = sorted({least, *(x for x in self._uneven.get(kind, ()) if x > least)}, key=sorted)
        found = (self._among(kind, uneven, start, end, combined, coarse) for uneven in tried)
        return min((x for x in found if x is not None), key=_seconds, default=None)

    def _among(
        self,
        kind: Type,
        uneven: frozenset[int],
        start: TensorSharding,
        end: TensorSharding,
        combined: bool,
        coarse: bool,
    ) -> tuple[Step, ...] | None:
        """The quickest route on which only these dimensions are ever `uneven`."""
        shape, kept = self._shape(kind, uneven)
        ends = _compact(start, kept), _compact(end, kept)
        graphs = self._priced_on(shape, *ends) if coarse else []
        found = (
            self._map(shape, graph, combined).route(*(graph.index[x] for x in ends))
            for graph in graphs or [self._graph(ends, bool(start.partial or end.partial))]
        )
        steps = min((x for x in found if x is not None), key=_seconds, default=None)

        def whole(sharding: TensorSharding) -> TensorSharding:
            dims = dict(zip(kept, sharding.dims, strict=True))
            return sharding._replace(dims=tuple(dims.get(d, ()) for d in range(len(kind.shape))))

        return steps and tuple(step._replace(sharding=whole(step.sharding)) for step in steps)
