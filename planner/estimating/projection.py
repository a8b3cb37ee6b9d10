"""Reads an array's sharding in terms of an operation's factors."""

import math
from typing import NamedTuple

from planner.rules.factors import Dims, OpShardingRule
from planner.sharding.specs import Axes, Sizes, ways

Layout = tuple[Axes, ...]
"""The mesh axes on each dimension of an array, major first."""


class Projection(NamedTuple):
    """An array's sharding as one operation sees it."""

    axes: dict[int, Axes]
    """For each factor that the array has."""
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


def evenly(layout: Layout, shape: tuple[int, ...], sizes: Sizes) -> Layout:
    """Without the axes that would leave padding, which no argument or result may have."""
    found = []
    for length, axes in zip(shape, layout, strict=True):
        while length % math.prod(sizes[axis] for axis in axes):
            axes = axes[:-1]
        found.append(axes)
    return tuple(found)
