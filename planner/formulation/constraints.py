"""Small values that narrow a search. A pattern is a glob on paths, such as `*/embed`.

A pattern that matches a container matches every array in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import PartitionSpec

from planner.errors import PlannerError
from planner.hardware import fields
from planner.hardware.collectives import KINDS


@dataclass(frozen=True)
class Pin:
    """Fixes the layout of the arguments and results that match `pattern`.

    Matches with fewer dimensions than `spec` has entries, such as factored moments, stay free.
    """

    pattern: str
    spec: PartitionSpec

    def __post_init__(self) -> None:
        fields.text("Pin's pattern", self.pattern)
        if not isinstance(self.spec, PartitionSpec):
            raise fields.wrong("Pin's spec", self.spec, "a PartitionSpec, such as P('x', None)")


@dataclass(frozen=True)
class BatchOn:
    """Splits these arguments' leading dimension over `axes`, and follows it through the program."""

    pattern: str
    axes: str | tuple[str, ...]

    def __post_init__(self) -> None:
        fields.text("BatchOn's pattern", self.pattern)
        axes = (self.axes,) if isinstance(self.axes, str) else self.axes
        object.__setattr__(self, "axes", fields.items("BatchOn's axes", axes, "mesh axis names"))


@dataclass(frozen=True)
class DataParallel:
    """Splits the batch over the whole mesh, and the state as in that stage of ZeRO.

    At stage 0 the state is replicated. Stages 1 and 2 split the optimizer's part of it, and stage
    3 splits the weights as well.
    """

    batch_pattern: str
    zero: int = 0

    def __post_init__(self) -> None:
        fields.text("DataParallel's batch_pattern", self.batch_pattern)
        if self.zero not in (0, 1, 2, 3):
            raise fields.wrong("DataParallel's zero", self.zero, "0, 1, 2 or 3")


@dataclass(frozen=True, init=False)
class Forbid:
    """Rules out kinds of collective, by name."""

    collectives: tuple[str, ...]

    def __init__(self, *collectives: str) -> None:
        for name in collectives:
            if name not in KINDS:
                raise PlannerError(
                    f"Forbid names {name!r}, which is no collective. {fields.choices(name, KINDS)}"
                )
        object.__setattr__(self, "collectives", collectives)


@dataclass(frozen=True)
class Like:
    """Gives arrays the layouts that another plan gives those of the same path, shape and dtype.

    `paths` renames: `{"params": "state/params"}` looks for `params/w` at `state/params/w`, and
    then only the paths that it names are matched.
    """

    plan: Any = field(repr=False)
    paths: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.plan, "_leaves"):
            raise fields.wrong("Like's plan", self.plan, "a Plan, from `step.plan(...)`")
        if self.paths is not None:
            for own, its in fields.table("Like's paths", self.paths, "paths").items():
                fields.text(f"Like's paths[{own!r}]", its)


@dataclass(frozen=True)
class IgnoreAnnotations:
    """Drops the sharding constraints in the function. A `shard_map` stays."""


Constraint = Pin | BatchOn | DataParallel | Forbid | Like | IgnoreAnnotations
