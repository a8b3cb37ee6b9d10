"""Overlaps a block's transfers with its compute, as a latency-hiding scheduler does.

A device has one stream that computes, one for each kind of link, and one to and one from its host.
The compute runs in program order. A transfer may use its stream from when its operand is made to
when its result is read, while no other transfer does. What does not fit there stalls the compute.

One that takes memory, such as a gather, runs as late as it can, and one that frees memory, such as
a reduce-scatter, as early as it can. In a loop that the compiler pipelines, a slice of a scanned
array can be fetched in the trip before, and a stacked result be sent in the trip after.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planner import tuning

Stream = tuple[Hashable, ...]
"""The links that a transfer keeps busy."""


class Slot(NamedTuple):
    """A place in a block's order, with the work that the compute waits for there."""

    seconds: float
    stream: Stream = ()
    """That of a transfer which cannot overlap anything."""
    is_product: bool = False
    is_wall: bool = False
    """A loop or a branch, past which no transfer is moved."""


@dataclass(eq=False)
class Transfer:
    """It may run beside the slots from `first` up to `last`.

    Those below zero are the previous trip's, and those beyond the block's are the next trip's.
    """

    slot: int
    seconds: float
    stream: Stream
    first: int
    last: int
    is_fetch: bool
    """Whether it runs as late as it can."""
    neighbour: "Transfer | None" = None
    """The step of its route that is placed before it: a fetch's next, and another's previous."""
    reach: int = field(init=False)
    """The slot at which a fetch starts, or before which any other transfer ends."""
    hidden: float = 0.0
    """Its seconds beside other work."""
    across: float = 0.0
    """The part of `hidden` that lies in another trip."""
    begins: tuple[int, float] = field(init=False)
    """The slot in which it starts, and the seconds into that."""

    def __post_init__(self) -> None:
        self.reach, self.begins = self.slot, (self.slot, 0.0)


MayHold = Callable[[Transfer, int], bool]
"""Takes the memory that a transfer needs in order to reach a slot, or says that there is none."""


def overlap(slots: Sequence[Slot], transfers: Sequence[Transfer], may_hold: MayHold) -> None:
    """Fills in where each transfer runs. They come in program order."""
    streams = _Streams(slots)
    # What the compute is about to wait for comes before what is only to be stored.
    fetches = [each for each in reversed(transfers) if each.is_fetch]
    others = [each for each in transfers if not each.is_fetch]
    urgent = [each for each in others if products_in(streams.products, len(slots), each) == 1]
    for transfer in dict.fromkeys([*urgent, *fetches, *others]):
        streams.place(transfer, may_hold)


def products_in(products: Sequence[int], count: int, transfer: Transfer) -> int:
    """How many of `products`, which are among a block's `count` slots, lie in a transfer's span."""
    return sum(
        bisect.bisect_left(products, transfer.last - shift)
        - bisect.bisect_left(products, transfer.first - shift)
        for shift in (-count, 0, count)
    )


class _Streams:
    """The time that each link has free beside each slot."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.stops = [n for n, slot in enumerate(slots) if slot.seconds or slot.is_wall]
        self.products = [n for n, slot in enumerate(slots) if slot.is_product]
        self.used: dict[tuple[Hashable, int], float] = defaultdict(float)

    def place(self, transfer: Transfer, may_hold: MayHold) -> None:
        products = 0
        for position in self._positions(transfer):
            slot = self.slots[number := position % len(self.slots)]
            products += slot.is_product
            if slot.is_wall or products > tuning.OVERLAP_REACH:
                break
            used = max(self.used[link, number] for link in transfer.stream)
            if used >= slot.seconds or not set(slot.stream).isdisjoint(transfer.stream):
                continue
            reach = position + (not transfer.is_fetch)
            if not may_hold(transfer, reach):
                break
            left = transfer.seconds - transfer.hidden
            taken = min(slot.seconds - used, left)
            for link in transfer.stream:
                self.used[link, number] += taken
            if transfer.is_fetch:
                transfer.begins = position, slot.seconds - used - taken
            elif not transfer.hidden:
                transfer.begins = position, used
            transfer.reach, transfer.hidden = reach, transfer.hidden + taken
            transfer.across += taken * (position != number)
            if taken == left:
                break

    def _positions(self, transfer: Transfer) -> Iterator[int]:
        """The slots that take time within its span, from the end that it prefers."""
        first, last, count = transfer.first, transfer.last, len(self.slots)
        if (other := transfer.neighbour) and other.hidden:
            if transfer.is_fetch:
                last = min(last, other.reach + 1)
            else:
                first = max(first, other.reach - 1)
        for shift in (0, -count) if transfer.is_fetch else (0, count):
            start, stop = (bisect.bisect_left(self.stops, end - shift) for end in (first, last))
            numbers = range(stop - 1, start - 1, -1) if transfer.is_fetch else range(start, stop)
            yield from (self.stops[number] + shift for number in numbers)
