"""Solves a model, or its relaxation, as one program."""

from typing import NamedTuple

import numpy as np

from planner.solver.arrays import Floats, Ints, segment_min
from planner.solver.engine import Engine
from planner.solver.model import Model
from planner.solver.program import Program, marginal_matrix

UNLIMITED = 2**31 - 1
_SPAN = 1e6
"""The largest cost that a solver sees. Its tolerances are absolute, near 1e-7."""


class Result(NamedTuple):
    """The best valid `choices` known, if any, and a true bound: `inf` if there are none."""

    choices: Ints | None
    bound: float
    finished: bool


class Relaxation(NamedTuple):
    """The optimum of the linear relaxation: each slot's share, and each step's price."""

    shares: Floats
    prices: Floats
    bound: float


def solve_ilp(
    model: Model,
    engine: Engine,
    start: Ints | None = None,
    *,
    gap: float = 0.0,
    branches: int = UNLIMITED,
) -> Result:
    """Finds an answer within `gap` of the best and no worse than the valid answer `start`."""
    if not model.num_nodes:
        return Result(np.zeros(0, np.int64), model.constant, True)
    program, floor, scale = _formulate(model, start)
    outcome = engine.run(program, gap=max(gap * scale, 1e-6), branches=branches)
    best, bound = start, floor + max(outcome.bound, 0.0) / scale
    if len(outcome.values):
        found = program.choices(outcome.values)
        cost = model.cost(found)
        if cost < (np.inf if start is None else model.cost(start)):
            best = found
            if 0 < (cost - floor) * scale < 1e-4 * _SPAN and outcome.finished:
                # Huge costs set the scale and hid the small ones. This answer rules them out.
                return solve_ilp(model, engine, best, gap=gap, branches=branches)
    if best is not None:
        bound = min(bound, model.cost(best)) if bound < np.inf else floor
    return Result(best, bound, outcome.finished)


def relax(model: Model, engine: Engine, start: Ints | None = None) -> Relaxation | None:
    """Solves the linear relaxation, or returns `None` if that has no solution."""
    program, floor, scale = _formulate(model, start)
    outcome = engine.run(program, gap=0.0, branches=0, relax=True)
    if not len(outcome.values):
        return None
    return Relaxation(outcome.values, outcome.prices / scale, floor + outcome.bound / scale)


def _formulate(model: Model, start: Ints | None) -> tuple[Program, float, float]:
    """Returns a program whose objective is `(cost - floor) * scale`, the floor and the scale."""
    node_floor = segment_min(model.costs, model.offsets)
    edge_floor = np.array([table.min() for table in model.tables])[model.table]
    floor = float(model.constant + node_floor.sum() + edge_floor.sum())
    cells = model.cells(np.isfinite(model.costs))
    node_costs = model.costs - node_floor[model.owner]
    cells = cells._replace(cost=cells.cost - edge_floor[cells.edge])
    values, steps = np.zeros(0), np.zeros(0, np.int64)
    ceiling = np.inf
    if start is not None:
        taken = model.mask(start)
        used = taken[cells.row] & taken[cells.column]
        ceiling = (node_costs[taken].sum() + cells.cost[used].sum()) * (1 + 1e-9)
        useful = cells.cost <= ceiling
        cells = type(cells)(*(array[useful] for array in cells))
        values = np.concatenate([taken, used[useful]]).astype(np.float64)
    costs = np.concatenate([node_costs, cells.cost])
    largest = min(costs[np.isfinite(costs)].max(), ceiling)
    scale = _SPAN / largest if largest > 0 else 1.0
    costs = np.minimum(costs * scale, 2 * _SPAN)
    program = Program(
        model.offsets, costs, marginal_matrix(model, cells), model.memory, steps, values
    )
    return program, floor, scale
