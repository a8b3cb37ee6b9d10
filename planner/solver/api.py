"""The solver's entry points."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from planner.solver.clock import Clock, OutOfTime
from planner.solver.engine import Engine
from planner.solver.ilp import solve_ilp
from planner.solver.model import build_model
from planner.solver.presolve import presolve
from planner.solver.problem import Infeasible, NoAnswer, Problem, Solution, evaluate


def solve(
    problem: Problem,
    *,
    time_limit: float = 60.0,
    solver: Any = "highs",
    tolerance: float = 0.0,
    start: Sequence[int] | None = None,
    progress: Callable[[float | None, float], None] | None = None,
    tie: bool = True,
) -> Solution:
    """Returns the best answer found within `time_limit` seconds, and a proven bound."""
    clock = Clock(max(time_limit, 0.5))
    with Engine(solver, clock) as engine:
        reduction = presolve(build_model(problem, problem.limit), clock)
        known = None
        if start is not None:
            cost, peak = evaluate(problem, start)
            if cost < np.inf and (problem.limit is None or peak <= problem.limit):
                known = reduction.project(np.array(start, np.int64))
        try:
            best, bound, finished = solve_ilp(reduction.model, engine, known)
        except OutOfTime:
            best, bound, finished = known, reduction.model.constant, False
    if best is None:
        if bound == np.inf:
            raise Infeasible("The problem is infeasible: no allowed answer fits the limit.")
        raise NoAnswer(f"No valid answer was found in {time_limit:g} s. Allow more time.")
    choices = tuple(reduction.expand(best).tolist())
    cost, peak = evaluate(problem, choices)
    if progress:
        progress(cost, min(bound, cost))
    return Solution(choices, cost, peak, min(bound, cost), not finished)


def least_peak(problem: Problem, *, time_limit: float = 60.0) -> Solution:
    """Returns an answer that avoids forbidden choices and has the least peak memory."""
    clock = Clock(time_limit)
    best, low = solve(replace(problem, limit=None), time_limit=time_limit), -1
    while best.peak - low > 1:
        limit = (best.peak + low) // 2
        try:
            best = solve(replace(problem, limit=limit), time_limit=clock.left)
        except Infeasible:
            low = limit
        except NoAnswer:
            return replace(best, bound=0.0, timed_out=True)
    return best
