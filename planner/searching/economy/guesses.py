"""Lists the variants that are worth a search, for a given peak, before anything is solved."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from planner import text, tuning
from planner.analysis.roles import Role, Roles
from planner.backend.optimization import MICROBATCHING, OFFLOAD, OVERLAP, RECOMPUTATION
from planner.errors import PlannerError
from planner.frontend.constraints import Microbatches
from planner.graph.ir import Phase
from planner.hardware.collectives import ALL_GATHER
from planner.searching.economy.footprint import Footprint, gathered_bytes
from planner.searching.economy.ledger import Ledger, Policy
from planner.searching.preparation import Prepared, prepare
from planner.transforms.microbatches.cuts import Cut
from planner.transforms.parking import can_park
from planner.transforms.variant import Variant
from planner.tuning import BUDGETS

Cuts = tuple[Cut, ...]
_SEEDS = 3
"""The arguments that the batch is followed from. They differ only where it is lost on the way."""
_NEGLIGIBLE = 0.03
"""Of the peak: smaller activations are not worth more microbatches, nor smaller logits chunks."""


class Guess(NamedTuple):
    """A variant, with its figures if it were split evenly."""

    variant: Variant
    seconds: float
    """With what its loops over parts are expected to send."""
    peak: float
    is_bound: bool = False
    """Whether more memory would make it quicker."""


class Economy:
    """The choices for one request. `written` is that request with none of them made."""

    def __init__(self, written: Prepared) -> None:
        self.written, self.request = written, written.request
        self.target, self.plain = self.request.target, written.variant._replace(hoisted=False)
        self.devices, self.used = self.target.mesh.size, self.target.optimizations
        self.footprint = Footprint.of(written.workload, self.devices)
        counts = [c.count for c in self.request.options.constraints if isinstance(c, Microbatches)]
        self.count = counts[-1] if counts else None if MICROBATCHING in self.used else 1
        """Of microbatches, if the search has no say in it."""
        self.ledger, self._as_cut = functools.cache(self._ledger), functools.cache(self._prepared)
        self._loss = functools.cache(self._find_loss)
        self.forced: Cuts = (self._forced(self.count),) if (self.count or 1) > 1 else ()  # type: ignore[arg-type]

    def first_goal(self, limit: int) -> float:
        """What the even split's peak may be, to leave room for gathered weights."""
        gathered = gathered_bytes(self.written.workload) * (self.devices > 1)
        return limit - min(gathered, tuning.GATHERED_SHARE * limit)

    def guesses(self, goal: float) -> list[Guess]:
        """Those that fit, the quickest first."""
        found = self._on_device(goal, host := self.request.options.host_memory_limit)
        if not found and (parked := self._parked_bytes):
            found = list(map(self._park, self._on_device(goal + parked, host - parked)))
        return sorted(found, key=_rank)

    def _on_device(self, goal: float, host: float) -> list[Guess]:
        """With the state on the device, and up to `host` bytes of activations offloaded."""
        found = self._with_cuts(self.forced, goal, host)
        if self.count is None and (not found or min(found, key=_rank).is_bound) and self._batch:
            best = min((each.seconds for each in found), default=math.inf)
            for count in self._counts(goal, best):
                if more := self._with_cuts((self._batch._replace(count=count),), goal, host):
                    found += more
                    break
        return found

    @functools.cached_property
    def leanest(self) -> Guess:
        """The one with the least peak, whatever the limit."""
        found, host = [], self.request.options.host_memory_limit - self._parked_bytes
        counts = self._counts(0, math.inf) if self.count is None and self._batch else ()
        batches = (
            [(self._batch._replace(count=n),) for n in counts] if self._batch and counts else []
        )
        for cuts in (self.forced, *batches):
            for each in (cuts, *self._loss(cuts)):
                found.append(self.as_written(each))
                if ledger := self.ledger(each):
                    found += [
                        self._guess(each, ledger.leanest(n)) for n in dict.fromkeys((0, host))
                    ]
        least = min(each.peak for each in found)
        best = min((each for each in found if each.peak <= least * (1 + _NEGLIGIBLE)), key=_rank)
        return self._park(best) if self._parked_bytes > _NEGLIGIBLE * least else best

    def _with_cuts(self, cuts: Cuts, goal: float, host: float) -> list[Guess]:
        found = list(self._within(cuts, goal, host))
        if not found or min(found, key=_rank).is_bound:
            found += [each for more in self._loss(cuts) for each in self._within(more, goal, host)]
        return found

    def _within(self, cuts: Cuts, goal: float, host: float) -> Iterator[Guess]:
        own = self.as_written(cuts) if not (cuts and RECOMPUTATION in self.used) else None
        fits = own is not None and own.peak <= goal
        if own and fits and not self._could_be_quicker(own.variant):
            yield own
            return
        ledger = self.ledger(cuts)
        own = own or (None if ledger else self.as_written(cuts))
        best = None
        if ledger and (policy := ledger.best(goal)):
            best = self._guess(cuts, policy)
        policy = (
            ledger.best(goal, host) if ledger and host and (not best or best.is_bound) else None
        )
        if policy and policy.keeping.offloaded:
            other = self._guess(cuts, policy)
            yield other._replace(seconds=other.seconds * (1 + tuning.OFFLOAD_GAIN))
        if best:
            yield best._replace(seconds=best.seconds * (1 + BUDGETS.gain))
        if own and own.peak <= goal:
            yield own._replace(is_bound=best is not None and best.is_bound)

    def _could_be_quicker(self, variant: Variant) -> bool:
        """It could if it recomputes. And a scan stacks much that is quicker to compute again."""
        if RECOMPUTATION not in self.used:
            return False
        graph = self.written.workload.graph
        return any(
            op.phase is Phase.RECOMPUTE or (op.phase is Phase.BACKWARD and op.scope)
            for op in graph.ops
        ) and any(pair.is_scanned or pair.replaced for pair in variant.pairs(self.request))

    def _prepared(self, cuts: Cuts) -> Footprint:
        prepared = prepare(self.request, self.plain._replace(cuts=cuts))
        return Footprint.of(prepared.workload, self.devices)

    def as_written(self, cuts: Cuts) -> Guess:
        footprint = self._as_cut(cuts) if cuts else self.footprint
        seconds = footprint.seconds + self._sending(cuts, footprint.seconds)
        return Guess(self.plain._replace(cuts=cuts), seconds, footprint.peak)

    def _ledger(self, cuts: Cuts) -> Ledger | None:
        variant, request = self.plain._replace(cuts=cuts), self.request
        if RECOMPUTATION not in self.used or not (pairs := variant.pairs(request)):
            return None
        return Ledger(
            variant.cutter(request).graph,
            pairs,
            lambda keeping, graph: prepare(request, variant._replace(keeping=keeping), graph),
        )

    def _guess(self, cuts: Cuts, policy: Policy) -> Guess:
        variant = self.plain._replace(cuts=cuts, keeping=policy.keeping)
        seconds = policy.seconds + self._sending(cuts, policy.seconds)
        return Guess(variant, seconds, policy.peak, policy.is_bound)

    # Microbatches and chunks

    @functools.cached_property
    def _roles(self) -> Roles:
        return Roles(self.written.workload.program, self.written.pairs)

    @functools.cached_property
    def _seeds(self) -> list[tuple[int, int]]:
        """Arguments' numbers and dimensions: the batch or, with no products to tell it by, any
        leading one."""
        graph, usage = self._roles.graph, self._roles.usage
        values = dict(enumerate(self._roles.values[: len(graph.arguments)]))
        found = [(n, d) for n, value in values.items() for d in usage.batch_dims(value)]
        if not found:
            given = (n for n, value in values.items() if graph.types[value].shape)
            found = [(n, 0) for n in given if self._roles.outer[n] is not Role.WEIGHTS]
            found = [(n, d) for n, d in found if self._roles.outer[n] is not Role.OPTIMIZER]
        found.sort(
            key=lambda each: (each[0] in self.written.pairs, -graph.types[values[each[0]]].nbytes)
        )
        kinds = {(graph.types[values[n]], d): (n, d) for n, d in reversed(found)}
        return [
            each
            for each in reversed(kinds.values())
            if graph.types[values[each[0]]].shape[each[1]] > 1
        ][:_SEEDS]

    @functools.cached_property
    def _batch(self) -> Cut | None:
        """If its loop would hold enough to be worth it."""
        cutter = self.plain.cutter(self.request)
        cut = cutter.batch(self._seeds)
        return cut if cut and (found := cutter.loop(cut)) and found[1].saved_bytes > 0 else None

    def _forced(self, count: int) -> Cut:
        cutter, wish = self.plain.cutter(self.request), Microbatches(count)
        if MICROBATCHING not in self.used:
            raise PlannerError(
                f"{wish!r} needs the optimization 'microbatching', which is disabled or which the "
                f"backend {self.target.backend.name!r} does not list. Drop one or the other."
            )
        if cut := cutter.batch(self._seeds, count):
            return cut
        if (cut := cutter.batch(self._seeds)) is None:
            raise PlannerError(
                f"{wish!r} finds no batch in {self.request.options.name}: no argument has a "
                "dimension along which any of its operations could run in parts. Drop it."
            )
        path = self.request.paths[
            [*map(cutter.graph.at_edge, cutter.graph.arguments)].index(cut.value)
        ]
        raise PlannerError(
            f"{wish!r} does not divide the batch of {text.printable(path)}, which is "
            f"{cutter.length(cut)}. Give a count that does."
        )

    def _find_loss(self, cuts: Cuts) -> list[Cuts]:
        """These cuts with chunks of the loss as well, if its logits are large."""
        cutter = self.plain._replace(cuts=cuts).cutter(self.request)
        if MICROBATCHING not in self.used or not (cut := cutter.loss(self.devices)):
            return []
        logits = cutter.graph.types[cut.value].size * 4 / self.devices
        return [(*cuts, cut)] * bool(logits > _NEGLIGIBLE * self.footprint.held[0])

    def _counts(self, goal: float, to_beat: float) -> list[int]:
        """The likeliest counts of microbatches, by scaling the whole batch's activations."""
        assert self._batch is not None
        cutter = self.plain.cutter(self.request)
        found = cutter.loop(self._batch)
        assert found is not None
        length, sums = cutter.length(self._batch), 4 * found[1].summed / self.devices
        ledger, own = self.ledger(()), self.as_written(())
        lean, rich = (own, own) if ledger is None else (ledger.leanest(), ledger.best(math.inf))
        assert rich is not None
        fixed = float(self.footprint.held[0]) + sums
        least, most = (max(each.peak - fixed, 1.0) for each in (lean, rich))
        room, guesses = goal - fixed - sums, []
        counts = [n for n in range(2, min(length, tuning.MOST_MICROBATCHES) + 1) if length % n == 0]
        last = next((n for n in counts if least / n <= _NEGLIGIBLE * fixed), max(counts, default=0))
        for count in counts:
            if room * count >= least:
                kept = min(1, (room * count - least) / max(most - least, 1))
                seconds = lean.seconds - kept * (lean.seconds - rich.seconds)
                seconds += count * 3 * sums / self.target.profile.memory_bandwidth
                cuts = (self._batch._replace(count=count),)
                guesses.append((seconds + self._sent(cuts[0], found[1].summed, seconds), count))
        if not guesses:
            return [last] * bool(last and to_beat == math.inf)
        seconds, count = min(guesses)
        if seconds >= (1 - BUDGETS.gain) * to_beat:
            return []
        return [count, *(n for n in counts if n > count and to_beat == math.inf)][:3]

    def _sending(self, cuts: Cuts, seconds: float) -> float:
        """What loops over parts add to the communication of a step that computes this long."""
        total, repeats = 0.0, 1
        for n, cut in enumerate(cuts):
            found = self.plain._replace(cuts=cuts[:n]).cutter(self.request).loop(cut)
            assert found is not None
            own = seconds / repeats
            if cut.is_loss:
                logits = (
                    self.plain._replace(cuts=cuts[:n]).cutter(self.request).graph.types[cut.value]
                )
                flops = 6 * logits.size / logits.shape[-1] * found[1].summed / self.devices
                own = min(own, flops / self.target.profile.flops["default"])
            total += repeats * self._sent(cut, found[1].summed, own)
            repeats *= cut.count
        return total

    def _sent(self, cut: Cut, weights: int, seconds: float) -> float:
        """Each part gathers the `weights` twice and scatters their gradients, as in FSDP. Or, if
        they are few, each device adds up whole gradients, and they are reduced once."""
        if self.devices == 1:
            return 0.0
        costs, axes = self.target.costs, tuple(self.target.sizes)
        once = 3 * float(costs.collective_seconds(ALL_GATHER, axes, 2 * weights))
        share = costs.hidden_share if OVERLAP in self.used else 1.0

        def exposed(count: int) -> float:
            return count * once - (1 - share) * min(count * once, seconds)

        extra = exposed(cut.count) - exposed(1)
        if 10 * weights <= tuning.GATHERED_SHARE * self.request.options.memory_limit:
            extra = min(extra, cut.count * 12 * weights / self.target.profile.memory_bandwidth)
        length = self.plain.cutter(self.request).length(cut) if not cut.is_loss else 0
        is_spread = length % self.devices == 0 and length // cut.count % self.devices != 0
        return extra + tuning.SPLIT_EXAMPLES * seconds * is_spread

    # The optimizer's state

    @functools.cached_property
    def _parked(self) -> tuple[tuple[int, int], ...]:
        """As much as fits the host of the donated optimizer's state that the plan lays out."""
        request, graph, found = self.request, self.plain.cutter(self.request).graph, []
        left = request.options.host_memory_limit * self.devices * (OFFLOAD in self.used)
        for argument, result in self.written.pairs.items() if left else ():
            given = request.in_shardings[argument], request.out_shardings[result]
            is_ours = request.places[argument].donated and given == (None, None)
            nbytes = graph.edges[graph.arguments[argument]].type.nbytes
            if is_ours and tuning.LEAST_OFFLOADED * self.devices <= nbytes <= left:
                is_moment = self._roles.outer[argument] is Role.OPTIMIZER
                if is_moment and can_park(graph, argument, result):
                    found.append((argument, result))
                    left -= nbytes
        return tuple(found)

    @property
    def _parked_bytes(self) -> float:
        graph = self.written.workload.graph
        return (
            sum(graph.edges[graph.arguments[n]].type.nbytes for n, _ in self._parked) / self.devices
        )

    def _park(self, guess: Guess) -> Guess:
        bandwidth = self.target.profile.host_bandwidth or tuning.HOST_BANDWIDTH
        seconds = guess.seconds + 2 * self._parked_bytes / bandwidth
        variant = guess.variant._replace(parked=self._parked)
        return Guess(variant, seconds, guess.peak - self._parked_bytes, is_bound=True)


def _rank(guess: Guess) -> float:
    return guess.seconds
