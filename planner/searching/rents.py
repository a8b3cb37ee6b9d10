"""Puts a price on the memory of scanned weights that are gathered whole, ahead of their loops.

That saves one gather of each layer, a gain of a percent or so, and can fill a device to the brim.
"""

from collections import defaultdict
from dataclasses import replace

from planner import tuning
from planner.analysis.workload import Workload
from planner.formulation.nodes import End
from planner.formulation.space import Rent, SearchSpace
from planner.graph.ir import EdgeKind
from planner.hardware.collectives import ALL_GATHER
from planner.rules.factors import Work
from planner.searching.draft import DraftPlan


def with_rents(space: SearchSpace, found: DraftPlan) -> SearchSpace | None:
    """The space to search again, if `found` spends enough memory in that way."""
    stacks, target = _stacks(space.workload), found.prepared.request.target
    capacity, nodes = target.profile.memory_bytes, space.nodes
    if _gathered(found, set(stacks)) < tuning.BUDGETS.room[len(target.sizes) > 2] * capacity:
        return None
    rents = [
        Rent(
            space.workload.graph.types[value],
            End(nodes.of[sink], nodes.members[sink].operands[0]),
            tuning.ROOM_PRICE * found.seconds / capacity / len(sinks),
        )
        for value, sinks in stacks.items()
        for sink in sinks
    ]
    return replace(space, rents=tuple(rents))


def gathered_ahead(found: DraftPlan) -> int:
    """The bytes at the peak that such copies take."""
    return _gathered(found, set(_stacks(found.prepared.workload)))


def _stacks(workload: Workload) -> dict[int, list[int]]:
    """By each array that is given to the step and scanned: the sinks that take it into loops."""
    graph, found = workload.graph, defaultdict(list)
    for edge, ends in zip(graph.edges, graph.edge_ops, strict=True):
        if ends and edge.kind is EdgeKind.SLICED:
            (value,) = graph.ops[ends[0]].operands
            if workload.slack.early[value] and not graph.types[value].host:
                found[value].append(ends[0])
    return found


def _gathered(found: DraftPlan, stacks: set[int]) -> int:
    """The bytes at the peak in those of `stacks` that were gathered, or come of one that was."""
    buffers, program = found.schedule.buffers, found.schedule.workload.program
    gathers = (each for each in found.schedule.reshards if each.step.kind == ALL_GATHER)
    gathered = {buffers[each.target].value for each in gathers}
    for op, rule in zip(program.graph.ops, program.rules, strict=True):
        if rule.work in (Work.VIEW, Work.CHEAP) and not gathered.isdisjoint(op.operands):
            gathered.update(op.results)
    gathered &= stacks
    held = found.timeline.memory.at_peak()
    return sum(each.nbytes for each in held if buffers[each.buffer].value in gathered)
