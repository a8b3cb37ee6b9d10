"""The sizes that a user's own axes could have, and the order in which a sweep tries them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from planner.errors import PlannerError
from planner.hardware import fields
from planner.target.shapes import Shape

Axes = dict[str, tuple[int, ...] | None]
"""By name, outermost first: the sizes that it may have, or `None` for any."""
MOST_MESHES = 10_000


def checked_axes(given: Any) -> Axes:
    """Names, or a mapping from each name to a size, to several sizes or to `None`."""
    wanted = "names, as in ['data', 'model'], or a mapping from each to its possible sizes"
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise fields.wrong("axes", given, wanted)
    names = list(given)
    if not names or not all(isinstance(x, str) and x for x in names) or len({*names}) < len(names):
        raise fields.wrong("axes", given, f"different {wanted}")
    found: Axes = dict.fromkeys(names)
    for name, sizes in given.items() if isinstance(given, Mapping) else ():
        if sizes is not None:
            own = sizes if isinstance(sizes, Iterable) else (sizes,)
            found[name] = tuple(int(fields.count(f"A size of the axis {name!r}", n)) for n in own)
    return found


class Lattice:
    """The meshes of some devices. Two are neighbours if a small factor moves from axis to axis."""

    def __init__(self, axes: Axes, devices: int) -> None:
        self.untried: list[Shape] = []
        for shape in _shapes(list(axes.values()), devices):
            self.untried.append(shape)
            if len(self.untried) > MOST_MESHES:
                raise PlannerError(
                    f"The axes {list(axes)} make over {MOST_MESHES:,} meshes of {devices} devices. "
                    "Fix the sizes of some, as in axes={'data': None, 'expert': 1}."
                )
        if not self.untried:
            raise PlannerError(
                f"No sizes that the axes {axes} allow multiply to {devices} devices. Allow others, "
                "or leave one axis open."
            )
        self._corners = [x for x in self.untried if max(x) == devices] or self.untried[:1]
        self._scores: dict[Shape, Any] = {}

    def next(self) -> Shape:
        """First those with all devices on one axis, then the nearest to the best so far.

        The distance is doubled for each better mesh, so that the runners-up are followed up too.
        """
        if self._corners:
            shape = self._corners.pop(0)
        else:
            best = sorted(self._scores, key=self._scores.__getitem__)[:3]
            shape = min(
                self.untried,
                key=lambda x: min(_distance(x, y) * 2.1**n for n, y in enumerate(best)),
            )
        self.untried.remove(shape)
        return shape

    def score(self, shape: Shape, score: Any) -> None:
        """Notes how good a mesh was: the lower the better."""
        self._scores[shape] = score


def _distance(one: Shape, other: Shape) -> float:
    return sum(abs(math.log2(a / b)) for a, b in zip(one, other, strict=True))


def _shapes(sizes: list[tuple[int, ...] | None], devices: int) -> Iterator[Shape]:
    first, *rest = sizes
    if not rest:
        yield from [(devices,)] * (first is None or devices in first)
        return
    for size in sorted(set(range(1, devices + 1) if first is None else first), reverse=True):
        if devices % size == 0:
            yield from ((size, *others) for others in _shapes(rest, devices // size))
