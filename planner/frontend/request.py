"""What one search starts from."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from jax.sharding import NamedSharding, PartitionSpec

from planner.frontend.constraints import Constraint
from planner.frontend.options import Options
from planner.frontend.signature import HOST, Place, Signature
from planner.frontend.tracing import Traced
from planner.graph.build import build_graph
from planner.graph.digest import graph_digest
from planner.graph.ir import Graph
from planner.rules.registry import has_rule
from planner.target.resolving import Target
from planner.target.shapes import Shape

_T = TypeVar("_T")
Given = NamedSharding | PartitionSpec | None
EARLIER = "the layouts of this function's first plan"


@dataclass(frozen=True, eq=False)
class PlanRequest:
    """A traced call, with the options and the hardware that it is to be planned for."""

    options: Options
    target: Target
    signature: Signature
    traced: Traced
    places: Sequence[Place]
    in_shardings: Sequence[Given]
    out_shardings: Sequence[Given]
    earlier: Mapping[int, PartitionSpec]
    """By argument: the layouts that an earlier signature's plan left the arrays in."""
    take_apart: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Any]]
    """From a call's dynamic arguments to pytrees of arrays, and what else a framework has there."""
    meshes: "OpenMesh | None" = None
    """If the mesh is still to be chosen. The target's is then only the first to try."""
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @property
    def paths(self) -> tuple[str, ...]:
        """Of the arguments, then of the results."""
        return tuple(place.path for place in (*self.places, *self.traced.places))

    @property
    def donated_positions(self) -> tuple[int, ...]:
        """Where the donated arrays' arguments stood among the call's positional ones."""
        positions = self.signature.positions
        count = len(positions) + len(self.signature.statics.positional)
        return tuple(n for n in positions if self.options.donated.has(n, count))

    @property
    def results_to_host(self) -> tuple[bool, ...]:
        """By result: whether its given sharding puts it in the host's memory."""
        return tuple(getattr(each, "memory_kind", None) == HOST for each in self.out_shardings)

    def constrained(self, constraints: Iterable[Constraint]) -> "PlanRequest":
        """With these constraints in place of its own."""
        return replace(self, options=replace(self.options, constraints=tuple(constraints)))

    def on(self, axes: Mapping[str, int]) -> "PlanRequest":
        """With its mesh settled as this one, unless it is settled already."""
        if self.meshes is None:
            return self
        return replace(self.meshes.request(axes), options=self.options)

    def digest(self) -> str:
        """Of the user's program, less the values of its constants."""
        return graph_digest(self.graph(self.options.annotations and not self.traced.foreign_axis))

    def graph(self, annotations: bool, narrow: bool = False) -> Graph:
        """The user's program, before the planner has done anything to it. Copies share it."""
        if annotations:
            self.traced.check_axes()
        build = functools.partial(
            build_graph, annotations=annotations, narrow=narrow, is_known=has_rule
        )
        return self.derived((annotations, narrow), lambda: build(self.traced.jaxpr))

    def derived(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` gives, which must follow from the trace and `key` alone. Copies share it."""
        if (key := (self.traced, key)) not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


class OpenMesh:
    """One call's request on each of the meshes that a cluster could have."""

    def __init__(
        self, target: Target, build: Callable[[Target], PlanRequest], first: list[Shape], named: int
    ) -> None:
        self.shapes = first
        """Those to try before any axis is split, the likeliest first."""
        self.named = named
        """How many axes, from the first, the user's constraints may name."""
        self._target, self._build = target, build
        self._jobs: dict[tuple[tuple[str, int], ...], PlanRequest] = {}

    def target(self, axes: Mapping[str, int]) -> Target:
        assert self._target.cluster is not None
        return self._target.on(self._target.cluster.with_mesh(**axes))

    def request(self, axes: Mapping[str, int]) -> PlanRequest:
        """With the function traced under that mesh."""
        key = tuple(axes.items())
        if key not in self._jobs:
            self._jobs[key] = self._build(self.target(axes))
        request = self._jobs[key]
        if request.options.annotations:
            request.traced.check_axes()
        return request
