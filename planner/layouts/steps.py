"""The changes of layout that XLA does in one collective, or in none, as a graph of all layouts."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER
from planner.layouts.candidates import PARTIAL, Domain, candidates
from planner.layouts.layout import Axes, Layout, Sizes

SLICE = "slice"
"""Each device keeps a part of what it has."""
SEED = "seed"
"""A whole value becomes a partial sum: one device keeps it, and the others hold zeros."""
LOCAL = (SLICE, SEED)


class Move(NamedTuple):
    """What prices a step: the collective carries the value's bytes divided by `blocks`."""

    kind: str
    axes: Axes
    blocks: int


@dataclass(frozen=True, eq=False)
class StepGraph:
    """Every layout of one rank, and the steps between them, sorted by where they start."""

    layouts: list[Layout]
    index: dict[Layout, int]
    cuts: NDArray[np.int64]
    """For each layout and dimension, the number of blocks."""
    moves: list[Move]
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]
    move_of: NDArray[np.int32]


@functools.lru_cache(maxsize=64)
def step_graph(mesh: tuple[tuple[str, int], ...], rank: int, partial: bool) -> StepGraph:
    """The steps between the layouts of a value of `rank`, with or without partial sums."""
    sizes = dict(mesh)
    everything = int(np.prod(list(sizes.values()), dtype=np.int64))
    domain = Domain((everything,) * rank + (PARTIAL,) * partial)
    layouts = [
        Layout(each[:rank], each[rank] if partial else ())
        for each in candidates(domain, sizes, [(axis,) for axis in sizes])
    ]
    index = {layout: number for number, layout in enumerate(layouts)}
    blocks = [layout.blocks(sizes) for layout in layouts]
    moves: dict[Move, int] = {}
    steps: dict[tuple[int, int], int] = {}
    for start, layout in enumerate(layouts):
        for kind, axes, target in _steps(layout, sizes, partial):
            end = index[target]
            move = Move(kind, axes, blocks[end if kind == ALL_GATHER else start])
            steps.setdefault((start, end), moves.setdefault(move, len(moves)))
    cuts = [[int(np.prod([sizes[a] for a in axes])) for axes in each.dims] for each in layouts]
    pairs = np.array(list(steps), np.int32).reshape(-1, 2)
    return StepGraph(
        layouts,
        index,
        np.array(cuts, np.int64).reshape(len(layouts), rank),
        list(moves),
        pairs[:, 0],
        pairs[:, 1],
        np.array(list(steps.values()), np.int32),
    )


@functools.lru_cache(maxsize=64)
def mirrors(graph: StepGraph, alike: tuple[int, ...]) -> NDArray[np.int64]:
    """For each reordering of the dimensions `alike`, the layout that each layout becomes."""
    orders = {axes: None for layout in graph.layouts for axes in (*layout.dims, layout.partial)}
    code = {axes: number for number, axes in enumerate(orders)}
    codes = np.array([[code[a] for a in (*each.dims, each.partial)] for each in graph.layouts])
    weights = np.random.default_rng(0).integers(2**48, size=codes.shape[1])  # for a hash
    by_key = np.argsort(keys := codes @ weights)
    found = []
    for order in itertools.permutations(alike):
        swapped = codes.copy()
        swapped[:, alike] = codes[:, order]
        found.append(by_key[np.searchsorted(keys, swapped @ weights, sorter=by_key)])
    return np.array(found)


def _with(dims: tuple[Axes, ...], d: int, axes: Axes) -> tuple[Axes, ...]:
    return (*dims[:d], axes, *dims[d + 1 :])


def _steps(layout: Layout, sizes: Sizes, seeds: bool) -> Iterator[tuple[str, Axes, Layout]]:
    """Only a dimension's minor axes come and go. Getting at a major one takes a permute first."""
    dims, partial = layout

    def ordered(axes: Axes) -> Axes:
        return tuple([axis for axis in sizes if axis in axes])

    used = sum(dims, ())
    unused = [axis for axis in sizes if axis not in used and axis not in partial]
    for axis in unused:
        for d, axes in enumerate(dims):
            yield SLICE, (axis,), Layout(_with(dims, d, (*axes, axis)), partial)
        if seeds:
            yield SEED, (axis,), Layout(dims, ordered((*partial, axis)))

    for d, axes in enumerate(dims):
        for cut in range(len(axes)):
            rest, minor = _with(dims, d, axes[:cut]), axes[cut:]
            yield ALL_GATHER, ordered(minor), Layout(rest, partial)
            for other, theirs in enumerate(dims):
                if other != d:
                    moved = _with(rest, other, theirs + minor)
                    yield ALL_TO_ALL, ordered(minor), Layout(moved, partial)

    for count in range(1, len(partial) + 1):
        for summed in itertools.combinations(partial, count):
            left = tuple([axis for axis in partial if axis not in summed])
            yield ALL_REDUCE, summed, Layout(dims, left)
            for order in itertools.permutations(summed):
                for d, axes in enumerate(dims):
                    yield REDUCE_SCATTER, summed, Layout(_with(dims, d, axes + order), left)

    if partial:
        return
    for d, axes in enumerate(dims):
        for order in itertools.islice(itertools.permutations(axes), 1, None):
            # An axis keeps its place if it has the same stride in both orders.
            stays = [a for a in axes if _stride(axes, a, sizes) == _stride(order, a, sizes)]
            moving = tuple(axis for axis in axes if axis not in stays)
            yield PERMUTE, ordered(moving), Layout(_with(dims, d, order))
    for a, b in itertools.combinations(sizes, 2):
        if sizes[a] == sizes[b] and (a in used or b in used):
            swap = {a: b, b: a}
            swapped = tuple([tuple([swap.get(axis, axis) for axis in axes]) for axes in dims])
            yield PERMUTE, (a, b), Layout(swapped)


def _stride(axes: Axes, axis: str, sizes: Sizes) -> int:
    stride = 1
    for minor in axes[axes.index(axis) + 1 :]:
        stride *= sizes[minor]
    return stride
