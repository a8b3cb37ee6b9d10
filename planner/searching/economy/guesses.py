"""Lists the variants that are worth a search, for a given peak, before anything is solved."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from planner import tuning
from planner.analysis.roles import Role, Roles
from planner.analysis.tasks import host_bandwidth
from planner.analysis.workload import Workload
from planner.backend.optimization import RECOMPUTATION
from planner.frontend.constraints import Pipeline
from planner.graph.ir import Graph, Phase
from planner.searching.economy.footprint import Footprint, gathered_bytes
from planner.searching.economy.ledger import Ledger, Policy
from planner.searching.economy.parts import Cuts, Parts
from planner.searching.economy.staged import StagedLedger
from planner.searching.pipelining import wishes
from planner.searching.pipelining.outlook import Outlook
from planner.searching.preparation import Prepared, analyse
from planner.searching.recent import remembered
from planner.transforms.parking import can_park
from planner.transforms.pipelines.layers import Obstacle
from planner.transforms.pipelines.ticks import Staging
from planner.transforms.residuals.halving import Halving
from planner.transforms.residuals.keeping import Keeping
from planner.transforms.variant import Variant
from planner.tuning import BUDGETS

_NEGLIGIBLE = 0.03
"""Of the peak: smaller activations are not worth more microbatches, nor smaller logits chunks."""


class Guess(NamedTuple):
    """A variant, with its figures if it were split evenly."""

    variant: Variant
    seconds: float
    """With what its loops are expected to send, and a little for not being as written."""
    peak: float
    is_bound: bool = False
    """Whether more memory would make it quicker."""
    sending: float = 0.0
    """The part of `seconds` that its loops are expected to send, which is the least certain."""


class Economy:
    """The choices for one request. `written` is that request with none of them made.

    All guesses have the pipeline `staging`, or else the one that the user has asked for, if any.
    """

    def __init__(self, written: Prepared, staging: Staging | None = None) -> None:
        self.written, self.request = written, written.request
        self.target, self.plain = self.request.target, written.variant._replace(hoisted=False)
        self.devices, self.host = (
            self.target.mesh.size,
            float(self.request.options.host_memory_limit),
        )
        """The last is what may be offloaded. It is lowered if a plan splits that unevenly."""
        self.footprint = Footprint.of(written.workload, self.devices)
        self.roles = Roles(written.workload.program, written.pairs)
        self.parts = Parts(self.request, self.plain, self.roles)
        count, wish = self.request.options.microbatches, wishes.wish_of(self.request)
        self.other_stagings: Iterator[Staging] = iter(())
        """Those with other counts that would also meet the user's wish."""
        self.staging = staging or (self._wished(wish) if wish else None)
        self.is_open = not (count or (wish and wish.microbatches))
        """Whether the search has a say in the count of microbatches."""
        self.forced: Cuts = ()
        if count and count > 1 and not self.staging:
            self.forced = (self.parts.forced(count),)
        self.variant = functools.cache(self._variant)
        self.as_written = functools.cache(self._as_written)
        self._ledger = functools.cache(self._new_ledger)
        self._leanest = functools.cache(self._least)

    def _wished(self, wish: Pipeline) -> Staging:
        outlook, stages = Outlook(self.written.workload), self.target.mesh.shape[wish.axis]
        counts = outlook.counts(self.target, wish.axis, self.footprint.seconds)
        counts = [wish.microbatches] if wish.microbatches else counts
        graph = self.plain.cutter(self.request).graph
        self.other_stagings = wishes.allowed(graph, wish.axis, stages, counts)
        try:
            return next(self.other_stagings)
        except Obstacle as obstacle:
            raise wishes.refusal(wish, self.request, obstacle) from None

    def _variant(self, cuts: Cuts) -> Variant:
        """With the user's checkpoints. Each tick would repeat a cast, so a pipeline hoists them."""
        variant, staging = self.plain._replace(cuts=cuts), self.staging
        if staging is None:
            return variant
        if cuts:  # its microbatches have as many examples as before
            counts = [max(staging.count // variant.microbatches, 1)]
            graph = variant.cutter(self.request).graph
            staging = next(wishes.allowed(graph, staging.axis, staging.stages, counts))
        return variant._replace(pipeline=staging, hoisted=True)

    def allows(self, cuts: Cuts) -> bool:
        """Whether the pipeline, if there is one, can be made within these loops."""
        try:
            self.variant(cuts)
        except Obstacle:
            return False
        return True

    def first_goal(self, limit: int) -> float:
        """What the even split's peak may be, to leave room for gathered weights."""
        gathered = gathered_bytes(self.written.workload) * (self.devices > 1)
        if self.staging:
            limit -= int(
                Outlook(self.written.workload).replica_bytes(self.target, self.staging.axis)
            )
        return limit - min(gathered, tuning.GATHERED_SHARE * limit)

    def guesses(self, goal: float) -> list[Guess]:
        """Those that fit, the quickest first."""
        found = self.on_device(goal)
        if not found and (parked := self._parked(self.host)[1]):
            found = list(map(self._park, self.on_device(goal + parked, parked)))
        return found

    @property
    def leanest(self) -> Guess:
        """The one with the least peak, whatever the limit."""
        return self._leanest(self.host)

    def _least(self, host: float) -> Guess:
        found, parked = list[Guess](), self._parked(host)[1]
        for cuts in (self.forced, *self._batches(0, math.inf)):
            for each in (cuts, *self._with_loss(cuts)):
                ledger = self._ledger(each)
                found += [self.as_written(each)] if not (each and ledger) else []
                found += [
                    self._guess(each, ledger.leanest(n)) for n in {0, host - parked} if ledger
                ]
        least = min(each.peak for each in found)
        best = min((each for each in found if each.peak <= least * (1 + _NEGLIGIBLE)), key=_seconds)
        return self._park(best) if parked > _NEGLIGIBLE * least else best

    def on_device(self, goal: float, parked: float = 0) -> list[Guess]:
        """The same, but for the state, of which `parked` bytes take up the host's memory."""
        found = self._with_cuts(self.forced, goal, self.host - parked)
        if not found or min(found, key=_seconds).is_bound:
            batches = self._batches(goal, min(map(_seconds, found), default=math.inf))
            more = (self._with_cuts(cuts, goal, self.host - parked) for cuts in batches)
            found += next(filter(None, more), [])
        return sorted(found, key=_seconds)

    def _with_cuts(self, cuts: Cuts, goal: float, host: float) -> list[Guess]:
        found = list(self._within(cuts, goal, host))
        if not found or min(found, key=_seconds).is_bound:
            losses = [more for more in self._with_loss(cuts) if self._may_pay(more, goal)]
            found += [x for more in losses for x in self._within(more, goal, host)]
        return found

    def _may_pay(self, cuts: Cuts, goal: float) -> bool:
        """Whether the last cut would save more than it sends, if it freed all that it works on."""
        ledger = self._ledger(cuts[:-1])
        if not ledger or not (tight := ledger.best(goal)):
            return True
        roomy = ledger.best(goal + self.parts.held_bytes(cuts) / self.devices) or tight
        more, less = (self.parts.sending(each, roomy.seconds) for each in (cuts, cuts[:-1]))
        return tight.seconds - roomy.seconds > more - less

    def _with_loss(self, cuts: Cuts) -> list[Cuts]:
        found = self.parts.with_loss(cuts, _NEGLIGIBLE * self.footprint.held[0])
        return list(filter(self.allows, found))

    def _within(self, cuts: Cuts, goal: float, host: float) -> Iterator[Guess]:
        is_own = cuts == self.forced and self.as_written(cuts).peak <= goal
        ledger = None if is_own and not self.could_be_quicker(cuts) else self._ledger(cuts)
        policy = ledger and ledger.best(goal)
        if (is_own or not ledger) and (own := self.as_written(cuts)).peak <= goal:
            yield own._replace(is_bound=bool(policy and policy.is_bound))
        if policy:
            yield self._guess(cuts, policy)
        if policy and policy.halving and (halves := self._ledger(cuts, policy.halving)):
            yield from [self._guess(cuts, x, policy.halving) for x in [halves.best(goal)] if x]
        if ledger and host and (not policy or policy.is_bound):
            policy = ledger.best(goal, host)
            yield from [self._guess(cuts, policy)] if policy and policy.keeping.offloaded else ()

    def could_be_quicker(self, cuts: Cuts) -> bool:
        """It could if it recomputes. And a scan stacks much that is quicker to compute again."""
        return (
            RECOMPUTATION in self.target.optimizations
            and any(
                op.phase is Phase.RECOMPUTE or (op.phase is Phase.BACKWARD and op.scope)
                for op in self.written.workload.graph.ops
            )
            and any(
                pair.is_scanned or pair.replaced
                for pair in self.plain._replace(cuts=cuts).pairs(self.request)
            )
        )

    def _as_written(self, cuts: Cuts) -> Guess:
        variant = self.variant(cuts)
        footprint = self.footprint if variant == self.plain else self._footprint(variant)
        sending = self.parts.sending(cuts, footprint.seconds)
        return Guess(variant, footprint.seconds + sending, footprint.peak, sending=sending)

    def _footprint(self, variant: Variant) -> Footprint:
        def make() -> Footprint:
            return Footprint.of(analyse(self.request, variant).workload, self.devices)

        return remembered(self.request, (Footprint, variant), make)

    def _new_ledger(
        self, cuts: Cuts, halving: Halving | None = None
    ) -> Ledger | StagedLedger | None:
        variant, request = self.plain._replace(cuts=cuts, halving=halving), self.request
        if RECOMPUTATION not in self.target.optimizations or not (pairs := variant.pairs(request)):
            return None

        def analysed(keeping: Keeping, graph: Graph) -> Workload:
            return analyse(request, variant._replace(keeping=keeping), graph).workload

        graph = variant.cutter(request).graph
        ledger = remembered(
            request, (Ledger, variant), lambda: Ledger(graph, pairs, self.target, analysed)
        )
        if (staged := self.variant(cuts)).pipeline is None:
            return ledger
        return StagedLedger(
            ledger, staged.pipeline, lambda each: self._footprint(staged._replace(keeping=each))
        )

    def _guess(self, cuts: Cuts, policy: Policy, halving: Halving | None = None) -> Guess:
        variant = self.variant(cuts)._replace(halving=halving, keeping=policy.keeping)
        sending = self.parts.sending(cuts, policy.seconds)
        handicap = 1 + BUDGETS.gain + tuning.OFFLOAD_GAIN * bool(policy.keeping.offloaded)
        seconds = (policy.seconds + sending) * handicap
        return Guess(variant, seconds, policy.peak, policy.is_bound, sending)

    def _batches(self, goal: float, to_beat: float) -> list[Cuts]:
        """The likeliest counts of microbatches, by scaling the whole batch's activations."""
        if self.staging and to_beat < math.inf:
            return []  # each part would have a bubble of its own
        if not self.is_open or (batch := self.parts.batch) is None:
            return []
        counts, weights = self.parts.counts(batch), self.parts.summed((batch,))
        ledger, own = self._ledger(()), self.as_written(())
        lean, rich = (ledger.leanest(), ledger.best(math.inf) or own) if ledger else (own, own)
        sums = 4 * weights / self.devices
        fixed = float(self.footprint.held[0]) + sums
        least, most = (max(each.peak - fixed, 1.0) for each in (lean, rich))

        def seconds(count: int) -> float:
            kept = min(1, ((goal - fixed - sums) * count - least) / max(most - least, 1))
            own = lean.seconds - kept * (lean.seconds - rich.seconds)
            own += count * 3 * sums / self.target.profile.memory_bandwidth
            own += self.parts.sent(batch._replace(count=count), weights, own)
            return own if kept >= 0 else math.inf

        best = min(counts, key=seconds, default=0)
        if to_beat < math.inf:
            counts = [best] if best and seconds(best) < (1 - BUDGETS.gain) * to_beat else []
        elif best and seconds(best) < math.inf:
            counts = counts[counts.index(best) :][:3]
        else:
            counts = [n for n in counts if least / n <= _NEGLIGIBLE * fixed][:1] or counts[-1:]
        return list(filter(self.allows, ((batch._replace(count=count),) for count in counts)))

    def _parked(self, host: float) -> tuple[tuple[tuple[int, int], ...], float]:
        """As much as fits the host of the donated optimizer's state that the plan lays out, as for
        `Variant.parked`; and one device's bytes of it."""
        request, graph, found, total = self.request, self.plain.cutter(self.request).graph, [], 0.0
        for argument, result in self.written.pairs.items() if host else ():
            given = request.in_shardings[argument], request.out_shardings[result]
            nbytes = graph.edges[graph.arguments[argument]].type.nbytes / self.devices
            is_ours = request.places[argument].donated and given == (None, None)
            is_ours = is_ours and tuning.LEAST_OFFLOADED <= nbytes <= host - total
            if (
                is_ours
                and self.roles.outer[argument] is Role.OPTIMIZER
                and can_park(graph, argument, result)
            ):
                found.append((argument, result))
                total += nbytes
        return tuple(found), total

    def _park(self, guess: Guess) -> Guess:
        parked, nbytes = self._parked(self.host)
        graph = guess.variant.cutter(self.request).graph  # a loop may now read some of it
        parked = tuple(each for each in parked if can_park(graph, *each))
        seconds = 2 * nbytes / host_bandwidth(self.target.profile)
        variant = guess.variant._replace(parked=parked)
        return Guess(variant, guess.seconds + seconds, guess.peak - nbytes, True, guess.sending)


def _seconds(guess: Guess) -> float:
    return guess.seconds
