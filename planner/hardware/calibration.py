"""Corrects a backend's cost model by a profile's curves.

A curve over the model's own figure for the same group is that group's correction, by size. A group
that was timed gets its own, and so costs what its curve says. Any other gets a weighted mean of the
corrections of the groups that cross the same outermost link, times the model's figure for it.

The corrections are taken against the figures that the provenance records. So an edit to a link's
bandwidth moves every time as the model says it should, although the curves stay as they are.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from planner.hardware import figures
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER
from planner.hardware.costs import CostModel, Slowdowns
from planner.hardware.curves import Curve, Extent, Group, interpolate
from planner.hardware.profile import Profile
from planner.hardware.topology import Level, Span, Topology

MakeModel = Callable[[Topology], CostModel]
GROUP = ("group",)
"""The axes of the topologies that `laid_out` makes."""

# Whose corrections a kind takes, if it has no curves itself.
_STAND_INS = {
    ALL_REDUCE: (ALL_GATHER, REDUCE_SCATTER),
    ALL_GATHER: (REDUCE_SCATTER, ALL_REDUCE),
    REDUCE_SCATTER: (ALL_GATHER, ALL_REDUCE),
    ALL_TO_ALL: (ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE),
    PERMUTE: (ALL_TO_ALL, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE),
}
_SIZES = (0, *(2**n for n in range(8, 36)), 2**40, 2**44)
# Keeps a ratio finite where a model has no latency.
_TICK = 1e-8


def calibrated(make: MakeModel, topology: Topology) -> CostModel:
    """The model that `make` gives, with its collectives corrected if the profile has curves."""
    model = make(topology)
    if topology.profile.curves:
        corrected = _Corrected(make, topology)
        model.collective_seconds = corrected.collective_seconds  # type: ignore[method-assign]
    return model


def in_step(make: MakeModel, topology: Topology) -> CostModel:
    """The model that prices a plan: calibrated, and with its slowdowns applied."""
    model = calibrated(make, topology)
    if model.slowdowns != Slowdowns():
        slowed = _Slowed(calibrated(make, topology))
        model.collective_seconds = slowed.collective_seconds  # type: ignore[method-assign]
        model.compute_seconds = slowed.compute_seconds  # type: ignore[method-assign]
    return model


def laid_out(profile: Profile, group: Group) -> Topology:
    """The machine that a group was timed on, with the group as its one mesh axis."""
    links = {link.name: link for link in profile.links}
    levels = tuple(Level(each.size, links[each.link], each.wraps) for each in group.levels)
    spans = tuple(
        Span(each.group, links[each.link], i)
        for i, each in enumerate(group.levels)
        if each.group > 1
    )
    return Topology(profile, {GROUP[0]: spans}, levels, num_workers=group.workers)


def group_of(topology: Topology, spans: Iterable[Span]) -> Group:
    sizes = {span.level: span.size for span in spans}
    levels = [
        Extent(level.link.name, max(level.size, sizes.get(i, 1)), sizes.get(i, 1), level.wraps)
        for i, level in enumerate(topology.levels)
    ]
    return Group(tuple(levels), topology.num_workers)


class _Slowed:
    def __init__(self, alone: CostModel) -> None:
        self._alone = alone

    def collective_seconds(self, kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        factor = self._alone.slowdowns.collectives
        return factor * self._alone.collective_seconds(kind, axes, nbytes)

    def compute_seconds(
        self, flops: NDArray[np.float64], nbytes: NDArray[np.float64], dtype: str
    ) -> NDArray[np.float64]:
        factors = np.where(flops > 0, self._alone.slowdowns.matmuls, self._alone.slowdowns.memory)
        return factors * self._alone.compute_seconds(flops, nbytes, dtype)


class _Corrected:
    """Makes a table for each kind and group when it is first asked for, and interpolates in it."""

    def __init__(self, make: MakeModel, topology: Topology) -> None:
        self._make = make
        self._topology = topology
        self._model = make(topology)
        self._recorded = figures.as_recorded(topology.profile)
        self._tables: dict[tuple[str, tuple[str, ...]], tuple[list[int], list[float]] | None] = {}

    def collective_seconds(self, kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        if (kind, axes) not in self._tables:
            self._tables[kind, axes] = self._table(kind, axes)
        table = self._tables[kind, axes]
        if table is None:
            return self._model.collective_seconds(kind, axes, nbytes)
        return interpolate(*table, nbytes)

    def _table(self, kind: str, axes: tuple[str, ...]) -> tuple[list[int], list[float]] | None:
        group = group_of(self._topology, self._topology.spans(axes))
        alike = [curve for curve in self._recorded.curves if curve.group.link == group.link]
        kinds = {curve.collective for curve in alike}
        lender = next((each for each in (kind, *_STAND_INS[kind]) if each in kinds), None)
        if lender is None:
            return None
        curves = [curve for curve in alike if curve.collective == lender]
        weights = _weights([curve.group for curve in curves], group)
        used = [(c, w) for c, w in zip(curves, weights.tolist(), strict=True) if abs(w) > 1e-6]
        sizes = sorted({*_SIZES, *(size for curve, _ in used for size in curve.bytes)})
        logs = np.log([self._model.collective_seconds(kind, axes, size) + _TICK for size in sizes])
        for curve, weight in used:
            logs += weight * self._correction(curve, sizes)
        return sizes, list(itertools.accumulate(np.exp(logs).tolist(), max))

    def _correction(self, curve: Curve, sizes: Sequence[int]) -> NDArray[np.float64]:
        seconds = self._make(laid_out(self._recorded, curve.group)).collective_seconds
        return np.log([curve(n) / (seconds(curve.collective, GROUP, n) + _TICK) for n in sizes])


def _weights(timed: Sequence[Group], wanted: Group) -> NDArray[np.float64]:
    """Ordinary kriging, over the logarithms of a group's sizes on each kind of link.

    The weights add up to one. They pick a group that was timed, and are linear between two.
    """
    links = sorted({level.link for group in (*timed, wanted) for level in group.levels})
    points = np.array([_place(group, links) for group in (*timed, wanted)])
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    system = np.ones((len(timed) + 1,) * 2)
    system[:-1, :-1], system[-1, -1] = distances[:-1, :-1], 0
    return np.linalg.lstsq(system, np.append(distances[-1, :-1], 1))[0][:-1]


def _place(group: Group, links: Sequence[str]) -> list[float]:
    """The last coordinate tells a line of a torus from a square of as many devices."""
    crossed = [level for level in group.levels if level.group > 1]
    sizes = [sum(math.log2(each.group) for each in crossed if each.link == link) for link in links]
    return [*sizes, len(crossed) - len({level.link for level in crossed})]
