"""Prices collectives on a torus of chips, and over the data-centre network between slices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from planner.backend import (
    Arithmetic,
    Attention,
    Collective,
    CostModel,
    MatmulShape,
    Slowdowns,
    Span,
    Topology,
)
from planner_tpu import optimizations, rates
from planner_tpu.tiles import LANES

_TILE_BYTES = 8192
_WIDE_UNITS = ("v6e", "tpu7x")  # Their matrix units are 256 wide, and the others' 128.
_SUBLANES = 8
_ON_CHIP_BYTES = (
    32 * 2**20
)  # Of the 64 MiB or more of a core's fast memory, half is taken to be free.
_LEAST_SHARE = 1 / 64  # What the vector unit reaches, to which XLA gives the thinnest products.
# In attention, a softmax takes as long as this much more width, and the masked part of the blocks
# on the diagonal as long as this many more keys.
_SOFTMAX_WIDTH = 128
_ROW_KEYS = 256


class TpuCostModel(CostModel):
    """Every side of the torus that a group extends along carries a share of the data.

    A line of chips takes in one link's bandwidth and a ring two. Groups that interleave along a
    side share its links, as do the devices of one chip. A gather across slices first crosses the
    network, while the data is smallest.
    """

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology)
        self._launch = topology.profile.extra_figure("launch_seconds")
        self._sparse_core = optimizations.scatters_on_all_sides(topology)
        figure = topology.profile.extra_figure
        self.hidden_share = min(figure("hidden_share", 0.2), 1.0)
        matmuls, memory, narrow = (
            figure(f"{of}_slowdown") or 1.0 for of in ("matmul", "memory", "narrow")
        )
        self.slowdowns = Slowdowns(matmuls, memory, narrow=narrow)
        self.grouped_share = min(figure("grouped_share") or 0.65, 1.0)
        self.prefetch_bytes = _ON_CHIP_BYTES
        self._attention = figure("attention_share") or 0.5
        self._unit = 256 if topology.profile.extra.get("generation") in _WIDE_UNITS else LANES

    def matmul_share(self, shape: MatmulShape) -> Any:
        """The matrix unit holds a square of one operand, and the other's rows stream past it."""

        def filled(size: Any, unit: int) -> Any:
            return size / (np.ceil(size / unit - 1e-6) * unit)

        _, m, n, k = shape
        ways = (
            filled(held, self._unit) * filled(rows, _SUBLANES) for held, rows in ((m, n), (n, m))
        )
        return np.maximum(filled(k, self._unit) * np.maximum(*ways), _LEAST_SHARE)

    def attention_share(self, attention: Attention) -> float:
        """`extra.attention_share` is that of long rows, with heads of 128."""
        _, width, keys = attention
        heads = width / (width + _SOFTMAX_WIDTH) * (1 + _SOFTMAX_WIDTH / 128)
        return min(1.0, self._attention * heads) * keys / (keys + _ROW_KEYS)

    def collective_seconds(self, kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        """Adds up the time within a chip, along the torus's sides, and between slices."""
        slices, sides, chip = self._split(axes)
        if not (slices or sides or chip):
            return 0.0
        if kind in ("permute", "all_to_all"):
            spans = [*slices, *sides, *chip]
            hops = sum(self._hops(span, kind) * span.link.latency for span in spans)
            return self._launch + hops + nbytes * max(self._load(span, kind) for span in spans)
        if kind == "reduce_scatter":
            nbytes = self._padded(axes, nbytes)
        seconds = 0.0
        for span in chip:
            seconds += _gather(span.size, nbytes, span.link.bandwidth) + span.link.latency
        if sides:
            sharing = 1 if chip else self.topology.grid[-1]
            seconds += _gather(_size(sides), nbytes, self._intake(sides, kind) / sharing)
            seconds += sum(self._hops(span, kind) * span.link.latency for span in sides)
        for span in slices:
            shard = nbytes / _size([*sides, *chip])
            seconds += _gather(span.size, shard, span.link.bandwidth) + span.link.latency
        return self._launch + seconds * (2 if kind == "all_reduce" else 1)

    def rate_of(self, arithmetic: Arithmetic) -> float:
        if arithmetic.of_parts():
            return super().rate_of(arithmetic)
        return rates.rate(self.topology.profile, arithmetic) / arithmetic.passes

    def matmul_dtype(self, dtype: Any) -> Any:
        """The matrix unit rounds float32 to bfloat16, and the compiler does so before sending."""
        return jnp.dtype(jnp.bfloat16) if dtype == jnp.float32 else dtype

    def vector_tile(self) -> int:
        return LANES

    def legs(self, collective: Collective) -> tuple[Collective, ...]:
        """A gather or a sum that reaches within and across slices sends only shards across."""
        if collective.kind == "reduce_scatter":
            padded = self._padded(collective.axes, collective.bytes)
            return (dataclasses.replace(collective, bytes=padded),)
        slices, sides, chip = self._split(collective.axes)
        if not (slices and (sides or chip)) or collective.kind not in ("all_gather", "all_reduce"):
            return (collective,)
        levels = {a: {span.level for span in self.topology.axes[a]} for a in collective.axes}
        within = dataclasses.replace(collective, axes=tuple(a for a in levels if levels[a] - {0}))
        across = dataclasses.replace(
            collective,
            axes=tuple(a for a in levels if 0 in levels[a]),
            bytes=collective.bytes // _size([*sides, *chip]),
        )
        if collective.kind == "all_gather":
            return across, within
        scatter, gather = (
            dataclasses.replace(within, kind=kind) for kind in ("reduce_scatter", "all_gather")
        )
        return scatter, across, gather

    def scatter_tile(self, itemsize: int) -> tuple[int, ...]:
        """Smaller or ragged shards make the compiler fall back on an all-reduce."""
        return _TILE_BYTES // itemsize // LANES, LANES

    def can_combine(self, axes: tuple[str, ...]) -> bool:
        """Each array crosses the network between slices in a transfer of its own."""
        return not self._split(axes)[0]

    def can_scatter(self, axes: tuple[str, ...]) -> bool:
        """The compiler makes an all-reduce and a slice of it in two cases.

        One is a group that reaches both within and across slices. The other is a group that fills
        a square or three-dimensional slice, on a chip without SparseCores: there the all-reduce
        has an algorithm that drives all sides at once, and the reduce-scatter has only one ring.
        """
        slices, sides, chip = self._split(axes)
        if slices:
            return not (sides or chip)
        shape = [side for side in self.topology.grid[1:-1] if side > 1]
        is_even = len(shape) == 3 or (len(shape) == 2 and shape[0] == shape[1] > 2)
        return self._sparse_core or not is_even or _size(sides) < math.prod(shape)

    def _padded(self, axes: tuple[str, ...], nbytes: float) -> int:
        """A reduce-scatter's bytes, with every shard a whole number of tiles."""
        unit = _TILE_BYTES * _size(self.topology.spans(axes))
        return math.ceil(nbytes / unit) * unit

    def _split(self, axes: tuple[str, ...]) -> tuple[list[Span], list[Span], list[Span]]:
        """The group's spans across slices, along the torus, and within a chip."""
        spans, last = self.topology.spans(axes), len(self.topology.levels) - 1
        return (
            [span for span in spans if span.level == 0],
            [span for span in spans if 0 < span.level < last],
            [span for span in spans if span.level == last],
        )

    def _is_ring(self, span: Span) -> bool:
        level = self.topology.levels[span.level]
        return level.wraps and span.size * span.stride >= level.size

    def _hops(self, span: Span, kind: str) -> int:
        if span.level == 0:
            return 1
        if kind == "permute":
            return span.stride
        return span.stride * (span.size // 2 if self._is_ring(span) else span.size - 1)

    def _intake(self, sides: Sequence[Span], kind: str) -> float:
        """Bytes a second into one chip, over the links of these sides."""
        links = sum((2 if self._is_ring(span) else 1) / span.stride for span in sides)
        if kind == "reduce_scatter" and not self._sparse_core:
            links = min(links, 2)
        return links * sides[0].link.bandwidth

    def _load(self, span: Span, kind: str) -> float:
        """Seconds on the span's busiest link, for each byte that every device sends."""
        on_torus = 0 < span.level < len(self.topology.levels) - 1
        if kind == "permute":
            share = 1.0
        elif on_torus:
            # What one half of the chips sends to the other crosses the middle of the side.
            half = span.size // 2
            share = half * (span.size - half) / span.size / (2 if self._is_ring(span) else 1)
        else:
            share = 1 - 1 / span.size
        sharing = span.stride * self.topology.grid[-1] if on_torus else 1
        return share * sharing / span.link.bandwidth


def _size(spans: Sequence[Span]) -> int:
    return math.prod(span.size for span in spans)


def _gather(size: int, nbytes: float, bandwidth: float) -> float:
    return (size - 1) / size * nbytes / bandwidth
