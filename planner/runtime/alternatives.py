"""`Plan.what_if`: the same search again, with more constraints."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from planner import text
from planner.errors import PlannerError
from planner.frontend.constraints import (
    BatchOn,
    Constraint,
    DataParallel,
    Forbid,
    IgnoreAnnotations,
    Pin,
)
from planner.frontend.options import checked_constraints
from planner.frontend.request import Given, PlanRequest
from planner.runtime.sources import plan_for
from planner.searching.pipelining.wishes import wish_of
from planner.searching.plan_data import PlanData
from planner.searching.preparation import prepare

_ON_SHARDINGS = BatchOn, DataParallel, Forbid, Pin


def what_if(plan: PlanData, constraints: Sequence[object]) -> PlanData:
    """A plan under `constraints` too, with a note of what they cost. They win over older ones."""
    if len(constraints) == 1 and isinstance(constraints[0], list | tuple):
        constraints = constraints[0]
    added = checked_constraints(constraints)
    options = replace(plan.request.options.within(plan.memory_limit), saved=None, cutoff=None)
    request = replace(plan.request, options=options)
    ignored = () if plan.variant.annotations else (IgnoreAnnotations(),)
    request, dropped = _reconciled(request, added + ignored)
    narrows = not dropped and all(isinstance(each, _ON_SHARDINGS) for each in added)
    other = plan_for(request, plan if narrows else None)
    notes = [f"{name} gave way to what_if's constraints." for name in dropped]
    if other.profile == plan.profile:
        notes.append(
            f"Against the plan that it came from: time {text.change(plan.seconds, other.seconds)}, "
            f"memory {text.change(plan.peak_bytes, other.peak_bytes)}."
        )
    return replace(other, notes=(*notes, *other.notes))


def _reconciled(
    request: PlanRequest, added: tuple[Constraint, ...]
) -> tuple[PlanRequest, list[str]]:
    """The request with `added`, less those of its demands that contradict them; and their names."""
    given = any(each is not None for each in (*request.in_shardings, *request.out_shardings))
    whole = request.constrained(request.options.constraints + added)
    if not (request.options.constraints or given) or _is_consistent(whole):
        return whole, []
    found, dropped = request.constrained(added), []
    ins, outs = [None] * len(request.in_shardings), [None] * len(request.out_shardings)
    prepared = prepare(replace(found, in_shardings=ins, out_shardings=outs, earlier={}))
    if given and not _is_consistent(found):
        graph, pinned = prepared.workload.graph, set(prepared.demands.wanted)
        for argument, result in prepared.demands.state.items():
            pair = graph.arguments[argument], graph.results[result]
            pinned.update(() if pinned.isdisjoint(pair) else pair)
        found = replace(
            found,
            in_shardings=_without(request.in_shardings, graph.arguments, pinned),
            out_shardings=_without(request.out_shardings, graph.results, pinned),
        )
        dropped.append("Part of in_shardings or out_shardings")
    for each in request.options.constraints:
        wider = found.constrained((*found.options.constraints, each))
        if _is_consistent(wider):
            found = wider
        else:
            dropped.append(repr(each))
    return found, dropped


def _without(given: Sequence[Given], edges: Sequence[int], pinned: Collection[int]) -> list[Given]:
    return [None if edge in pinned else each for each, edge in zip(given, edges, strict=True)]


def _is_consistent(request: PlanRequest) -> bool:
    try:
        prepare(request)
        wish_of(request)
    except PlannerError:
        return False
    return True
