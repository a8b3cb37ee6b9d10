"""`PlanData`: all that a plan holds. The public `Plan` wraps one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from jax.sharding import Mesh

from planner import tuning
from planner.analysis.stages import busy_shares
from planner.backend.compiled import read_peak
from planner.frontend.boundary import Boundary
from planner.frontend.limits import margin_note
from planner.frontend.request import PlanRequest
from planner.graph.ir import OpKind, Phase
from planner.hardware.collectives import Collective
from planner.lowering.executable import Executable
from planner.schedule.instructions import Schedule
from planner.schedule.memory import host_peak
from planner.schedule.simulator import Timeline
from planner.searching.notes import doubt_notes
from planner.searching.preparation import Prepared
from planner.transforms.variant import Variant


@dataclass(frozen=True, eq=False)
class PlanData:
    """Saving, reporting and running read this, and work nothing out again."""

    request: PlanRequest
    variant: Variant
    schedule: Schedule
    timeline: Timeline
    boundary: Boundary
    executable: Executable
    memory_limit: int
    profile: str
    """The name of the profile that priced it."""
    gap: float | None
    timed_out: bool
    notes: tuple[str, ...]
    mesh_notes: tuple[str, ...] = ()
    """How the mesh was chosen, if the planner chose it."""
    objective: float = math.inf
    """The ILP's sum for it, unless it was loaded."""

    @classmethod
    def of(
        cls,
        prepared: Prepared,
        schedule: Schedule,
        timeline: Timeline,
        boundary: Boundary,
        gap: float | None,
        timed_out: bool,
    ) -> "PlanData":
        """For a finished schedule and its timeline."""
        request, notes = prepared.request, list(prepared.notes)
        options, limit = request.options, request.options.memory_limit
        if timed_out:
            notes.append("The search stopped at time_limit, so another run may find another plan.")
        if timeline.peak_bytes > limit < options.usable_bytes:
            limit = options.usable_bytes
            notes.append(margin_note(options, timeline.peak_bytes))
        parts = schedule, timeline, boundary, Executable(request, schedule, boundary)
        profile = request.target.profile.name
        return cls(request, prepared.variant, *parts, limit, profile, gap, timed_out, tuple(notes))

    @property
    def name(self) -> str:
        return self.request.options.name

    @property
    def seconds(self) -> float:
        return self.timeline.seconds

    @property
    def peak_bytes(self) -> int:
        return self.timeline.peak_bytes

    @cached_property
    def host_bytes(self) -> int:
        """What one device has in its host's memory at once, at most."""
        return host_peak(self.schedule, self.boundary.state)

    @cached_property
    def model_flops(self) -> float:
        """Of a step on all devices together, without recomputation and without repeated work."""
        graph, rules = self.schedule.graph, self.schedule.workload.program.rules
        runs = {each.instruction.op: each.runs for each in self.timeline.events}
        needed = (index for index in runs if graph.ops[index].phase is not Phase.RECOMPUTE)
        busy = busy_shares(graph)
        return math.fsum(rules[n].flops * runs[n] * busy[graph.ops[n].scope] for n in needed)

    @cached_property
    def collectives(self) -> tuple[Collective, ...]:
        """In program order. That of a result is put down to the line that made the result."""
        graph, found = self.schedule.graph, []
        for event, each in self.timeline.sent():
            op = graph.ops[event.instruction.op]
            if op.kind is OpKind.SINK and not op.scope:
                op = graph.maker(op.operands[0]) or op
            found.append(replace(each, trips=each.trips * event.runs, source=op.source()))
        return tuple(found)

    @cached_property
    def unpriced(self) -> tuple[str, ...]:
        """The source lines whose price may be far off."""
        return tuple(dict.fromkeys(doubt_notes(self.schedule.workload.program).values()))


Measure = Callable[[PlanData], int | None]
"""`compiled_peak`, or what stands for it where several processes must all compile."""


def compiled_peak(plan: PlanData) -> int | None:
    """The compiler's figure for a plan's memory, or an estimate if it refuses it as too large.

    It is `None` without devices, since compiling for others takes far longer than a search, and for
    a program that these devices cannot compile, whose first call will say why.
    """
    target, limit = plan.request.target, plan.request.options.memory_limit
    if not isinstance(target.mesh, Mesh):
        return None
    try:
        return read_peak(plan.executable.compiled)
    except Exception as error:
        if (figures := target.compiler.refusal(error)) is None:
            return None
        needed, capacity = figures  # its own capacity may be under the limit
        share = needed / capacity if needed > capacity > 0 else tuning.REFUSED_EXCESS
        return max(needed, math.ceil(limit * share))
