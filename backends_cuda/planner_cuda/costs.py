"""Prices NCCL's collectives on GPUs that a fast link joins in domains, and a network beyond."""

import math
from typing import Any

import numpy as np

from planner.backend import Arithmetic, Attention, CostModel, MatmulShape, Slowdowns, Topology
from planner_cuda import optimizations, rates

# Point-to-point traffic uses too few of NCCL's channels to fill a network card.
_PERMUTE_SHARE_OF_NETWORK = 0.5
# Starting and storing a tile of the result takes as long as this much more depth. Published timings
# of five kinds of GPU give 100 to 200.
_TILE_OVERHEAD = 170
_TILE = 64
_LEAST_SHARE = 1 / 32  # What the CUDA cores reach, to which XLA gives the thinnest products.
_DEEP = 8192  # The depth of the matmuls whose rate a profile states.
# In attention, a softmax takes as long as this much more width, and a row's start and its partly
# masked blocks as long as this many more keys.
_SOFTMAX_WIDTH = 64
_ROW_KEYS = 200
_BACKWARD = 0.8  # The backward kernel's rate over the forward kernel's.


class CudaCostModel(CostModel):
    """A pipeline through both kinds of link at once, as fast as the slower of them allows.

    For n GPUs, g in each domain, a gather or a scatter of V bytes moves V (n - 1) / n through
    every GPU, and a domain's g network cards share that load. An all-reduce does it twice. With
    L the latency and T that transfer time, a collective takes L + T + ramp * sqrt(L T): the last
    term is the pipeline filling, which keeps messages of a few megabytes well below full speed.
    Two GPUs alone open fewer channels than more do, and reach `pair_share` of the inner link.
    """

    fitted = ("launch_seconds", "ramp")

    def __init__(self, topology: Topology) -> None:
        super().__init__(topology)
        self._launch = topology.profile.extra_figure("launch_seconds")
        self._ramp = topology.profile.extra_figure("ramp")
        self._pair = topology.profile.extra_figure("pair_share") or 1.0
        figure = topology.profile.extra_figure
        self.hidden_share = min(figure("hidden_share", 0.2), 1.0)
        matmuls, memory, narrow = (
            figure(f"{of}_slowdown") or 1.0 for of in ("matmul", "memory", "narrow")
        )
        self.slowdowns = Slowdowns(matmuls, memory, narrow=narrow)
        self._attention = figure("attention_share") or 0.7

    def matmul_share(self, shape: MatmulShape) -> Any:
        """Less for a short sum, and for sides that end in part of a tile."""
        _, m, n, k = shape
        filled = m * n / (np.ceil(m / _TILE - 1e-6) * np.ceil(n / _TILE - 1e-6) * _TILE**2)
        share = filled * k / (k + _TILE_OVERHEAD) * (1 + _TILE_OVERHEAD / _DEEP)
        return np.clip(share, _LEAST_SHARE, 1)

    def attention_share(self, attention: Attention) -> float:
        """`extra.attention_share` is that of a forward pass over long rows, with heads of 128."""
        backward, width, keys = attention
        heads = min(width, 128) / (min(width, 128) + _SOFTMAX_WIDTH) * (1 + _SOFTMAX_WIDTH / 128)
        return self._attention * heads * keys / (keys + _ROW_KEYS) * (_BACKWARD if backward else 1)

    def rate_of(self, arithmetic: Arithmetic) -> float:
        if arithmetic.of_parts():
            return super().rate_of(arithmetic)
        return rates.rate(self.topology.profile, arithmetic) / arithmetic.passes

    def combined_bytes(self, kind: str) -> int | None:
        return optimizations.threshold(self.topology.compiler_options, kind)

    def collective_seconds(self, kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        """The launch, each link's latency for every hop, and the transfer at the links' speeds."""
        spans = self.topology.spans(axes)
        if not spans:
            return 0.0
        total = math.prod(span.size for span in spans)
        latency, transfer, inside = self._launch, 0.0, 1
        for span in reversed(spans):
            link, size = span.link, span.size
            is_network = link != self.topology.profile.links[0]
            if kind == "permute":
                hops, share = 1.0, 1 / _PERMUTE_SHARE_OF_NETWORK if is_network else 1.0
            elif kind == "all_to_all":
                hops, share = size - 1, (size - 1) * inside / total
            elif kind == "all_reduce":
                # NCCL turns from rings to trees where they have fewer steps.
                hops = 2 * min(size - 1, 3 * math.log2(size))
                share = 2 * (total - 1) / total / inside
            else:
                hops, share = (size - 1) * total / (size * inside), (total - 1) / total / inside
            if total == 2 and not is_network and kind != "permute":
                share /= self._pair
            latency += hops * link.latency
            transfer = max(transfer, share * nbytes / link.bandwidth)
            inside *= size
        return latency + transfer + self._ramp * math.sqrt(latency * transfer)
