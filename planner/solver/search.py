"""The order in which the stages run on a presolved model, and when to stop."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from planner.solver.arrays import Floats, Ints, Mask
from planner.solver.clock import SECOND
from planner.solver.dual import Dual, Proof
from planner.solver.engine import Engine
from planner.solver.incumbent import EXACT, Incumbent
from planner.solver.neighbourhoods import Neighbourhoods
from planner.solver.parts import cut_part, recombine, solve_within
from planner.solver.rounding import answers_near_prices, decode, greedy
from planner.solver.tree import LEAF_COLUMNS, Tree
from planner.solver.tying import Tying, tie

_EXACT_WORK = 1.0 * SECOND
_EXACT_CELLS = 1_000_000
"""The tolerance only applies after this much work, so that easy problems are solved exactly."""
_PATIENCE = 4 * SECOND
"""With a tolerance, the search ends when this much work has not taken a tenth off the gap."""
_TREE_NODES = 1000
"""Above this many nodes, neighbourhoods get most of the work, and below it the tree does."""
_SWEEPS = 20
_SHARP, _SHARPEST = 0.01, 0.001
"""The blur at which rounding starts, and at which cooling ends."""
_LIKELY_COLUMNS = 6000
_DIVE_ROUNDS = 14

_Lift = Callable[[Ints], Ints]
"""Maps an answer of a dual's model, which may be tied, to one of the whole model."""


class _Done(Exception):
    """The gap is small enough."""


class Search:
    """Improves `best` until its gap closes, its gap stalls, or the clock raises `OutOfTime`."""

    def __init__(self, best: Incumbent, engine: Engine, tolerance: float, tied: bool) -> None:
        self.best, self.model, self.engine, self.clock = best, best.model, engine, engine.clock
        self._tolerance, self._tied = tolerance, tied
        self._keep: Mask = np.ones(len(self.model.costs), bool)
        self._random = np.random.default_rng(0)

    @property
    def tolerance(self) -> float:
        easy = self.clock.work < _EXACT_WORK and self.model.num_cells < _EXACT_CELLS
        return EXACT if easy else max(self._tolerance, EXACT)

    def run(self) -> None:
        with contextlib.suppress(_Done):
            self._close_gap(self._relax() if self.model.num_columns > LEAF_COLUMNS else None)

    def _check(self) -> None:
        if self.best.gap <= self.tolerance:
            raise _Done

    def _find_any_answer(self) -> None:
        """Without costs, most choices are dominated, and what is left is easy to settle."""
        best, model = self.best, self.model
        if best.choices is None:
            best.offer(greedy(model, frugal=True))
        if best.choices is None and model.cost_range()[1] > 0:
            costless = replace(
                model,
                costs=_forbidden(model.costs),
                tables=[_forbidden(table) for table in model.tables],
                constant=0.0,
            )
            if part := cut_part(costless, self._keep, self.clock):
                found = Incumbent(part.model)
                Search(found, self.engine, 0.5, self._tied).run()
                best.offer(part.expand(found.choices))
            if not part or found.bound == np.inf:
                best.prove(np.inf)
        self._check()

    def _relax(self) -> Dual:
        """Solves the dual, tied first if much repeats, and rounds it along the way."""
        whole = None
        if self._tied and 2 * (tying := tie(self.model)).model.num_cells < self.model.num_cells:
            whole = self._relax_tied(tying)
            self._find_any_answer()
        if whole is None:
            whole = Dual(self.model, self.clock)
            self._accept(self._warm_up(whole, _same))
        else:
            whole.heat(whole.scale, 0.1)
        for proof in self._cool(whole):
            self._accept(proof)
            if whole.blur < _SHARP:
                self._round(whole, proof, _same)
        self._find_any_answer()
        self._widen(whole, _same)
        return whole

    def _relax_tied(self, tying: Tying) -> Dual | None:
        """Returns the tied dual spread over the whole model, unless tying leaves no answer."""

        def untie(choices: Ints) -> Ints:
            return choices[tying.node]

        best, tied = self.best, Dual(tying.model, self.clock, tying.weights)
        self._warm_up(tied, untie)
        for proof in self._cool(tied):
            if proof.bound > tying.model.cost_range()[1] * 1.001:
                return None
            if tied.blur < _SHARP:
                self._round(tied, proof, untie)
                if tied.blur < _SHARP / 2 and self._near(proof.bound):
                    break
        whole = tying.spread(tied, self.clock)
        self._accept(whole.bound(2))
        self._widen(tied, untie)
        if best.gap < 3 * self.tolerance:
            self._accept(whole.bound(8))
        return whole

    def _cool(self, dual: Dual) -> Iterator[Proof]:
        while dual.blur > _SHARPEST:
            dual.cool(_SWEEPS)
            proof = dual.bound(3 if dual.blur < 0.05 else 1)
            dual.rescale(proof.bound, self.best.cutoff)
            yield proof

    def _near(self, bound: float) -> bool:
        """Says whether the incumbent is well within the tolerance of a bound."""
        return self.best.cost * (1 - self.tolerance / 4) <= bound

    def _warm_up(self, dual: Dual, lift: _Lift) -> Proof:
        """Tries plain TRW-S without prices, which solves easy models and sizes up the rest."""
        proof = dual.bound(8)
        choices = decode(dual, proof)
        self.best.offer(lift(choices))
        self._check()
        cost = min(dual.model.cost(choices), 4 * proof.bound) or self.best.cutoff
        dual.heat(min(cost, self.best.cutoff), 1.0)
        dual.reset(proof.values, dual.prices)
        return proof

    def _accept(self, proof: Proof) -> None:
        """Takes a bound on the whole model, and drops the choices that it rules out."""
        self.best.prove(proof.bound)
        self._check()
        self._keep &= proof.bound + proof.slack < self.best.cutoff

    def _mix_in(self, choices: Ints | None) -> None:
        best = self.best
        if choices is not None and best.choices is not None:
            gap = best.cost * max(self.tolerance / 10, 1e-5)
            best.offer(recombine(self.model, best.choices, choices, self.engine, gap))
        best.offer(choices)

    def _round(self, dual: Dual, proof: Proof, lift: _Lift) -> None:
        """Runs the ILP on the likely choices, then mixes in the answers at nearby prices."""
        found = self._solve_likely(dual, 0.02)
        answers = [lift(decode(dual, proof) if found is None else found)]
        self._mix_in(answers[0])
        self._check()
        if not len(dual.prices) or self._near(proof.bound):
            return
        if found is not None and not dual.prices.any():
            return
        for choices in map(lift, answers_near_prices(dual, self.engine)):
            if not any(np.array_equal(choices, known) for known in answers):
                answers.append(choices)
                self.best.offer(choices)
        for choices in answers:
            self._mix_in(choices)
            self._check()

    def _widen(self, dual: Dual, lift: _Lift) -> None:
        for share in 1e-3, 1e-7:
            if (found := self._solve_likely(dual, share)) is not None:
                self._mix_in(lift(found))
                self._check()

    def _solve_likely(self, dual: Dual, share: float) -> Ints | None:
        gap = max(self.tolerance / 10, 1e-5) * dual.scale
        return solve_within(dual.model, dual.likely(share), None, self.engine, gap, _LIKELY_COLUMNS)

    def _dive(self, dual: Dual) -> None:
        """Fixes undecided hubs, a few at a time, until the relaxation rounds well.

        Where layouts are symmetric, the relaxation lets a hub agree with all its neighbours at
        once. Fixing it to one choice breaks the symmetry, and the dual then settles the rest.
        """
        model, saved = self.model, (dual.messages.values.copy(), dual.prices, dual.temperature)
        dual.heat(dual.scale, 0.1)
        dual.cool(_SWEEPS)
        free, number = np.ones(model.num_nodes, bool), 1.0
        for _ in range(_DIVE_ROUNDS):
            proof = dual.bound(3)
            choices = decode(dual, proof)
            self.best.offer(choices)
            priced = model.cost(choices) + (model.memory.excess(choices) * dual.prices).sum()
            self._check()
            if priced - proof.bound < 0.005 * proof.bound:
                break
            doubt = dual.doubt(dual.probabilities()) * self._random.uniform(0.7, 1.3, len(free))
            hubs = np.argsort(-doubt * free, kind="stable")[: int(number)]
            free[hubs], number = False, number * 1.35
            shut = np.isin(model.owner, hubs) & ~model.mask(choices)
            dual.costs = dual.costs + dual.scale * shut
            dual.reset(dual.messages.values, dual.prices)
            dual.cool(15, 1.07)
        while dual.blur > 3e-4:
            dual.cool(30)
        self._round(dual, dual.bound(3), _same)
        self._widen(dual, _same)
        dual.costs, dual.temperature = model.costs, saved[2]
        dual.reset(*saved[:2])

    def _close_gap(self, dual: Dual | None) -> None:
        """Shares the work between the tree, neighbourhoods and dives, in fixed proportions."""
        best, clock = self.best, self.clock
        tree = Tree(best, self.engine, self._keep)
        moves = [(lambda: tree.step(self.tolerance / 2), 1.0)]
        if dual is not None:
            large = self.model.num_nodes > _TREE_NODES and best.gap > 1e-4
            near = Neighbourhoods(best, self.engine, self._keep)
            dive = (lambda: self._dive(dual), 4.0 if large else 0.05)
            moves = [dive, (near.step, 4.0), *moves] if large else [*moves, dive, (near.step, 0.2)]
        spent = [0.0] * len(moves)
        if len(moves) > 1:
            spent[1:] = [clock.work / 2] * 2 if not large else [0, clock.work * 4]
        patience = max(_PATIENCE, clock.work)
        mark, gap = clock.work, best.gap
        while not self._tolerance or clock.work - mark < patience:
            turn, before = spent.index(min(spent)), clock.work
            move, share = moves[turn]
            move()
            spent[turn] += (clock.work - before + 1000) / share
            self._check()
            if best.gap < 0.9 * gap:
                mark, gap = clock.work, best.gap


def _same(choices: Ints) -> Ints:
    return choices


def _forbidden(costs: Floats) -> Floats:
    return np.where(np.isinf(costs), np.inf, 0.0)
