"""Searches one guess after another, each made with what the last plan showed about memory."""

import math
import time

from planner import tuning
from planner.errors import PlannerError
from planner.frontend.request import PlanRequest
from planner.searching.draft import DraftPlan
from planner.searching.economy.guesses import Economy, Guess
from planner.searching.fit import MemoryFit
from planner.searching.preparation import Prepared, prepare
from planner.searching.rents import gathered_ahead
from planner.transforms.pipelines.ticks import Staging
from planner.transforms.variant import Variant
from planner.tuning import BUDGETS

_TRIES = 4
"""Guesses that may fail to fit, before the leanest is taken."""


class Bargain:
    """The choices for one request, and the searches that have been made of them on one mesh."""

    def __init__(self, request: PlanRequest, staging: Staging | None = None) -> None:
        self.economy, limit = Economy(prepare(request), staging), request.options.memory_limit
        self.goal, self._retreats = self.economy.first_goal(limit), 0
        self._too_much = math.inf
        """The least peak of a guess that was no gain, for want of memory."""
        self.guess = self._first(limit)
        """The best so far."""
        self.failed: set[Variant] = set()
        """Those for which no plan fits the limit."""

    def _first(self, limit: int) -> Guess:
        """The quickest for the most careful goal that has any. Parts that split examples can cost
        far more than is guessed, so a bolder goal without them goes first."""
        economy, found = self.economy, list[Guess]()
        written = economy.as_written(economy.forced)
        if written.peak <= limit and not economy.could_be_quicker(economy.forced):
            return written
        for goal in dict.fromkeys((self.goal, (self.goal + limit) / 2, limit)):
            guesses = economy.on_device(goal)
            whole = [
                x for x in guesses if not any(map(economy.parts.splits_examples, x.variant.cuts))
            ]
            found = whole[:1] or found or guesses[:1]
            if whole:
                break
        if written.peak <= limit:
            found.append(written)
        found = found or economy.guesses(self.goal) or economy.guesses(limit)
        return min(found, key=lambda each: each.seconds) if found else economy.leanest

    def prepared(self, request: PlanRequest, guess: Guess | None = None) -> Prepared:
        """By default that of the best guess so far."""
        guess, written = guess or self.guess, self.economy.written
        if guess.variant == self.economy.plain and request is written.request:
            return written
        is_bound = guess.is_bound and guess.variant != self.economy.plain
        return prepare(request, guess.variant, may_hoist=not (is_bound or guess.variant.hoisted))

    def retreat(self, excess: float = 0.0, *, at_once: bool = False) -> bool:
        """Takes a leaner guess, after one that was `excess` bytes too large, if there is one."""
        economy, before = self.economy, self.guess
        if before.variant == economy.leanest.variant:
            return False
        self._retreats += 1
        margin = BUDGETS.step * 2**self._retreats * economy.request.options.memory_limit
        self.goal = min(self.goal, before.peak - max(excess, 0) - margin)
        found = () if at_once or self._retreats >= _TRIES else economy.guesses(self.goal)
        self.guess = found[0] if found else economy.leanest
        self._too_much = before.peak
        return True

    def settled(self, fit: MemoryFit, limit: int) -> MemoryFit:
        """The search with the quickest predicted plan within `limit`, or else the leanest search.

        `fit` is the one of `guess`, which becomes that of the result.
        """
        start = time.monotonic()
        found, tried = fit.within(limit), {self.guess.variant}
        seconds = time.monotonic() - start
        if found is None and fit.prepared.variant.hoisted > self.guess.variant.hoisted:
            fit = self._search(fit, prepare(fit.request, self.guess.variant))
            found = fit.within(limit)
        while found is None and (fit.host_share or self.guess != self.economy.leanest):
            if not fit.host_share and limit == fit.limit:
                self.failed.add(self.guess.variant)
            if fit.host_share:
                self.economy.host = self.economy.host // (2 * fit.host_share)
                self.guess = (
                    next(iter(self.economy.guesses(self.goal)), None) or self.economy.leanest
                )
            elif (least := fit.widening.leanest()) is None:
                return fit  # the user's demands allow no plan, in whatever memory
            elif not self.retreat(
                least.peak_bytes - limit,
                at_once=len(tried) > 1 and fit.rounds.deadline.left() < 3 * seconds,
            ):
                break
            tried.add(self.guess.variant)
            fit = self._search(fit, prepare(fit.request, self.guess.variant))
            found = fit.within(limit)
        guess, squeezed = self.guess, None
        worth = _worth_a_search(fit)
        for _ in range(BUDGETS.economies):
            if found is None or fit.rounds.timed_out or fit.rounds.deadline.left() < 2 * seconds:
                break
            if squeezed is None:
                squeezed = _squeezed(fit, found, limit)
            waiting = self._spare_the_link(guess, found)
            hopes = self._hopes(guess, found, limit, waiting, squeezed)
            hopes = [each for each in hopes if each[1].variant not in tried]
            hope, other = min(hopes, key=lambda each: each[0], default=(math.inf, guess))
            if hope >= (1 - (BUDGETS.gain if fit.widening.guide else worth)) * found.seconds:
                break
            tried.add(other.variant)
            try:
                second = self._search(fit, self.prepared(fit.request, other))
            except PlannerError:  # a demand of the user's cannot be met in that variant
                continue
            follows = second.follow(fit, limit)
            if not follows and hope >= (1 - worth) * found.seconds:
                break
            second.rounds.optional = True
            draft = second.within(limit, max(found.seconds, found.objective))
            second.rounds.optional = False
            gain = worth if follows else BUDGETS.tolerance  # its bound is still to be paid for
            if draft is not None and draft.seconds < (1 - gain) * found.seconds:
                fit, found, guess, squeezed = second, draft, other, None
            elif other.peak > guess.peak:
                self._too_much = min(self._too_much, other.peak)
            else:
                squeezed /= 2
        self.guess = guess
        fit.stand_alone()
        return fit

    def _search(self, like: MemoryFit, prepared: Prepared) -> MemoryFit:
        return MemoryFit(prepared, like.rounds.deadline, like.rounds.progress, tight=True)

    def _spare_the_link(self, guess: Guess, found: DraftPlan) -> float:
        """The seconds that a plan waits for offloaded activations, if that is much. Later guesses
        then offload only as much as this one could hide."""
        tasks = found.prepared.workload.tasks
        copies = [each for each in found.timeline.events if tasks[each.instruction.op].host_way]
        copies = [each for each in copies if each.collective is None]
        waiting = sum(each.total for each in copies)
        if guess.variant.parked or not found.host_share or waiting < BUDGETS.gain * found.seconds:
            return 0.0
        hidden = 1 - waiting / sum(each.duration * each.runs for each in copies)
        held = found.host_share * found.prepared.request.options.host_memory_limit
        self.economy.host = min(self.economy.host, int(held * hidden**2))
        return waiting

    def _hopes(
        self, guess: Guess, found: DraftPlan, limit: int, waiting: float, squeezed: float
    ) -> list[tuple[float, Guess]]:
        """Other guesses, each with the time that its plan might have.

        That is its own time, corrected by how far `found` was from `guess`, less what that was
        `waiting` for the host. A guess that frees memory may win back what the limit has `squeezed`
        out of the shardings. One with other parts may shed half of an excess; and if there was
        none, its loops too may send less than was guessed.
        """
        economy, extra = self.economy, found.seconds - waiting - guess.seconds
        spare, cuts = limit - found.peak_bytes + gathered_ahead(found), guess.variant.cuts
        richer = min(guess.peak + spare - BUDGETS.gain * limit, (guess.peak + self._too_much) / 2)

        def hope(other: Guess) -> float:
            is_leaner = other.peak < guess.peak - BUDGETS.step * limit
            if other.variant.cuts == cuts or not cuts:
                return other.seconds + extra - squeezed * is_leaner
            if extra < 0:
                return other.seconds + other.sending * max(extra / (guess.sending or math.inf), -1)
            return other.seconds + extra / 2

        goals = [max(richer, guess.peak)] * bool(guess.is_bound or cuts or waiting)
        is_let_down = bool(cuts) and extra > tuning.LET_DOWN * found.seconds
        if is_let_down or squeezed > 3 * BUDGETS.gain * found.seconds:
            goals += [guess.peak - share * limit for share in (0.1, 0.3)]
        others = [each for goal in goals for each in economy.guesses(goal)]
        if guess.variant.parked or cuts != economy.forced:
            # Such a plan says little of the memory that one without parts would have to spare.
            boldest = min(limit, self._too_much - BUDGETS.step * limit)
            others += [each for each in economy.guesses(boldest) if each.variant.cuts != cuts]
        return [(hope(each), each) for each in others]


def _worth_a_search(fit: MemoryFit) -> float:
    """The share of a step that another variant must promise, given how long this one took."""
    return min(max(BUDGETS.gain * fit.rounds.work, BUDGETS.gain), BUDGETS.long_gain)


def _squeezed(fit: MemoryFit, found: DraftPlan, limit: int) -> float:
    """The seconds that its shardings would save in half as much memory again."""
    least = (1 - 3 * BUDGETS.gain) * found.seconds
    if found.peak_bytes < tuning.FULL * limit or fit.rounds.space.least_seconds > least:
        return 0.0
    if len(fit.rounds.axes) > 2:  # asking takes a whole search of many rounds
        return 0.0
    if (solution := fit.solution(limit)).unlimited > least:
        return 0.0
    if found.seconds - solution.price * limit / 2 > least and not found.timeline.shortfall:
        return 0.0  # the ILP has no use for more memory, and no transfer waits for it
    roomy = fit.within(limit * 3 // 2, least)
    return max(found.seconds - roomy.seconds, 0.0) if roomy else 0.0
