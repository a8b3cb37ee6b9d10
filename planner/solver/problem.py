"""The solver's input and output: numbers only."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.errors import PlannerError

Costs = NDArray[np.float64]
"""Costs are not negative, and `inf` forbids a choice. Equal arrays may be one shared object."""


class Edge(NamedTuple):
    """`costs[i, j]` is paid when node `first` takes choice `i` and node `second` choice `j`.

    Edges may repeat, in either direction, and their costs add.
    """

    first: int
    second: int
    costs: Costs


class Usage(NamedTuple):
    """`sizes[i]` bytes are held from `start` up to, not including, `end` if `node` takes `i`."""

    node: int
    start: int
    end: int
    sizes: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Problem:
    """Take one choice for each node at the least cost, never holding more than `limit` bytes.

    This is the IOPDDL contest's form, except that a node may have any number of usages.
    """

    costs: tuple[Costs, ...]
    edges: tuple[Edge, ...] = ()
    usages: tuple[Usage, ...] = ()
    limit: int | None = None


@dataclass(frozen=True)
class Solution:
    """A valid answer, evaluated on the original problem, and a proven bound on the best one."""

    choices: tuple[int, ...]
    cost: float
    peak: int
    bound: float
    timed_out: bool = False
    work: float = 0.0
    """About the seconds that it took, by a count that is the same on every machine."""
    price: float = math.inf
    """About the most that each further byte of limit could save, if the dual has shown that."""
    unlimited: float = 0.0
    """About the least that an answer could cost under any higher limit."""


class Infeasible(PlannerError):
    """It is proven that no answer avoids the forbidden choices and keeps within the limit."""


class NoAnswer(PlannerError):
    """No valid answer was found in time, though one may exist."""


def evaluate(problem: Problem, choices: Sequence[int]) -> tuple[float, int]:
    """Returns an answer's cost, `inf` if it takes a forbidden choice, and its peak memory."""
    if len(choices) != len(problem.costs):
        raise PlannerError(
            f"The answer has {len(choices)} choices but the problem has {len(problem.costs)} "
            "nodes. Give one choice for each node."
        )
    terms = []
    for node, (costs, choice) in enumerate(zip(problem.costs, choices, strict=True)):
        if not 0 <= choice < len(costs):
            raise PlannerError(
                f"Node {node} has no choice {choice}. Give one from 0 to {len(costs) - 1}."
            )
        terms.append(costs[choice])
    terms += [costs[choices[first], choices[second]] for first, second, costs in problem.edges]
    changes: dict[int, int] = defaultdict(int)
    for node, start, end, sizes in problem.usages:
        if start < end:
            size = int(sizes[choices[node]])
            changes[start] += size
            changes[end] -= size
    peak = max(accumulate(changes[time] for time in sorted(changes)), default=0)
    return math.fsum(terms), peak
