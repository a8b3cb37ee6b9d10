"""Sub-axes: the parts into which Shardy cuts a mesh axis that straddles two dimensions.

Reshaping 64 heads on an axis of 16 into 8 groups of 8 leaves the major 8 of the axis on the groups,
and its minor 2 within them. An estimate then treats those parts as axes of their own.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from planner.sharding.specs import Axes, Sizes, sub_axis, whole_axis


@dataclass(frozen=True, eq=False)
class CutMesh:
    """A mesh, some of whose axes are cut into sub-axes."""

    cuts: Mapping[str, tuple[int, ...]]
    """By mesh axis: the sizes of its parts, major first."""

    @classmethod
    def whole(cls, sizes: Sizes) -> "CutMesh":
        return cls({axis: (size,) for axis, size in sizes.items()})

    @cached_property
    def _parts(self) -> dict[str, Axes]:
        return {
            axis: tuple(sub_axis(axis, math.prod(cuts[:n]), size) for n, size in enumerate(cuts))
            if cuts[1:]
            else (axis,)
            for axis, cuts in self.cuts.items()
        }

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of the axes and sub-axes, in the mesh's order."""
        pairs = (zip(self._parts[axis], cuts, strict=True) for axis, cuts in self.cuts.items())
        return {name: size for each in pairs for name, size in each}

    def parts(self, axes: Iterable[str]) -> Axes:
        """What some of the mesh's own axes have become. Those of size one are left out."""
        return tuple(part for axis in axes for part in self._parts.get(axis, ()))

    def wholes(self, parts: Iterable[str]) -> Axes:
        """The mesh's own axes that some parts belong to, in its order."""
        found = set(map(whole_axis, parts))
        return tuple(axis for axis in self.cuts if axis in found)

    def leading(self, parts: Axes) -> Axes:
        """The mesh's own axes that `parts` begin with, up to the first that is incomplete."""
        found: Axes = ()
        for axis in dict.fromkeys(map(whole_axis, parts)):
            if parts[: len(wanted := self.parts((*found, axis)))] != wanted:
                break
            found += (axis,)
        return found

    def cut(self, majors: Mapping[str, int]) -> "CutMesh":
        """With each of these axes or sub-axes cut in two, of which the major has this size."""

        def pieces(name: str) -> tuple[int, ...]:
            size = self.sizes[name]
            return (majors[name], size // majors[name]) if name in majors else (size,)

        return CutMesh({axis: sum(map(pieces, parts), ()) for axis, parts in self._parts.items()})
