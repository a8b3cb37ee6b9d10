"""The collectives by which XLA's partitioner changes a value's sharding.

It does not look for the quickest way. It compares the number of blocks along each dimension, and
knows a few patterns, after each of which a permute puts the blocks on the right devices. Where none
fits, it gathers the whole value and slices it again: an involuntary full rematerialization.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from planner.estimating.projection import Layout
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER
from planner.sharding.specs import Axes, Sizes, TensorSharding, ways
from planner.sharding.steps import SEED, SLICE


class Hop(NamedTuple):
    """One collective or local slice, which carries as many bytes as a block of `carried` has.

    XLA may cut across an axis on the way. `sharding` is then the nearest one of whole axes.
    """

    kind: str
    axes: Axes
    sharding: TensorSharding
    carried: tuple[int, ...]
    """The number of blocks along each dimension."""


def hops(
    source: TensorSharding, target: TensorSharding, sizes: Sizes, scatters: Callable[[Axes], bool]
) -> list[Hop]:
    """`scatters` says over which axes the compiler turns an all-reduce and a slice into one."""
    left = tuple(axis for axis in source.partial if axis in target.partial)
    patterns = _Patterns(sizes, left)
    found = list(patterns.reduced(source, target.dims, scatters))
    found += patterns.between(found[-1].sharding.dims if found else source.dims, target.dims)
    if seeded := tuple(axis for axis in target.partial if axis not in left):
        found.append(Hop(SEED, seeded, target, patterns.counts(target.dims)))
    return found


def is_rematerialized(route: Sequence[Hop]) -> bool:
    """Whether it gathers a whole value only to slice it again."""
    return any(
        first.kind == ALL_GATHER and not any(first.sharding.dims) and second.kind == SLICE
        for first, second in itertools.pairwise(route)
    )


def _with(layout: Layout, d: int, axes: Axes) -> Layout:
    return (*layout[:d], axes, *layout[d + 1 :])


def _flat(layout: Layout) -> Axes:
    return sum(layout, ())


def _begins(coarse: Layout, fine: Layout) -> bool:
    return all(b[: len(a)] == a for a, b in zip(coarse, fine, strict=True))


class _Patterns:
    """For a value that stays a partial sum over the axes `partial`."""

    def __init__(self, sizes: Sizes, partial: Axes) -> None:
        self.sizes, self.partial = sizes, partial

    def counts(self, layout: Layout) -> tuple[int, ...]:
        return tuple(ways(axes, self.sizes) for axes in layout)

    def hop(self, kind: str, axes: Axes, layout: Layout, carried: Sequence[int] = ()) -> Hop:
        over = tuple(axis for axis in self.sizes if axis in axes)
        after = TensorSharding(layout, self.partial)
        return Hop(kind, over, after, tuple(carried) or self.counts(layout))

    def reduced(
        self, source: TensorSharding, target: Layout, scatters: Callable[[Axes], bool]
    ) -> Iterator[Hop]:
        """A sum is first reduced over the axes that it is then sliced by, a dimension at a time."""
        dims, summed = source.dims, [axis for axis in source.partial if axis not in self.partial]
        for d, (own, wanted) in enumerate(zip(dims, target, strict=True)):
            added = wanted[len(own) :] if wanted[: len(own)] == own else ()
            over = tuple(axis for axis in self.sizes if axis in added)
            if added and set(added) <= set(summed):
                left = tuple(
                    a for a in source.partial if a in (*summed, *self.partial) and a not in added
                )
                after = TensorSharding(_with(dims, d, wanted), left)
                if scatters(over):
                    yield Hop(REDUCE_SCATTER, over, after, self.counts(dims))
                else:
                    yield Hop(ALL_REDUCE, over, TensorSharding(dims, left), self.counts(dims))
                    yield Hop(SLICE, over, after, self.counts(after.dims))
                dims, summed = after.dims, [axis for axis in summed if axis not in added]
        if summed:
            yield self.hop(ALL_REDUCE, tuple(summed), dims)

    def between(self, source: Layout, target: Layout) -> list[Hop]:
        have, want = self.counts(source), self.counts(target)
        pairs = list(zip(have, want, strict=True))
        if have == want:
            return self.permuted(source, target)
        if all(b % a == 0 for a, b in pairs):
            added = tuple(axis for axis in _flat(target) if axis not in _flat(source))
            moved = [] if _begins(source, target) else self.permuted(source, target, want)
            return [self.hop(SLICE, added, target), *moved]
        if all(a % b == 0 for a, b in pairs):
            return self.gathered(source, target)
        if math.prod(have) < math.prod(want):
            found = self.sliced_and_exchanged(source, target)
        elif math.prod(have) > math.prod(want):
            found = self.gathered_and_exchanged(source, target)
        else:
            found = self.exchanged(source, target)
        whole = ((),) * len(source)
        return found or [*self.gathered(source, whole), *self.between(whole, target)]

    def permuted(self, source: Layout, target: Layout, carried: Sequence[int] = ()) -> list[Hop]:
        moved = _flat(tuple(a + b for a, b in zip(source, target, strict=True) if a != b))
        return [self.hop(PERMUTE, moved, target, carried)] if moved else []

    def gathered(self, source: Layout, target: Layout) -> list[Hop]:
        """One dimension at a time, the last first."""
        found, have, want = [], list(self.counts(source)), self.counts(target)
        if not _begins(target, source):
            moving = self.permuted(source, target)[0].axes
            found.append(self.hop(PERMUTE, moving, source))
        for d in reversed(range(len(source))):
            if have[d] != want[d]:
                axes = tuple(axis for axis in source[d] if axis not in target[d]) or source[d]
                have[d], source = want[d], _with(source, d, target[d])
                found.append(self.hop(ALL_GATHER, axes, source, have))
        if source != target:
            found[-1] = found[-1]._replace(sharding=TensorSharding(target, self.partial))
        return found

    def exchanged(self, source: Layout, target: Layout) -> list[Hop]:
        """For as many blocks. An all-to-all trades those of two dimensions."""
        have, want = list(self.counts(source)), self.counts(target)
        changed = [d for d in range(len(have)) if have[d] != want[d]]
        if len(changed) > 2 and sorted(have) != sorted(want):
            return []
        found = []
        while changed := [d for d in changed if have[d] != want[d]]:
            taker = max(changed, key=lambda d: want[d] / have[d])
            givers = [d for d in changed if have[d] > have[taker]]
            giver = next(
                (d for d in givers if have[d] == want[taker]), changed[changed[0] == taker]
            )
            count, rest = divmod(want[taker], have[taker])
            if rest or have[giver] % count:
                return []
            have[giver], have[taker] = have[giver] // count, want[taker]
            source, axes = self.moved(source, giver, taker, count)
            found.append(self.hop(ALL_TO_ALL, axes, source, have))
        return found + self.permuted(source, target)

    def moved(self, layout: Layout, giver: int, taker: int, count: int) -> tuple[Layout, Axes]:
        """With the minor axes of one dimension, for `count` blocks, at the end of another."""
        axes = layout[giver]
        cut = max((n for n in range(len(axes)) if ways(axes[n:], self.sizes) >= count), default=0)
        rest = _with(layout, giver, axes[:cut])
        return _with(rest, taker, layout[taker] + axes[cut:]), axes[cut:] or _flat(layout)

    def sliced_and_exchanged(self, source: Layout, target: Layout) -> list[Hop]:
        """Devices that hold the same block first take a part of it each, along whole dimensions.

        XLA does this only for a target that has a block for each device.
        """
        added = tuple(axis for axis in _flat(target) if axis not in _flat(source))
        cut = tuple(
            own or tuple(axis for axis in wanted if axis in added)
            for own, wanted in zip(source, target, strict=True)
        )
        if len(_flat(cut)) < len(self.sizes) or len(_flat(target)) < len(self.sizes):
            return []
        rest = self.exchanged(cut, target)
        return rest and [self.hop(SLICE, added, cut), *rest]

    def gathered_and_exchanged(self, source: Layout, target: Layout) -> list[Hop]:
        """A dimension that has just as many blocks as are too many is gathered first."""
        have, blocks = self.counts(source), math.prod(self.counts(target))
        for d, axes in enumerate(source):
            coarse = _with(source, d, ())
            if have[d] * blocks == math.prod(have) and (rest := self.exchanged(coarse, target)):
                return [self.hop(ALL_GATHER, axes, coarse), *rest]
        return []
