"""Corrects a backend's cost model by a profile's curves.

A curve over the model's own figure for the same group is that group's correction, by size. A group
that was timed gets its own, and so costs what its curve says. Any other gets a weighted mean of the
corrections of the groups that cross the same outermost link, times the model's figure for it.

The corrections are taken against the figures that the provenance records. So an edit to a link's
bandwidth moves every time as the model says it should, although the curves stay as they are.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from planner.hardware import figures
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER
from planner.hardware.costs import CostModel, Slowdowns
from planner.hardware.curves import Extent, Group, interpolate
from planner.hardware.profile import Profile
from planner.hardware.topology import Level, Span, Topology

_Floats = NDArray[np.float64]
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
_NARROW = ("float8", "float4", "int8", "uint8", "int4", "uint4")
# Keeps a ratio finite where a model has no latency.
_TICK = 1e-8


def calibrated(make: MakeModel, topology: Topology) -> CostModel:
    """The model that `make` gives, with its collectives corrected if the profile has curves."""
    model = make(topology)
    if not topology.profile.curves:
        return model
    own, recorded = make(topology), figures.as_recorded(topology.profile)

    @functools.cache
    def priced(kind: str, axes: tuple[str, ...]) -> Callable[[float], float]:
        plain = functools.partial(own.collective_seconds, kind, axes)
        return _corrected(plain, kind, group_of(topology, topology.spans(axes)), make, recorded)

    def collective_seconds(kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        return priced(kind, axes)(nbytes)

    model.collective_seconds = collective_seconds  # type: ignore[method-assign]
    return model


def in_step(make: MakeModel, topology: Topology) -> CostModel:
    """The model that prices a plan: calibrated, and with its slowdowns applied."""
    model = calibrated(make, topology)
    if model.slowdowns == Slowdowns():
        return model
    alone = calibrated(make, topology)

    @functools.cache
    def slowdown(axes: tuple[str, ...]) -> float:
        """A step competes for what joins its own devices. It does not slow a network down."""
        links = {span.link for span in topology.spans(axes)}
        return alone.slowdowns.collectives if links <= {*topology.profile.links[:1]} else 1.0

    def collective_seconds(kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        return slowdown(axes) * alone.collective_seconds(kind, axes, nbytes)

    def compute_seconds(flops: _Floats, nbytes: _Floats, dtype: str) -> _Floats:
        # A matmul that memory bounds streams its operands no worse than anything else does.
        matmuls, memory, _, narrow = alone.slowdowns
        work = flops * (narrow if dtype.startswith(_NARROW) else 1)
        reading = nbytes * np.where(flops > 0, min(1, memory / matmuls), 1)
        return np.where(flops > 0, matmuls, memory) * alone.compute_seconds(work, reading, dtype)

    model.collective_seconds = collective_seconds  # type: ignore[method-assign]
    model.compute_seconds = compute_seconds  # type: ignore[method-assign]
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


def _corrected(
    plain: Callable[[float], float], kind: str, group: Group, make: MakeModel, recorded: Profile
) -> Callable[[float], float]:
    """A collective's seconds by size, interpolated in a table of `plain` times its correction."""
    alike = [curve for curve in recorded.curves if curve.group.link == group.link]
    kinds = {curve.collective for curve in alike}
    lender = next((each for each in (kind, *_STAND_INS[kind]) if each in kinds), None)
    if lender is None:
        return plain
    curves = [curve for curve in alike if curve.collective == lender]
    weights = _weights([curve.group for curve in curves], group)
    used = [(c, w) for c, w in zip(curves, weights.tolist(), strict=True) if abs(w) > 1e-6]
    sizes = sorted({*_SIZES, *(size for curve, _ in used for size in curve.bytes)})
    logs = np.log([plain(size) + _TICK for size in sizes])
    for curve, weight in used:
        modelled = make(laid_out(recorded, curve.group)).collective_seconds
        logs += weight * np.log([curve(n) / (modelled(lender, GROUP, n) + _TICK) for n in sizes])
    seconds = list(itertools.accumulate(np.exp(logs).tolist(), max))
    return functools.partial(interpolate, sizes, seconds)


def _weights(timed: Sequence[Group], wanted: Group) -> _Floats:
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
