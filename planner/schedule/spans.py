"""How far a compiler can move each transfer of a block: the work that it follows and precedes.

Views, casts and whatever is fused take no place in the order, since they move with the transfer.
"""

from collections.abc import Sequence

from planner.analysis.liveness import Storage
from planner.graph.ir import EdgeKind, OpKind
from planner.rules.factors import Work
from planner.schedule.instructions import Barrier, Compute, Region, Reshard, Schedule

Placed = Compute | Reshard | Barrier | Region


def spans_of(schedule: Schedule, order: Sequence[Placed], pipelined: bool) -> list[tuple[int, int]]:
    """By place in `order`: the first place after its operands are made, and that of the first
    work which reads its results. In a `pipelined` loop, either may be in a neighbouring trip."""
    graph, count = schedule.graph, len(order)
    arrays, light = list(map(_arrays, order)), [_is_light(schedule, each) for each in order]
    kinds = [graph.edge_kind(graph.ops[each.op]) for each in order]
    ready: dict[int, int] = {}
    firsts = []
    for place, (each, (reads, writes)) in enumerate(zip(order, arrays, strict=True)):
        first = max([ready[buffer] for buffer in reads if buffer in ready], default=0)
        firsts.append(first)
        if isinstance(each, Compute) and graph.ops[each.op].kind is OpKind.SOURCE:
            if graph.is_outer(graph.ops[each.op]):
                first = place
            elif pipelined and kinds[place] is EdgeKind.SLICED:
                first = -count
        if not light[place]:
            # What needs no product, as the scale of a weight does not, is computed when it suits.
            is_free = first <= 0 and not schedule.workload.program.rules[each.op].flops
            first = 0 if is_free else place + 1
        ready.update(dict.fromkeys(writes, first))

    needed: dict[int, int] = {}
    lasts = [count] * count
    for place in range(count - 1, -1, -1):
        each, (reads, writes) = order[place], arrays[place]
        last = lasts[place] = min([needed[b] for b in writes if b in needed], default=count)
        if isinstance(each, Compute) and graph.ops[each.op].kind is OpKind.SINK:
            if graph.is_outer(graph.ops[each.op]):
                last = place
            elif pipelined and kinds[place] is EdgeKind.STACKED:
                last = 2 * count
        elif not light[place]:
            last = place
        if not isinstance(each, Barrier):
            needed.update({buffer: min(last, needed.get(buffer, last)) for buffer in reads})
    return list(zip(firsts, lasts, strict=True))


def _arrays(each: Placed) -> tuple[Sequence[int], Sequence[int]]:
    """The buffers that it reads, and those that it fills."""
    if isinstance(each, Compute):
        return each.operands, each.results
    if isinstance(each, Reshard):
        return (each.source,), (each.target,)
    return (each.buffers, each.buffers) if isinstance(each, Barrier) else ((), ())


def _is_light(schedule: Schedule, each: Placed) -> bool:
    """Whether it is ready as soon as its operands are, and can wait as long as its results."""
    if not isinstance(each, Compute):
        return True
    workload, op = schedule.workload, schedule.graph.ops[each.op]
    if op.kind is not OpKind.PRIMITIVE or workload.tasks[each.op].host_way:
        return True
    if each.collectives:
        return False
    fused = all(workload.liveness.storage[value] is Storage.FUSED for value in op.results)
    scalar = not any(schedule.graph.types[value].shape for value in op.operands + op.results)
    moves = workload.program.rules[each.op].work in (Work.VIEW, Work.CHEAP)
    return bool(op.results) and (fused or scalar or moves)
