"""What a collective costs in one search: the cost model, and what the search may use of it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from planner.hardware.collectives import ALL_GATHER, REDUCE_SCATTER
from planner.hardware.costs import CostModel
from planner.layouts.layout import Axes

_LEAST_SHARE = 0.25
"""Only collectives of one kind, group and trip of a loop combine, and those are often few."""
_GROUPS = 4
"""Many sums that wait are taken to fall into this many combined collectives."""


class Prices:
    """Seconds for collectives, remembered. One that is `forbidden` costs infinity."""

    def __init__(
        self,
        model: CostModel,
        forbidden: Collection[str],
        combined_bytes: Mapping[str, int],
        overlapped: Collection[str],
        waiting_sums: int = 0,
    ) -> None:
        self.model = model
        self.forbidden = forbidden
        self.combined_bytes = combined_bytes
        """For each kind that the compiler combines, how many bytes share one latency."""
        self.overlapped = overlapped
        """The kinds that can hide behind compute."""
        self._least_share = min(_LEAST_SHARE, _GROUPS / max(waiting_sums, 1))
        self.discounts = bool(combined_bytes) or model.slowdowns.collectives > 1
        """Whether any collective is cheaper when it is `combined`."""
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
        seconds = self.model.collective_seconds(kind, axes, nbytes)
        if combined:
            # Devices do not stand idle at a collective that nothing waits for.
            share = 1 / self.model.slowdowns.collectives
            if nbytes < (threshold := self.combined_bytes.get(kind, 0)):
                least = _LEAST_SHARE if kind == ALL_GATHER else self._least_share
                share *= max(nbytes / threshold, least)
            if share < 1:
                seconds -= self.model.collective_seconds(kind, axes, 0) * (1 - share)
        return max(float(seconds), 0.0)
