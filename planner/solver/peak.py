"""The least peak memory, found as an ordinary problem."""

from dataclasses import replace

import numpy as np

from planner.solver.api import solve
from planner.solver.arrays import Floats
from planner.solver.clock import Clock
from planner.solver.model import build_model, forbidden_only
from planner.solver.problem import Edge, Problem, Solution, Usage, evaluate
from planner.solver.rounding import greedy

_TOLERANCES = (0.3, 0.01)
"""A rough search comes first, since a lower ceiling rules out more choices."""


def least_peak(problem: Problem, *, time_limit: float = 60.0) -> Solution:
    """Returns an answer that takes no forbidden choice and has the least peak memory.

    `problem.limit` is ignored. The peak always works as a limit. On a large problem it may be
    above the least, by about 1%. The answer's cost is not minimised, so its bound is zero.
    """
    clock, free = Clock(time_limit), _costless(problem)
    model = build_model(free, 0)
    low = -int(model.memory.simplified().room.min(initial=0))
    choices, timed_out = tuple(greedy(model, frugal=True).tolist()), False
    if evaluate(free, choices)[0]:
        choices = solve(free, time_limit=time_limit).choices
    cost, peak = evaluate(problem, choices)
    for tolerance in _TOLERANCES:
        if peak <= low:
            break
        padded = _with_ballast(free, low, peak)
        start = choices + (0,) * (len(padded.costs) - len(choices))
        found = solve(padded, time_limit=max(clock.left, 0), tolerance=tolerance, start=start)
        choices, timed_out = found.choices[: len(choices)], found.timed_out
        cost, peak = evaluate(problem, choices)
        low = max(low, int(found.bound))
    return Solution(choices, cost, peak, 0.0, timed_out)


def _costless(problem: Problem) -> Problem:
    arrays = (*problem.costs, *(edge.costs for edge in problem.edges))
    masks = {key: forbidden_only(array) for key, array in {id(a): a for a in arrays}.items()}
    edges = tuple(Edge(first, second, masks[id(costs)]) for first, second, costs in problem.edges)
    return Problem(tuple(masks[id(costs)] for costs in problem.costs), edges, problem.usages)


def _with_ballast(free: Problem, low: int, high: int) -> Problem:
    """Returns a problem whose least cost is the least peak, which is from `low` to `high`.

    Added nodes hold ballast at every step, of any size up to `high - low`, under a limit of
    `high`. Each byte of ballast that is left out costs one.
    """
    begin, end = min(u.start for u in free.usages), max(u.end for u in free.usages)
    costs: list[Floats] = [*free.costs, np.array([float(low)])]
    usages, left, size = list(free.usages), high - low, 1
    while left:
        usages.append(Usage(len(costs), begin, end, np.array([0, size])))
        costs.append(np.array([float(size), 0.0]))
        left -= size
        size = min(2 * size, left)
    return replace(free, costs=tuple(costs), usages=tuple(usages), limit=high)
