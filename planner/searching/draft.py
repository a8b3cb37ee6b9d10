"""A schedule that a search has found, and how it becomes a plan if it is kept."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from jax.sharding import PartitionSpec

from planner import tuning
from planner.backend.optimization import COLLECTIVE_COMBINING, OVERLAP
from planner.frontend import shardings
from planner.frontend.boundary import Boundary
from planner.frontend.request import Given
from planner.schedule.finishing import finish
from planner.schedule.instructions import Guards, Schedule
from planner.schedule.memory import host_peak
from planner.schedule.simulator import Simulator, Timeline
from planner.searching.plan_data import PlanData
from planner.searching.preparation import Prepared


@dataclass(frozen=True, eq=False)
class DraftPlan:
    """Its schedule has none of the planner's barriers and buckets, which depend on its peak."""

    prepared: Prepared
    simulator: Simulator
    schedule: Schedule
    timeline: Timeline
    objective: float
    """The ILP's sum, which is usually a little above the simulator's `seconds`."""
    gap: float
    timed_out: bool
    lean: bool = False
    """Whether it gets every barrier that saves memory, whatever the limit is."""

    @property
    def seconds(self) -> float:
        return self.timeline.seconds

    @property
    def peak_bytes(self) -> int:
        return self.timeline.peak_bytes

    @property
    def host_share(self) -> float:
        """What it offloads, over the most that it may."""
        variant, graph = self.prepared.variant, self.schedule.graph
        if not (variant.parked or (variant.keeping and variant.keeping.offloaded)):
            return 0.0
        given = zip(graph.arguments, self.prepared.request.signature.arrays, strict=True)
        theirs = sum(self.schedule.nbytes(self.schedule.at_edge(e)) for e, x in given if x.host)
        ours = host_peak(self.schedule, self.prepared.pairs) - theirs
        return ours / (self.prepared.request.options.host_memory_limit or math.inf)

    @cached_property
    def plan(self) -> PlanData:
        """With its schedule finished, and simulated again in its final order."""
        request, hoisted = self.prepared.request, self.timeline.memory.peak_if_hoisted
        limit = request.options.memory_limit
        gathers, ahead = self.lean or self.schedule.repeats or hoisted > limit, 0
        overlap = request.target.optimizations.get(OVERLAP)
        combines = COLLECTIVE_COMBINING in request.target.optimizations
        if (
            overlap
            and overlap.trip_option
            and combines
            and not (gathers or self.timeline.shortfall)
        ):
            ahead = self.schedule.trip_gather_bytes
        guards = Guards(
            gathers=gathers,
            by_trip=tuning.LEAST_TRIP_BYTES < ahead <= (limit - hoisted) / 2,
            forward=self.lean or self.peak_bytes > tuning.GUARDED_ABOVE * limit,
        )
        schedule = finish(self.schedule, request.target, guards, self.timeline)
        timeline, boundary = self.simulator.run(schedule, self.peak_bytes), self._boundary()
        plan = PlanData.of(self.prepared, schedule, timeline, boundary, self.gap, self.timed_out)
        return replace(plan, objective=self.objective)

    def _boundary(self) -> Boundary:
        """A spec that the user gave stays as it was written, and state leaves as it came."""
        request, state = self.prepared.request, self.prepared.demands.state
        schedule, graph = self.schedule, self.schedule.graph

        def spec(edge: int, given: Given) -> PartitionSpec:
            if given is not None and PartitionSpec.UNCONSTRAINED not in shardings.spec_of(given):
                return shardings.spec_of(given)
            return schedule.buffers[schedule.at_edge(edge)].sharding.spec()

        ins = list(map(spec, graph.arguments, request.in_shardings))
        outs = list(map(spec, graph.results, request.out_shardings))
        for argument, result in state.items():
            if request.out_shardings[result] is None:
                outs[result] = ins[argument]
        arguments = list(zip(self.prepared.arguments, ins, strict=True))
        results = list(zip(self.prepared.results, outs, strict=True))
        return Boundary(request.target.own_mesh, request.paths, arguments, results, state)
