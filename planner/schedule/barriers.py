"""Passes that add the barriers without which XLA would hold more memory than was planned."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from planner import tuning
from planner.analysis.liveness import Storage, stored_peak
from planner.analysis.program import Program
from planner.graph.ir import OpKind, Phase
from planner.hardware.collectives import ALL_REDUCE
from planner.rules.factors import Work
from planner.schedule.instructions import Barrier, Compute, Method, Reshard, Schedule, work_of
from planner.sharding.steps import SLICE


def is_late(schedule: Schedule, buffer: int) -> bool:
    """Whether a buffer cannot be filled in advance, so that a barrier with it holds others back."""
    kind, value = schedule.type(buffer), schedule.buffers[buffer].value
    return not (kind.opaque or kind.host or schedule.workload.slack.early[value])


def _is_stored(schedule: Schedule, buffer: int) -> bool:
    return schedule.workload.liveness.storage[schedule.buffers[buffer].value] is not Storage.FUSED


def finish_forward_first(schedule: Schedule) -> Schedule:
    """Has the forward pass's own results computed before the first product of the backward pass.

    Nothing waits for a loss or a metric, so XLA may leave it until last, and keep the logits that
    it is computed from in memory all that time.
    """
    workload, block = schedule.workload, schedule.blocks[0]
    for position, each in enumerate(block):
        if not isinstance(each, Compute) or workload.graph.ops[each.op].phase is not Phase.BACKWARD:
            continue
        # A barrier on a value that would have been fused would cost memory itself.
        anchors = [
            buffer
            for buffer in each.operands
            if workload.liveness.storage[value := schedule.buffers[buffer].value] is Storage.OWN
            and not workload.slack.early[value]
        ]
        if anchors and workload.program.rules[each.op].work is Work.HEAVY:
            if not (results := _forward_results(schedule, each.op)):
                break
            anchor = max(anchors, key=lambda buffer: schedule.type(buffer).nbytes)
            barrier = Barrier(each.op, tuple(dict.fromkeys([anchor, *results])))
            block = [*block[:position], barrier, *block[position:]]
            return replace(schedule, blocks=[block, *schedule.blocks[1:]])
    return schedule


def _forward_results(schedule: Schedule, index: int) -> list[int]:
    """The buffers of the results that are made before an operation, and keep much memory alive."""
    graph, workload = schedule.graph, schedule.workload
    worth = tuning.EARLY_RESULT_SHARE * stored_peak(graph, workload.liveness)
    return [
        schedule.computes[maker].results[graph.ops[maker].results.index(value)]
        for value in map(graph.at_edge, graph.results)
        if 0 <= (maker := graph.producers[value]) < index
        and graph.ops[maker].phase is Phase.FORWARD
        if not (graph.types[value].host or graph.types[value].opaque)
        if _largest_source(workload.program, value) >= worth
    ]


def _largest_source(program: Program, result: int) -> int:
    """The bytes of the largest array on the way from the last products to a result."""
    graph = program.graph
    pending, seen = [result], {result}
    while pending:
        maker = graph.producers[pending.pop()]
        if maker >= 0 and not program.rules[maker].flops:
            pending += set(graph.ops[maker].operands) - seen
            seen.update(graph.ops[maker].operands)
    return max(graph.types[value].nbytes for value in seen)


def guard_reshards(
    schedule: Schedule, fetched_at: Mapping[int, int | None], *, explicit_scatter: bool
) -> Schedule:
    """Keeps each reshard where it was planned, and as it was planned.

    Under `Guards.gathers`, a gather waits for an activation: a barrier on the weight alone would
    still let it run at the very start. That is the last one made before the timeline has it start
    (`fetched_at`), so that it overlaps as it was priced. And XLA would make one collective of an
    all-reduce and a further all-reduce or slice, which the search has priced and passed over.
    """
    kinds = (ALL_REDUCE, SLICE) if explicit_scatter else (ALL_REDUCE,)
    merged = {each.source for each in schedule.reshards if each.step.kind in kinds}
    ops, rules = schedule.graph.ops, schedule.workload.program.rules

    def first_late(buffers: Iterable[int], filled: Container[int]) -> list[int]:
        return [each for each in buffers if each in filled and is_late(schedule, each)][:1]

    blocks = [list(block) for block in schedule.blocks]
    for block in blocks:
        filled, made = set[int](), list[tuple[int, int]]()
        for position, each in enumerate(block):
            if isinstance(each, Compute):
                filled.update(() if each.method is Method.UNSTACKED else each.results)
                stored = ops[each.op].kind in (OpKind.MOVE, OpKind.SOURCE)
                if schedule.guards.gathers and (stored or rules[each.op].work is Work.HEAVY):
                    made += [(each.op, buffer) for buffer in first_late(each.results, filled)]
                continue
            if isinstance(each, Reshard):
                before = None
                start = fetched_at.get(each.target, each.op)
                if each.hoistable and schedule.guards.gathers and start is not None:
                    latest = next(([buffer] for op, buffer in reversed(made) if op < start), [])
                    operands = (
                        schedule.computes[start].operands if start in schedule.computes else ()
                    )
                    if start < each.op:  # one that would have been fused must stay so
                        operands = tuple(b for b in operands if _is_stored(schedule, b))
                    before = tuple(first_late(operands, filled) or latest)
                after = each.step.kind == ALL_REDUCE and each.target in merged
                block[position] = each._replace(barrier_before=before, barrier_after=after)
            filled.update(one.target for one in work_of(each) if isinstance(one, Reshard))
    return replace(schedule, blocks=blocks)
