"""The simulator, which prices a `Schedule` as a `Timeline` of one device.

The compute runs in program order, and `streams` lays the transfers beside it. Each then adds to the
step what did not fit there, and what it slowed the compute by. A `cond` takes its dearest branch. A
bucket costs what its members do, each at the price of a combined collective.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from planner import tuning
from planner.analysis.tasks import FROM_HOST
from planner.graph.ir import OpKind
from planner.hardware.collectives import ALL_GATHER, Collective
from planner.schedule.flights import InFlight
from planner.schedule.instructions import Barrier, Compute, Region, Reshard, Schedule
from planner.schedule.memory import LiveBytes, live_bytes
from planner.schedule.prefetch import prefetched_seconds
from planner.schedule.spans import Placed, spans_of
from planner.schedule.streams import Slot, Stream, Transfer, overlap, products_in
from planner.sharding.caching import cached_method
from planner.sharding.prices import Prices
from planner.sharding.specs import Axes
from planner.sharding.steps import LOCAL


class Event(NamedTuple):
    """An operation's compute, a copy to or from the host, or a collective."""

    instruction: Compute | Reshard
    collective: Collective | None
    start: float
    """When it first starts, from the start of the step."""
    seconds: float
    """What one run adds to the step: its `duration`, less what is hidden behind compute."""
    runs: int
    """How many times a step it runs: its loops' trips, or zero in a branch that is not taken."""
    duration: float
    in_matmul: bool = False
    """Whether the compiler is to make permutes of it, inside the product that it belongs to."""

    @property
    def end(self) -> float:
        return self.start + self.duration

    @property
    def total(self) -> float:
        return self.seconds * self.runs


class Totals(NamedTuple):
    compute_seconds: float
    communication_seconds: float
    peak_bytes: int


@dataclass(frozen=True, eq=False)
class Timeline:
    """All that is predicted of a schedule. Every figure that a user sees is read from here."""

    events: list[Event]
    """In program order."""
    memory: LiveBytes
    totals: Totals
    """The sums of the events, and the peak; unless a saved plan or a compiler has stated others."""
    fetched_at: Mapping[int, int | None] = field(default_factory=dict)
    """By buffer that is filled ahead of its reader: the operation beside which that starts, or
    `None` if it starts in the previous trip."""
    shortfall: int = 0
    """How much more memory it would take for no transfer to be held back by the limit."""

    @property
    def seconds(self) -> float:
        return self.totals.compute_seconds + self.totals.communication_seconds

    @property
    def peak_bytes(self) -> int:
        return self.totals.peak_bytes

    def sent(self) -> list[tuple[Event, Collective]]:
        """The collectives that run."""
        return [(each, each.collective) for each in self.events if each.collective and each.runs]


@dataclass(eq=False)
class _Part:
    """An event that has no place in time yet."""

    instruction: Compute | Reshard
    collective: Collective | None
    duration: float
    seconds: float
    transfer: Transfer | None = None
    start: float = 0.0
    in_matmul: bool = False

    def event(self, runs: int) -> Event:
        times = self.start, self.seconds, runs, self.duration
        return Event(self.instruction, self.collective, *times, self.in_matmul)


class Simulator:
    """Prices the schedules of one workload on one mesh, and remembers its operations' times."""

    def __init__(self, prices: Prices) -> None:
        self.prices = prices
        self._compute: dict[Hashable, float] = {}

    def run(
        self,
        schedule: Schedule,
        limit: float = math.inf,
        saved: Sequence[tuple[float, float]] = (),
    ) -> Timeline:
        """No transfer takes the memory over `limit` in order to overlap.

        `saved` has the `seconds` and `duration` of an earlier timeline's events, which are kept.
        """
        graph, orders = schedule.graph, _orders(schedule)
        parts = {id(each): self._parts(schedule, each) for each in schedule.in_program_order}
        listed = list(itertools.chain(*parts.values()))
        kept = list(zip(listed, saved, strict=True)) if len(saved) == len(listed) else []
        for part, (seconds, duration) in kept:
            part.seconds = seconds if part.seconds < part.duration else duration
            part.duration = duration
        by_trip = schedule.guards.by_trip
        in_flight = InFlight(schedule, live_bytes(schedule), math.inf if by_trip else limit)
        for scope, gathers in schedule.trip_gathers.items() if by_trip else ():
            for gather in gathers:
                in_flight.hold(gather.target, orders[scope][0].op, across_trips=True)
        fetched_at: dict[int, int | None] = {}
        for scope, order in enumerate(orders if any(self.prices.overlap) else ()):
            placed = [parts.get(id(each), []) for each in order]
            fetched_at |= self._overlap(schedule, scope, order, placed, in_flight)
            if self.prices.model.prefetch_bytes and self.prices.overlap.kinds:
                self._prefetch(schedule, order, placed)
        for part, (seconds, _) in kept:
            part.seconds = seconds

        by_op = [0.0] * len(graph.ops)
        for part in listed:
            by_op[part.instruction.op] += part.seconds
        runs = graph.runs_given(by_op)

        def play(scope: int, clock: float) -> float:
            clocks, moved = [], []
            for each in orders[scope]:
                clocks.append(clock)
                for inner in each.scopes if isinstance(each, Region) else ():
                    clock += (play(inner, clock) - clock) * runs[inner] / (runs[scope] or 1)
                for part in parts.get(id(each), ()):
                    part.start, clock = clock, clock + part.seconds
                    moved += [(part, part.transfer)] if part.transfer else []
            for part, transfer in moved:
                trips, slot = divmod(transfer.begins[0], len(clocks))
                part.start = clocks[slot] + transfer.begins[1] + trips * (clock - clocks[0])
            return clock

        play(0, 0.0)
        events = [part.event(runs[graph.ops[part.instruction.op].scope]) for part in listed]
        compute = math.fsum([each.total for each in events if each.collective is None])
        communication = math.fsum([each.total for each in events if each.collective])
        memory = in_flight.total()
        totals = Totals(compute, communication, memory.peak_bytes)
        return Timeline(events, memory, totals, fetched_at, in_flight.shortfall)

    def _parts(self, schedule: Schedule, each: Compute | Reshard) -> list[_Part]:
        """Its events, priced as if no other instruction ran beside them."""
        prices = self.prices
        if isinstance(each, Compute):
            own = self._compute_seconds(schedule, each)
            parts = [_Part(each, None, own, own)]
            for sent in each.collectives:
                seconds = sent.trips * prices.cost(sent.kind, sent.axes, sent.bytes)
                parts.append(_Part(each, sent, seconds, seconds))
            if each.collectives and (rule := schedule.workload.program.rules[each.op]).body:
                saved = prices.saved_inside(rule, schedule.split(each), own)
                for part, seconds in zip(parts[1:], saved, strict=True):
                    part.seconds -= seconds
            return parts
        if (step := each.step).kind in LOCAL:
            return []
        seconds = prices.cost(step.collective, step.axes, step.nbytes, each.pricing.combined)
        seconds *= each.pricing.share
        return [_Part(each, Collective(step.collective, step.axes, step.nbytes), seconds, seconds)]

    def _overlap(
        self,
        schedule: Schedule,
        scope: int,
        order: Sequence[Placed],
        parts: Sequence[Sequence[_Part]],
        in_flight: InFlight,
    ) -> dict[int, int | None]:
        """Hides what it can of one block's transfers. Returns their `Timeline.fetched_at`."""
        workload, (_, kind, trips, *_) = schedule.workload, schedule.graph.scopes[scope]
        streams = [self._stream(schedule, each) for each in order]
        computing = [isinstance(each, Compute) for each in order]
        rules = workload.program.rules
        products = [n for n, each in enumerate(order) if computing[n] and rules[each.op].flops]
        if not (products and any(streams)):
            return {}
        pipelined = self.prices.overlap.across_trips and kind == "scan" and trips > 1
        is_product, spans = set(products), spans_of(schedule, order, pipelined)
        ends = _route_ends(order)
        dots = (n for n in products if workload.tasks[order[n].op].is_dot)
        large = {n for n in dots if parts[n][0].seconds >= tuning.LEAST_COLLECTIVE_MATMUL}
        slots, moving = list[Slot](), dict[Transfer, tuple[_Part, int]]()
        latest: dict[Hashable, Transfer] = {}
        for place, (each, stream) in enumerate(zip(order, streams, strict=True)):
            seconds = sum(part.seconds for part in parts[place])
            if stream:
                is_fetch, buffer = _held(schedule, each, ends)
                transfer = Transfer(place, seconds, stream, *spans[place], is_fetch)
                if self._can_move(parts[place][0], transfer, products, large, len(order)):
                    moving[transfer], seconds = (parts[place][0], buffer), 0.0
                    route = ends[each.target] if isinstance(each, Reshard) else place
                    if (before := latest.get(route)) and is_fetch:
                        before.neighbour = transfer
                    elif before:
                        transfer.neighbour = before
                    latest[route] = transfer
            slots.append(Slot(seconds, stream, place in is_product, isinstance(each, Region)))

        def may_hold(transfer: Transfer, reach: int) -> bool:
            place = min(max(reach - (not transfer.is_fetch), 0), len(order) - 1)
            across = not 0 <= reach <= len(order)
            return in_flight.hold(moving[transfer][1], order[place].op, across_trips=across)

        overlap(slots, list(moving), may_hold)
        fetched_at: dict[int, int | None] = {}
        for transfer, (part, _) in moving.items():
            hidden = transfer.hidden - transfer.across / trips  # one trip has no neighbour
            slowing = self.prices.model.hidden_share if part.collective else 0.0
            part.seconds, part.transfer = part.duration - (1 - slowing) * hidden, transfer
            if (
                isinstance(part.instruction, Reshard)
                and transfer.reach < transfer.slot
                and transfer.is_fetch
            ):
                op = order[transfer.reach].op if transfer.reach >= 0 else None
                fetched_at[part.instruction.target] = op
        return fetched_at

    def _prefetch(
        self, schedule: Schedule, order: Sequence[Placed], parts: Sequence[Sequence[_Part]]
    ) -> None:
        """Takes off the collectives that the compute waits for what it reads in the meantime."""
        blocking = [[p for p in each if p.collective and not p.transfer] for each in parts]
        if not any(blocking):
            return
        waits = [sum(part.seconds for part in each) for each in blocking]
        spared = prefetched_seconds(schedule, order, waits, self.prices.model)
        for each, whole, seconds in zip(blocking, waits, spared, strict=True):
            for part in each if seconds else ():
                part.seconds *= 1 - (1 - self.prices.model.hidden_share) * seconds / whole

    def _can_move(
        self, part: _Part, transfer: Transfer, products: Sequence[int], large: set[int], count: int
    ) -> bool:
        """Whether it has a product to run beside. For a collective matmul, it widens the span."""
        each, overlap = part.instruction, self.prices.overlap
        is_async = each.step.kind in overlap.kinds if isinstance(each, Reshard) else overlap.kinds
        if is_async and products_in(products, count, transfer):
            return True
        if not (isinstance(each, Reshard) and self.prices.joins_matmul(*each.step[:2])):
            return False
        transfer.is_fetch = each.step.kind == ALL_GATHER
        product = transfer.last if transfer.is_fetch else transfer.first - 1
        transfer.first, transfer.last = product, product + 1
        part.in_matmul = product in large
        return part.in_matmul

    def _stream(self, schedule: Schedule, each: Placed) -> Stream:
        """Empty for all but transfers."""
        if isinstance(each, Reshard):
            return () if each.step.kind in LOCAL else self._links(each.step.axes)
        way = schedule.workload.tasks[each.op].host_way
        return (way,) if way else ()

    @cached_method
    def _links(self, axes: Axes) -> Stream:
        """The levels of the hardware that bound a collective: those with its outermost link."""
        spans = self.prices.model.topology.spans(axes)
        return tuple(span.level for span in spans if span.link == spans[0].link)

    def _compute_seconds(self, schedule: Schedule, compute: Compute) -> float:
        task = schedule.workload.tasks[compute.op]
        if (key := (task, compute.assignment)) not in self._compute:
            split = schedule.split(compute)
            cuts = np.array([[split.count((f,)) for f in range(len(split.assignment))]], np.int64)
            self._compute[key] = float(task.seconds(cuts, self.prices.model)[0])
        return self._compute[key]


def _orders(schedule: Schedule) -> list[list[Placed]]:
    """By scope: its work, its regions and the program's own barriers, in the graph's order."""
    ops, orders = schedule.graph.ops, [list[Placed]() for _ in schedule.blocks]
    for each in schedule.in_program_order:
        orders[ops[each.op].scope].append(each)
    for order, block in zip(orders, schedule.blocks, strict=True):
        order += [
            each
            for each in block
            if isinstance(each, Region | Barrier)
            and ops[each.op].kind in (OpKind.REGION, OpKind.BARRIER)
        ]
        order.sort(key=lambda each: each.op)
    return orders


def _held(
    schedule: Schedule, each: Placed, ends: Mapping[int, tuple[int, int]]
) -> tuple[bool, int]:
    """Whether a transfer is a fetch, and the buffer that lives longer if it is moved."""
    if isinstance(each, Reshard):
        before, after = map(schedule.nbytes, ends[each.target])
        frees = schedule.nbytes(each.source) > schedule.nbytes(each.target)
        return after > before, each.source if frees and after <= before else each.target
    assert isinstance(each, Compute)
    is_fetch = schedule.workload.tasks[each.op].host_way == FROM_HOST
    return is_fetch, each.results[0] if is_fetch else each.operands[0]


def _route_ends(order: Sequence[Placed]) -> dict[int, tuple[int, int]]:
    """By each reshard's target: the buffers at which its run of steps starts and ends."""
    routes: list[list[Reshard]] = []
    for each in order:
        if isinstance(each, Reshard):
            last = routes[-1][-1] if routes else None
            if each.hoistable or not last or (last.op, last.target) != (each.op, each.source):
                routes.append([])
            routes[-1].append(each)
    return {step.target: (route[0].source, route[-1].target) for route in routes for step in route}
