"""What one search starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax.sharding import NamedSharding, PartitionSpec

from planner.api.options import Options
from planner.api.signature import Place, Signature
from planner.api.target import Target
from planner.api.tracing import Traced

Given = NamedSharding | PartitionSpec | None
EARLIER = "the layouts of this function's first plan"


@dataclass(frozen=True, eq=False)
class Job:
    options: Options
    target: Target
    signature: Signature
    traced: Traced
    places: Sequence[Place]
    in_shardings: Sequence[Given]
    out_shardings: Sequence[Given]
    earlier: Mapping[int, PartitionSpec]
    """By argument: the layouts that an earlier signature's plan left the arrays in."""
