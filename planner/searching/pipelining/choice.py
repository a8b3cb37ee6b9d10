"""Searches the pipelines that promise most, and keeps one if it beats the plan without."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from planner import text, tuning
from planner.backend.optimization import PIPELINING
from planner.errors import PlannerError
from planner.frontend.request import PlanRequest
from planner.progress import Progress
from planner.schedule.instructions import Compute
from planner.searching.deadline import Deadline
from planner.searching.economy.bargaining import Bargain
from planner.searching.fit import MemoryFit
from planner.searching.pipelining import wishes
from planner.searching.pipelining.outlook import Outlook
from planner.searching.plan_data import Measure, PlanData
from planner.searching.variants import best_plan
from planner.target.resolving import Target
from planner.target.shapes import NAMES, axes_of
from planner.transforms.pipelines.layers import Obstacle
from planner.transforms.pipelines.ticks import Staging
from planner.transforms.variant import Variant
from planner.tuning import BUDGETS


class _Prospect(NamedTuple):
    """A mesh and an axis of it, with the step that the outlook gives a pipeline there."""

    seconds: float
    target: Target
    axis: str
    counts: list[int]


class _Found(NamedTuple):
    seconds: float
    bargain: Bargain
    fit: MemoryFit


def forced(
    request: PlanRequest, deadline: Deadline, progress: Progress, measure: Measure
) -> PlanData:
    """The plan under the user's `Pipeline`, on a mesh that is settled."""
    first = Bargain(request)
    found = _climb(first, iter(first.economy.other_stagings), deadline, progress, math.inf)
    return best_plan(found.bargain, found.fit, measure)


def improved(
    plan: PlanData, request: PlanRequest, deadline: Deadline, progress: Progress, measure: Measure
) -> PlanData:
    """A pipelined plan that is clearly quicker; or `plan`, with a note if one would have been."""
    wanted, stated = (1 - tuning.PIPELINE_GAIN) * plan.seconds, wishes.stated_count(request)
    if PIPELINING not in request.target.optimizations or stated == 1:
        return plan
    best, notes = None, []
    for prospect in _prospects(plan, request, wanted)[: BUDGETS.pipeline_meshes]:
        to_beat = best.seconds if best else wanted
        if prospect.seconds > to_beat * (1 + tuning.PIPELINE_GAIN) or deadline.left() <= 0:
            break
        try:
            found = _searched(request, prospect, deadline, progress, to_beat)
        except Obstacle as obstacle:
            if prospect.seconds < (1 - tuning.PIPELINE_NOTED) * plan.seconds:
                notes.append(_note(plan, prospect, obstacle))
            continue
        best = found if found and found.seconds < to_beat else best
    if best:
        with contextlib.suppress(PlannerError):  # the compiler finds that it does not fit
            if (other := best_plan(best.bargain, best.fit, measure)).seconds < wanted:
                return _with_reason(other, plan)
    return replace(plan, notes=(*notes[:1], *plan.notes))


def _prospects(plan: PlanData, request: PlanRequest, wanted: float) -> list[_Prospect]:
    """Those that could take less than `wanted`, the quickest first."""
    target, found = plan.request.target, []
    waits = _waits(plan)
    if plan.seconds - sum(waits.values()) > wanted:
        return []
    outlook = Outlook(plan.schedule.workload, plan.variant.microbatches)
    for each, axis, spared in _places(request, target, waits):
        work, stated = plan.seconds - spared, wishes.stated_count(request)
        counts = [stated] if stated else outlook.counts(each, axis, work)
        has_room = outlook.replica_bytes(each, axis) < request.options.memory_limit / 2
        if counts and has_room and each.mesh.shape[axis] <= (outlook.layers or math.inf):
            found.append(
                _Prospect(outlook.seconds(each, axis, counts[0], work), each, axis, counts)
            )
    return sorted((each for each in found if each.seconds < wanted), key=lambda x: x.seconds)


def _waits(plan: PlanData) -> dict[tuple[str, ...], float]:
    """By some axes: the seconds that a plan waits for bytes along them, or repeats products so
    as not to. Latency does not count, since a pipeline has its own."""
    target, found = plan.request.target, defaultdict[tuple[str, ...], float](float)
    rules = plan.schedule.workload.program.rules
    for event in plan.timeline.events:
        if (sent := event.collective) and event.duration:
            latency = sent.trips * target.costs.collective_seconds(sent.kind, sent.axes, 0)
            found[sent.axes] += max(0.0, 1 - latency / event.duration) * event.total
        elif isinstance(each := event.instruction, Compute) and rules[each.op].flops:
            used = set(chain(*each.assignment))
            if idle := tuple(axis for axis in target.sizes if axis not in used):
                found[idle] += event.total * (1 - 1 / min(target.sizes[axis] for axis in idle))
    return found


def _places(
    request: PlanRequest, target: Target, waits: dict[tuple[str, ...], float]
) -> Iterator[tuple[Target, str, float]]:
    """Each mesh and axis that stages could lie along, and the waiting that this would spare.

    If the mesh is open, the stages may also be any number of the groups that the slowest link
    joins.
    """
    for axis in target.sizes:
        if not wishes.batch_on(request, axis):
            yield target, axis, sum(seconds for axes, seconds in waits.items() if axis in axes)
    levels = [level for level in target.topology.levels if level.size > 1]
    if request.meshes is None or request.meshes.named or wishes.batch_on(request, NAMES[0]):
        return
    groups = math.prod(level.size for level in levels if level.link == levels[0].link)
    spans = {axes: target.topology.spans(axes) for axes in waits}
    slow = sum(waits[axes] for axes, own in spans.items() if own and own[0].link == levels[0].link)
    for stages in (n for n in range(2, groups + 1) if groups % n == 0):
        shape = tuple(n for n in (stages, groups // stages, target.mesh.size // groups) if n > 1)
        if shape != target.mesh.axis_sizes:
            spared = slow * (1 - (stages < groups) / stages)
            yield request.meshes.target(axes_of(shape)), NAMES[0], spared


def _searched(
    request: PlanRequest, prospect: _Prospect, deadline: Deadline, progress: Progress, wanted: float
) -> _Found | None:
    """`None` if the function or the user's demands do not allow that mesh."""
    try:
        with deadline.paused():
            request = request.on(dict(prospect.target.mesh.shape))
    except Exception:  # whatever the user's function raises under that mesh
        return None
    graph, axis = Variant.quickest(request).cutter(request).graph, prospect.axis
    stagings = wishes.allowed(graph, axis, request.target.mesh.shape[axis], prospect.counts)
    wishes.check_constraints(graph, first := next(stagings))
    try:
        return _climb(Bargain(request, first), stagings, deadline, progress, wanted)
    except PlannerError:
        return None


def _climb(
    first: Bargain, others: Iterator[Staging], deadline: Deadline, progress: Progress, wanted: float
) -> _Found:
    """The best of a few counts of microbatches, or the first if that is far from `wanted`."""

    def searched(bargain: Bargain) -> _Found:
        fit = MemoryFit(bargain.prepared(bargain.economy.request), deadline, progress)
        found = (fit := bargain.settled(fit, fit.limit)).within(fit.limit)
        return _Found(found.seconds if found else math.inf, bargain, fit)

    left, best = deadline.left(), searched(first)
    took = left - deadline.left() if left < math.inf else 0.0
    for staging in islice(others, BUDGETS.pipeline_counts - 1):
        if deadline.left() < 2 * took or wanted * (1 + tuning.PIPELINE_NOTED) < best.seconds:
            break
        best = min(best, searched(Bargain(first.economy.request, staging)), key=lambda x: x.seconds)
    return best


def _note(plan: PlanData, prospect: _Prospect, obstacle: Obstacle) -> str:
    stages = prospect.target.mesh.shape[prospect.axis]
    return (
        f"A pipeline of {stages} stages along {prospect.axis} might be "
        f"{plan.seconds / prospect.seconds:.1f} times as quick, but {obstacle}."
    )


def _with_reason(plan: PlanData, without: PlanData) -> PlanData:
    mesh = ", ".join(f"{axis}={size}" for axis, size in without.boundary.mesh.shape.items())
    where = f" on the mesh {mesh}" * bool(without.mesh_notes)
    note = f"The best plan without a pipeline takes {text.seconds(without.seconds)}{where}."
    if without.mesh_notes:
        return replace(plan, mesh_notes=("The mesh was chosen for its pipeline.", note))
    return replace(plan, notes=(note, *plan.notes))
