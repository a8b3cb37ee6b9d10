"""The solver's input and output: numbers only."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
