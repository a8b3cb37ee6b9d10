"""Searches the pipelines that promise most, and keeps one if it beats the plan without."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from planner import text, tuning
from planner.backend.optimization import PIPELINING
from planner.errors import DoesNotFit, PlannerError
from planner.frontend.request import PlanRequest
from planner.progress import Progress
from planner.searching.deadline import Deadline
from planner.searching.draft import DraftPlan
from planner.searching.economy.bargaining import Bargain
from planner.searching.fit import MemoryFit
from planner.searching.pipelining import wishes
from planner.searching.pipelining.prospects import Baseline, Prospect, prospects
from planner.searching.plan_data import Measure, PlanData
from planner.searching.variants import best_plan
from planner.transforms.pipelines.layers import Obstacle
from planner.transforms.pipelines.ticks import Staging
from planner.transforms.variant import Variant
from planner.tuning import BUDGETS


class _Found(NamedTuple):
    seconds: float
    bargain: Bargain
    fit: MemoryFit


def forced(
    request: PlanRequest, deadline: Deadline, progress: Progress, measure: Measure
) -> PlanData:
    """The plan under the user's `Pipeline`, on a mesh that is settled."""
    first = Bargain(request)
    found = _climb(first, iter(first.economy.other_stagings), deadline, progress, math.inf)
    return best_plan(found.bargain, found.fit, measure)


class Rival:
    """The pipeline that could take the place of a plan, for a user who has not asked for one."""

    def __init__(
        self, request: PlanRequest, deadline: Deadline, progress: Progress, measure: Measure
    ) -> None:
        self.request, self.deadline, self.progress, self.measure = (
            request,
            deadline,
            progress,
            measure,
        )
        is_allowed = (
            PIPELINING in request.target.optimizations and request.options.microbatches != 1
        )
        self._is_settled = not is_allowed
        self._best: _Found | None = None
        self._notes: list[str] = []

    def early(self, draft: DraftPlan) -> PlanData | None:
        """A pipelined plan, if one is so far ahead of a first draft that to go on is no use."""
        prepared = draft.prepared
        self._search(
            Baseline(prepared.request.target, draft.schedule, draft.timeline, prepared.variant)
        )
        return self._finished((1 - tuning.PIPELINE_LEAD) * draft.seconds, draft.seconds)

    def final(self, plan: PlanData) -> PlanData:
        """A pipelined plan that is clearly quicker; or `plan`, with a note if one might be."""
        self._search(Baseline(plan.request.target, plan.schedule, plan.timeline, plan.variant))
        other = self._finished((1 - tuning.PIPELINE_GAIN) * plan.seconds, plan.seconds)
        return other or replace(plan, notes=(*self._notes[:1], *plan.notes))

    def _search(self, baseline: Baseline) -> None:
        if self._is_settled:
            return
        self._is_settled, seconds = True, baseline.timeline.seconds
        wanted = (1 - tuning.PIPELINE_GAIN) * seconds
        for prospect in prospects(baseline, self.request, wanted)[: BUDGETS.pipeline_meshes]:
            if prospect.seconds > wanted or self.deadline.left() <= 0:
                break
            try:
                found = _searched(self.request, prospect, self.deadline, self.progress, wanted)
            except Obstacle as obstacle:
                if prospect.seconds < (1 - tuning.PIPELINE_LEAD) * seconds:
                    self._notes.append(_note(seconds, prospect, obstacle))
                continue
            if found and found.seconds < wanted:
                self._best, wanted = found, found.seconds

    def _finished(self, wanted: float, without: float) -> PlanData | None:
        if (best := self._best) is None or best.seconds >= wanted:
            return None
        self._best = None
        try:
            plan = best_plan(best.bargain, best.fit, self.measure)
        except (DoesNotFit, Obstacle):  # the compiler finds it too large, and no leaner will do
            return None
        if plan.seconds >= (1 - tuning.PIPELINE_GAIN) * without:
            return None
        note = f"The best plan that was found without a pipeline takes {text.seconds(without)}."
        chosen = ("The mesh was chosen for its pipeline.",) * (self.request.meshes is not None)
        return replace(plan, mesh_notes=chosen, notes=(note, *plan.notes))


def _searched(
    request: PlanRequest, prospect: Prospect, deadline: Deadline, progress: Progress, wanted: float
) -> _Found | None:
    """`None` if the function or the user's demands do not allow that mesh."""
    try:
        with deadline.paused():
            request = request.on(dict(prospect.target.mesh.shape))
    except Exception:  # whatever the user's function raises under that mesh
        return None
    graph, axis = Variant.quickest(request).cutter(request).graph, prospect.axis
    stagings = wishes.allowed(graph, axis, request.target.mesh.shape[axis], prospect.counts)
    wishes.check_constraints(graph, first := next(stagings))
    if len(request.target.sizes) > 2:  # each further count would take as long as all before it
        stagings = iter(())
    try:
        return _climb(Bargain(request, first), stagings, deadline, progress, wanted)
    except PlannerError:
        return None


def _climb(
    first: Bargain, others: Iterator[Staging], deadline: Deadline, progress: Progress, wanted: float
) -> _Found:
    """The best of a few counts of microbatches, or the first if that is far from `wanted`."""

    def searched(bargain: Bargain) -> _Found:
        fit = MemoryFit(bargain.prepared(bargain.economy.request), deadline, progress)
        found = (fit := bargain.settled(fit, fit.limit)).within(fit.limit)
        return _Found(found.seconds if found else math.inf, bargain, fit)

    left, best = deadline.left(), searched(first)
    took = left - deadline.left() if left < math.inf else 0.0
    for staging in islice(others, BUDGETS.pipeline_counts - 1):
        if deadline.left() < 2 * took or wanted * (1 + tuning.PIPELINE_LEAD) < best.seconds:
            break
        best = min(best, searched(Bargain(first.economy.request, staging)), key=lambda x: x.seconds)
    return best


def _note(seconds: float, prospect: Prospect, obstacle: Obstacle) -> str:
    stages = prospect.target.mesh.shape[prospect.axis]
    return (
        f"A pipeline of {stages} stages along {prospect.axis} might be "
        f"{seconds / prospect.seconds:.1f} times as quick, but {obstacle}."
    )
