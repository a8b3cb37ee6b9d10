"""Lists the meshes and axes on which a pipeline could beat a plan, without searching any."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from planner.frontend.request import PlanRequest
from planner.schedule.instructions import Compute, Schedule
from planner.schedule.simulator import Timeline
from planner.searching.pipelining import wishes
from planner.searching.pipelining.outlook import Outlook
from planner.target.resolving import Target
from planner.target.shapes import NAMES, axes_of
from planner.transforms.variant import Variant


class Baseline(NamedTuple):
    """A plan without a pipeline, or a draft of one."""

    target: Target
    schedule: Schedule
    timeline: Timeline
    variant: Variant


class Prospect(NamedTuple):
    """A mesh and an axis of it, with the step that the outlook gives a pipeline there."""

    seconds: float
    target: Target
    axis: str
    counts: list[int]


def prospects(baseline: Baseline, request: PlanRequest, wanted: float) -> list[Prospect]:
    """Those that could take less than `wanted`, the quickest first."""
    seconds, waits, found = baseline.timeline.seconds, _waits(baseline), []
    if seconds - sum(waits.values()) > wanted:
        return []
    outlook = Outlook(baseline.schedule.workload, baseline.variant.microbatches)
    for each, axis, spared in _places(request, baseline.target, waits):
        work, stated = seconds - spared, request.options.microbatches
        counts = [stated] if stated else outlook.counts(each, axis, work)
        has_room = outlook.replica_bytes(each, axis) < request.options.memory_limit / 2
        if counts and has_room and each.mesh.shape[axis] <= (outlook.layers or math.inf):
            found.append(Prospect(outlook.seconds(each, axis, counts[0], work), each, axis, counts))
    return sorted((each for each in found if each.seconds < wanted), key=lambda x: x.seconds)


def _waits(plan: Baseline) -> dict[tuple[str, ...], float]:
    """By some axes: the seconds that a plan waits for bytes along them, or repeats products so
    as not to. Latency does not count, since a pipeline has its own."""
    target, found = plan.target, defaultdict[tuple[str, ...], float](float)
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
