"""The memory that transfers hold while they are under way beside compute."""

from dataclasses import replace

import numpy as np

from planner.schedule.instructions import Schedule
from planner.schedule.memory import Allocation, LiveBytes


class InFlight:
    """Lengthens buffers' lives, as far as `limit` allows. Time is an operation's index."""

    def __init__(self, schedule: Schedule, memory: LiveBytes, limit: float) -> None:
        self.memory, self.limit, self.spans = memory, limit, schedule.workload.liveness.spans
        self.graph, self.schedule = schedule.graph, schedule
        self.lives = {each.buffer: each for each in reversed(memory.allocations) if not each.inside}
        self.added: list[Allocation] = []
        self.doubled: set[int] = set()
        """The buffers that a loop also carries from one trip to the next."""
        self.shortfall = 0
        """How much more memory would have let every transfer go as far as it asked."""
        self._held = np.zeros(0, np.int64)

    def hold(self, buffer: int, op: int, *, across_trips: bool) -> bool:
        """Has a buffer live at `op`, perhaps in two trips at once. False if there is no room."""
        if (life := self._life(buffer)) is None:
            return True
        start, end = min(life.start, op), max(life.end, op + 1)
        wanted = [
            life._replace(start=start, end=life.start),
            life._replace(start=life.end, end=end),
        ]
        if across_trips and buffer not in self.doubled:
            first, last = self.spans[self.graph.ops[op].scope]
            wanted.append(life._replace(start=first, end=last + 1))
        wanted = [each for each in wanted if each.start < each.end]
        if not self._held.size:
            self._held = np.array([*self.memory.held, *[0] * len(self.graph.ops)], np.int64)
        for each in wanted:
            self._held[each.start : each.end] += each.nbytes
        most = max((int(self._held[each.start : each.end].max()) for each in wanted), default=0)
        if most > self.limit:
            self.shortfall = max(self.shortfall, int(most - self.limit))
            for each in wanted:
                self._held[each.start : each.end] -= each.nbytes
            return False
        self.added += wanted
        self.doubled.update([buffer] * across_trips)
        self.lives[life.buffer] = life._replace(start=start, end=end)
        return True

    def total(self) -> LiveBytes:
        if not self.added:
            return self.memory
        return replace(self.memory, allocations=(*self.memory.allocations, *self.added))

    def _life(self, buffer: int) -> Allocation | None:
        """That of the buffer or, if it is only a view, of the one that holds its elements."""
        while buffer not in self.lives:
            maker = self.graph.producers[self.schedule.buffers[buffer].value]
            compute = self.schedule.computes.get(maker)
            if not compute or len(compute.operands) != 1 or buffer not in compute.results:
                return None
            (buffer,) = compute.operands
        return self.lives[buffer]
