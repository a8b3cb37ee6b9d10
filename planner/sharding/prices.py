"""What a collective costs in one search: the cost model, and what the search may use of it."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from planner import tuning
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, Collective
from planner.hardware.costs import CostModel
from planner.rules.factors import OpShardingRule, Split
from planner.sharding.specs import Axes


class Combining(NamedTuple):
    """How a compiler sends small collectives together."""

    kinds: Collection[str] = ()
    threshold_bytes: int = 0
    """How many bytes share one latency."""
    packed: Collection[str] = ()
    """The kinds whose operands are copied into one buffer, and whose results are copied out."""
    waiting_sums: Sequence[int] = ()
    """The bytes of the sums that the program offers it at once."""


class Overlap(NamedTuple):
    """Which collectives a compiler runs beside compute."""

    kinds: Collection[str] = ()
    """Those that can hide behind independent compute."""
    across_trips: bool = False
    """Whether that may be the compute of a scan's neighbouring trip."""
    in_matmuls: Collection[str] = ()
    """Those that can hide behind the very product which reads or makes their array."""


class Prices:
    """Prices collectives and their overlap, for the ILP and the simulator alike."""

    def __init__(
        self,
        model: CostModel,
        forbidden: Collection[str],
        combining: Combining,
        overlap: Overlap,
    ) -> None:
        self.model = model
        self.forbidden = forbidden
        self.combining = combining
        self.overlap = overlap
        self.discounts = bool(combining.kinds) or model.slowdowns.collectives > 1
        """Whether any collective has another price when it is `combined`."""
        self._known: dict[tuple[str, Axes, int, bool], float] = {}

    def nbytes(self, kind: str, size: int, dtype: Any) -> int:
        """The bytes of a collective of `size` elements."""
        return size * self.model.wire_itemsize(kind, dtype)

    def seconds(self, kind: str, axes: Axes, nbytes: int, combined: bool = False) -> float:
        """What a search pays: the `cost`, or infinity for a collective that it may not use."""
        if kind in self.forbidden or (kind == REDUCE_SCATTER and not self.model.can_scatter(axes)):
            return math.inf
        return self.cost(kind, axes, nbytes, combined)

    def cost(self, kind: str, axes: Axes, nbytes: int, combined: bool = False) -> float:
        """A collective's seconds. One that is `combined` pays only its share of the latency."""
        key = (kind, axes, nbytes, combined)
        seconds = self._known.get(key)
        if seconds is None:
            seconds = self._known[key] = self._cost(*key)
        return seconds

    def exposed(self, seconds: Any, blocking: Any, window: float) -> Any:
        """How much of some collectives' `seconds` is left beside `window` seconds of compute.

        `blocking` is their part in the kinds that cannot overlap. Both may be arrays.
        """
        with np.errstate(invalid="ignore"):  # both may be infinite
            hidden = np.fmin(np.fmax(seconds - blocking, 0), window)
        return seconds - (1 - self.model.hidden_share) * hidden

    def inside(self, rule: OpShardingRule, split: Split) -> list[Collective] | None:
        """The collectives within an operation, or `None` if it cannot be split in that way."""
        if (wanted := rule.exchanges(split) if rule.exchanges else ()) is None:
            return None
        return [
            Collective(kind, axes, self.nbytes(kind, int(size), dtype), trips)
            for kind, named, size, dtype, trips, _ in wanted
            if (axes := tuple(axis for axis in split.sizes if axis in named))
        ]

    def saved_inside(self, rule: OpShardingRule, split: Split, compute: float) -> list[float]:
        """For each collective of `inside`: the seconds saved beside the operation's `compute`."""
        saved = []
        for each in (rule.exchanges(split) or ()) if rule.exchanges else ():
            if axes := tuple(axis for axis in split.sizes if axis in each.axes):
                hidden = 0.0
                if each.beside and each.kind in self.overlap.kinds:
                    nbytes = self.nbytes(each.kind, int(each.size), each.dtype)
                    hidden = min(compute, each.trips * self.cost(each.kind, axes, nbytes))
                compute -= hidden
                saved.append((1 - self.model.hidden_share) * hidden)
        return saved

    def joins_matmul(self, kind: str, axes: Axes) -> bool:
        """Whether a collective can become permutes round one ring, in the product beside it."""
        return kind in self.overlap.in_matmuls and len(self.model.topology.spans(axes)) == 1

    def _cost(self, kind: str, axes: Axes, nbytes: int, combined: bool) -> float:
        seconds = float(self.model.collective_seconds(kind, axes, nbytes))
        if not (combined and self.discounts):
            return seconds
        latency = min(self.model.collective_seconds(kind, axes, 0), seconds)
        sending = seconds - latency
        if kind in self.combining.kinds and nbytes < self._threshold(kind):
            latency, sending = self._as_part(kind, axes, nbytes, latency)
        # Devices do not stand idle at a collective that nothing waits for.
        return float(latency / self.model.slowdowns.collectives + sending)

    def _threshold(self, kind: str) -> int:
        return self.model.combined_bytes(kind) or self.combining.threshold_bytes

    def _as_part(self, kind: str, axes: Axes, nbytes: int, latency: float) -> tuple[float, float]:
        """A small collective's shares of the latency, and of the rest, of a combined one."""
        threshold, packed = self._threshold(kind), self.combining.packed
        topology, part = self.model.topology, nbytes / threshold
        sending = part * max(self.model.collective_seconds(kind, axes, threshold) - latency, 0.0)
        if kind in packed:
            sending += 4 * nbytes / topology.profile.memory_bandwidth
        return latency * (part + (1 - part) / self._company(kind, axes, nbytes)), sending

    def _company(self, kind: str, axes: Axes, nbytes: int) -> float:
        """Among how many a latency is shared. Only collectives of one kind and group combine.

        Nearly any sum can join the all-reduce over all devices. Any other collective is joined by
        about half of the sums that are of a like size, since those have the same reasons for it.
        """
        topology, sums = self.model.topology, self.combining.waiting_sums
        if not sums:
            return tuning.GATHERS_TOGETHER
        everyone = math.prod(span.size for span in topology.spans(axes)) == topology.num_devices
        if kind == ALL_REDUCE and everyone:
            return len(sums)
        company = max(1, sum(nbytes / 4 <= size <= 16 * nbytes for size in sums) / 2)
        return min(company, tuning.GATHERS_TOGETHER) if kind == ALL_GATHER else company
