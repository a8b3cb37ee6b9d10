"""Goes between an array's sharding and the mesh axes on an operation's factors."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from planner.rules.factors import Assignment, Dims, OpShardingRule
from planner.sharding.specs import Axes, Sizes, ways

Layout = tuple[Axes, ...]
"""The mesh axes on each dimension of an array, major first."""


ByFactor = dict[int, Axes]
"""The mesh axes on each of an array's factors."""


class Splitting(NamedTuple):
    """How an operation is split, and how its operands get there."""

    assignment: Assignment
    waypoints: Sequence[Sequence[ByFactor]] = ()
    """By operand: the shardings that it takes on the way, in order."""


class Projection(NamedTuple):
    """An array's sharding as one operation sees it."""

    axes: ByFactor
    spare: dict[int, Axes]
    """By dimension: the axes that none of its factors can take."""


def project(
    rule: OpShardingRule, dims: Dims, shape: tuple[int, ...], layout: Layout, sizes: Sizes
) -> Projection:
    """Deals each dimension's axes out to its factors, major first."""
    axes: dict[int, Axes] = {}
    spare: dict[int, Axes] = {}
    for d, (dim, left) in enumerate(zip(dims, layout, strict=False)):
        is_filled = True
        for factor in dim:
            count = 0
            if (is_filled or not rule.chained) and left:
                count = capacity(rule, dim, factor, shape[d], left, sizes)
            axes[factor], left = left[:count], left[count:]
            is_filled = is_filled and ways(axes[factor], sizes) == rule.sizes[factor]
        if left:
            spare[d] = left
    return Projection(axes, spare)


def capacity(
    rule: OpShardingRule, dim: tuple[int, ...], factor: int, length: int, axes: Axes, sizes: Sizes
) -> int:
    """How many of `axes` a factor can take. Only one that is all of its dimension can be padded."""
    size = rule.sizes[factor]
    if len(dim) == 1 and (size == length or factor in rule.sliding):
        return len(axes)
    for count, axis in enumerate(axes):
        if size % sizes[axis]:
            return count
        size //= sizes[axis]
    return len(axes)


def laid(dims: Dims, axes: ByFactor) -> Layout:
    """The layout of an array whose factors have these axes."""
    return tuple(sum((axes.get(factor, ()) for factor in dim), ()) for dim in dims)


def along(rule: OpShardingRule, dims: Dims, layout: Layout) -> Assignment:
    """The assignment that gives an array this layout, for a rule with one factor a dimension."""
    axes = {dim[0]: each for dim, each in zip(dims, layout, strict=True) if dim}
    return tuple(axes.get(factor, ()) for factor in range(len(rule.sizes)))


def merged(
    rule: OpShardingRule, arrays: Iterable[ByFactor], fixed: ByFactor | None = None
) -> Assignment:
    """Each factor gets the axes of the first array that splits it, up to one that is taken."""
    chosen = dict(fixed or {})
    for array in arrays:
        for factor, axes in array.items():
            taken = {axis for each in chosen.values() for axis in each}
            free = axes[: next((n for n, axis in enumerate(axes) if axis in taken), len(axes))]
            if free and factor not in chosen:
                chosen[factor] = free
    return tuple(chosen.get(factor, ()) for factor in range(len(rule.sizes)))


def evenly(layout: Layout, shape: tuple[int, ...], sizes: Sizes) -> Layout:
    """Without the axes that would leave padding, which no argument or result may have."""
    found = []
    for length, axes in zip(shape, layout, strict=True):
        while length % math.prod(sizes[axis] for axis in axes):
            axes = axes[:-1]
        found.append(axes)
    return tuple(found)
