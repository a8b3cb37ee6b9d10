"""Chooses what a pipeline keeps, by the ledger of the program that it is made from."""

from collections.abc import Callable

from planner.searching.economy.footprint import Footprint
from planner.searching.economy.ledger import Ledger, Policy
from planner.transforms.pipelines.ticks import Staging
from planner.transforms.residuals.keeping import Keeping


class StagedLedger:
    """The leanest pipeline is really built. Keeping more costs and saves what it does without a
    pipeline, and as much again on the idle ticks. Nothing is offloaded, and no scan is halved."""

    def __init__(
        self, ledger: Ledger, staging: Staging, footprint: Callable[[Keeping], Footprint]
    ) -> None:
        self._ledger, self._least = ledger, ledger.leanest()
        self._own, self._stretch = footprint(self._least.keeping), staging.ticks / staging.count

    def leanest(self, host_bytes: float = 0) -> Policy:
        return self._staged(self._least)

    def best(self, goal: float, host_bytes: float = 0) -> Policy | None:
        room = (goal - self._own.peak) / self._stretch
        found = self._ledger.best(self._least.peak + room)
        return self._staged(found) if found and room >= 0 else None

    def _staged(self, policy: Policy) -> Policy:
        seconds = self._own.seconds + self._stretch * (policy.seconds - self._least.seconds)
        peak = self._own.peak + self._stretch * (policy.peak - self._least.peak)
        return policy._replace(seconds=seconds, peak=peak, halving=None)
