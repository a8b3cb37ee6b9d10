"""Small values that narrow a search. A pattern is a glob on paths, such as `*/embed`.

A pattern that matches a container matches every array in it.
"""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from planner.errors import PlannerError
from planner.hardware import fields
from planner.hardware.collectives import KINDS


@dataclass(frozen=True)
class Pin:
    """Fixes the layout of the arguments and results that match `pattern`.

    Matches that `spec` is not meant for, such as factored moments, stay free.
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
        axes = fields.items("BatchOn's axes", axes, "mesh axis names")
        if not all(isinstance(axis, str) for axis in axes):
            raise fields.wrong("BatchOn's axes", self.axes, "a list of mesh axis names")
        object.__setattr__(self, "axes", axes)


@dataclass(frozen=True)
class DataParallel:
    """Splits the batch over the whole mesh, and the state as in that stage of ZeRO.

    At stage 0 all state is replicated. Stage 1 splits the optimizer's. Stage 2 also reduces the
    gradients straight into shards. Stage 3 also splits the weights, and gathers each one anew for
    the backward pass.
    """

    batch_pattern: str
    zero: int = 0

    def __post_init__(self) -> None:
        fields.text("DataParallel's batch_pattern", self.batch_pattern)
        if not isinstance(self.zero, numbers.Integral) or not 0 <= int(self.zero) <= 3:
            raise fields.wrong("DataParallel's zero", self.zero, "0, 1, 2 or 3")


@dataclass(frozen=True, init=False)
class Forbid:
    """Rules out kinds of collective, by name."""

    collectives: tuple[str, ...]

    def __init__(self, *collectives: str) -> None:
        for name in collectives:
            if not isinstance(name, str):
                raise fields.wrong("Each of Forbid's arguments", name, "one collective's name")
            if name not in KINDS:
                raise PlannerError(
                    f"Forbid names {name!r}, which is no collective. {fields.choices(name, KINDS)}"
                )
        object.__setattr__(self, "collectives", collectives)

    def __repr__(self) -> str:
        return f"Forbid({', '.join(map(repr, self.collectives))})"


@dataclass(frozen=True)
class Like:
    """Gives arrays the layouts that another plan gives those of the same path, shape and dtype.

    `paths` renames: `{"params": "state/params"}` looks for `params/w` at `state/params/w`, and
    then only the paths that it names are matched. Without it, a path that the plan lacks is looked
    for at the end of its arguments' paths, so `params/w` and `result/params/w` find that array too.
    """

    plan: Any
    paths: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.plan, "_data"):
            raise fields.wrong("Like's plan", self.plan, "a Plan, from `step.plan(...)`")
        if self.paths is not None:
            paths = {
                own.strip("/"): fields.text(f"Like's paths[{own!r}]", its).strip("/")
                for own, its in fields.table("Like's paths", self.paths, "paths").items()
            }
            if not paths:
                raise fields.wrong("Like's paths", self.paths, "at least one pair, or None")
            object.__setattr__(self, "paths", paths)

    def __hash__(self) -> int:
        return hash(self.plan)

    def __repr__(self) -> str:
        paths = "" if self.paths is None else f", {self.paths!r}"
        return f"Like(<plan for {self.plan._data.name}>{paths})"


@dataclass(frozen=True)
class IgnoreAnnotations:
    """Drops the sharding constraints in the function. A `shard_map` stays."""


@dataclass(frozen=True)
class Trips:
    """Prices the `while` loops that match `where` at `count` trips. It changes no result.

    `where` is a glob on a loop's source line, such as `solver.py:40`, or on a name: that of its
    test, of its body, or of a `jax.jit` or `jax.named_scope` around it. Loops inside a
    `shard_map` or a `shardable` match too.
    """

    count: int
    where: str = "*"

    def __post_init__(self) -> None:
        fields.text("Trips' where", self.where)
        object.__setattr__(self, "count", _count("Trips' count", self.count, 0))


@dataclass(frozen=True)
class Microbatches:
    """Runs the batch in `count` parts, and adds their gradients up. It changes no result.

    With 1, the batch stays whole. Operations that mix examples, as a batch norm does, always do.
    """

    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", _count("Microbatches' count", self.count, 1))


@dataclass(frozen=True)
class Pipeline:
    """Makes a pipeline of the scans over layers, whose stages lie along the mesh's `axis`.

    Without `microbatches`, the search chooses their count. It changes no result.
    """

    axis: str
    microbatches: int | None = None

    def __post_init__(self) -> None:
        fields.text("Pipeline's axis", self.axis)
        if self.microbatches is not None:
            count = _count("Pipeline's microbatches", self.microbatches, 1)
            object.__setattr__(self, "microbatches", count)


def _count(what: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < least:
        raise fields.wrong(what, count, f"a whole number of at least {least}")
    return int(count)


Constraint = (
    Pin
    | BatchOn
    | DataParallel
    | Forbid
    | Like
    | IgnoreAnnotations
    | Trips
    | Microbatches
    | Pipeline
)
