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
from planner.tuning import BUDGETS

_TRIES = 4
"""Guesses that may fail to fit, before the leanest is taken."""


class Bargain:
    """The choices for one request, and the searches that have been made of them on one mesh."""

    def __init__(self, request: PlanRequest) -> None:
        self.economy, limit = Economy(prepare(request)), request.options.memory_limit
        self.goal, self._retreats = self.economy.first_goal(limit), 0
        self._too_much = math.inf
        """The least peak of a guess that was no gain, for want of memory."""
        goals = dict.fromkeys((self.goal, (self.goal + limit) / 2, limit))
        found = next(filter(None, map(self.economy.on_device, goals)), [])[:1]
        if (written := self.economy.as_written(self.economy.forced)).peak <= limit:
            found.append(written)
        found = found or self.economy.guesses(self.goal) or self.economy.guesses(limit)
        self.guess = min(found, key=lambda each: each.seconds) if found else self.economy.leanest
        """The best so far."""

    def prepared(self, request: PlanRequest, guess: Guess | None = None) -> Prepared:
        """By default that of the best guess so far."""
        guess, written = guess or self.guess, self.economy.written
        if guess.variant == self.economy.plain and request is written.request:
            return written
        is_bound = guess.is_bound and guess.variant != self.economy.plain
        return prepare(request, guess.variant, may_hoist=not is_bound)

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
        if found is None and fit.prepared.variant.hoisted:
            fit = self._search(fit, prepare(fit.request, self.guess.variant))
            found = fit.within(limit)
        while found is None and (fit.host_share or self.guess != self.economy.leanest):
            if fit.host_share:
                self.economy.host = self.economy.host // (2 * fit.host_share)
                self.guess = (
                    next(iter(self.economy.guesses(self.goal)), None) or self.economy.leanest
                )
            elif (least := fit.rounds.leanest()) is None:
                return fit  # the user's demands allow no plan, in whatever memory
            elif not self.retreat(
                least.peak_bytes - limit, at_once=fit.rounds.deadline.left() < 3 * seconds
            ):
                break
            tried.add(self.guess.variant)
            fit = self._search(fit, prepare(fit.request, self.guess.variant))
            found = fit.within(limit)
        guess = self.guess
        for _ in range(BUDGETS.economies):
            if found is None or fit.rounds.timed_out or fit.rounds.deadline.left() < 2 * seconds:
                break
            hopes = [
                each for each in self._hopes(guess, found, limit) if each[1].variant not in tried
            ]
            hope, other = min(hopes, key=lambda each: each[0], default=(math.inf, guess))
            if hope >= (1 - BUDGETS.gain) * found.seconds:
                break
            tried.add(other.variant)
            try:
                second = self._search(fit, self.prepared(fit.request, other))
            except PlannerError:  # a demand of the user's cannot be met in that variant
                continue
            second.rounds.optional = True
            draft = second.within(limit, found.seconds)
            second.rounds.optional = False
            if draft is not None and draft.seconds < (1 - BUDGETS.tolerance) * found.seconds:
                fit, found, guess = second, draft, other
            elif other.peak > guess.peak:
                self._too_much = min(self._too_much, other.peak)
        self.guess = guess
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

    def _hopes(self, guess: Guess, found: DraftPlan, limit: int) -> list[tuple[float, Guess]]:
        """Other guesses, each with the time that its plan might have."""
        economy, extra = self.economy, found.seconds - guess.seconds
        waiting = self._spare_the_link(guess, found)
        extra -= waiting
        spare = limit - found.peak_bytes + gathered_ahead(found)
        goal = min(guess.peak + spare - BUDGETS.gain * limit, (guess.peak + self._too_much) / 2)
        goal, hopes = max(goal, guess.peak), []
        if guess.is_bound or guess.variant.cuts or waiting:
            hopes += [(each.seconds + extra, each) for each in economy.guesses(goal)]
        if guess.variant.parked or guess.variant.cuts != economy.forced:
            # Such a plan says little of the memory that one without parts would have to spare.
            boldest = min(limit, self._too_much - BUDGETS.step * limit)
            others = (x for x in economy.guesses(boldest) if x.variant.cuts != guess.variant.cuts)
            hopes += [(each.seconds + max(extra, 0), each) for each in others]
        is_full = found.peak_bytes > tuning.FULL * limit
        if extra > 3 * BUDGETS.gain * found.seconds and (is_full or guess.variant.cuts):
            # Shardings may have had to save memory, or the parts may send more than was expected.
            goals = [goal, *(guess.peak - share * limit for share in (0.1, 0.3) if is_full)]
            for each in (each for goal in goals for each in economy.guesses(goal)):
                if (
                    each.peak < guess.peak - BUDGETS.step * limit
                    or each.variant.cuts != guess.variant.cuts
                ):
                    hopes.append((each.seconds + extra / 2, each))
        return hopes
