"""How far a compiler can move each transfer of a block: the work that it follows and precedes.

Views, casts and whatever is fused take no place in the order, since they move with the transfer.
"""

from collections.abc import Sequence

from planner.graph.ir import EdgeKind, OpKind
from planner.schedule.instructions import Barrier, Compute, Region, Reshard, Schedule

Placed = Compute | Reshard | Barrier | Region


def spans_of(schedule: Schedule, order: Sequence[Placed], pipelined: bool) -> list[tuple[int, int]]:
    """By place in `order`: the first place after its operands are made, and that of the first
    work which reads its results. In a `pipelined` loop, either may be in a neighbouring trip."""
    graph, count, rules = schedule.graph, len(order), schedule.workload.program.rules
    arrays, is_light = list(map(_arrays, order)), schedule.workload.is_light
    light = [
        type(each) is not Compute or (is_light[each.op] and not each.collectives) for each in order
    ]
    ends = {
        place: op
        for place, each in enumerate(order)
        if type(each) is Compute and (op := graph.ops[each.op]).edge >= 0
    }
    ready: dict[int, int] = {}
    firsts = []
    for place, (reads, writes) in enumerate(arrays):
        known = [ready[buffer] for buffer in reads if buffer in ready]
        firsts.append(first := max(known) if known else 0)
        if (end := ends.get(place)) and end.kind is OpKind.SOURCE:
            if graph.is_outer(end):
                first = place
            elif pipelined and graph.edge_kind(end) is EdgeKind.SLICED:
                first = -count
        if not light[place]:
            # What needs no product, as the scale of a weight does not, is computed when it suits.
            first = 0 if first <= 0 and not rules[order[place].op].flops else place + 1
        for buffer in writes:
            ready[buffer] = first

    needed: dict[int, int] = {}
    lasts = [count] * count
    for place in range(count - 1, -1, -1):
        reads, writes = arrays[place]
        known = [needed[buffer] for buffer in writes if buffer in needed]
        last = lasts[place] = min(known) if known else count
        if (end := ends.get(place)) and end.kind is OpKind.SINK:
            if graph.is_outer(end):
                last = place
            elif pipelined and graph.edge_kind(end) is EdgeKind.STACKED:
                last = 2 * count
        elif not light[place]:
            last = place
        for buffer in reads if type(order[place]) is not Barrier else ():
            if needed.get(buffer, last) >= last:
                needed[buffer] = last
    return list(zip(firsts, lasts, strict=True))


def _arrays(each: Placed) -> tuple[Sequence[int], Sequence[int]]:
    """The buffers that it reads, and those that it fills."""
    if isinstance(each, Compute):
        return each.operands, each.results
    if isinstance(each, Reshard):
        return (each.source,), (each.target,)
    return (each.buffers, each.buffers) if isinstance(each, Barrier) else ((), ())
