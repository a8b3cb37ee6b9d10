"""Samples a plan's timeline: what each stage and each link is doing as the step goes by."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from planner.graph import sources
from planner.graph.ir import OpKind
from planner.report.facts import IDLE, WAITING, Lane, Stages, Stretch
from planner.schedule.simulator import Event
from planner.searching.plan_data import PlanData

_SAMPLES, _LINKS, _STAGES = 320, 4, 8
_TRIPS = 512
"""Of a loop that runs more often in one step, evenly spread trips stand for the rest."""
_WORTH_A_LOOK = 0.25
"""The share of a step that a loop must take, for one of its trips to be drawn."""
Times = NDArray[np.float64]


class Lanes:
    """A `Timeline` has each event once. This repeats it for the trips of its loops.

    `phase` names the kind of compute that an operation is.
    """

    def __init__(self, plan: PlanData, phase: Callable[[int], str]) -> None:
        self.plan, self.graph, self.phase = plan, plan.schedule.graph, phase
        scopes = self.graph.scopes
        self.events = [each for each in plan.timeline.events if each.runs and each.duration]
        self.totals, self.starts = [0.0] * len(scopes), [np.inf] * len(scopes)
        """By scope: its seconds in a whole step, and when its first trip starts."""
        self.runs = [0] * len(scopes)
        for event in plan.timeline.events:
            scope = self._scope(event)
            self.totals[scope], self.runs[scope] = self.totals[scope] + event.total, event.runs
            if not (event.collective or event.duration):  # a source, which no stream moves
                self.starts[scope] = min(self.starts[scope], event.start)
        for number in range(len(scopes) - 1, 0, -1):
            self.totals[scopes[number].parent] += self.totals[number]

    @property
    def stages(self) -> Stages | None:
        if (staging := self.plan.variant.pipeline) is None:
            return None
        idle = sum(self.totals[n] * (1 - x.busy) for n, x in enumerate(self.graph.scopes))
        layers = max(
            (self.totals[n], scope.trips)
            for n, scope in enumerate(self.graph.scopes[1:], 1)
            if self.graph.scopes[scope.parent].axis
        )[1]
        return Stages(*staging, layers, idle)

    def stretches(self) -> list[Stretch]:
        """The whole step, and one trip of the loop that takes longest without its inner loops."""
        if not self.totals[0]:
            return []
        found = [Stretch("The step", self.totals[0], self._lanes(0))]
        own = list(self.totals)
        for number, inner in enumerate(self.graph.scopes[1:], 1):
            own[inner.parent] -= self.totals[number]
        loops = [n for n, each in enumerate(self.graph.scopes) if each.trips > 1]
        scope = max(loops, key=own.__getitem__, default=0)
        if scope and own[scope] > _WORTH_A_LOOK * self.totals[0]:
            op = self._regions[scope]
            what = f"One trip of the loop at {sources.lines(self.graph.ops[op])[0]}"
            found.append(Stretch(what, self._period(scope), self._lanes(scope)))
        return found

    @cached_property
    def _regions(self) -> dict[int, int]:
        ops = enumerate(self.graph.ops)
        return {scope: n for n, op in ops if op.kind is OpKind.REGION for scope in op.detail}

    def _scope(self, event: Event) -> int:
        return self.graph.ops[event.instruction.op].scope

    def _period(self, scope: int) -> float:
        return self.totals[scope] / (self.runs[scope] or 1)

    def _offsets(self, scope: int, within: int) -> tuple[Times, float]:
        """How much later than its first each trip is, in one trip of the scope `within`; and how
        many trips each stands for. There are none if it lies outside that."""
        if scope == within or scope == 0:
            return np.zeros(int(scope == within)), 1.0
        outer, weight = self._offsets(parent := self.graph.scopes[scope].parent, within)
        trips = self.runs[scope] // (self.runs[parent] or 1)
        kept = min(trips, max(1, _TRIPS * 8 // max(len(outer), 1)), _TRIPS)
        own = np.linspace(0, trips, kept, endpoint=False) * self._period(scope)
        return np.add.outer(outer, own).ravel(), weight * trips / (kept or 1)

    def _lanes(self, within: int) -> list[Lane]:
        begin = self.starts[within] if within else 0.0
        edges = begin + np.linspace(0, self._period(within), _SAMPLES + 1)
        work, links = (defaultdict[str, Times](lambda: np.zeros(_SAMPLES)) for _ in range(2))
        groups = defaultdict[tuple[int, str, bool], list[tuple[float, float]]](list)
        for event in self.events:
            scope, way = self._scope(event), self.plan.schedule.workload.tasks[event.instruction.op]
            if event.collective or way.host_way:
                name = f"over {', '.join(event.collective.axes)}" if event.collective else "host"
                groups[scope, name, True].append((event.start, event.duration))
            else:
                groups[scope, self.phase(event.instruction.op), False].append(
                    (event.start, event.duration)
                )
        for (scope, name, is_link), spans in groups.items():
            offsets, weight = self._offsets(scope, within)
            starts, lengths = np.array(spans).T
            starts = np.add.outer(offsets, starts).ravel()
            shares = weight * _covered(starts, np.tile(lengths, len(offsets)), edges)
            (links if is_link else work)[name] += shares
        total = sum(work.values(), np.zeros(_SAMPLES))
        parts = {name: each / np.maximum(total, 1) for name, each in work.items() if each.any()}
        parts[WAITING] = np.maximum(1 - total, 0)
        seen = (name for name, shares in links.items() if shares.max() >= 0.01)
        busiest = sorted(seen, key=lambda name: -links[name].sum())[:_LINKS]
        return [
            *(self._by_stage(parts, edges) if within == 0 else [Lane("compute", parts)]),
            *(Lane(x, {"transfer": np.minimum(links[x], 1)}) for x in busiest),
        ]

    def _by_stage(self, parts: dict[str, Times], edges: Times) -> Iterator[Lane]:
        """An idle stage runs the same code as the others, but for nothing."""
        if (staging := self.plan.variant.pipeline) is None:
            yield Lane("compute", parts)
            return
        shown = np.unique(np.linspace(0, staging.stages - 1, _STAGES).round().astype(int))
        for stage in shown:
            idle = np.zeros(_SAMPLES)
            for number, scope in enumerate(self.graph.scopes):
                if scope.axis and self.runs[number]:
                    is_reversed = self.graph.ops[self._regions[number]].eqn.params["reverse"]
                    late = staging.stages - 1 - stage if is_reversed else stage
                    offsets, weight = self._offsets(scope.parent, 0)
                    tick, first = self._period(number), offsets + self.starts[number]
                    done = first + (late + staging.count) * tick
                    for starts, ticks in (first, late), (done, staging.stages - 1 - late):
                        idle += weight * _covered(starts, np.full(len(starts), ticks * tick), edges)
            idle = np.minimum(idle, 1)
            own = {name: each * (1 - idle) for name, each in parts.items()}
            yield Lane(f"stage {stage}", own | {IDLE: idle})


def _covered(starts: Times, lengths: Times, edges: Times) -> Times:
    """The share of each interval between `edges` that some spans cover, overlaps counted again."""

    def since(moments: Times) -> Times:
        moments = np.sort(moments)
        counts = np.searchsorted(moments, edges)
        return counts * edges - np.concatenate([[0], np.cumsum(moments)])[counts]

    return np.maximum(np.diff(since(starts) - since(starts + lengths)), 0) / (edges[1] - edges[0])
