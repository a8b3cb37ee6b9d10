"""What a collective costs in one search: the cost model, and what the search may use of it."""

import math
from collections.abc import Collection
from typing import Any

from planner.hardware.collectives import REDUCE_SCATTER
from planner.hardware.costs import CostModel
from planner.layouts.layout import Axes


class Prices:
    """Seconds for collectives, remembered. One that is `forbidden` costs infinity."""

    def __init__(self, model: CostModel, forbidden: Collection[str], combine_bytes: int) -> None:
        self.model = model
        self.forbidden = forbidden
        self.combine_bytes = combine_bytes
        """How many bytes share one latency when collectives are combined, or zero."""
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
        if combined and nbytes < self.combine_bytes:
            latency = self.model.collective_seconds(kind, axes, 0)
            seconds -= latency * (1 - nbytes / self.combine_bytes)
        return max(float(seconds), 0.0)
