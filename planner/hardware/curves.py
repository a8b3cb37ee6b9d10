"""One collective's seconds by size, among one group of devices."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from planner.hardware import fields
from planner.hardware.collectives import KINDS
from planner.hardware.provenance import MEASURED, ORIGINS

MAX_DEVICES = 2**20
MAX_LEVELS = 8


@dataclass(frozen=True, order=True)
class Extent:
    """A level of the hardware that is `size` long, of which a group takes `group` neighbours."""

    link: str
    size: int
    group: int
    wraps: bool = False


@dataclass(frozen=True, order=True)
class Group:
    """The devices of one collective, and the machine that they were part of."""

    levels: tuple[Extent, ...]
    """Outermost first."""
    workers: int = 1

    @property
    def devices(self) -> int:
        return math.prod(level.group for level in self.levels)

    @property
    def link(self) -> str:
        """The outermost kind of link that the group crosses, or "" for a single device."""
        return next((level.link for level in self.levels if level.group > 1), "")

    def __str__(self) -> str:
        crossed = [f"{level.group} {level.link}" for level in self.levels if level.group > 1]
        return " x ".join(crossed) or "1 device"

    @classmethod
    def from_data(cls, field: str, data: dict[str, Any]) -> "Group":
        """Reads the keys `levels` and `workers` of a table."""
        levels = fields.items(f"{field}.levels", data["levels"], "tables")
        if not 0 < len(levels) <= MAX_LEVELS:
            raise fields.wrong(f"{field}.levels", levels, f"a list of 1 to {MAX_LEVELS} tables")
        extents = [_extent(f"{field}.levels[{i}]", each) for i, each in enumerate(levels)]
        if math.prod(extent.size for extent in extents) > MAX_DEVICES:
            raise fields.wrong(f"{field}.levels", levels, f"at most {MAX_DEVICES} devices")
        return cls(tuple(extents), fields.count(f"{field}.workers", data.get("workers", 1)))

    def to_data(self) -> dict[str, Any]:
        levels = [
            {"link": each.link, "size": each.size, "group": each.group}
            | ({"wraps": True} if each.wraps else {})
            for each in self.levels
        ]
        return {"levels": levels} | ({"workers": self.workers} if self.workers > 1 else {})


@dataclass(frozen=True)
class Curve:
    """Straight lines from `latency` at no bytes through the knots, and on at `bandwidth`."""

    collective: str
    group: Group
    latency: float
    bandwidth: float
    bytes: tuple[int, ...]
    seconds: tuple[float, ...]
    origin: str = MEASURED
    error: float | None = None
    """The median relative error on sizes that were held out."""
    timed_bytes: tuple[int, ...] = ()
    timed_seconds: tuple[float, ...] = ()
    """The timings that it was fitted to, if they are kept. They are only ever drawn."""

    def __call__(self, nbytes: float) -> float:
        if nbytes > self.bytes[-1]:
            return self.seconds[-1] + (nbytes - self.bytes[-1]) / self.bandwidth
        if nbytes < self.bytes[0]:
            return self.latency + (self.seconds[0] - self.latency) * nbytes / self.bytes[0]
        return interpolate(self.bytes, self.seconds, nbytes)

    @classmethod
    def from_data(cls, field: str, data: Any) -> "Curve":
        required = ("collective", "levels", "latency", "bandwidth", "bytes", "seconds")
        optional = ("workers", "origin", "error", "timed_bytes", "timed_seconds")
        data = fields.record(field, data, required, optional)
        sizes, seconds = _points(field, data, "")
        error = data.get("error")
        curve = cls(
            fields.one_of(f"{field}.collective", data["collective"], KINDS),
            Group.from_data(field, data),
            fields.figure(f"{field}.latency", data["latency"], "seconds"),
            fields.figure(f"{field}.bandwidth", data["bandwidth"], "bytes a second"),
            sizes,
            seconds,
            fields.one_of(f"{field}.origin", data.get("origin", MEASURED), ORIGINS),
            None if error is None else fields.figure(f"{field}.error", error, "times", zero=True),
            *_points(field, data, "timed_"),
        )
        if not curve.group.link:
            raise fields.wrong(f"{field}.levels", data["levels"], "a group of 2 devices or more")
        if not sizes or any(a >= b for a, b in itertools.pairwise(sizes)):
            raise fields.wrong(f"{field}.bytes", data["bytes"], "one size or more, in rising order")
        if any(a > b for a, b in itertools.pairwise((curve.latency, *seconds))):
            raise fields.wrong(f"{field}.seconds", seconds, "times that never fall, from `latency`")
        return curve

    def to_data(self) -> dict[str, Any]:
        timed = {"timed_bytes": list(self.timed_bytes), "timed_seconds": list(self.timed_seconds)}
        return {
            "collective": self.collective,
            **self.group.to_data(),
            "origin": self.origin,
            **({} if self.error is None else {"error": self.error}),
            "latency": self.latency,
            "bandwidth": self.bandwidth,
            "bytes": list(self.bytes),
            "seconds": list(self.seconds),
            **(timed if self.timed_bytes else {}),
        }


def interpolate(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    """The straight line between the knots around `x`, or through the last two."""
    if len(xs) == 1:
        return ys[0]
    i = min(max(bisect.bisect_right(xs, x), 1), len(xs) - 1)
    y = ys[i - 1] + (ys[i] - ys[i - 1]) * ((x - xs[i - 1]) / (xs[i] - xs[i - 1]))
    return y if x > xs[i] else min(y, ys[i])


def _points(
    field: str, data: dict[str, Any], prefix: str
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    def column(unit: str) -> list[float]:
        name = f"{field}.{prefix}{unit}"
        values = fields.items(name, data.get(prefix + unit, []), "numbers")
        return [fields.figure(f"{name}[{i}]", value, unit) for i, value in enumerate(values)]

    sizes, seconds = column("bytes"), column("seconds")
    if len(sizes) != len(seconds):
        raise fields.FieldError(
            f"{field} has {len(sizes)} {prefix}bytes and {len(seconds)} {prefix}seconds. Give one "
            "time for each size, with decimal points and not commas.",
            f"{field}.{prefix}seconds",
        )
    return tuple(map(math.ceil, sizes)), tuple(seconds)


def _extent(field: str, data: Any) -> Extent:
    data = fields.record(field, data, ("link", "size", "group"), ("wraps",))
    size, group = (fields.count(f"{field}.{key}", data[key]) for key in ("size", "group"))
    if group > size:
        raise fields.wrong(f"{field}.group", group, f"at most its size, {size}")
    if not isinstance(data.get("wraps", False), bool):
        raise fields.wrong(f"{field}.wraps", data["wraps"], "true or false")
    return Extent(fields.text(f"{field}.link", data["link"]), size, group, data.get("wraps", False))
