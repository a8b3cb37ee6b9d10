"""The collectives by which XLA's partitioner changes a value's sharding.

It does not look for the quickest way. It compares the number of blocks along each dimension, and
knows a few patterns. Where none fits, it gathers the whole value and slices it again, which it
calls an involuntary full rematerialization.
"""

from collections.abc import Callable, Iterator

from planner.estimating.projection import Layout
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER
from planner.sharding.specs import Axes, Sizes, TensorSharding, ways
from planner.sharding.steps import SEED, SLICE

Hop = tuple[str, Axes, TensorSharding]
"""A kind of step, the axes that it runs over, and the sharding after it."""


def moves(
    source: TensorSharding, target: TensorSharding, sizes: Sizes, scatters: Callable[[Axes], bool]
) -> list[Hop]:
    """`scatters` says over which axes the compiler turns an all-reduce and a slice into one."""
    found: list[Hop] = []
    if summed := tuple(axis for axis in source.partial if axis not in target.partial):
        found += _reduced(source, summed, target.dims, sizes, scatters)
    left = tuple(axis for axis in source.partial if axis in target.partial)
    for kind, axes, layout in _between(
        found[-1][2].dims if found else source.dims, target.dims, sizes
    ):
        found.append((kind, tuple(a for a in sizes if a in axes), TensorSharding(layout, left)))
    if left != target.partial:
        found.append((SEED, tuple(a for a in target.partial if a not in left), target))
    return found


def _reduced(
    source: TensorSharding,
    summed: Axes,
    target: Layout,
    sizes: Sizes,
    scatters: Callable[[Axes], bool],
) -> Iterator[Hop]:
    """A sum is scattered along one dimension at most."""
    dims, left = source
    for d, (own, wanted) in enumerate(zip(dims, target, strict=True)):
        added = wanted[len(own) :] if wanted[: len(own)] == own else ()
        over = tuple(axis for axis in sizes if axis in added)
        if added and set(added) <= set(summed) and scatters(over):
            dims, left = _with(dims, d, wanted), tuple(a for a in left if a not in added)
            yield REDUCE_SCATTER, over, TensorSharding(dims, left)
            break
    if rest := tuple(axis for axis in summed if axis in left):
        yield ALL_REDUCE, rest, TensorSharding(dims, tuple(a for a in left if a not in rest))


def _with(layout: Layout, d: int, axes: Axes) -> Layout:
    return (*layout[:d], axes, *layout[d + 1 :])


def _flat(layout: Layout) -> Axes:
    return sum(layout, ())


def _between(source: Layout, target: Layout, sizes: Sizes) -> Iterator[tuple[str, Axes, Layout]]:
    if source == target:
        return
    have, want = ([ways(axes, sizes) for axes in each] for each in (source, target))
    pairs = list(zip(have, want, strict=True))
    if have == want:
        moved = (a + b for a, b in zip(source, target, strict=True) if a != b)
        yield PERMUTE, _flat(tuple(moved)), target
    elif all(b % a == 0 for a, b in pairs) and (cut := _extended(source, target, sizes)):
        yield SLICE, tuple(set(_flat(cut)) - set(_flat(source))), cut
        yield from _between(cut, target, sizes)
    elif all(a % b == 0 for a, b in pairs) and (cut := _extended(target, source, sizes)):
        yield from _between(source, cut, sizes)
        yield from _gathered(cut, target)
    elif ways(_flat(source), sizes) == ways(_flat(target), sizes) and (
        swap := _exchanged(source, have, want, sizes)
    ):
        yield ALL_TO_ALL, *swap
        yield from _between(swap[1], target, sizes)
    else:
        whole = ((),) * len(source)
        yield from _gathered(source, whole)
        yield from _between(whole, target, sizes)


def _gathered(source: Layout, target: Layout) -> Iterator[tuple[str, Axes, Layout]]:
    """One dimension at a time, the last first. Each of `target`'s axes begin `source`'s."""
    for d in reversed(range(len(source))):
        if axes := source[d][len(target[d]) :]:
            source = _with(source, d, target[d])
            yield ALL_GATHER, axes, source


def _extended(coarse: Layout, fine: Layout, sizes: Sizes) -> Layout | None:
    """`coarse`, cut into as many blocks as `fine` by axes that it does not use."""
    unused, found = [axis for axis in sizes if axis not in _flat(coarse)], []
    for own, other in zip(coarse, fine, strict=True):
        elsewhere = sorted(unused, key=lambda axis: axis in _flat(fine))
        for axis in (*other, *elsewhere):
            if axis in unused and ways(other, sizes) % ways((*own, axis), sizes) == 0:
                own += (axis,)
                unused.remove(axis)
        if ways(own, sizes) != ways(other, sizes):
            return None
        found.append(own)
    return tuple(found)


def _exchanged(
    source: Layout, have: list[int], want: list[int], sizes: Sizes
) -> tuple[Axes, Layout] | None:
    """The minor axes of a dimension that has too many blocks, moved to one that has too few."""
    for d, axes in enumerate(source):
        for cut in range(len(axes)):
            count = ways(axes[cut:], sizes)
            if have[d] % (count * want[d]):
                continue
            for other, theirs in enumerate(source):
                if want[other] % (have[other] * count) == 0:
                    rest = _with(source, d, axes[:cut])
                    return axes[cut:], _with(rest, other, theirs + axes[cut:])
    return None
