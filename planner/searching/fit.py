"""The one retry loop, which finds the quickest schedule that fits in memory.

Three judges count a schedule's memory, each more exactly than the last: the ILP, the simulator and,
where devices are attached, the compiler. When one finds it too large, the ILP is solved again under
a lower limit. The choice of a variant and the choice of a mesh both come down to this loop.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import replace

from planner import tuning
from planner.formulation.space import SearchSpace, build_space
from planner.formulation.tables import Tables
from planner.progress import Progress
from planner.schedule.instructions import Schedule
from planner.schedule.simulator import Simulator, Timeline
from planner.searching.deadline import Deadline
from planner.searching.draft import DraftPlan
from planner.searching.plan_data import Measure
from planner.searching.preparation import Prepared
from planner.searching.recent import remembered
from planner.searching.rents import with_rents
from planner.searching.rounds import Answer, Candidates, Rounds
from planner.searching.widening import Widening
from planner.sharding.routes import Router
from planner.sharding.specs import Axes
from planner.solver import Solution
from planner.tuning import BUDGETS


class MemoryFit:
    """The search for one variant on one mesh.

    The ILP leaves memory out if the limit seems too high to matter, unless it is `tight`. A `space`
    that was built for the same workload is used again, if the demands are the same too.
    """

    def __init__(
        self,
        prepared: Prepared,
        deadline: Deadline,
        progress: Progress | None = None,
        *,
        space: SearchSpace | None = None,
        tight: bool = False,
    ) -> None:
        start, options, target = time.monotonic(), prepared.request.options, prepared.request.target
        self.prepared, self.request, self.limit = prepared, prepared.request, options.memory_limit
        if space is None or space.demands != prepared.demands:
            space = _space_of(prepared, 0 if tight else self.limit)
        tables = Tables(Router(target.sizes, prepared.prices))
        self.widening = Widening(Rounds(space, tables, deadline, options.solver, progress))
        self.simulator = Simulator(prepared.prices)
        self.build_seconds = prepared.seconds + time.monotonic() - start
        self.rejected: DraftPlan | None = None
        """The last draft that the compiler found too large."""
        self.host_share = 0.0
        """That of a draft which was passed over, since it offloads more than it may."""
        self._solved: dict[int, tuple[Answer, int]] = {}
        """By the peak that was aimed at: the answer, and the limit that its ILP had."""
        self._hopeless: set[int] = set()
        """The limits for which a whole search has found nothing."""
        self._needed: dict[DraftPlan, int] = {}
        self._timelines: dict[tuple[Answer, int], tuple[Schedule, Timeline]] = {}

    @property
    def rounds(self) -> Rounds:
        return self.widening.rounds

    def within(
        self, limit: int, cutoff: float = math.inf, measure: Measure | None = None
    ) -> DraftPlan | None:
        """The quickest draft found whose peak is at most `limit`, if there is any.

        The search gives up once it is proven that none takes less than `cutoff` seconds. With a
        `measure`, the compiled peak must be within the limit too.
        """
        if cutoff == math.inf and limit in self._hopeless:
            return None
        goal = allowed = limit  # for the simulator's peak, and for the ILP's
        answer, misses, retreats, compiles = None, 0, 0, 0
        while compiles < BUDGETS.compiles:
            if goal in self._solved:
                answer, allowed = self._solved[goal]
            elif misses < BUDGETS.tightenings:
                answer = self.widening.quickest(allowed, answer, cutoff)
            else:
                answer = None

            if answer is None:
                # The goal may have been lowered too far. Go half of the way back.
                lowered = self.rejected.peak_bytes - goal if compiles and self.rejected else 0
                retreats += 1
                hopeless = retreats == BUDGETS.retreats or self.rounds.timed_out
                if hopeless or lowered < BUDGETS.step * goal:
                    break
                goal += lowered // 2
            elif (excess := (found := self._simulated(answer, goal)).peak_bytes - goal) > 0:
                # The ILP leaves out some short-lived buffers.
                allowed = min(allowed, answer.peak_bytes) - math.ceil(excess * 1.5**misses)
                misses += 1
                continue
            else:
                if goal not in self._solved:
                    answer, allowed, found = self._uncramped(answer, allowed, found, goal)
                if found.host_share > 1:
                    self.host_share = found.host_share
                    break
                self._solved[goal] = answer, allowed
                if measure is None:
                    return found
                found = self.with_room(found, goal)
                if (needed := self.needed(found, measure)) <= limit:
                    return found
                self.rejected, retreats, compiles = found, 0, compiles + 1
                goal = self._lower_goal(found.peak_bytes, needed, limit)
            allowed, answer, misses = goal, None, 0
        if cutoff == math.inf and not (compiles or self.rounds.optional):
            self._hopeless.add(limit)
        return None

    def smallest(self) -> DraftPlan | None:
        """The draft with the least memory, or `None` if the constraints allow none at all."""
        if (leanest := self.widening.leanest()) is None:
            return None
        answers = self.widening.quickest(leanest.peak_bytes, leanest), leanest
        drafts = (self._simulated(each, 0) for each in answers if each)
        best = min(drafts, key=lambda each: (each.host_share > 1, each.peak_bytes))
        return replace(best, lean=True)

    def needed(self, draft: DraftPlan, measure: Measure) -> int:
        """The compiler's peak, or else the predicted one.

        The compiler may leave out closed-over arrays. A lean plan has no bytes to spare for that.
        """
        if draft not in self._needed:
            with self.rounds.deadline.paused():
                peak = measure(draft.plan) or draft.peak_bytes
            unseen = draft.lean * self.prepared.workload.constant_bytes
            self._needed[draft] = max(peak, min(draft.peak_bytes, peak + unseen))
        return self._needed[draft]

    def with_room(self, found: DraftPlan, limit: int) -> DraftPlan:
        """`found`, or one a little slower that leaves much more memory free. See `rents`."""
        rounds = self.rounds
        if rounds.timed_out or (space := with_rents(rounds.space, found)) is None:
            return found
        second = MemoryFit(self.prepared, rounds.deadline, space=space)
        second.rounds.tables, second.rounds.optional = rounds.tables, True
        other = second.within(limit)
        if other is None or other.timed_out or other.peak_bytes >= found.peak_bytes:
            return found
        if (slower := other.seconds / found.seconds) > 1 + tuning.ROOM_PRICE:
            return found
        return replace(other, gap=max(0, 1 - (1 - found.gap) / slower))

    def adopt(self, other: "MemoryFit") -> None:
        """Takes over what was found on the same mesh for another trace of the same program."""
        self._solved, self.rounds.bounds = dict(other._solved), dict(other.rounds.bounds)

    def follow(self, other: "MemoryFit", limit: int) -> bool:
        """Whether it can take its candidates from what a long search of another variant has found
        within `limit`. It then takes one quick round, until it is told to `stand_alone`."""
        guide = other.widening.lead(other._solved[limit][0])
        return guide is not None and self.widening.follow(guide)

    def solution(self, limit: int) -> Solution:
        """The ILP's, for a limit that it has met."""
        return self._solved[limit][0].solution

    def stand_alone(self) -> None:
        """A search that has followed another gets a bound, and from now on has all its rounds."""
        if self.widening.followed:
            self.widening.followed = None
            limit, (answer, _) = next(iter(self._solved.items()))
            self.rounds.certify(limit, answer)

    def after_split(self, coarse: "MemoryFit", axes: Mapping[str, Axes], cutoff: float) -> float:
        """The cost after one round that frees the two axes which one of `coarse`'s has become.

        `axes` has this mesh's axes for each of that one's. The rest stay as `coarse` found them.
        """
        found, limit = next(iter(coarse._solved.values()))
        base = replace(found, decision=found.decision.renamed(axes))
        pair = tuple((axis,) for axis in max(axes.values(), key=len))
        answer = self.rounds.solve(Candidates(pair, base), limit, cutoff)
        return answer.solution.cost if answer else math.inf

    def has_time_for_more(self) -> bool:
        """Whether another search like this could be built, and run, before the deadline."""
        return self.rounds.deadline.left() > 2 * self.build_seconds

    def _uncramped(
        self, answer: Answer, allowed: int, found: DraftPlan, goal: int
    ) -> tuple[Answer, int, DraftPlan]:
        """The same, or a quicker answer that leaves room for the transfers which are under way.

        The ILP counts on their overlap, but not the memory that they need for it.
        """
        if found.timeline.shortfall and not self.rounds.timed_out:
            free = self.simulator.run(found.schedule)
            lower = min(allowed, answer.peak_bytes) - (free.peak_bytes - goal)
            if free.seconds < (1 - BUDGETS.gain) * found.seconds and lower > 0:
                other = self.widening.quickest(lower, answer)
                draft = other and self._simulated(other, goal)
                if other and draft and draft.peak_bytes <= goal and draft.seconds < found.seconds:
                    return other, allowed, draft
        return answer, allowed, found

    def _simulated(self, answer: Answer, limit: int) -> DraftPlan:
        if (answer, limit) not in self._timelines:
            schedule = self.rounds.schedule(answer)
            self._timelines[answer, limit] = schedule, self.simulator.run(schedule, limit)
        schedule, timeline = self._timelines[answer, limit]
        gap, timed_out = self.rounds.gap(answer, timeline.seconds), self.rounds.timed_out
        cost = answer.solution.cost
        return DraftPlan(self.prepared, self.simulator, schedule, timeline, cost, gap, timed_out)

    def _lower_goal(self, predicted: int, compiled: int, limit: int) -> int:
        """The peak to aim at next. It also makes the ILP count what it may have left out."""
        old, fusion = self.rounds, self.request.target.fusion
        if not old.space.live_ranges:
            self.widening = MemoryFit(
                self.prepared, old.deadline, old.progress, tight=True
            ).widening
            self.rounds.bounds = dict(list(old.bounds.items())[:1])
            self._solved.clear()
        is_padded = fusion.lanes > 1 and compiled > tuning.PADDED_EXCESS * predicted
        if is_padded and self.rounds.tables.padding is None:
            self.rounds.pad(fusion)  # a lower limit would only have rows cut shorter still
            self.widening = Widening(self.rounds)
            return int(limit * (1 - BUDGETS.step))
        return int(predicted * min(limit / compiled, 1 - BUDGETS.step))


def _space_of(prepared: Prepared, limit: int) -> SearchSpace:
    """A workload's latest space serves again while the demands stay the same."""
    request, workload, demands = prepared.request, prepared.workload, prepared.demands
    latest = remembered(request, (SearchSpace, workload, limit), list[SearchSpace])
    if not latest or latest[0].demands != demands:
        latest[:] = [build_space(workload, demands, request.target.mesh.size, limit)]
    return latest[0]
