"""Diving: fixes undecided hubs, a few at a time, until the relaxation rounds well.

Where layouts are symmetric, the relaxation lets a node with many neighbours agree with all of
them at once. Fixing it to one choice breaks the symmetry, and the dual then settles the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from planner.solver.arrays import Ints
from planner.solver.dual import Dual
from planner.solver.rounding import decode

_ROUNDS = 14
_GROWTH = 1.35
"""Each round fixes this many times as many hubs as the one before."""
_SETTLED = 0.005
_FINAL_BLUR = 5e-4


def rounding_loss(dual: Dual, bound: float, choices: Ints) -> float:
    """Returns how far an answer's cost plus rent lies above a bound, as a share of the scale."""
    rent = (dual.model.memory.excess(choices) * dual.prices).sum()
    return float(dual.model.cost(choices) + rent - bound) / dual.scale


@contextmanager
def dived(dual: Dual, random: np.random.Generator, offer: Callable[[Ints], None]) -> Iterator[None]:
    """Inside this block, `dual` has its hubs fixed by penalties, so its bounds prove nothing.

    Answers met on the way, which need not be valid, go to `offer`.
    """
    model = dual.model
    values, prices, temperature = dual.messages.values.copy(), dual.prices, dual.temperature
    dual.heat(dual.scale, 0.1)
    dual.cool(20)
    free, number = np.ones(model.num_nodes, bool), 1.0
    for _ in range(_ROUNDS):
        proof = dual.bound(3)
        choices = decode(dual, proof)
        offer(choices)
        if rounding_loss(dual, proof.bound, choices) < _SETTLED:
            break
        doubt = dual.doubt(dual.probabilities()) * random.uniform(0.7, 1.3, len(free))
        hubs = np.argsort(-doubt * free, kind="stable")[: int(number)]
        free[hubs], number = False, number * _GROWTH
        dual.costs = dual.costs + dual.scale * (np.isin(model.owner, hubs) & ~model.mask(choices))
        dual.reset(dual.messages.values, dual.prices)
        dual.cool(15, 1.07)
    while dual.blur > _FINAL_BLUR:
        dual.cool(30)
    yield
    dual.costs, dual.temperature = model.costs, temperature
    dual.reset(values, prices)
