"""The best answer and the best bound so far."""

from collections.abc import Callable

import numpy as np

from planner.solver.arrays import Ints
from planner.solver.model import Model

EXACT = 1e-9
"""A relative gap this small is rounding, and counts as closed."""


class Incumbent:
    """Keeps the cheapest valid answer offered to it. Every answer is evaluated afresh."""

    def __init__(
        self, model: Model, progress: Callable[[float | None, float], None] | None = None
    ) -> None:
        self.model = model
        self.choices: Ints | None = None
        self.cost = np.inf
        self.bound, self._ceiling = model.cost_range
        self._progress = progress
        self.price, self.unlimited = np.inf, 0.0
        """As a `Solution`'s."""

    def offer(self, choices: Ints | None) -> bool:
        """Returns whether the answer is valid and the best yet."""
        if choices is None:
            return False
        cost = self.model.cost(choices)
        if cost >= self.cost or not self.model.memory.fits(choices):
            return False
        self.choices, self.cost = choices, cost
        self._report()
        return True

    def prove(self, bound: float) -> None:
        """Records a lower bound. One above every allowed answer's cost proves infeasibility."""
        bound = self.cost if bound >= self.cutoff else bound
        if bound > self.bound:
            self.bound = bound
            self._report()

    @property
    def cutoff(self) -> float:
        """No answer of this cost or more is of any use."""
        return self.cost if self.choices is not None else self._ceiling * 1.001 or 1.0

    @property
    def gap(self) -> float:
        """The share of the cost that is not proven necessary."""
        if self.bound >= self.cost:
            return 0.0
        return 1 - self.bound / self.cost

    def _report(self) -> None:
        if self._progress and self.bound < np.inf:
            cost = None if self.choices is None else self.cost
            self._progress(cost, min(self.bound, self.cost))
