"""The solver's entry point."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from planner.errors import PlannerError
from planner.solver.arrays import Ints
from planner.solver.clock import SECOND, Clock, OutOfTime
from planner.solver.engine import Engine
from planner.solver.incumbent import EXACT, Incumbent
from planner.solver.model import Model, build_model
from planner.solver.polish import polish
from planner.solver.presolve import presolve
from planner.solver.problem import Infeasible, NoAnswer, Problem, Solution, evaluate
from planner.solver.rounding import greedy
from planner.solver.search import AnytimeSearch

_LEAST_SECONDS = 0.3
"""Even the shortest limit allows this long, which is often enough for a valid answer."""
_SOUND = 4 / 3
"""An answer that costs at most this many times the bound needs no overtime."""
_POLISH_SECONDS = 0.3
"""Polishing may run this long past the deadline, so that a late answer is polished too."""


def solve(
    problem: Problem,
    *,
    time_limit: float = 60.0,
    solver: Any = "highs",
    tolerance: float = 0.0,
    start: Sequence[int] | None = None,
    progress: Callable[[float | None, float], None] | None = None,
    tie: bool = True,
    rival: float = math.inf,
    effort: float = math.inf,
    overtime: float = 0.0,
) -> Solution:
    """Returns the cheapest valid answer that it can find, with a proven bound on the best one.

    Args:
        problem: What to solve.
        time_limit: Seconds after which the best answer so far is returned, with `timed_out` set.
            A search that ends sooner gives the same answer on every run.
        solver: What runs the ILPs: "highs", "pulp" for PuLP's default, or a PuLP solver object.
        tolerance: The gap, `1 - bound / cost`, at which a long search may stop. Unless it is
            zero, the search also stops when its gap stalls. Easy problems are solved exactly.
        start: An answer to improve on. It is ignored if it is not valid.
        progress: Called with the best cost, or `None`, and the bound whenever either improves.
        tie: Whether to begin by solving repeated structure once.
        rival: A cost to beat. The search stops as soon as its bound shows that it cannot.
        effort: The `work` after which an answer within a few times the tolerance will do.
        overtime: Seconds beyond `time_limit` that it may take to find a sound answer: one that is
            proven to cost no more than a third above the best.

    Raises:
        Infeasible: No valid answer exists.
        NoAnswer: None was found.
    """
    if not time_limit >= 0 or not 0 <= tolerance < 1:
        raise PlannerError(
            f"time_limit must be 0 or more seconds and tolerance from 0 up to 1, not {time_limit} "
            f"and {tolerance}."
        )
    clock = Clock(max(time_limit, _LEAST_SECONDS), overtime)

    def improved(cost: float | None, bound: float) -> None:
        if cost is not None and cost <= _SOUND * bound:
            clock.overtime = 0.0
        if progress:
            progress(cost, bound)

    with Engine(solver, clock) as engine:
        whole = build_model(problem, problem.limit)
        reduction = presolve(whole, clock)
        best, timed_out = Incumbent(reduction.model, improved), False
        if (known := _valid(whole, start)) is not None:
            best.offer(reduction.project(known))
        try:
            clock.spend(0)
            AnytimeSearch(best, engine, tolerance, tie, rival, effort).run()
        except OutOfTime:
            timed_out = True
    if best.bound == math.inf:
        raise Infeasible(
            "The problem is infeasible: no answer is both allowed and within the limit."
        )
    finish = Clock((max(clock.left, 0) if overtime else clock.left) + _POLISH_SECONDS)
    if best.choices is None and not best.offer(greedy(best.model, frugal=True)):
        for frugal in True, False:
            if (known := _valid(whole, greedy(whole, frugal=frugal).tolist())) is not None:
                best.offer(reduction.project(known))
                break
    if best.choices is None:
        raise NoAnswer(
            f"No valid answer was found within {time_limit:g} s, though one may exist. "
            "Allow more time or more memory."
        )
    choices = polish(whole, reduction.expand(polish(best.model, best.choices, finish)), finish)
    cost, peak = evaluate(problem, answer := tuple(choices.tolist()))
    bound = cost if best.gap <= EXACT else min(best.bound, cost)
    timed_out, work = timed_out or finish.left <= 0, clock.work / SECOND
    return Solution(answer, cost, peak, bound, timed_out, work, best.price, best.unlimited)


def _valid(model: Model, start: Sequence[int] | None) -> Ints | None:
    if start is None or len(start) != model.num_nodes:
        return None
    choices = np.array(start, np.int64)
    if not ((choices >= 0) & (choices < model.sizes)).all():
        return None
    return choices if model.cost(choices) < math.inf and model.memory.fits(choices) else None
