"""The ways to turn one traced function into a `Program`."""

from collections.abc import Hashable
from typing import NamedTuple

from planner.analysis.program import Program
from planner.backend import optimization
from planner.frontend.request import PlanRequest
from planner.graph.ir import Graph
from planner.graph.trips import StatedTrips, with_stated_trips
from planner.transforms.broadcasts import sink_broadcasts
from planner.transforms.casts import hoist_casts
from planner.transforms.checks import shrink_checks
from planner.transforms.counted_indices import batch_counted_indices
from planner.transforms.ffts import stage_ffts
from planner.transforms.fixed_windows import fix_windows
from planner.transforms.ghost_cells import drop_ghost_cells
from planner.transforms.interleaving import interleave
from planner.transforms.loops import stated_trips
from planner.transforms.microbatches.cuts import Cutter, TimeCut
from planner.transforms.padded_convolutions import fold_pads
from planner.transforms.parking import park
from planner.transforms.partial_sums import build_program
from planner.transforms.pipelines.ticks import Staging, pipelined
from planner.transforms.residuals.halving import Halving, halved
from planner.transforms.residuals.keeping import Keeping, with_keeping
from planner.transforms.residuals.pair import PassPair
from planner.transforms.residuals.passes import find_pairs
from planner.transforms.rolls import join_rolls
from planner.transforms.scatters import fold_scatters
from planner.transforms.sliced_products import trim_products
from planner.transforms.stacks import update_in_place

_WIDENINGS = (
    fix_windows,
    drop_ghost_cells,
    join_rolls,
    fold_pads,
    trim_products,
    shrink_checks,
    batch_counted_indices,
)
"""Each spells something so that it can be split, or split for fewer collectives."""


class Variant(NamedTuple):
    """Which transforms apply. A saved plan states these, since its steps are for that program."""

    annotations: bool
    """Whether the user's sharding constraints stay."""
    hoisted: bool
    """Whether casts are moved out of loops."""
    deferred: bool
    """Whether partial sums may outlast a loop's trips."""
    interleaved: bool = False
    """Whether recomputation waits for the part of the backward pass that needs it."""
    narrow: bool = False
    """Whether it has a narrow graph and `rules/narrow.py`'s rules, as only a saved plan may."""
    trips: StatedTrips = ()
    factors: tuple[int, ...] = ()
    """A saved plan's `factor_counts`, which say which of its operations are unreduced."""
    as_jit: bool = False
    """Whether it has only the rewrites that XLA makes too, as an estimate does."""
    sunk: bool = False
    """Whether broadcasts are moved into scans."""
    cuts: tuple[TimeCut, ...] = ()
    """What runs in parts. Each is for the graph that those before it give."""
    halving: Halving | None = None
    """The scans that are cut in two after that."""
    keeping: Keeping | None = None
    """What backward passes keep. Without it, the user's checkpoints stand as they were written."""
    pipeline: Staging | None = None
    """The pipeline that the scans over layers become after that."""
    parked: tuple[tuple[int, int], ...] = ()
    """The numbers of the arguments that stay on the host, each with that of its result."""

    @classmethod
    def of_jit(cls, request: PlanRequest) -> "Variant":
        """The program as `jax.jit` would compile it."""
        trips = stated_trips(request.graph(True), request.options.constraints)
        deferred = request.target.backend.fusion.merges_sums
        return cls(annotations=True, hoisted=False, deferred=deferred, trips=trips, as_jit=True)

    @classmethod
    def quickest(cls, request: PlanRequest) -> "Variant":
        """The one to use if memory is no concern."""
        deferred = optimization.DEFERRED_REDUCTION in request.target.optimizations
        options, hoisted = request.options, request.target.mesh.size > 1
        trips = stated_trips(request.graph(options.annotations), options.constraints)
        return cls(options.annotations, hoisted, deferred, trips=trips, sunk=True)

    @property
    def microbatches(self) -> int:
        outer = next((cut.count for cut in self.cuts if not cut.is_loss), 1)
        return outer * (self.pipeline.count if self.pipeline else 1)

    def rewritten(self, request: PlanRequest) -> Graph:
        """The request's graph after the transforms that come before `program`'s."""
        graph = self.cutter(request).graph
        if self.keeping:
            graph, _ = with_keeping(graph, self.pairs(request), self.keeping)
        graph = pipelined(graph, self.pipeline) if self.pipeline else graph
        graph = park(graph, dict(self.parked)) if self.parked else graph
        return interleave(graph) if self.interleaved else graph

    def cutter(self, request: PlanRequest) -> Cutter:
        """For the graph after this variant's `cuts` and `halving`."""

        def make() -> Cutter:
            if self.halving:
                return Cutter(
                    halved(self._replace(halving=None).cutter(request).graph, self.halving)
                )
            if not self.cuts:
                return Cutter(self._respelled(request))
            before = self._replace(cuts=self.cuts[:-1]).cutter(request)
            return Cutter(before.applied(self.cuts[-1]))

        return request.derived((Cutter, *self._key(request)), make)

    def pairs(self, request: PlanRequest) -> list[PassPair]:
        """Those of that graph."""
        graph = self.cutter(request).graph
        return request.derived((PassPair, *self._key(request)), lambda: find_pairs(graph))

    def _key(self, request: PlanRequest) -> tuple[Hashable, ...]:
        """All that decides the graph of `cutter`."""
        flags = self.annotations, self.narrow, self.as_jit, self.sunk
        return *flags, self.trips, self.cuts, self.halving, request.target.mesh.size

    def _respelled(self, request: PlanRequest) -> Graph:
        graph, devices = request.graph(self.annotations, self.narrow), request.target.mesh.size
        graph = with_stated_trips(graph, self.trips)
        if self.as_jit:
            return join_rolls(graph) if devices > 1 else graph
        graph = update_in_place(fold_scatters(sink_broadcasts(graph) if self.sunk else graph))
        if devices > 1 and not self.narrow:
            for widen in _WIDENINGS:
                graph = widen(graph)
            graph = stage_ffts(graph, devices)
        return graph

    def program(self, graph: Graph) -> "tuple[Program, Variant]":
        """For a `rewritten` graph. The variant comes back without `hoisted` if no cast moved."""
        lifted = hoist_casts(graph) if self.hoisted else graph
        program = build_program(
            lifted, through_loops=self.deferred, narrow=self.narrow, factors=self.factors
        )
        return program, self._replace(hoisted=lifted is not graph)
