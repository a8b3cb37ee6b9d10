"""Lower bounds on the time of a reshard, from no more than the outlines of its two ends.

A sharding's outline is the number of blocks into which some *counted* mesh axes cut each dimension,
and the number of terms that they leave to be summed. It says nothing of which of those axes is
where, of their order, or of the other axes. Every route has an outline too, and each of its steps
is priced here as the cheapest step of that outline, so no route is quicker.

An axis is counted by a code, which is its size unless it must be told from another of that size.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from planner.graph.ir import Type
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER
from planner.sharding.caching import cached_method
from planner.sharding.prices import Prices
from planner.sharding.specs import Axes, Sizes, ways
from planner.sharding.steps import SLICE, Mesh, Move

Outline = tuple[int, ...]
"""The product of the codes on each dimension, and then of those in the sum."""
Codes = Mapping[str, int]
"""By counted axis, in the mesh's order."""
_FREE = Move(SLICE, (), 1)


def outline_of(groups: Iterable[Axes], codes: Codes) -> Outline:
    """Of the axes on some dimensions, or on some factors."""
    return tuple([math.prod([codes.get(axis, 1) for axis in axes]) for axes in groups])


class _OutlineGraph(NamedTuple):
    """The outlines of one rank. The steps that join the same two lie side by side."""

    numbers: dict[Outline, int]
    moves: list[Move]
    move_of: NDArray[np.int64]
    """By step."""
    first_step: NDArray[np.int64]
    """By pair of outlines that some step joins, as are the next two."""
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class OutlineRouter:
    """Bounds the routes on a mesh of `sizes`, of whose axes some have `codes`."""

    def __init__(self, sizes: Sizes, codes: Codes, prices: Prices) -> None:
        self.prices, self._mesh, self._codes = prices, tuple(sizes.items()), tuple(codes.items())

    def table(
        self,
        kind: Type,
        sources: NDArray[np.int64],
        targets: NDArray[np.int64],
        combined: bool,
        window: float,
        in_matmul: bool,
    ) -> NDArray[np.float64]:
        """At most what `Router.table` has for any shardings with these rows for outlines."""
        cut = np.flatnonzero(np.vstack([sources, targets])[:, :-1].max(axis=0) > 1).tolist()
        if kind.host or kind.size in kind.shape or not kind.shape:
            return np.zeros((len(sources), len(targets)))
        kept = [*(cut or [0]), -1]
        graph = _graph(self._mesh, self._codes, len(kept) - 1)
        starts, ends = (
            [graph.numbers[tuple(row)] for row in each[:, kept].tolist()]
            for each in (sources, targets)
        )
        key = len(kept) - 1, kind.size, kind.dtype, combined and self.prices.discounts
        seconds = self._distances(*key, None)[np.ix_(starts, ends)]
        if not window:
            return seconds
        hidden = self._distances(*key, in_matmul)[np.ix_(starts, ends)]
        return np.maximum(hidden, self.prices.exposed(seconds, 0.0, window))

    @cached_method
    def _distances(
        self, rank: int, size: int, dtype: Any, combined: bool, in_matmul: bool | None
    ) -> NDArray[np.float64]:
        """Between all outlines. If `in_matmul` is given, all that can be hidden is."""
        graph, prices = _graph(self._mesh, self._codes, rank), self.prices

        def seconds(move: Move) -> float:
            if move == _FREE:
                return 0.0
            kind, axes, blocks = move
            whole = prices.seconds(kind, axes, prices.nbytes(kind, size // blocks, dtype), combined)
            hides = prices.joins_matmul(kind, axes) if in_matmul else kind in prices.overlap.kinds
            is_hidden = in_matmul is not None and hides and whole < math.inf
            return whole * prices.model.hidden_share if is_hidden else whole

        steps = np.array([seconds(move) for move in graph.moves])[graph.move_of]
        weights = np.minimum.reduceat(steps, graph.first_step)
        shape = len(graph.numbers), len(graph.numbers)
        return np.asarray(dijkstra(csr_array((weights, (graph.starts, graph.ends)), shape)))


@functools.lru_cache(maxsize=64)
def _graph(mesh: Mesh, codes: Mesh, rank: int) -> _OutlineGraph:
    """An axis's place is the number of a dimension, or `rank` in a sum, or else one more."""
    sizes, counted = dict(mesh), tuple(dict(codes))
    others = math.prod(size for axis, size in mesh if axis not in counted)
    outlines = {}
    for places in itertools.product(range(rank + 2), repeat=len(counted)):
        products = [1] * (rank + 2)
        for (_, code), place in zip(codes, places, strict=True):
            products[place] *= code
        outlines[places] = tuple(products[:-1])
    index = {each: number for number, each in enumerate(dict.fromkeys(outlines.values()))}
    moves: dict[Move, int] = {}
    steps = set()
    for places, start in outlines.items():
        for axes, old, new in _shifts(counted, places, rank):
            after = tuple(new if a in axes else at for a, at in zip(counted, places, strict=True))
            end = outlines[after]
            kind = _kind(old, new, rank)
            sent = zip(counted, after if kind == ALL_GATHER else places, strict=True)
            blocks = math.prod(sizes[axis] for axis, place in sent if place < rank)
            for move in _moves(mesh, counted, kind, axes, blocks):
                steps.add((index[start], index[end], moves.setdefault(move, len(moves))))
        at = dict(zip(counted, places, strict=True))
        blocks = math.prod(sizes[axis] for axis in counted if at[axis] < rank)
        for a, b in itertools.combinations(counted, 2) if rank not in places else ():
            if sizes[a] == sizes[b]:
                end = outlines[tuple((at | {a: at[b], b: at[a]}).values())]
                move = Move(PERMUTE, (a, b), blocks * others)
                steps.add((index[start], index[end], moves.setdefault(move, len(moves))))
    starts, ends, move_of = np.array(sorted(steps)).T
    first = np.flatnonzero(np.diff(starts * len(index) + ends, prepend=-1))
    return _OutlineGraph(index, list(moves), move_of, first, starts[first], ends[first])


def _shifts(counted: Axes, places: tuple[int, ...], rank: int) -> Iterator[tuple[Axes, int, int]]:
    """Some axes that share a place, that place, and another to which one step can take them."""
    for old in set(places):
        here = [axis for axis, place in zip(counted, places, strict=True) if place == old]
        for axes in _subsets(tuple(here))[1:]:
            for new in range(rank + 2):
                if new != old and (new != rank or old > rank):
                    yield axes, old, new


def _kind(old: int, new: int, rank: int) -> str:
    if old > rank:
        return SLICE
    if old == rank:
        return REDUCE_SCATTER if new < rank else ALL_REDUCE
    return ALL_TO_ALL if new < rank else ALL_GATHER


@functools.lru_cache(maxsize=2**12)
def _moves(mesh: Mesh, counted: Axes, kind: str, axes: Axes, blocks: int) -> list[Move]:
    """The collectives that could make a shift, each with the least array that it could have.

    Any of the other axes may join in, and the rest cut the array further. An axis may also change
    places with another of its size.
    """
    if kind == SLICE:
        return [_FREE]
    sizes = dict(mesh)
    others = tuple(axis for axis in sizes if axis not in counted)
    most, found = blocks * ways(others, sizes), []
    for joining in _subsets(others):
        group = tuple(axis for axis in sizes if axis in axes + joining)
        found.append(Move(kind, group, most // (1 if kind == ALL_TO_ALL else ways(joining, sizes))))
        is_swap = len(axes) == len(joining) == 1 and sizes[axes[0]] == sizes[joining[0]]
        if is_swap and kind in (ALL_GATHER, ALL_TO_ALL):
            found.append(Move(PERMUTE, group, most))
    return found


@functools.lru_cache(maxsize=256)
def _subsets(axes: Axes) -> list[Axes]:
    return [each for n in range(len(axes) + 1) for each in itertools.combinations(axes, n)]
