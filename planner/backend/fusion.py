"""A model of a compiler: what it fuses, pads and copies, which decides what it keeps in memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from planner.hardware import fields

BREADTH_FIRST, LATENCY_HIDING = _SCHEDULERS = "breadth_first", "latency_hiding"
_SCRATCH = {"random_bits": 3.0, "select_and_scatter_add": 5.0, "top_k": 1.0}


class Operation(NamedTuple):
    """One use of a primitive. Each array has a global `shape`, a `dtype` and `nbytes`."""

    primitive: str
    params: Mapping[str, Any]
    operands: tuple[Any, ...]
    results: tuple[Any, ...]
    donated: bool = False
    """Whether its first operand is a donated argument that this primitive has not read before."""


@dataclass(frozen=True)
class Scratch:
    """Memory that an operation holds beside its arrays. Its size follows one of them."""

    array: int = 0
    """That array's position among the operands and then the results."""
    times: float = 0.0
    """A multiple of the array's size."""
    lanes: int = 1
    """The padding of the array's rows to a multiple of this length is added."""
    lasts: bool = False
    """Whether it is held until the array is last read, and not only while the operation runs."""

    def nbytes(self, array: Any, block: tuple[int, ...]) -> int:
        """The bytes on a device whose part of `array` has the shape `block`."""
        padding = math.prod(block[:-1]) * (-block[-1] % self.lanes) if block[1:] else 0
        return int((self.times * math.prod(block) + padding) * array.dtype.itemsize)


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """What a compiler does besides fusing chains of elementwise operations, as all of them do.

    The defaults are XLA's for a host. For what the fields cannot say, override a method.
    """

    repeats_costly: bool = False
    """It computes an exponential or a quotient again in each kernel, rather than store it."""
    into_matmuls: bool = False
    """A matrix product or a convolution computes its elementwise operands as it reads them."""
    into_reductions: bool = False
    scratch: Mapping[str, float] = field(default_factory=_SCRATCH.copy)
    """By primitive: the memory that it needs while it runs, as a multiple of its largest array."""
    lanes: int = 1
    """The length of a tile, to which a table's rows and a convolution's results are padded."""
    transposes_stacks: bool = False
    """It may transpose all of a scanned array before the loop, into a copy that suits the body."""
    copies_caches: bool = False
    """It copies a cache that a loop updates in place, into an order that suits the attention."""
    scatters_sums: bool = False
    """It makes a reduce-scatter of an all-reduce whose result is then sliced."""
    merges_sums: bool = False
    """It adds partial sums before it reduces them, also those that a loop accumulates."""
    gathers_narrowed: bool = False
    """It moves a narrowing cast of a gathered value before the gather."""
    scheduler: str = ""
    """How it orders kernels under plain `jax.jit`: "breadth_first" or "latency_hiding". By default
    they are taken to run in the program's order."""
    calls_libraries: bool = False
    """Its products and large sums read only stored arrays, each in one order of dimensions."""
    packing: float = 1.1
    """Temporaries take this multiple of their size, since they cannot be packed without gaps."""
    packs_stacks: bool = False
    """What a scan stacks has no gaps beside it, so `packing` does not apply there."""

    def __post_init__(self) -> None:
        mistake = f"Fusion was given the scheduler {self.scheduler!r}, which is not known."
        fields.check_known(self.scheduler or BREADTH_FIRST, _SCHEDULERS, mistake)

    def scratch_of(self, operation: Operation) -> Scratch | None:
        """What an operation holds beside its arrays: by default, what `lanes` and `scratch` say."""
        name = operation.primitive
        if self.lanes > 1 and (name == "gather" or name.startswith("scatter")):
            numbers = operation.params["dimension_numbers"]
            rows = numbers.offset_dims if name == "gather" else numbers.update_window_dims
            return Scratch(lanes=self.lanes) if rows else None
        if name not in self.scratch:
            return None
        sizes = [array.nbytes for array in operation.operands + operation.results]
        return Scratch(sizes.index(max(sizes)), self.scratch[name])

    def image_padding(self, images: float, features: int) -> float:
        """A convolution's result in memory, as a multiple of its size, for `images` on a device."""
        sides = math.ceil(images), features
        return min(math.ceil(side / self.lanes) * self.lanes / side for side in sides)

    def row_padding(self, length: int, cuts: Any) -> Any:
        """How many times as much memory rows take in all, if cut into `cuts` parts (an array).

        A search counts this once a compiled peak has come out far above its prediction.
        """
        tiles = length / self.lanes
        return -(-tiles // cuts) * cuts / math.ceil(tiles)

    def infers_shardings(self, images: float) -> bool:
        """Whether elementwise results can go without sharding constraints, in a program that has a
        convolution of so many `images` on a device."""
        return True

    def flat_order(self, shape: tuple[int, ...]) -> list[int]:
        """The order in which to put a block's dimensions before it is flattened to be sent."""
        return list(range(len(shape)))
