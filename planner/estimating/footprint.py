"""What one device holds over a step whose kernels run in the compiler's own order."""

from collections import Counter

from planner.estimating.kernels import Launch, Launches
from planner.estimating.schedulers import Scheduler
from planner.schedule.memory import Allocation, LiveBytes


def footprint(launches: Launches, scheduler: Scheduler) -> LiveBytes:
    """Time counts the kernels as they run, and a loop's body once."""
    ops: list[int] = []
    spans: dict[Launch, tuple[int, int]] = {}

    def run(scope: int) -> None:
        for launch in scheduler(launches.blocks[scope]):
            first = spans.get(launch, (len(ops),))[0]
            ops.append(launch.op)
            for inner in launch.scopes:
                run(inner)
            spans[launch] = first, len(ops)

    run(0)
    arrays, found = launches.arrays, []
    starts, ends = [0] * len(arrays), [0] * len(arrays)
    for launch, (first, end) in spans.items():
        found += [Allocation(buffer, first, end, n, inside=True) for buffer, n in launch.scratch]
        for array in launch.writes:
            starts[array] = first
        for array in (*launch.reads, *launch.writes):
            ends[array] = max(ends[array], end)
    for array in launches.lasting:
        ends[array] = len(ops) + 1
    for launch, (_, end) in spans.items():
        if launch.overwrites:
            freed = Counter(arrays[each].nbytes for each in launch.reads if ends[each] == end)
            for array in launch.writes:
                freed[arrays[array].nbytes] -= 1
                starts[array] = end if freed[arrays[array].nbytes] >= 0 else starts[array]
    for (buffer, nbytes), start, end in zip(arrays, starts, ends, strict=True):
        found += [Allocation(buffer, start, end, nbytes)] if nbytes and start < end else []
    return LiveBytes(tuple(found), launches.schedule.workload.constant_bytes, (), tuple(ops))
