"""What a backend says that its compiler and hardware can do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from planner.hardware.collectives import KINDS

REDUCE_SCATTER = "reduce_scatter"
COLLECTIVE_COMBINING = "collective_combining"
OVERLAP = "overlap"
COLLECTIVE_MATMUL = "collective_matmul"
DEFERRED_REDUCTION = "deferred_reduction"
RECOMPUTATION = "recomputation"
MICROBATCHING = "microbatching"
OFFLOAD = "offload"
PIPELINING = "pipelining"
USER_OPTIONS = "compiler_options"
"""The name under which the compile hook gets the user's own options, last."""
KNOWN: tuple[str, ...] = (
    REDUCE_SCATTER,
    COLLECTIVE_COMBINING,
    OVERLAP,
    COLLECTIVE_MATMUL,
    DEFERRED_REDUCTION,
)
KNOWN += (RECOMPUTATION, MICROBATCHING, OFFLOAD, PIPELINING)


@dataclass(frozen=True)
class Optimization:
    """Something that changes the search, the compile, or both. `disable` takes its name.

    The search knows these names:

    - "reduce_scatter": a partial sum may be reduced straight into shards. With `explicit`, the
      module spells the collective out, for compilers that would not make it from annotations.
    - "collective_combining": collectives that nothing waits for share one latency for every
      `threshold_bytes`.
    - "overlap": collectives and copies to and from the host run beside independent compute, and
      with `across_trips` beside that of a loop's neighbouring trip too.
    - "collective_matmul": a gather of a large product's operand, or a reduce-scatter of its result,
      runs in parts beside that product.
    - "deferred_reduction": a partial sum may be carried through a loop and reduced after it.
    - "recomputation": the search chooses what a backward pass keeps and what it computes again.
    - "microbatching": a batch, or a large loss, may run in parts.
    - "pipelining": scans over layers may become a pipeline along one axis of the mesh.
    - "offload": activations and an optimizer's state may wait in the host's memory. If the runtime
      pins only so much of that, `threshold_bytes` is one device's share.

    Any other name only sets compiler options.
    """

    name: str
    description: str = ""
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    disabled_options: Mapping[str, Any] = field(default_factory=dict)
    """Compiler options that turn it off, where the compiler would do it unasked."""
    explicit: bool = False
    threshold_bytes: int = 0
    kinds: tuple[str, ...] = KINDS
    """The collectives that the compiler combines, or overlaps."""
    packed: tuple[str, ...] = ()
    """Those that it combines by copying their operands into one buffer, and their results out."""
    across_trips: bool = False
    trip_option: str = ""
    """The compiler option for the most bytes that it gathers at once. Where memory allows, a plan
    sets it to what one trip of a scan gathers, so that all of that hides behind the trip before."""
    former_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By compiler option: what to set instead, for an older compiler that does not know it."""


REWRITES = (
    Optimization(DEFERRED_REDUCTION, "A sum over a loop is reduced once, after it."),
    Optimization(RECOMPUTATION, "Activations are kept or computed again, as memory allows."),
    Optimization(MICROBATCHING, "A batch or a loss that takes too much memory runs in parts."),
    Optimization(PIPELINING, "Across a slow link, scanned layers become the stages of a pipeline."),
)
"""Those that only change the program, and so need nothing of a compiler."""
