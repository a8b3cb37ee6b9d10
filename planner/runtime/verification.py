"""Sets a plan's predictions beside what the compiler made of it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

from planner.backend.compiled import read_peak
from planner.errors import PlannerError
from planner.frontend.request import PlanRequest
from planner.frontend.signature import split_statics
from planner.hardware.collectives import ALL_GATHER, PERMUTE, REDUCE_SCATTER, Collective
from planner.report import comparison
from planner.report.comparison import Figures
from planner.runtime import same_results
from planner.searching.plan_data import PlanData
from planner.sharding.specs import ways


@dataclass(frozen=True)
class Verification:
    """What `Plan.verify` found. `print` it for a table."""

    predicted: Figures
    compiled: Figures
    """If the compiler refused the step, it has no collectives, and the peak that was refused, or
    0 if the compiler did not say."""
    surprises: tuple[str, ...]
    """Each way in which the plan is not what it said, with the source line where one is known."""

    @property
    def ok(self) -> bool:
        return not self.surprises

    def __str__(self) -> str:
        return comparison.render(self.predicted, self.compiled, self.surprises)


def verify(plan: PlanData, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verification:
    """See `Plan.verify`."""
    executable, leaves = plan.executable, None
    if args or kwargs:
        leaves = _arrays(plan.request, args, kwargs)
        same_results.check_arguments(executable, leaves)
    legs = executable.target.costs.legs
    sent = tuple(leg for each in _as_counted(plan) for leg in legs(each))
    predicted = Figures(sent, plan.peak_bytes)
    searched = not plan.variant.as_jit
    try:
        module = executable.compiled
    except Exception as error:
        if (refusal := executable.target.compiler.refusal(error)) is None:
            raise
        needed = refusal[0]
        return Verification(
            predicted, Figures((), needed), (comparison.refusal(needed, searched=searched),)
        )
    compiled = Figures(executable.target.read_collectives(module), read_peak(module))
    alike = (_with_rings(plan, figures) for figures in (predicted, compiled))
    surprises = comparison.surprises(next(alike), next(alike), plan.memory_limit, searched=searched)
    if leaves is not None:
        surprises += same_results.differences(
            executable, plan.boundary.paths[len(leaves) :], leaves
        )
    return Verification(predicted, compiled, tuple(surprises))


def _as_counted(plan: PlanData) -> Iterator[Collective]:
    """Its collectives, with one trip for a loop of unknown length, as a module's are counted."""
    graph, guessed = plan.schedule.graph, [1]
    for scope in graph.scopes[1:]:
        guessed.append(guessed[scope.parent] * (1 if scope.counted else max(scope.trips, 1)))
    for (event, _), each in zip(plan.timeline.sent(), plan.collectives, strict=True):
        yield replace(each, trips=each.trips // guessed[graph.ops[event.instruction.op].scope])


def _with_rings(plan: PlanData, figures: Figures) -> Figures:
    """With permutes for the gathers and scatters over the axes of the plan's collective matmuls.

    The compiler decides which of those it takes apart, and either way sends the same bytes.
    """
    rings = {each.axes for event, each in plan.timeline.sent() if event.in_matmul}

    def as_permutes(each: Collective) -> Collective:
        if each.axes not in rings or each.kind not in (ALL_GATHER, REDUCE_SCATTER):
            return each
        size = ways(each.axes, plan.schedule.sizes)
        return replace(each, kind=PERMUTE, bytes=each.bytes // size, trips=each.trips * (size - 1))

    return Figures(tuple(map(as_permutes, figures.collectives)), figures.peak_bytes)


def _arrays(request: PlanRequest, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those of a call, which has either the planned static arguments or none."""
    with contextlib.suppress(PlannerError):  # an array stands where a static argument did
        dynamic, named, statics = split_statics(request.options, args, kwargs)
        if statics == request.signature.statics:
            args, kwargs = dynamic, named
    return jax.tree.leaves(request.take_apart(args, kwargs)[0])
