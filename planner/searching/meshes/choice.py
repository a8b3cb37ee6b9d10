"""Chooses a cluster's mesh together with the plan.

Every shape of one or two axes is searched as `with_mesh` would have it searched, but only until its
bound passes the runners-up's times. Then ways to cut one of the best shape's axes in two get one
round each, which starts from that shape's plan, and the one that gains most gets a whole search.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from planner import compat
from planner.errors import DoesNotFit
from planner.frontend.request import PlanRequest
from planner.progress import Progress
from planner.searching.deadline import Deadline
from planner.searching.draft import DraftPlan
from planner.searching.meshes import slow_link
from planner.searching.meshes.trials import OtherProgram, Trials
from planner.searching.meshes.verdicts import Trial, Verdict, choice_notes
from planner.searching.plan_data import Measure, PlanData
from planner.searching.variants import best_plan
from planner.target import shapes
from planner.tuning import BUDGETS

_ON_THE_MESH = ("reshard", "shard_map", "sharding_constraint")
Shortcut = Callable[[DraftPlan], PlanData | None]
"""Given the best draft on one or two axes, it may give a plan that ends the search."""


def chosen(
    request: PlanRequest,
    deadline: Deadline,
    progress: Progress,
    measure: Measure,
    shortcut: Shortcut,
) -> PlanData:
    """The plan on the best mesh. One trace serves all meshes, unless the function reads them."""
    on_mesh = _ON_THE_MESH if request.options.annotations else ("shard_map",)
    is_staged = request.options.pipeline is not None
    if not (
        is_staged or compat.contains(request.traced.jaxpr, lambda x: x.primitive.name in on_mesh)
    ):
        with contextlib.suppress(OtherProgram):
            return _chosen(Trials(request, progress, deadline, one_trace=True), measure, shortcut)
    return _chosen(Trials(request, progress, deadline, one_trace=False), measure, shortcut)


def _chosen(trials: Trials, measure: Measure, shortcut: Shortcut) -> PlanData:
    while True:
        for shape in trials.meshes.shapes:
            trials.search(shape)
        if not trials.retreat():
            break
    if trials.leaders:
        _, fit = min(trials.leaders.values(), key=lambda each: each[0].rank)
        if (draft := fit.within(fit.limit)) and (other := shortcut(draft)):
            return other
    quick = slow_link.time_without(trials)
    _add_axes(trials)
    winner, plan = _finish(trials, measure)
    topology = plan.request.target.topology
    notes = choice_notes(winner, list(trials.done.values()), topology)
    return replace(plan, mesh_notes=(*notes, *slow_link.notes(topology, winner.seconds, quick)))


def _add_axes(trials: Trials) -> None:
    topology, named = trials.request.target.topology, trials.meshes.named
    if not trials.leaders and len(trials.meshes.shapes[0]) < 3:
        # More axes divide more arrays, so they may fit where fewer did not.
        for shape in shapes.by_promise(shapes.factored(topology.num_devices, 3), topology)[:1]:
            trials.search(shape)
    for rank, count, gain in BUDGETS.further_axes:
        if not trials.one_trace or rank - 1 not in trials.leaders:
            continue
        coarse, fit = trials.leaders[rank - 1]
        wanted = (1 - gain) * trials.times()[0]
        if fit.rounds.space.least_seconds >= wanted:
            return
        axes = shapes.splits(coarse.shape, named)
        best = None
        for shape in shapes.by_promise(axes, topology)[:count]:
            if (seconds := trials.split(fit, shape, axes[shape], wanted)) < wanted:
                best, wanted = shape, seconds
        if best is not None:
            trials.search(best)


def _finish(trials: Trials, measure: Measure) -> tuple[Trial, PlanData]:
    """Plans the best shape in earnest. That may involve the compiler, and change which is best."""
    best: tuple[Trial, PlanData] | None = None
    refusals: list[DoesNotFit] = []
    for count, trial in enumerate(trials.ranked() or [trials.leanest()]):
        if best and (count >= BUDGETS.finalists or trial.seconds >= best[0].seconds * (1 - 1e-9)):
            break
        if count and trials.expired():
            break
        try:
            plan = best_plan(*trials.own_fit(trial.shape), measure)
        except DoesNotFit as refusal:
            refusals.append(refusal)
            trials.record(trial.shape, Verdict.TOO_LARGE)
            continue
        trial = trials.record(trial.shape, Verdict.PLANNED, plan.seconds, plan.peak_bytes)
        if best is None or trial.rank < best[0].rank:
            best = trial, plan
    if best is None:
        raise refusals[0]
    return best
