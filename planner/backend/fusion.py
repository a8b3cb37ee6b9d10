"""What a compiler fuses and expands, which decides what it keeps in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_ON_CPU = {"random_bits": 3.0, "select_and_scatter_add": 6.0}


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """Every compiler fuses chains of elementwise operations. The defaults are XLA's for CPUs."""

    repeats_costly: bool = False
    """It computes an exponential or a quotient again in each kernel, rather than store it."""
    into_matmuls: bool = False
    """A matrix product or a convolution computes its elementwise operands as it reads them."""
    into_reductions: bool = False
    scratch: Mapping[str, float] = field(default_factory=_ON_CPU.copy)
    """By primitive: the memory that it needs while it runs, as a multiple of its largest array."""
    lanes: int = 1
    """The length of a tile, to which a table's rows and a convolution's results are padded."""
    transposes_stacks: bool = False
    """It may transpose all of a scanned array before the loop, into a copy that suits the body."""
    copies_caches: bool = False
    """It copies a cache that a loop updates in place, into an order that suits the attention."""
    packing: float = 1.1
    """Temporaries take this multiple of their size, since they cannot be packed without gaps."""
