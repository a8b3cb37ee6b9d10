"""Chooses the values that backward passes keep, for a given peak.

A minimum cut gives the best choice at each price of memory. Between the two prices at which it
stops fitting, values are added one at a time, the largest first. So time changes in small steps.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from planner import tuning
from planner.analysis.liveness import Storage
from planner.analysis.tasks import host_bandwidth
from planner.analysis.workload import Workload
from planner.graph.ir import EdgeKind, Graph
from planner.searching.economy.footprint import Footprint
from planner.searching.economy.minimum_cut import CutNetwork, Item
from planner.target.resolving import Target
from planner.transforms.residuals.halving import Halving, can_halve
from planner.transforms.residuals.keeping import Keeping, with_keeping
from planner.transforms.residuals.pair import PassPair, Recipe
from planner.transforms.residuals.segments import find_cuts, own_cuts, segment_of, segmented

Segment = tuple[int, int]
"""A pair's index, and the number of one of its segments."""
_FREE, _PRICELESS = _PRICES = -25, 13
"""Powers of the root of two, by which the mean price of a byte is multiplied. The two ends
stand for no price, and for any."""
_SLIGHT = 1e-12
"""The seconds of a fused operation, so that it does not run again for nothing."""


class Policy(NamedTuple):
    keeping: Keeping
    seconds: float
    peak: float
    is_bound: bool
    """Whether more memory would make it quicker."""
    halving: Halving | None = None
    """Where to cut a scan, so that some of its trips could use the memory that is left."""


class _Account(NamedTuple):
    """Of one segment, under some choice."""

    seconds: float
    items: tuple[Item, ...]
    """What it keeps, the largest first."""


class Ledger:
    """Its figures are those of the leanest choice, which is really built, and the differences."""

    def __init__(
        self,
        graph: Graph,
        pairs: list[PassPair],
        target: Target,
        analysed: Callable[[Keeping, Graph], Workload],
    ) -> None:
        """`analysed` analyses the graph that a choice gives."""
        self.graph, self.cuts = graph, find_cuts(graph, pairs)
        self._cuts = [own_cuts(graph, pair, self.cuts) for pair in pairs]
        self.pairs = list(map(segmented, pairs, self._cuts))
        self._bytes = functools.cache(self._all_bytes)
        self._needed: dict[Segment, list[int]] = defaultdict(list)
        for index, pair in enumerate(self.pairs):
            for number in pair.needed:
                self._needed[self._segment((index, number))].append(number)
        least = CutNetwork(self.pairs, lambda *_: 0.0, lambda item: (0.0, self._bytes(item))).kept(
            1
        )
        lean, self._ran = with_keeping(graph, pairs, keeping := self._keeping(least))
        self.target, self.devices = target, target.mesh.size
        self._workload = analysed(keeping, lean)
        self.footprint = Footprint.of(self._workload, self.devices)
        moved = self.target.costs.compute_seconds(np.zeros(1), np.array([2.0**30]), "default")
        self._byte_seconds = float(moved[0]) / 2**30 / self.devices
        self._running, self._cut = functools.cache(self._run_seconds), functools.cache(self._cut_at)
        self._least = self._accounts(least)
        self._owners = {i: s for s, each in sorted(self._least.items()) for i in each.items}
        self._network = CutNetwork(self.pairs, self._running, self._keep_costs)
        self._moments()
        self.best = functools.cache(self._best)

    def leanest(self, host_bytes: float = 0) -> Policy:
        """With all that `host_bytes` hold offloaded, however long that takes."""
        hosted = self._offloaded(self._least, host_bytes, hidden=False)
        policy = self._policy(self._least, hosted, is_bound=True)
        moved = (
            2 * sum(map(self._bytes, hosted)) / self.devices / host_bandwidth(self.target.profile)
        )
        return policy._replace(seconds=policy.seconds + moved)

    def _best(self, goal: float, host_bytes: float = 0) -> Policy | None:
        """The quickest whose peak is at most `goal`, with up to `host_bytes` offloaded."""

        def fits(accounts: Mapping[Segment, _Account]) -> bool:
            return self._peak(accounts, self._offloaded(accounts, host_bytes)) <= goal

        accounts = richest = self._cut(_FREE)
        if is_bound := not fits(richest):
            if not fits(self._least):
                return None
            cheap, dear = _PRICES
            while dear - cheap > 1:
                middle = (dear + cheap) // 2
                dear, cheap = (middle, cheap) if fits(self._cut(middle)) else (dear, middle)
            accounts = dict(self._cut(dear))
            for richer in self._cut(cheap), richest:
                self._fill(accounts, richer, fits)
        hosted = self._offloaded(accounts, host_bytes)
        for item in sorted(hosted, key=self._bytes, reverse=True):
            if self._peak(accounts, hosted - {item}) <= goal:
                hosted.remove(item)
        policy = self._policy(accounts, hosted, is_bound=is_bound)
        return policy._replace(halving=self._halving(accounts, goal - policy.peak, policy.seconds))

    def _halving(
        self, accounts: Mapping[Segment, _Account], room: float, seconds: float
    ) -> Halving | None:
        """For the value that would gain most in `room`, if that is worth a second loop."""
        best, most = None, tuning.HALVING_GAIN * seconds
        for segment, richer in self._cut(_FREE).items():
            pair, old = self.pairs[segment[0]], accounts[segment]
            if not pair.is_scanned:
                continue
            trips, edges = (
                self.graph.scopes[pair.forward].trips,
                map(self.graph.edges.__getitem__, pair.inputs.values()),
            )
            copied = trips * sum(each.type.nbytes for each in edges if each.kind is EdgeKind.SLICED)
            left = room * self.devices / self.target.fusion.packing - 2 * copied
            for item in sorted(set(richer.items) - set(old.items)):
                new = self._account(segment, {*old.items, item})
                more = self._extra(segment, new.items) - self._extra(segment, old.items)
                count = int(trips * left / more) if more > 0 else 0
                halving = Halving(pair.forward, pair.backward, trips - count)
                gain = (old.seconds - new.seconds) * count / trips
                if gain > most and can_halve(self.graph, halving):
                    best, most = halving, gain
        return best

    def _fill(
        self,
        accounts: dict[Segment, _Account],
        richer: Mapping[Segment, _Account],
        fits: Callable[[Mapping[Segment, _Account]], bool],
    ) -> None:
        """Takes from `richer` whole segments, the last first, and then single values."""
        tries = [(s, each.items) for s, each in sorted(richer.items(), reverse=True)]
        singles = [(s, (item,)) for s, items in tries for item in items]
        singles.sort(key=lambda each: -self._bytes(each[1][0]))
        failed: set[tuple[float, int]] = set()
        for segment, items in tries + singles:
            old, like = accounts[segment], (sum(map(self._bytes, items)), segment[0])
            if like in failed or set(items) <= set(old.items):
                continue
            accounts[segment] = new = self._account(segment, {*old.items, *items})
            if new.seconds >= old.seconds or not fits(accounts):
                accounts[segment] = old
                failed.update([like] * (new.seconds < old.seconds and len(richer) > 8))

    def _cut_at(self, power: int) -> dict[Segment, _Account]:
        if power in _PRICES:
            return self._accounts(self._network.kept(0)) if power == _FREE else self._least
        gains = sum(self._least[s].seconds - each.seconds for s, each in self._cut(_FREE).items())
        sizes = sum(self._bytes(item) for each in self._cut(_FREE).values() for item in each.items)
        return self._accounts(self._network.kept(gains / (sizes or 1) * 2 ** (power / 2)))

    def _accounts(self, kept: Iterable[Item]) -> dict[Segment, _Account]:
        held = set(kept)
        return {segment: self._account(segment, held) for segment in self._needed}

    def _account(self, segment: Segment, kept: set[Item]) -> _Account:
        pair = self.pairs[index := segment[0]]
        recipes, leaves = pair.closure(self._needed[segment], lambda n: (index, n) in kept)
        items = [(index, number) for number in leaves if number in pair.keepable]
        seconds = sum(self._running(index, recipe) for recipe in recipes)
        seconds += sum(self._keep_costs(item)[0] for item in items)
        return _Account(seconds, tuple(sorted(items, key=self._bytes, reverse=True)))

    def _segment(self, item: Item) -> Segment:
        return item[0], segment_of(self.pairs[item[0]], self._cuts[item[0]], item[1])

    def _all_bytes(self, item: Item) -> int:
        """On all devices, and of all trips."""
        pair = self.pairs[item[0]]
        kind, trips = pair.types[item[1]], self.graph.scopes[pair.forward].trips
        return 0 if kind.host else kind.nbytes * (trips if pair.is_scanned else 1)

    def _pass_seconds(self, index: int, nbytes: float) -> float:
        """For one pass over so many bytes, whenever a pair's backward pass runs."""
        return self.graph.runs[self.pairs[index].backward] * nbytes * self._byte_seconds

    def _keep_costs(self, item: Item) -> tuple[float, float]:
        pair, nbytes = self.pairs[item[0]], self.pairs[item[0]].types[item[1]].nbytes
        is_fused = self._workload.liveness.storage[pair.keepable[item[1]]] is Storage.FUSED
        passes = tuning.STACK_TRAFFIC if pair.is_scanned else tuning.UNFUSED_TRAFFIC * is_fused
        return self._pass_seconds(item[0], nbytes) * passes, self._bytes(item)

    def _run_seconds(self, index: int, recipe: Recipe) -> float:
        """What it takes in the leanest program, or in the forward pass if that does not run it."""
        graph, pair = self._workload.graph, self.pairs[index]
        twin = next((pair.twins[n] for n in recipe.makes if n in pair.twins), recipe)
        makers = (
            graph.producers[value] for value in (self._ran.get(recipe), *twin.op.results) if value
        )
        if (maker := next((each for each in makers if each >= 0), None)) is None:
            return self._pass_seconds(
                index, sum(self.graph.types[v].nbytes for v in twin.op.results)
            )
        return self._workload.least_seconds[maker] * self.graph.runs[pair.backward] + _SLIGHT

    def _moments(self) -> None:
        """Notes which segments hold what they keep at each stretch of the leanest program."""
        graph, spans = self._workload.graph, dict[Segment, tuple[int, int]]()
        for segment, numbers in self._needed.items():
            pair = self.pairs[segment[0]]
            if pair.is_scanned:
                scopes = self._workload.liveness.spans
                spans[segment] = scopes[pair.forward][0], scopes[pair.backward][1]
                continue
            held = {number for _, number in self._least[segment].items}
            recipes, _ = pair.closure(numbers, held.__contains__)
            twins = (pair.twins[n].op for each in recipes for n in each.makes if n in pair.twins)
            made = [graph.producers[value] for op in twins for value in op.results]
            again = [graph.producers[self._ran[each]] for each in recipes if each in self._ran]
            first, last = (min((n for n in each if n >= 0), default=0) for each in (made, again))
            spans[segment] = (first, last) if first else (0, 0)
        starts = sorted({0, *(moment for span in spans.values() for moment in span)})
        self._base = np.maximum.reduceat(self.footprint.held, starts)
        holds = [[first <= start < last for first, last in spans.values()] for start in starts]
        self._holds = np.array(holds) * self.target.fusion.packing / self.devices
        self._can_wait = {segment for segment, (first, last) in spans.items() if first < last}
        self._extra = functools.cache(self._own_bytes)

    def _own_bytes(self, segment: Segment, items: tuple[Item, ...]) -> int:
        """Beyond the leanest choice's. What two segments keep counts for one."""
        sizes = (
            sum(self._bytes(item) for item in each if self._owners.get(item, segment) == segment)
            for each in (items, self._least[segment].items)
        )
        return max(0, next(sizes) - next(sizes))

    def _peak(self, accounts: Mapping[Segment, _Account], hosted: set[Item]) -> float:
        extra = {segment: self._extra(segment, each.items) for segment, each in accounts.items()}
        for item in hosted:
            pair = self.pairs[item[0]]
            staged = 2 * pair.types[item[1]].nbytes * pair.is_scanned
            extra[self._owners.get(item) or self._segment(item)] -= self._bytes(item) - staged
        return float((self._base + self._holds @ [extra[each] for each in self._needed]).max())

    def _offloaded(
        self, accounts: Mapping[Segment, _Account], host_bytes: float, *, hidden: bool = True
    ) -> set[Item]:
        """As much as fits the host and, if it is to be `hidden`, each segment's forward time."""
        found: set[Item] = set()
        left = host_bytes * self.devices
        for segment in sorted(self._can_wait) if host_bytes else ():
            pair, room = self.pairs[segment[0]], math.inf
            if hidden:
                trips = self.graph.scopes[pair.forward].trips if pair.is_scanned else 1
                seconds = (
                    self._least[segment].seconds * trips / (self.graph.runs[pair.backward] or 1)
                )
                room = (
                    tuning.LINK_SHARE * seconds * host_bandwidth(self.target.profile) * self.devices
                )
            for item in accounts[segment].items:
                is_own = (self._owners.get(item) or self._segment(item)) == segment
                is_large = pair.types[item[1]].nbytes >= tuning.LEAST_OFFLOADED * self.devices
                is_own = is_own and item[1] not in pair.weights
                if is_own and is_large and 0 < (nbytes := self._bytes(item)) <= min(room, left):
                    found.add(item)
                    room, left = room - nbytes, left - nbytes
        return found

    def _policy(
        self, accounts: Mapping[Segment, _Account], hosted: set[Item], *, is_bound: bool
    ) -> Policy:
        kept = {item for each in accounts.values() for item in each.items}
        saved = sum(self._least[s].seconds - each.seconds for s, each in accounts.items())
        keeping = self._keeping(kept - hosted, hosted)
        return Policy(
            keeping, self.footprint.seconds - saved, self._peak(accounts, hosted), is_bound
        )

    def _keeping(self, kept: Iterable[Item], hosted: Iterable[Item] = ()) -> Keeping:
        values = (
            tuple(sorted(self.pairs[index].keepable[number] for index, number in each))
            for each in ([i for i in kept if i[1] in self.pairs[i[0]].recipes], hosted)
        )
        return Keeping(self.cuts, *values)
