"""The Lagrangian dual: messages for the edges, and a price for a byte at each step.

For any prices, the least of `cost + sum_t price[t] * (held[t] - room[t])` bounds the optimum from
below, and messages bound that in turn. Maximising by coordinates stalls at the kinks of the
minimum, so the dual is smoothed by a temperature that falls in stages. The smoothed dual also
gives each choice a probability, which tends to its value in the linear relaxation.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

from planner.solver.arrays import NO_INTS, Floats, Ints, Mask, segment_min
from planner.solver.clock import Clock
from planner.solver.memory import worst_steps
from planner.solver.messages import Messages
from planner.solver.model import Model

_COOLING = 2.5
"""Each stage divides the temperature by this: few stages, each starting near its optimum."""
_MOMENTUM = 0.95
"""The most that a sweep repeats of the last one's move. Below 1, so that overshoots die out."""
_DAMPING = 0.5
"""The share of a Newton step on the prices that is taken, since nodes do not move alone."""
_NEWTON_EVERY = 4
"""Sweeps that share one Hessian, which is the dear part of a Newton step."""
_HOT, _HOT_SWEEPS, _STEADY = 0.01, 3, 0.01
"""Above this blur prices can move far, so a stage may take this many times its sweeps. It stops
when five sweeps gain less than `_STEADY` of what the smoothing loses."""
_MOST_PRICED_STEPS = 96
"""No more steps get a price once this many have one, as the Hessian is dense in them."""


class Proof(NamedTuple):
    """A lower bound, with the message `values` and `beliefs` that prove it.

    No valid answer costs less than `bound`, nor less than `bound + slack[s]` if it takes slot `s`.
    """

    bound: float
    slack: Floats
    values: Floats
    beliefs: Floats


class Dual:
    """The dual's variables for a presolved model, which `cool` improves and `bound` evaluates.

    `scale` is a guess at the optimum, against which the temperature is set. `weights` and `level`
    are those of `Messages`.
    """

    def __init__(
        self, model: Model, clock: Clock, weights: Floats | None = None, level: Ints | None = None
    ) -> None:
        self.model, self.clock = model, clock
        self._terms = max(
            model.num_nodes, (len(model.first) if weights is None else weights.sum()) / 2
        )
        self.scale = self.temperature = 1.0
        self.costs = model.costs
        self.messages = Messages(model, clock, weights, level)
        self.prices = np.zeros(len(model.memory.room))
        self._shares = 1 / self.messages.chains[model.owner]
        self._steps = NO_INTS
        self._rows = self._columns = self._factor = sparse.csr_array((0, len(model.costs)))
        self._stride = 1.0

    @cached_property
    def _changes(self) -> Any:
        """The bytes held at each step are the running sum of `_changes @ x`."""
        memory, slots = self.model.memory, self.model.memory_slots
        steps = np.concatenate([memory.start, memory.end]).repeat(np.tile(memory.lengths, 2))
        changes = sparse.csr_array(
            (np.concatenate([memory.sizes, -memory.sizes]), (steps, np.tile(slots, 2))),
            shape=(len(self.prices) + 1, len(self.model.costs)),
            dtype=np.float64,
        )[:-1]
        changes.eliminate_zeros()
        return changes

    def reset(self, values: Floats, prices: Floats) -> None:
        """Takes new messages and prices."""
        self.prices = prices
        self.messages.reset(values, self.costs + self.model.charges(prices))

    def rent(self) -> float:
        """Returns what all the room is worth at the current prices."""
        return float((self.prices * self.model.memory.room).sum())

    def bound(self, passes: int, prices: Floats | None = None) -> Proof:
        """Proves a bound by `passes` sweeps at zero temperature, at other `prices` if given.

        It works on a copy, so the smoothed messages stay as they are.
        """
        messages, own_prices = self.messages, self.prices
        smooth = messages.values, messages.beliefs
        self.reset(messages.values.copy(), own_prices if prices is None else prices)
        values = [-np.inf]
        for left in reversed(range(passes)):
            values.append(messages.sweep(0.0, downward=left % 2 == 0) - self.rent())
        beliefs = messages.beliefs
        # When a pass reaches a node, its belief above the least adds to the last pass's bound.
        slack = beliefs - segment_min(beliefs, self.model.offsets)[self.model.owner]
        slack -= values[-1] - values[-2] + 1e-11 * (abs(values[-1]) + self.rent())
        proof = Proof(values[-1], slack, messages.values, beliefs)
        (messages.values, messages.beliefs), self.prices = smooth, own_prices
        return proof

    @property
    def blur(self) -> float:
        """The temperature, as a share of a node's mean cost. The bound loses about half this."""
        return self.temperature * self._terms / self.scale

    def heat(self, scale: float, blur: float) -> None:
        """Sets the temperature for answers that cost about `scale`."""
        self.scale, self.temperature = scale, blur * scale / self._terms

    def rescale(self, bound: float, cost: float) -> None:
        """Corrects the scale to lie between a bound and a known cost."""
        if bound > 2 * self.scale:
            self.heat(min(2 * bound, cost), 1.0)
        self.scale = min(max(self.scale, bound), cost)

    def probabilities(self) -> Floats:
        return self._soften(self.messages.beliefs, self.temperature)[1]

    def likely(self, share: float, beliefs: Floats | None = None) -> Mask:
        """Marks the choices that are at least `share` as probable as their node's likeliest."""
        beliefs = self.messages.beliefs if beliefs is None else beliefs
        above = beliefs - segment_min(beliefs, self.model.offsets)[self.model.owner]
        return above * self._shares <= -np.log(share) * self.temperature

    def doubt(self, odds: Floats) -> Floats:
        """Returns each node's chance of missing its likeliest choice, weighted by its edges."""
        return self.messages.chains * (1 - np.maximum.reduceat(odds, self.model.offsets[:-1]))

    def cool(self, sweeps: int, factor: float = _COOLING) -> None:
        """Lowers the temperature, and maximises the smoothed dual for `sweeps` sweeps or more.

        It uses Nesterov's momentum, which restarts whenever the dual's value falls.
        """
        self.temperature = temperature = self.temperature / factor
        messages = self.messages
        previous, previous_prices = messages.values.copy(), self.prices
        last, streak = -np.inf, 0
        history: list[float] = []
        most = sweeps * (_HOT_SWEEPS if self.blur > _HOT else 1)
        for sweep in range(most):
            messages.sweep(temperature, downward=False)
            value = messages.sweep(temperature, downward=True) - self.rent()
            if len(self.prices):
                self._reprice(temperature, fresh=sweep % _NEWTON_EVERY == 0)
            streak, last = streak + 1 if value >= last else 0, value
            history.append(value)
            gain = abs(value - history[max(sweep - 5, 0)])
            if sweep + 1 >= sweeps and gain < _STEADY * temperature * self._terms:
                break
            momentum = min(_MOMENTUM, streak / (streak + 3))
            values, prices = messages.values, self.prices
            if sweep + 1 < most:
                ahead = values - previous
                ahead *= momentum
                ahead += values
                costs = self.costs
                if len(steps := self._steps):
                    self.prices = np.zeros(len(prices))
                    step = momentum * (prices[steps] - previous_prices[steps])
                    self.prices[steps] = np.maximum(prices[steps] + step, 0)
                    costs = costs + self._charges(self.prices[steps])
                messages.reset(ahead, costs)
            previous, previous_prices = values, prices

    def _soften(self, beliefs: Floats, temperature: float) -> tuple[float, Floats]:
        """Returns the sum of the nodes' softmins, and each slot's probability."""
        offsets, sizes = self.model.offsets, self.model.sizes
        least = segment_min(beliefs, offsets)
        odds = least.repeat(sizes)
        odds -= beliefs
        odds *= self._shares
        odds /= temperature
        np.exp(np.maximum(odds, -50, out=odds), out=odds)
        sums = np.add.reduceat(odds, offsets[:-1])
        odds /= sums.repeat(sizes)
        return float((least - temperature * self.messages.chains * np.log(sums)).sum()), odds

    def _charges(self, prices: Floats) -> Floats:
        return self._columns @ np.cumsum(prices[::-1])[::-1]

    def _reprice(self, temperature: float, fresh: bool) -> None:
        """Takes a projected Newton step on the prices, with the messages held still."""
        if not fresh and not len(self._steps):
            return
        beliefs, room = self.messages.beliefs, self.model.memory.room
        self.clock.spend(400 + 0.06 * len(beliefs))
        value, odds = self._soften(beliefs, temperature)
        if fresh:
            self._choose_steps(odds, temperature)
        if not len(steps := self._steps):
            return
        old, excess = self.prices[steps], np.cumsum(self._rows @ odds) - room[steps]
        pull = self._factor.T @ old + np.linalg.solve(self._factor, excess)
        try:
            new = nnls(self._factor.T, pull, maxiter=30 * len(steps))[0]
        except RuntimeError:
            return
        move = new - old
        change, slope, rent = self._charges(move), move @ excess, move @ room[steps]
        stride = min(1.0, self._stride * 4)
        for _ in range(12):
            gain = self._soften(beliefs + stride * change, temperature)[0] - value - stride * rent
            if gain >= 0.25 * stride * slope - 1e-13 * abs(value):
                break
            stride /= 4
        else:
            self._stride = max(stride, 1e-30)
            return
        self._stride = stride
        moved = old + _DAMPING * stride * move
        moved[(new == 0) & (moved < 1e-3 * moved.max())] = 0
        self.prices = np.zeros(len(room))
        self.prices[steps] = moved
        beliefs += self._charges(moved - old)

    def _choose_steps(self, odds: Floats, temperature: float) -> None:
        """Adds some overfilled steps to those with a price, and factors their Hessian."""
        model = self.model
        excess = np.cumsum(self._changes @ odds) - model.memory.room
        steps = np.flatnonzero(self.prices)
        excess[steps] = 0
        if excess.max() > 0 and len(steps) < _MOST_PRICED_STEPS:
            steps = np.union1d(steps, worst_steps(excess, steps, 1 + len(steps) // 2))
        if not np.array_equal(steps, self._steps) and len(steps):
            # Row `i` adds up the changes after step `i - 1`, up to step `i`.
            changes = self._changes
            ends = changes.indptr[np.concatenate([[0], steps + 1])]
            parts = (changes.data[: ends[-1]], changes.indices[: ends[-1]], ends)
            self._rows = sparse.csr_array(parts, shape=(len(steps), len(odds)))
            self._columns = self._rows.T.tocsr()
            self._columns.sum_duplicates()
            self._rows = self._columns.T
        self._steps = steps
        if not len(steps):
            return
        # The Hessian is the covariance of the bytes held, summed over the undecided nodes.
        undecided = np.maximum.reduceat(odds, model.offsets[:-1]) < 1 - 1e-7
        slots = np.flatnonzero(undecided[model.owner] & (odds > 1e-9))
        self.clock.spend(600 + 0.012 * len(slots) * len(steps) + 0.2 * len(steps) ** 2)
        held = np.cumsum(self._columns[slots].toarray(), axis=1)
        starts = np.flatnonzero(np.diff(model.owner[slots], prepend=-1))
        means = np.add.reduceat(held * odds[slots, None], starts)
        held -= means.repeat(np.diff(starts, append=len(slots)), axis=0)
        held *= np.sqrt(odds[slots] * self._shares[slots] / temperature)[:, None]
        hessian = held.T @ held
        diagonal = hessian.diagonal()
        floor = 1e-9 * diagonal.max() + 1e-6 / temperature
        self._factor = np.linalg.cholesky(hessian + np.diag(1e-6 * diagonal + floor))
