"""Finds the work that devices repeat because no plan could share it out among them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from planner import text
from planner.graph import sources
from planner.graph.ir import Graph, Op
from planner.rules.factors import OpShardingRule
from planner.rules.registry import UNSPLIT, has_rule
from planner.schedule.instructions import Compute, Schedule
from planner.schedule.simulator import Timeline
from planner.sharding.specs import Sizes

_WORTH_SAYING = 0.1
"""Of a step's time."""
_FEW_ELEMENTS = 4096
"""Any but a matmul on smaller arrays takes the time of its launch, which no split shortens."""
_ALIKE = 16
"""An operation does not decide the split of arrays that are this many times larger or smaller."""
_LISTED = 3


def repeated_work(schedule: Schedule, timeline: Timeline) -> list[str]:
    """Lines that say where such work is, and why. There are none unless it is much of the step.

    An operation that cannot be split is charged with its neighbours too, if they stay as whole as
    it is. They could be split, but only for a gather that would cost more than it saves.
    """
    graph, devices = schedule.graph, math.prod(schedule.sizes.values())
    spent, used = defaultdict[int, float](float), dict[int, int]()
    for event in timeline.events:
        if not event.collective and isinstance(each := event.instruction, Compute):
            spent[each.op] += event.total
            factors = tuple(range(len(schedule.workload.tasks[each.op].rule.sizes)))
            used[each.op] = schedule.split(each).count(factors)
    blocked = _blocked(schedule, used)
    lost, charged = defaultdict[tuple[str, str], float](float), set(blocked)
    for index in sorted(blocked, key=lambda index: -spent[index]):
        op, rule, most = graph.ops[index], schedule.workload.tasks[index].rule, blocked[index]
        # What each would take if it were split as far as this one goes, less a device's share.
        work = sum(spent[n] * used[n] for n in _kept_whole(graph, index, most, used, charged))
        name = op.eqn.params.get("what", op.primitive)
        if work:
            place = f"{name} at {sources.lines(op)[0]}"
            lost[place, _cause(op, rule, most)] += work * (1 / most - 1 / devices)
    if (total := sum(lost.values())) <= _WORTH_SAYING * timeline.seconds:
        return []
    rows = [
        f"  {text.share(seconds, timeline.seconds)}: {what} {cause}."
        for (what, cause), seconds in sorted(lost.items(), key=lambda row: -row[1])[:_LISTED]
    ]
    share = text.share(total, timeline.seconds)
    lead = f"{share} of this step is repeated work that could not be split over {devices} devices:"
    return [f"{lead} {rows[0].partition(': ')[2]}"] if len(lost) == 1 else [lead, *rows]


def _blocked(schedule: Schedule, used: Mapping[int, int]) -> dict[int, int]:
    """The large operations that cannot be cut into a block for each device, with their most."""
    workload, graph, devices = schedule.workload, schedule.graph, math.prod(schedule.sizes.values())
    found = {}
    for index, count in used.items():
        op, rule = graph.ops[index], workload.tasks[index].rule
        if count == devices or op.primitive in ("", "shard_map"):
            continue
        most = _most_blocks(workload.padding.divisors(index), rule.sizes, schedule.sizes)
        if count <= most < devices and (rule.flops or _elements(graph, index) >= _FEW_ELEMENTS):
            found[index] = most
    return found


def _kept_whole(
    graph: Graph, blocked: int, most: int, used: Mapping[int, int], charged: set[int]
) -> Iterator[int]:
    """An operation, and those that large arrays link to it and that are in no more blocks.

    It leaves out those that are `charged` to another, and adds the ones that it finds.
    """
    pending, size = [blocked], _elements(graph, blocked)
    while pending:
        yield (index := pending.pop())
        op = graph.ops[index]
        linked = list(graph.edge_ops[op.edge]) if op.edge >= 0 else []
        for value in op.operands + op.results:
            if _ALIKE * graph.types[value].size >= size:
                linked += [graph.producers[value], *(user for user, _ in graph.uses[value])]
        for other in linked:
            is_whole = other in used and used[other] <= most
            if is_whole and other not in charged and _elements(graph, other) <= _ALIKE * size:
                charged.add(other)
                pending.append(other)


def _elements(graph: Graph, index: int) -> int:
    """Of an operation's largest array."""
    op = graph.ops[index]
    return max((graph.types[value].size for value in op.operands + op.results), default=0)


def _most_blocks(divisors: tuple[int, ...], lengths: tuple[int, ...], sizes: Sizes) -> int:
    """Into how many blocks with work in them the mesh can cut some factors, found greedily."""
    cuts = [1] * len(divisors)
    for size in sorted(sizes.values(), reverse=True):
        fitting = [f for f, divisor in enumerate(divisors) if divisor % (cuts[f] * size) == 0]
        if fitting:
            cuts[max(fitting, key=lambda f: lengths[f] / cuts[f])] *= size
    return math.prod(map(min, cuts, lengths))


def _cause(op: Op, rule: OpShardingRule, most: int) -> str:
    if op.primitive in UNSPLIT:
        return f"is never split: {UNSPLIT[op.primitive]}"
    if not (rule.sizes or has_rule(op.eqn.primitive)):
        return "has no rule, so it runs replicated"
    if most == 1 and not rule.sizes:
        return "runs replicated: it needs all of its operands on one device"
    ways = "runs replicated" if most == 1 else f"can be split only {most} ways"
    return f"{ways}: the dimensions along which it splits have lengths {list(rule.sizes)}"
