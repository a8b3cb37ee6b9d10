"""What a collective costs in one search: the cost model, and what the search may use of it."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from planner.hardware.costs import CostModel
from planner.layouts.layout import Axes

_LEAST_SHARE = 0.25
"""Only collectives of one kind, group and trip of a loop combine, and those are often few."""
_GROUPS = 4
"""Where many sums wait, they are taken to fall into this many combined collectives. But nearly any
sum can join the all-reduce over all devices, so that one is taken to have them all."""


class Combining(NamedTuple):
    """How a compiler sends small collectives together."""

    kinds: Collection[str] = ()
    threshold_bytes: int = 0
    """How many bytes share one latency."""
    packed: Collection[str] = ()
    """The kinds whose operands are copied into one buffer, and whose results are copied out."""
    waiting_sums: int = 0
    """How many sums the program offers it at once."""


class Prices:
    """Seconds for collectives, remembered. One that is `forbidden` costs infinity."""

    def __init__(
        self,
        model: CostModel,
        forbidden: Collection[str],
        combining: Combining,
        overlapped: Collection[str],
    ) -> None:
        self.model = model
        self.forbidden = forbidden
        self.combining = combining
        self.overlapped = overlapped
        """The kinds that can hide behind compute."""
        self.discounts = bool(combining.kinds) or model.slowdowns.collectives > 1
        """Whether any collective has another price when it is `combined`."""
        self._known: dict[tuple[str, Axes, int, bool], float] = {}

    def nbytes(self, kind: str, size: int, dtype: Any) -> int:
        """The bytes of a collective of `size` elements."""
        return size * self.model.wire_itemsize(kind, dtype)

    def seconds(self, kind: str, axes: Axes, nbytes: int, combined: bool = False) -> float:
        """A `combined` collective pays only its share of the latency."""
        key = (kind, axes, nbytes, combined)
        seconds = self._known.get(key)
        if seconds is None:
            seconds = self._known[key] = self._seconds(*key)
        return seconds

    def _seconds(self, kind: str, axes: Axes, nbytes: int, combined: bool) -> float:
        if kind in self.forbidden or (kind == REDUCE_SCATTER and not self.model.can_scatter(axes)):
            return math.inf
        seconds = float(self.model.collective_seconds(kind, axes, nbytes))
        if not (combined and self.discounts):
            return seconds
        latency = min(self.model.collective_seconds(kind, axes, 0), seconds)
        sending = seconds - latency
        if kind in self.combining.kinds and nbytes < self.combining.threshold_bytes:
            latency, sending = self._as_part(kind, axes, nbytes, latency)
        # Devices do not stand idle at a collective that nothing waits for.
        return float(latency / self.model.slowdowns.collectives + sending)

    def _as_part(self, kind: str, axes: Axes, nbytes: int, latency: float) -> tuple[float, float]:
        """A small collective's shares of the latency, and of the rest, of a combined one."""
        _, threshold, packed, waiting_sums = self.combining
        topology, part = self.model.topology, nbytes / threshold
        sending = part * max(self.model.collective_seconds(kind, axes, threshold) - latency, 0.0)
        if kind in packed:
            sending += 4 * nbytes / topology.profile.memory_bandwidth
        least = _LEAST_SHARE
        if kind != ALL_GATHER and waiting_sums:
            everyone = math.prod(s.size for s in topology.spans(axes)) == topology.num_devices
            least = min(least, (1 if everyone and kind == ALL_REDUCE else _GROUPS) / waiting_sums)
        return latency * (part + least * (1 - part)), sending
