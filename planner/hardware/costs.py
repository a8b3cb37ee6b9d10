"""The cost model that backends subclass."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.hardware.collectives import ALL_REDUCE, ALL_TO_ALL, PERMUTE, Collective
from planner.hardware.matmuls import Arithmetic, Attention, MatmulShape
from planner.hardware.topology import Topology


class Slowdowns(NamedTuple):
    """How many times as long an operation takes within a step as it does alone, in a loop."""

    matmuls: float = 1.0
    memory: float = 1.0
    """Operations that do no arithmetic to speak of."""
    collectives: float = 1.0
    narrow: float = 1.0
    """Matmuls of 8 bits or fewer, on top of `matmuls`."""


class CostModel:
    """The plain model: a roofline for compute, and rings for collectives.

    A model need know nothing of a profile's curves: the planner corrects it by them.
    """

    fitted: ClassVar[tuple[str, ...]] = ("launch_seconds",)
    """The figures under `extra` that are fitted to timed collectives, if a profile has them."""

    hidden_share = 0.75
    """The share of its time that a collective still costs beside compute, by slowing that."""

    prefetch_bytes = 0
    """How much of the next products' weights a device reads while it waits for a collective."""

    grouped_share = 1.0
    """The share of `rate_of` that ragged products reach, and Pallas kernels but for attention."""

    slowdowns = Slowdowns()
    """The methods price an operation alone, as it is timed. A plan's are multiplied by these."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology

    def collective_seconds(self, kind: str, axes: tuple[str, ...], nbytes: float) -> float:
        """Seconds for one collective among the devices along `axes`, sized as `Collective` is.

        A ring of n devices gathers or scatters V bytes in (n - 1) hops of V / n bytes, and an
        all-reduce does both. Over several rings the fastest goes first, and leaves V / n to the
        next; an all-to-all sends all V over each.
        """
        spans = [span for axis in axes for span in self.topology.axes[axis] if span.size > 1]
        if kind == PERMUTE:
            return max((s.link.latency + nbytes / s.link.bandwidth for s in spans), default=0.0)
        seconds = 0.0
        for span in sorted(spans, key=lambda span: (-span.link.bandwidth, span.link.latency)):
            hop = span.link.latency + nbytes / span.size / span.link.bandwidth
            seconds += (span.size - 1) * hop
            if kind != ALL_TO_ALL:
                nbytes /= span.size
        return 2 * seconds if kind == ALL_REDUCE else seconds

    def compute_seconds(
        self, flops: NDArray[np.float64], nbytes: NDArray[np.float64], dtype: str
    ) -> NDArray[np.float64]:
        """Seconds for one device to do `flops` on `dtype` while it reads and writes `nbytes`.

        `dtype` is JAX's name for a type. Only for a model whose `rate_of` depends on more than
        the type can it be the longer name of an `Arithmetic`.
        """
        profile = self.topology.profile
        rate = self.rate_of(Arithmetic.named(dtype))
        work = np.maximum(flops / rate, nbytes / profile.memory_bandwidth)
        return work + profile.matmul_latency * (flops > 0)

    def rate_of(self, arithmetic: Arithmetic) -> float:
        """FLOP/s of large matmuls, where a product of m x k by k x n counts 2 m k n in any type.

        A type that the profile does not list gets the default rate, except that float64 gets half
        of float32's, and a complex product is four real ones.
        """
        rates, dtype = self.topology.profile.flops, arithmetic.dtype
        if dtype in rates:
            return rates[dtype]
        if parts := arithmetic.of_parts():
            return self.rate_of(parts) / 4
        if dtype == "float64":
            return rates.get("float32", rates["default"]) / 2
        return rates["default"]

    def matmul_share(self, shape: MatmulShape) -> Any:
        """The share of `rate_of` that products of these shapes reach, which is at most 1."""
        return 1.0

    def attention_share(self, attention: Attention) -> float:
        """The share of `rate_of` that a fused attention kernel reaches, on its unmasked scores."""
        return 1.0

    def element_seconds(self, primitive: str) -> float:
        """What a JAX primitive takes beyond that, for each element of its largest array."""
        return 0.0

    def wire_itemsize(self, kind: str, dtype: Any) -> int:
        """Bytes that one element of `dtype` takes in a collective, if the compiler widens it."""
        return int(dtype.itemsize)

    def matmul_dtype(self, dtype: Any) -> Any:
        """The type that a value travels in when only default-precision matmuls read it."""
        return dtype

    def vector_tile(self) -> int:
        """A vector whose shards are no multiple of this length is gathered by an all-reduce."""
        return 1

    def legs(self, collective: Collective) -> tuple[Collective, ...]:
        """The collectives that the compiled module holds for one, if the compiler splits it up."""
        return (collective,)

    def scatter_tile(self, itemsize: int) -> tuple[int, ...]:
        """The tiles that a reduce-scatter's shards must be made of, if the compiler needs any."""
        return ()

    def can_combine(self, axes: tuple[str, ...]) -> bool:
        """Whether the compiler itself combines all-reduces over `axes`. If not, the module does."""
        return True

    def combined_bytes(self, kind: str) -> int | None:
        """The most of one kind that is sent together, where the user has set that by kind."""
        return None

    def can_scatter(self, axes: tuple[str, ...]) -> bool:
        """Whether a reduce-scatter over `axes` stays one, rather than becoming an all-reduce."""
        return True
