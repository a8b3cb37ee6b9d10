"""Chooses the variant of a program, and the plan for it, on one mesh."""

import math
from collections.abc import Iterator
from dataclasses import replace

from planner import text
from planner.searching import infeasible
from planner.searching.draft import DraftPlan
from planner.searching.economy.bargaining import Bargain
from planner.searching.fit import MemoryFit
from planner.searching.plan_data import Measure, PlanData
from planner.searching.preparation import prepare
from planner.transforms.interleaving import interleave
from planner.transforms.variant import Variant
from planner.tuning import BUDGETS


def best_plan(bargain: Bargain, fit: MemoryFit, measure: Measure) -> PlanData:
    """The quickest plan that fits, or else an error. `fit` is the search of the bargain's guess."""
    fit = bargain.settled(fit, fit.limit)
    found = fit.within(fit.limit, measure=measure)
    if fit.rejected and (other := _for_less(bargain, fit, found, measure)):
        return other.plan
    fits = [fit]
    for variant in _leaner(bargain, fit) if found is None else ():
        prepared = prepare(fit.request, variant)
        fits.append(
            fit := MemoryFit(prepared, fit.rounds.deadline, fit.rounds.progress, tight=True)
        )
        if found := fit.within(fit.limit, measure=measure):
            break
    if found is None:
        return _leanest(_smallest(fits), measure)
    return (_loosened if fit.rejected else _hoisted)(fit, found, measure).plan


def _for_less(
    bargain: Bargain, fit: MemoryFit, found: DraftPlan | None, measure: Measure
) -> DraftPlan | None:
    """Where the compiler has wanted more than was predicted: a plan that keeps less, if that is
    quicker than `found`, which saves the memory by its shardings."""
    rejected = fit.rejected
    for tried in range(BUDGETS.compiles):
        assert rejected is not None
        if found and found.seconds < (1 + BUDGETS.gain) * rejected.seconds:
            break
        is_urgent = found is None and 2 * tried >= BUDGETS.compiles
        most = BUDGETS.leap if is_urgent else 1 - BUDGETS.step
        share = min(fit.limit / fit.needed(rejected, measure), most)
        goal = int(rejected.peak_bytes * share)
        other = bargain.settled(fit, goal)
        if other is fit and found is None:  # its shardings have not helped, and the leanest is slow
            other = bargain.settled(fit, goal := int(goal * BUDGETS.leap))
        if other is fit or not (draft := other.within(goal)):
            break
        if found and draft.seconds >= found.seconds:
            break
        if other.needed(draft, measure) <= fit.limit:
            return draft
        fit, rejected = other, draft
    return None


def _leaner(bargain: Bargain, fit: MemoryFit) -> Iterator[Variant]:
    """The variants to try if nothing fits for `fit`'s, the user's own checkpoints among them."""
    economy, own = bargain.economy, fit.prepared.variant
    least, written = economy.leanest, economy.as_written(economy.forced)
    variants = [own._replace(hoisted=False), least.variant]
    if written.peak < 2 * least.peak or fit.host_share:
        variants.append(written.variant)
        graph = written.variant.rewritten(fit.request)
        variants += [written.variant._replace(interleaved=True)] * (interleave(graph) is not graph)
    return (each for each in dict.fromkeys(variants) if each not in {own, *bargain.failed})


def _smallest(fits: list[MemoryFit]) -> MemoryFit:
    """The one whose leanest answer is. Of equals it takes the last."""

    def peak(fit: MemoryFit) -> float:
        least = fit.widening.leanest()
        return least.peak_bytes if least and not fit.host_share else math.inf

    return min(reversed(fits), key=peak) if len(fits) > 1 else fits[0]


def _leanest(fit: MemoryFit, measure: Measure) -> PlanData:
    """For when no search under the limit has succeeded. The smallest plan may do all the same."""
    if (found := fit.smallest()) is None:
        raise infeasible.impossible(fit)
    limit, usable, needed = fit.limit, fit.request.options.usable_bytes, fit.needed(found, measure)
    if limit < needed <= usable and found.host_share <= 1:
        # Nothing leaves a margin for our own error. The very last bytes can cost much time.
        goal = min(int(found.peak_bytes * (1 + BUDGETS.step)), usable)
        return _quicker(fit, found, goal, measure, lean=True, limit=usable).plan
    if needed > limit or found.host_share > 1:
        raise infeasible.does_not_fit(fit, found, needed)
    if found.peak_bytes <= limit:
        return _loosened(fit, found, measure).plan
    # The prediction is too high, so a quicker plan may fit as well.
    found = _quicker(fit, found, int(found.peak_bytes * limit / needed), measure, lean=True)
    plan, timeline = found.plan, found.plan.timeline
    note = f"The peak is the compiler's, where {text.size(found.peak_bytes)} was predicted."
    totals = timeline.totals._replace(peak_bytes=fit.needed(found, measure))
    return replace(plan, timeline=replace(timeline, totals=totals), notes=(*plan.notes, note))


def _loosened(fit: MemoryFit, found: DraftPlan, measure: Measure) -> DraftPlan:
    """If a lower limit has cost much time and left memory unused, this tries once in between."""
    if fit.rejected is None or found.seconds < (1 + BUDGETS.gain) * fit.rejected.seconds:
        return found
    unused = fit.limit - fit.needed(found, measure)
    goal = found.peak_bytes + min(unused, (fit.rejected.peak_bytes - found.peak_bytes) // 2)
    return _quicker(fit, found, goal, measure)


def _quicker(
    fit: MemoryFit,
    found: DraftPlan,
    goal: int,
    measure: Measure,
    *,
    lean: bool = False,
    limit: int | None = None,
) -> DraftPlan:
    """The draft for a predicted peak of `goal`, if it is worth it and fits; or else `found`."""
    other = fit.within(goal)
    if other is None or other.seconds >= (1 - BUDGETS.gain) * found.seconds:
        return found
    other = replace(other, lean=lean)
    return other if fit.needed(other, measure) <= (limit or fit.limit) else found


def _hoisted(fit: MemoryFit, found: DraftPlan, measure: Measure) -> DraftPlan:
    """If there might be room for casts outside their loops, this tries that variant too."""
    if not fit.prepared.could_hoist or len(fit.rounds.axes) > 2 or not fit.has_time_for_more():
        return found
    prepared = prepare(fit.request, fit.prepared.variant._replace(hoisted=True))
    second, cutoff = MemoryFit(prepared, fit.rounds.deadline), (1 - BUDGETS.gain) * found.seconds
    second.rounds.optional = True
    other = second.within(fit.limit, cutoff)
    if other is None or other.seconds >= cutoff:
        return found
    other = second.with_room(other, fit.limit)
    return other if second.needed(other, measure) <= fit.limit else found
