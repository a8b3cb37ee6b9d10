"""What a device gains by reading weights into its on-chip memory while it waits for a collective.

It matters where products take as long as reading their weights does, as in decoding.
"""

from collections.abc import Sequence

from planner.hardware.costs import CostModel
from planner.hardware.matmuls import Arithmetic
from planner.schedule.instructions import Compute, Region, Schedule
from planner.schedule.spans import Placed


def prefetched_seconds(
    schedule: Schedule, order: Sequence[Placed], waits: Sequence[float], costs: CostModel
) -> list[float]:
    """By place in a block: how much of the seconds that it `waits` later products are spared."""
    bandwidth = costs.topology.profile.memory_bandwidth
    spared, wanted = [0.0] * len(order), 0.0
    # Twice round a loop, whose last wait is followed by its first product.
    scope = schedule.graph.scopes[schedule.graph.ops[order[0].op].scope]
    for place in [*reversed(range(len(order)))] * (1 + (scope.trips > 1)):
        if isinstance(each := order[place], Region):
            wanted = 0.0
        elif isinstance(each, Compute):
            wanted += _reading_seconds(schedule, each, costs)
        wanted = min(wanted, costs.prefetch_bytes / bandwidth)
        spared[place] = min(waits[place], wanted)
        wanted -= spared[place]
    return spared


def _reading_seconds(schedule: Schedule, compute: Compute, costs: CostModel) -> float:
    """By how much a product's reading of what was there from the start outlasts its arithmetic."""
    workload, task = schedule.workload, schedule.workload.tasks[compute.op]
    if not task.is_dot:
        return 0.0
    nbytes = sum(
        schedule.nbytes(buffer) * kind.itemsize / schedule.type(buffer).itemsize
        for buffer, kind in zip(compute.operands, task.operands, strict=True)
        if workload.slack.early[schedule.buffers[buffer].value]
    )
    flops = task.rule.flops / schedule.split(compute).count(tuple(range(len(task.rule.sizes))))
    arithmetic = flops / costs.rate_of(Arithmetic.named(task.dtype))
    return max(0.0, nbytes / costs.topology.profile.memory_bandwidth - arithmetic)
