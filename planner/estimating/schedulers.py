"""The orders in which XLA's schedulers run one block's kernels, when nothing steers them."""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from planner.backend.fusion import BREADTH_FIRST, LATENCY_HIDING
from planner.estimating.kernels import Launch
from planner.hardware.collectives import REDUCE_SCATTER

Scheduler = Callable[[Sequence[Launch]], list[Launch]]


def _followers(block: Sequence[Launch]) -> dict[Launch, list[Launch]]:
    found = defaultdict(list)
    for launch in block:
        for earlier in launch.after:
            found[earlier].append(launch)
    return found


def breadth_first(block: Sequence[Launch]) -> list[Launch]:
    """Each kernel runs as soon as it can. So gathers and arrays of zeros all come first."""
    followers, waiting = _followers(block), {launch: len(launch.after) for launch in block}
    queue, order = deque(launch for launch in block if not launch.after), []
    while queue:
        order.append(launch := queue.popleft())
        for later in followers[launch]:
            waiting[later] -= 1
            if not waiting[later]:
                queue.append(later)
    return order


def latency_hiding(block: Sequence[Launch]) -> list[Launch]:
    """One collective at a time is under way, and it is listed where it starts and where it ends.

    The order is made from the end backwards. A collective ends as late as it can, and kernels are
    put before that, the latest first, until they cover its time. Reduce-scatters are placed before
    other collectives, which puts off the weights' gradients and keeps their operands alive.
    """
    place, arrivals = {launch: n for n, launch in enumerate(block)}, itertools.count()
    waiting = {launch: len(each) for launch, each in _followers(block).items()}
    kernels: list[tuple[int, int, Launch]] = []
    collectives: list[tuple[int, int, Launch]] = []

    def offer(launch: Launch) -> None:
        rank = (0, next(arrivals)) if launch.collective == REDUCE_SCATTER else (1, -place[launch])
        heapq.heappush(collectives if launch.collective else kernels, (*rank, launch))

    for launch in block:
        if launch not in waiting:
            offer(launch)
    order, uncovered, under_way = list[Launch](), 0.0, None
    while kernels or collectives or under_way:
        if under_way is None and collectives:
            order.append(under_way := heapq.heappop(collectives)[2])
            uncovered = under_way.seconds
            continue
        if under_way is not None and (uncovered <= 0 or not kernels):
            launch, under_way = under_way, None
        else:
            launch = heapq.heappop(kernels)[2]
            uncovered -= launch.seconds
        order.append(launch)
        for earlier in launch.after:
            waiting[earlier] -= 1
            if not waiting[earlier]:
                offer(earlier)
    return order[::-1]


SCHEDULERS: dict[str, Scheduler] = {
    BREADTH_FIRST: breadth_first,
    LATENCY_HIDING: latency_hiding,
}
"""By the name that a `Fusion` gives."""
