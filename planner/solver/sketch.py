"""A bound on a problem, and the answers that its dual leans to, for far less work than a solve."""

import contextlib
import math
from typing import NamedTuple

from planner.solver.arrays import NO_INTS
from planner.solver.clock import SECOND, Clock, OutOfTime
from planner.solver.dual import Dual
from planner.solver.model import build_model
from planner.solver.presolve import presolve
from planner.solver.problem import Problem
from planner.solver.rounding import decode
from planner.solver.tying import tie

_FIRST_BLUR, _LAST_BLUR = 0.4, 0.03
"""At the last, the bound is within about half a percent of the linear relaxation's."""
_SWEEPS, _TYING_ROUNDS = 8, 5


class Sketch(NamedTuple):
    bound: float
    answers: list[list[int]]
    """They may be over the limit. There are none if time ran out first."""
    work: float
    """As a `Solution`'s."""


def sketch(
    problem: Problem,
    *,
    time_limit: float,
    scale: float,
    rival: float = math.inf,
    decoded: bool = True,
) -> Sketch:
    """`scale` is about the best cost. It stops once the bound passes `rival`, and finds answers
    only if they are to be `decoded`.

    Raises `Infeasible` if that becomes plain.
    """
    clock, bound, answers = Clock(time_limit), 0.0, []
    with contextlib.suppress(OutOfTime):
        reduction = presolve(build_model(problem, problem.limit), clock, dominance=False)
        clock.spend(0)
        if not (model := reduction.model).num_nodes:
            return Sketch(model.constant, [reduction.expand(NO_INTS).tolist()], clock.work / SECOND)
        tying = tie(model, _TYING_ROUNDS) if len(model.first) > 4 * len(model.tables) else None
        dual = Dual(tying.model, clock, tying.weights) if tying else Dual(model, clock)
        dual.heat(scale, _FIRST_BLUR)
        while dual.blur > _LAST_BLUR and bound <= rival:
            dual.cool(_SWEEPS)
            proof = dual.bound(2)
            bound = bound if tying else max(bound, proof.bound)
            if decoded:
                choices = decode(dual, proof)
                answers.append(reduction.expand(choices[tying.node] if tying else choices).tolist())
        if tying:  # a tied model's bound is none on the whole
            bound = max(bound, tying.spread(dual, clock).bound(2).bound)
    return Sketch(bound, answers, clock.work / SECOND)
