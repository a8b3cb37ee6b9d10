"""The order of a search's rounds. Two axes take one round, but candidates multiply with each axis.

From three axes up, the first round treats the mesh as two bundles of axes. If the problem over all
candidates is small enough, that comes last. Otherwise a relaxed problem bounds it, and guides a
round on three bundles; and further rounds free two axes at a time, until the bound leaves too
little to gain.
"""

import itertools
import math
from collections import Counter
from functools import cached_property

from planner.formulation.guides import Guide
from planner.searching.rounds import Answer, Bundles, Candidates, Rounds
from planner.sharding.candidates import Domain
from planner.tuning import BUDGETS

_FAMILIAR = 0.8
"""The share of its nodes that must be in a palette, for a search to go by that."""


class Widening:
    """Finds the quickest answer, and the leanest, by as many rounds as they take."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds, self.axes = rounds, rounds.axes
        self.followed: Guide | None = None
        """If set, one round with this guide is all that is tried while it finds an answer."""
        self._guide: Guide | None = None
        self._lean: Answer | None = None

    def follow(self, guide: Guide) -> bool:
        """Goes by a guide's palette from now on, unless that leaves too many nodes open."""
        domains = self.rounds.space.nodes.domains
        if sum(each in guide.palette for each in domains) >= _FAMILIAR * len(domains):
            self.followed = guide
        return self.followed is not None

    @property
    def guide(self) -> Guide | None:
        """Only a search of many rounds has one."""
        return self.followed or self._guide

    def lead(self, answer: Answer) -> Guide | None:
        """A guide for the search of another variant."""
        guide, domains = self.guide, self.rounds.space.nodes.domains
        return guide and guide.narrowed(domains, answer.decision.assignments)

    def quickest(self, limit: int, start: Answer | None, cutoff: float = math.inf) -> Answer | None:
        """The best answer found within `limit`; or `None`, also if it is `beaten` by `cutoff`."""
        rounds, guide = self.rounds, self.followed
        rounds.bounds.setdefault(limit, 0.0)
        rounds.beaten = 0.0
        if guide and (found := rounds.solve(Candidates(guide.bundles, guide=guide), limit)):
            return found if found.solution.cost <= cutoff else None
        if guide and rounds.optional:
            return None
        if len(self.axes) <= 2:
            start = None if guide else start
            found = rounds.solve(Candidates(rounds.every, start), limit, cutoff, optional=False)
        else:
            found = self._by_bundles(limit, cutoff)
            found = found and self._by_axes(found, limit)
        return None if rounds.beaten else found

    def leanest(self) -> Answer | None:
        """The answer with the least memory, or `None` if the constraints allow none at all."""
        self._lean = self._lean or self._least_peak()
        return self._lean

    def _by_bundles(self, limit: int, cutoff: float) -> Answer | None:
        rounds, (first, *others) = self.rounds, self._halves()
        best = rounds.solve(first, limit, optional=False)
        if not (self._is_small or self._guide):  # its bound holds for all lower limits too
            scale = best.solution.cost if best else 2 * rounds.space.least_seconds
            if (guide := rounds.relax(limit, scale, cutoff)) and best:
                guide = guide.widened(rounds.space.nodes.domains, best.decision.assignments)
            self._guide = guide
        if self._guide and not rounds.beaten and not self._will_do(best, limit, BUDGETS.gain):
            others.insert(0, Candidates(self._guide.bundles, guide=self._guide))
        for among in others:
            cost = best.solution.cost if best else math.inf
            is_sound = cost < BUDGETS.unsound * rounds.proven(limit)
            if rounds.beaten or (is_sound and not among.guide and self._will_do(best, limit)):
                break
            best = _better(best, rounds.solve(among, limit, cost, optional=is_sound))
        if best is None and not rounds.beaten:
            best = self.leanest()
        return best if best and best.peak_bytes <= limit else None

    def _by_axes(self, best: Answer, limit: int) -> Answer:
        rounds, pairs = self.rounds, self._pairs()
        untried = len(pairs)
        wider = [rounds.every] if self._is_small else pairs * 2
        for bundles in wider[: max(BUDGETS.pair_rounds, len(pairs))]:
            if not untried or rounds.beaten or self._will_do(best, limit):
                break
            before = best.solution.cost
            best = _better(best, rounds.solve(Candidates(bundles, best), limit)) or best
            gained = best.solution.cost < before * (1 - BUDGETS.worthwhile)
            untried = (len(pairs) if gained else untried) - 1
        return best

    def _will_do(self, best: Answer | None, limit: int, gap: float | None = None) -> bool:
        """Whether time is up, or the bound leaves no more than `gap` to gain. By default that is
        more for a search that has taken longer."""
        rounds = self.rounds
        if best is None or rounds.expired() or self._is_small:
            return best is not None and rounds.expired()
        gap = gap or min(BUDGETS.gap_a_second * rounds.work, BUDGETS.widest_gap)
        return rounds.proven(limit) >= (1 - max(gap, BUDGETS.tolerance)) * best.solution.cost

    def _least_peak(self) -> Answer | None:
        rounds = self.rounds
        if len(self.axes) <= 2:
            return rounds.least_peak(Candidates(rounds.every))
        best = rounds.least_peak(self._halves()[-1])
        if best is None:
            return None if rounds.timed_out else rounds.least_peak(Candidates(rounds.every))
        for bundles in self._pairs():
            best = best if rounds.expired() else rounds.least_peak(Candidates(bundles, best))
        return best

    def _halves(self) -> list[Candidates]:
        """Neighbouring axes; but first those that the user's demands most often put together."""
        halves: list[Bundles] = [(self.axes[:n], self.axes[n:]) for n in range(1, len(self.axes))]
        fixed = Counter(axes for each in self.rounds.space.nodes.domains for axes in each.fixed)
        for axes, _ in fixed.most_common():
            if axes and len(axes) < len(self.axes):
                rest = tuple(axis for axis in self.axes if axis not in axes)
                halves.insert(0, next((each for each in halves if axes in each), (axes, rest)))
                break
        return [Candidates(each) for each in dict.fromkeys(halves)]

    def _pairs(self) -> list[Bundles]:
        return list(itertools.combinations(self.rounds.every[::-1], 2))

    @cached_property
    def _is_small(self) -> bool:
        """Whether one round can have all candidates."""
        axes = len(self.axes)

        def count(domain: Domain) -> int:
            free = domain.fixed.count(None) if domain.fixed else len(domain.sizes)
            return (
                sum(math.comb(axes, k) * math.perm(free + k - 1, k) for k in range(1, axes + 1)) + 1
            )

        return self.rounds.space.table_entries(count) <= BUDGETS.widest


def _better(old: Answer | None, new: Answer | None) -> Answer | None:
    if old is None or (new is not None and new.solution.cost < old.solution.cost):
        return new
    return old
