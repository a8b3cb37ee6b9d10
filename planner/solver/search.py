"""The order in which the stages run on a presolved model, and when to stop.

A small model goes straight to branch and bound. A larger one first has its dual solved and rounded,
on one copy of its repeated layers if it has them. `untie` maps answers back: node `i` of the whole
model takes the choice of the dual's node `untie[i]`.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from planner.solver.arrays import Ints, Mask
from planner.solver.clock import SECOND
from planner.solver.dive import dived, rounding_loss
from planner.solver.dual import Dual, Proof
from planner.solver.engine import Engine
from planner.solver.incumbent import EXACT, Incumbent
from planner.solver.model import forbidden_only
from planner.solver.neighbourhoods import Neighbourhoods
from planner.solver.parts import cut_part, recombine, solve_within
from planner.solver.rounding import answers_near_prices, decode, greedy
from planner.solver.tree import LEAF_COLUMNS, Tree
from planner.solver.tying import Tying, tie

_EXACT_WORK = 0.25 * SECOND
"""The tolerance only applies after this much work, so that easy problems are solved exactly."""
_EXACT_CELLS = 1_000_000
"""A model with this many table entries is never easy."""
_PATIENCE, _PROGRESS = 4 * SECOND, 0.9
"""With a tolerance, the search ends when this much work has not cut the gap to this share."""
_TIRED = 3
"""The multiple of the tolerance that will do once the caller's effort is spent."""
_TREE_NODES = 1000
"""Above this many nodes, neighbourhoods get most of the work, and below it the tree does."""
_LARGE_SHARE, _SMALL_SHARE = 8.0, 0.1
"""The work of dives, and of neighbourhoods, for each unit of the tree's: above that, and below."""
_TREE_CELLS = 300_000
"""With more table entries than this still in question, a large model puts off the tree."""
_HOPELESS_TYING = 1.5
"""A tying whose bound is this many times the best cost ties nodes that must differ."""
_SWEEPS, _ROUGH = 20, 0.01
"""Sweeps for each stage of cooling. Above this tolerance, half as many will do."""
_WARM_SWEEPS = 8
"""Plain sweeps that size up a model."""
_EVENING_SWEEPS = 6
"""Tied layers hold their memory at different prices. So many sweeps even that out in the bound."""
_REHEAT, _TIGHT = 0.1, 0.05
"""The blur at which untied layers can come to differ, and below which bounds earn more sweeps."""
_SHARP, _SHARPEST = 0.01, 0.001
"""The blur at which rounding starts, and at which cooling ends."""
_LIKELY, _WIDER, _LIKELY_COLUMNS = 0.02, (1e-3, 1e-7), 6000
"""Rounding runs the ILP on the choices this likely, later on more, while it stays this small."""
_DIVE_GAP, _POOR_ROUNDING = 1.01, 0.05
"""A cost this many times the bound, or a rounding loss this large, suggests symmetry: dive."""


class _Start(NamedTuple):
    """How the dual is set up."""

    tying_rounds: tuple[int, ...]
    """A coarse tying is quick. If its bound falls short, one that tells more apart is tried."""
    guess: float
    """The multiple of the first bound that a poor first answer counts as."""
    blur: float


_THOROUGH, _QUICK = _Start((5, 24), 4.0, 1.0), _Start((3, 24), 1.3, 0.064)
"""A search with a tolerance takes the second. It heats up again if memory proves to cost much."""


class _Done(Exception):
    """The gap is small enough."""


@dataclass
class _Tactic:
    """A way to close the gap. The one that has `spent` least work for its `share` runs next."""

    run: Callable[[], None]
    share: float
    spent: float


class AnytimeSearch:
    """Improves `best` until its gap closes, its gap stalls, or the clock raises `OutOfTime`."""

    def __init__(
        self,
        best: Incumbent,
        engine: Engine,
        tolerance: float,
        tied: bool,
        rival: float = np.inf,
        effort: float = np.inf,
    ) -> None:
        self.best, self.model, self.engine, self.clock = best, best.model, engine, engine.clock
        self._tolerance, self._tied, self._rival = tolerance, tied, rival
        self._effort, self._is_rounded = effort * SECOND, False
        self._start = _QUICK if tolerance else _THOROUGH
        # No valid answer that takes a slot costs less than its floor.
        self._floors = np.zeros(len(self.model.costs))
        self._untied = np.arange(self.model.num_nodes)
        self._random = np.random.default_rng(0)

    @property
    def tolerance(self) -> float:
        easy = self.clock.work < _EXACT_WORK and self.model.num_cells < _EXACT_CELLS
        return EXACT if easy else max(self._tolerance, EXACT)

    def run(self) -> None:
        with contextlib.suppress(_Done):
            dual = self._relax() if self.model.num_columns > LEAF_COLUMNS else None
            self._is_rounded = True
            self._check()
            self._close_gap(dual)

    def _check(self) -> None:
        is_tired = self._is_rounded and self.clock.work > self._effort
        enough = _TIRED * self._tolerance if is_tired else self.tolerance
        if self.best.gap <= enough or self.best.bound > self._rival:
            raise _Done

    def _find_any_answer(self) -> None:
        """Finds a first valid answer by ignoring costs, which leaves most choices dominated."""
        best, model = self.best, self.model
        if best.choices is None:
            best.offer(greedy(model, frugal=True))
        if best.choices is None and model.cost_range[1] > 0:
            costless = replace(
                model,
                costs=forbidden_only(model.costs),
                tables=[forbidden_only(table) for table in model.tables],
                constant=0.0,
            )
            if part := cut_part(costless, self._useful(), self.clock):
                found = Incumbent(part.model)
                AnytimeSearch(found, self.engine, 0.5, self._tied).run()
                best.offer(part.expand(found.choices))
            if not part or found.bound == np.inf:
                best.prove(np.inf)
        self._check()

    def _relax(self) -> Dual | None:
        """Solves the dual, tied first if much repeats, and rounds it along the way.

        Returns the dual, unless it rules out so much that the tree can do the rest.
        """
        whole, nodes = None, 0
        for rounds in self._start.tying_rounds if self._tied else ():
            tying = tie(self.model, rounds)
            if 2 * tying.model.num_cells > self.model.num_cells or tying.model.num_nodes == nodes:
                break
            whole, nodes = self._relax_tied(tying), tying.model.num_nodes
            self._find_any_answer()
            if self._little_left():
                return None
        if whole is None:
            whole = Dual(self.model, self.clock)
            self._accept(self._warm_up(whole, self._untied))
            if self.model.num_nodes > _TREE_NODES:
                self._find_any_answer()
        else:
            whole.heat(whole.scale, _REHEAT)
        for proof in self._cool(whole):
            self._accept(proof)
            if whole.blur < _SHARP:
                self._round(whole, proof, self._untied)
                self._find_any_answer()
                if self._little_left():
                    return None
        if self.model.num_nodes > _TREE_NODES:
            self._widen(whole, self._untied)
        return whole

    def _relax_tied(self, tying: Tying) -> Dual | None:
        """Returns the tied dual spread over the whole model, unless tying costs too much."""
        tied = Dual(tying.model, self.clock, tying.weights)
        self._warm_up(tied, tying.node)
        for proof in self._cool(tied):
            ceiling = 1.001 * tying.model.cost_range[1]
            if proof.bound > min(ceiling, _HOPELESS_TYING * self.best.cutoff):
                return None
            if proof.bound > self._rival:
                self._spread(tying, tied, proof.bound)
            if tied.blur < _SHARP:
                self._round(tied, proof, tying.node)
                if tied.blur < _SHARP / 2 and self._near(proof.bound):
                    break
        whole = self._spread(tying, tied, proof.bound)
        if not self._little_left():
            self._widen(tied, tying.node)
            if self.best.cost > _DIVE_GAP * proof.bound:
                self._dive(tied, tying.node)
        return whole

    def _spread(self, tying: Tying, tied: Dual, bound: float) -> Dual:
        """Proves for the whole model as much as it can of the tied dual's `bound`."""
        whole = tying.spread(tied, self.clock)
        self._accept(whole.bound(1 if self.tolerance > EXACT else 3))
        if self._tolerance and self.best.bound < bound * (1 - self._tolerance / 4):
            self._accept(whole.bound(_EVENING_SWEEPS))
        return whole

    def _cool(self, dual: Dual) -> Iterator[Proof]:
        """Cools the dual in stages, and yields a bound after each."""
        while dual.blur > _SHARPEST:
            dual.cool(_SWEEPS // 2 if self._tolerance > _ROUGH else _SWEEPS)
            proof = dual.bound(3 if dual.blur < _TIGHT else 1)
            dual.rescale(proof.bound, self.best.cutoff)
            self.best.price = float(dual.prices.sum()) if dual.blur < _SHARP else np.inf
            yield proof
            hopeless = proof.bound < self.best.cost * (1 - 10 * dual.blur) < np.inf
            if hopeless and dual.blur < _SHARP / 2:
                return  # More cooling would close little of this gap.

    def _near(self, bound: float) -> bool:
        """Says whether the incumbent is well within the tolerance of a bound."""
        return self.best.cost * (1 - self.tolerance / 4) <= bound

    def _warm_up(self, dual: Dual, untie: Ints) -> Proof:
        """Tries plain TRW-S without prices, which solves easy models and sizes up the rest."""
        proof = dual.bound(_WARM_SWEEPS)
        choices, self.best.unlimited = decode(dual, proof), proof.bound
        self.best.offer(choices[untie])
        self._check()
        guess = min(dual.model.cost(choices), self._start.guess * proof.bound)
        dual.heat(min(guess if guess > 0 else np.inf, self.best.cutoff), self._start.blur)
        dual.reset(proof.values, dual.prices)
        return proof

    def _accept(self, proof: Proof) -> None:
        """Takes a bound on the whole model, and on each of its choices."""
        self.best.prove(proof.bound)
        self._check()
        self._floors = np.maximum(self._floors, proof.bound + proof.slack)

    def _useful(self) -> Mask:
        """Marks the slots that a better answer than the incumbent could take."""
        return self._floors < self.best.cutoff

    def _little_left(self) -> bool:
        return self.model.cells_within(self._useful()) <= 3 * LEAF_COLUMNS

    def _mix_in(self, choices: Ints) -> None:
        """Offers an answer, and its best mix with the incumbent."""
        best = self.best
        if best.choices is not None:
            gap = best.cost * max(self.tolerance / 10, 1e-5)
            best.offer(recombine(self.model, best.choices, choices, self.engine, gap))
        best.offer(choices)
        self._check()

    def _round(self, dual: Dual, proof: Proof, untie: Ints, anyway: bool = False) -> None:
        """Runs the ILP on the likely choices, then mixes in the answers at nearby prices."""
        found = self._solve_likely(dual, _LIKELY)
        nearest = decode(dual, proof) if found is None else found
        answers = [nearest[untie]]
        self._mix_in(answers[0])
        if not len(dual.prices) or self._near(proof.bound):
            return
        if found is not None and not dual.prices.any():
            return
        if found is None and not anyway:
            poor = rounding_loss(dual, proof.bound, nearest) > _POOR_ROUNDING
            if poor and dual.model.cells_within(dual.likely(_LIKELY)) > _LIKELY_COLUMNS:
                return  # Other prices would round no better. A dive will follow.
        for choices in (answer[untie] for answer in answers_near_prices(dual, self.engine)):
            if not any(np.array_equal(choices, known) for known in answers):
                answers.append(choices)
                self.best.offer(choices)
        for choices in answers:
            self._mix_in(choices)

    def _widen(self, dual: Dual, untie: Ints) -> None:
        for share in _WIDER:
            if (found := self._solve_likely(dual, share)) is not None:
                self._mix_in(found[untie])

    def _solve_likely(self, dual: Dual, share: float) -> Ints | None:
        gap = max(self.tolerance / 10, 1e-5) * dual.scale
        return solve_within(dual.model, dual.likely(share), None, self.engine, gap, _LIKELY_COLUMNS)

    def _dive(self, dual: Dual, untie: Ints) -> None:
        with dived(dual, self._random, lambda choices: self._mix_in(choices[untie])):
            self._round(dual, dual.bound(3), untie, anyway=True)
            self._widen(dual, untie)

    def _close_gap(self, dual: Dual | None) -> None:
        """Shares the work between the tree, neighbourhoods and dives, in fixed proportions."""
        best, clock = self.best, self.clock
        tree = Tree(best, self.engine, self._useful())
        tactics = [_Tactic(lambda: tree.step(self.tolerance / 2), share=1, spent=0)]
        if dual is not None:
            near = Neighbourhoods(best, self.engine, self._useful())
            dive = partial(self._dive, dual, self._untied)
            wide = self.model.cells_within(self._useful()) > _TREE_CELLS
            if self.model.num_nodes > _TREE_NODES or (wide and self._tolerance):
                if wide:
                    tactics[0].spent = 2 * clock.work
                share, spent = _LARGE_SHARE, 0.0
            else:
                share, spent = _SMALL_SHARE, _SMALL_SHARE * SECOND
            tactics += [_Tactic(dive, share, spent), _Tactic(near.step, share, spent)]
        patience = max(_PATIENCE, clock.work / 2)
        mark, gap = clock.work, best.gap
        while not self._tolerance or best.choices is None or clock.work - mark < patience:
            tactic, before = min(tactics, key=lambda t: t.spent / t.share), clock.work
            clock.spend(1000)
            tactic.run()
            tactic.spent += clock.work - before
            self._check()
            if tree.exhausted:
                return
            if best.gap < _PROGRESS * gap:
                mark, gap = clock.work, best.gap
