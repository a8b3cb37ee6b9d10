"""How one value lies on the mesh."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.sharding import PartitionSpec

from planner.graph.ir import Type
from planner.rules.factors import Assignment, Dims, OpShardingRule, joined

Axes = tuple[str, ...]
Sizes = Mapping[str, int]
"""The size of each mesh axis, in the mesh's order. Axes of size one are left out."""


def ways(axes: Axes, sizes: Sizes) -> int:
    """Into how many blocks some mesh axes cut a dimension."""
    return math.prod([sizes[axis] for axis in axes])


def sub_axis(axis: str, before: int, size: int) -> str:
    """Shardy's name for a part of a mesh axis, whose major parts have `before` devices in all."""
    return f"{axis}:({before}){size}"


def whole_axis(name: str) -> str:
    """The mesh axis of a sub-axis. Only an estimate's shardings have such."""
    return re.sub(r":\(\d+\)\d+$", "", name)


class TensorSharding(NamedTuple):
    """The mesh axes on each dimension, major first, and those over which it is a partial sum."""

    dims: tuple[Axes, ...]
    partial: Axes = ()

    @classmethod
    def replicated(cls, rank: int) -> "TensorSharding":
        return cls(((),) * rank)

    def blocks(self, sizes: Sizes) -> int:
        """Into how many different blocks the value is cut."""
        return math.prod([sizes[axis] for axes in self.dims for axis in axes])

    def block(self, shape: tuple[int, ...], sizes: Sizes) -> tuple[int, ...]:
        """The shape of one device's part of an array of this `shape`, with any padding."""
        pairs = zip(shape, self.dims, strict=True)
        return tuple([-(-size // ways(axes, sizes)) for size, axes in pairs])

    def is_uneven(self, shape: tuple[int, ...], sizes: Sizes) -> bool:
        return any(size % ways(axes, sizes) for size, axes in zip(shape, self.dims, strict=True))

    def local_bytes(self, kind: Type, sizes: Sizes) -> int:
        return math.prod(self.block(kind.shape, sizes)) * kind.itemsize

    def spec(self) -> PartitionSpec:
        """The spec of its dimensions, without trailing `None`s."""
        entries = [None if not axes else axes[0] if len(axes) == 1 else axes for axes in self.dims]
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)


class FactorView(NamedTuple):
    """An operand or a result in terms of factors, which an assignment turns into a sharding.

    It has the factors of each dimension, and those whose axes it is a partial sum over.
    """

    dims: Dims
    partial: tuple[int, ...] = ()

    def sharding(self, assignment: Assignment, sizes: Sizes) -> TensorSharding:
        dims = tuple(
            [
                assignment[dim[0]] if len(dim) == 1 else sum([assignment[f] for f in dim], ())
                for dim in self.dims
            ]
        )
        summed = [axis for factor in self.partial for axis in assignment[factor]]
        return TensorSharding(
            dims, tuple([axis for axis in sizes if axis in summed]) if summed else ()
        )


def factor_views(
    rule: OpShardingRule, factors: Sequence[int], unreduced: bool
) -> tuple[tuple[FactorView, ...], tuple[FactorView, ...]]:
    """Of an operation's operands and of its results, with the rule's factors renamed to `factors`.

    An `unreduced` operation has one more factor, for the axes of the partial sums that it takes.
    """
    carried = (len(factors),) if unreduced else ()

    def view(dims: Dims, partial: tuple[int, ...]) -> FactorView:
        return FactorView(tuple(tuple(factors[f] for f in dim) for dim in dims), partial)

    def summed(dims: Dims) -> tuple[int, ...]:
        return tuple(factors[f] for f in rule.reduction_factors if f not in joined(dims))

    return (
        tuple(view(dims, carried * (n in rule.linear)) for n, dims in enumerate(rule.operands)),
        tuple(view(dims, carried + summed(dims)) for dims in rule.results),
    )
