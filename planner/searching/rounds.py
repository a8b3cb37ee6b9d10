"""Solves the ILP of a search space over one set of candidates, which is a round.

One round has all candidates of one or two axes. `widening` has the order of the rounds on more.
Once a search has an answer, a round is dropped at the deadline.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from planner import tuning
from planner.backend.fusion import Fusion
from planner.formulation.decoding import decode
from planner.formulation.guides import Guide
from planner.formulation.problem import Decision, Round, formulate
from planner.formulation.relaxation import Relaxation
from planner.formulation.space import SearchSpace
from planner.formulation.tables import Tables
from planner.progress import Progress
from planner.schedule.instructions import Schedule
from planner.searching.deadline import Deadline
from planner.sharding.specs import Axes
from planner.solver import Infeasible, NoAnswer, Sketch, Solution, least_peak, sketch, solve
from planner.tuning import BUDGETS

Bundles = tuple[Axes, ...]


@dataclass(frozen=True, eq=False)
class Answer:
    """A solution of the ILP, and what it means."""

    decision: Decision
    solution: Solution
    peak_bytes: int
    """As the ILP counts it, with the closed-over arrays."""
    coarse: bool
    """Whether its round had coarse routes."""


class Candidates(NamedTuple):
    """The candidates of a round: each way to place `bundles` of axes that the `guide` allows, with
    the other axes as `base` has them."""

    bundles: Bundles
    base: Answer | None = None
    guide: Guide | None = None


class _Expired(Exception):
    pass


class Rounds:
    """The rounds of one search space on one mesh."""

    def __init__(
        self,
        space: SearchSpace,
        tables: Tables,
        deadline: Deadline,
        solver: Any,
        progress: Progress | None,
    ) -> None:
        self.space, self.tables = space, tables
        self.deadline, self.solver, self.progress = deadline, solver, progress
        self.axes = tuple(tables.sizes)
        self.every: Bundles = tuple((axis,) for axis in self.axes)
        self.timed_out = False
        self.optional = False
        """Whether the caller has another plan, so that this search may end with none."""
        self.beaten = 0.0
        """The bound at which a search gave way to its cutoff, if one has."""
        self.bounds: dict[int, float] = {}
        """By limit, the user's own first: the least cost that has been proven for it."""
        self.work = 0.0
        """That of all its solves, in about seconds."""
        self._first_rounds: dict[tuple[Bundles, Guide | None], Round] = {}

    def pad(self, fusion: Fusion) -> None:
        """Later rounds take every block's rows to be padded as this compiler pads them."""
        self.tables.pad(fusion)
        self._first_rounds.clear()

    def schedule(self, answer: Answer) -> Schedule:
        with self._routing(answer.coarse):
            return decode(self.space, self.tables.router, answer.decision)

    def gap(self, answer: Answer, seconds: float) -> float:
        """By what share another plan could be quicker, under the user's own limit."""
        bound = max(self.space.least_seconds, next(iter(self.bounds.values()), 0.0))
        cost = max(answer.solution.cost, seconds)
        return max(0.0, 1 - bound / cost) if cost else 0.0

    def _remaining(self) -> float:
        return max(self.deadline.left(), 0.01)

    def _overtime(self) -> float:
        return max(BUDGETS.overtime + min(self.deadline.left(), 0), 0)

    def expired(self) -> bool:
        self.timed_out = self.timed_out or self.deadline.left() <= 0
        return self.timed_out

    def _watch(self) -> None:
        if self.expired():
            raise _Expired

    @contextlib.contextmanager
    def _routing(self, coarse: bool, *, optional: bool = False) -> Iterator[None]:
        router = self.tables.router
        before = router.coarse, router.watch
        router.coarse, router.watch = coarse, self._watch if optional else None
        try:
            yield
        finally:
            router.coarse, router.watch = before

    def _round(self, among: Candidates, optional: bool) -> Round | None:
        """`None` if it is `optional`, and time has run out."""
        optional, (bundles, base, guide) = optional or self.optional, among
        try:
            with self._routing(self._is_coarse(among), optional=optional):
                if base is not None and len(self.axes) > 2:
                    found = formulate(self.space, self.tables, bundles, base.decision)
                else:
                    first = self._first_rounds.get((bundles, guide))
                    found = first or formulate(self.space, self.tables, bundles, None, guide)
                    self._first_rounds[bundles, guide] = found
        except _Expired:
            return None
        return None if optional and self.expired() else found

    def _is_coarse(self, among: Candidates) -> bool:
        """Bundles are as quick to route as single axes, if each stays together."""
        bundled = among.base is None and len(among.bundles) < len(self.axes)
        return bundled or len(self.axes) > tuning.MOST_FINE_AXES

    def solve(
        self, among: Candidates, limit: int, cutoff: float = math.inf, *, optional: bool = True
    ) -> Answer | None:
        """One round. Unless it is `optional`, it may run late in order to find a sound answer."""
        current = self._round(among, optional)
        if current is None or limit < self.space.workload.constant_bytes:
            return None
        is_whole = among.bundles == self.every and among.guide is None
        try:
            solution = solve(
                replace(current.problem, limit=self._room(limit)),
                time_limit=self._remaining(),
                solver=self.solver,
                tolerance=BUDGETS.tolerance if is_whole else BUDGETS.round_tolerance,
                start=current.encode(among.base.decision) if among.base else None,
                progress=self.progress,
                rival=cutoff,
                effort=math.inf if is_whole else BUDGETS.round_effort,
                overtime=0 if optional or self.optional else self._overtime(),
            )
        except Infeasible:
            return None
        except NoAnswer:
            if not self.expired() and is_whole and cutoff < math.inf:
                self.beaten = cutoff
            return None
        self.timed_out = self.timed_out or solution.timed_out
        self.work += solution.work
        if is_whole:
            self._prove(limit, solution.bound, cutoff)
        return self._answer(current, solution, self._is_coarse(among))

    def relax(self, limit: int, scale: float, cutoff: float = math.inf) -> Guide | None:
        """Bounds all candidates by a relaxed problem, whose best cost is about `scale`."""
        if (found := self._sketched(limit, scale, cutoff, decoded=True)) is None:
            return None
        relaxation, (bound, answers, _) = found
        self._prove(limit, bound, cutoff)
        return relaxation.guide(answers) if answers and not self.expired() else None

    def certify(self, limit: int, answer: Answer) -> None:
        """The same bound, only for the gap of an answer that was found in another way."""
        cost = answer.solution.cost
        if found := self._sketched(limit, cost, (1 - BUDGETS.widest_gap) * cost, decoded=False):
            self._prove(limit, found[1].bound, math.inf)

    def _sketched(
        self, limit: int, scale: float, rival: float, *, decoded: bool
    ) -> tuple[Relaxation, Sketch] | None:
        if len(self.axes) > tuning.MOST_RELAXED_AXES or self.expired():
            return None
        relaxation = Relaxation(self.space, self.tables.router)
        problem, seconds = replace(relaxation.problem, limit=self._room(limit)), self._remaining()
        try:
            found = sketch(problem, time_limit=seconds, scale=scale, rival=rival, decoded=decoded)
        except Infeasible:
            return None
        self.work += found.work
        return relaxation, found

    def least_peak(self, among: Candidates) -> Answer | None:
        """The round's answer with the least memory, or else its base."""
        if (current := self._round(among, (base := among.base) is not None)) is None:
            return base
        try:
            seconds = self._remaining() if base else max(self._remaining(), BUDGETS.least_seconds)
            solution = least_peak(current.problem, time_limit=seconds)
        except (Infeasible, NoAnswer) as error:
            self.timed_out = self.timed_out or isinstance(error, NoAnswer)
            return base
        if base is not None and base.solution.peak <= solution.peak:
            return base
        return self._answer(current, solution, self._is_coarse(among))

    def proven(self, limit: int) -> float:
        """What no answer within `limit` costs less than."""
        bounds = (bound for most, bound in self.bounds.items() if most >= limit)
        return max([self.space.least_seconds, *bounds])

    def _prove(self, limit: int, bound: float, cutoff: float) -> None:
        self.bounds[limit] = max(self.bounds.get(limit, 0.0), bound)
        self.beaten = bound if bound > cutoff else 0.0

    def _room(self, limit: int) -> int | None:
        """The ILP's own limit."""
        return limit - self.space.workload.constant_bytes if self.space.live_ranges else None

    def _answer(self, current: Round, solution: Solution, coarse: bool) -> Answer:
        peak = solution.peak + self.space.workload.constant_bytes
        return Answer(current.decode(solution.choices), solution, peak, coarse)
