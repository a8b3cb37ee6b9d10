"""A `Schedule`: all that one step will run, as instructions over buffers, in order.

A buffer is one value of the graph in one sharding, and is known by its number. Every instruction
names an `op` of the graph, which gives it its source line and its place in program order.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from operator import attrgetter
from typing import NamedTuple

import jax.numpy as jnp

from planner.analysis.workload import TransferPricing, Workload
from planner.graph.ir import Graph, Type
from planner.hardware.collectives import Collective
from planner.rules.factors import Assignment, Split
from planner.sharding.routes import Step
from planner.sharding.specs import Sizes, TensorSharding


class Buffer(NamedTuple):
    value: int
    sharding: TensorSharding


class Method(Enum):
    """How an operation is spelled, so that the compiler splits it as it was priced."""

    ANNOTATED = auto()
    """As it was traced, with sharding constraints on its results."""
    LOCAL = auto()
    """By its rule's own code, under `shard_map`."""
    ON_BLOCKS = auto()
    """As it is, but on each device's blocks, so that a partial sum stays one."""
    UNSTACKED = auto()
    """As it was traced, with no constraint: the next one makes XLA reduce the partial sum."""
    EACH_TERM = auto()
    """On each term of a partial sum."""
    ON_TOTAL = auto()
    """On the total of a partial sum, since scaling the terms could change the result."""
    ROW_MAJOR = auto()
    """A loop's slice, kept in its order in memory, so that the stack is not transposed for it."""


class Compute(NamedTuple):
    """One operation of the graph, split over the mesh."""

    op: int
    operands: tuple[int, ...]
    results: tuple[int, ...]
    assignment: Assignment
    """The axes of each of its rule's factors; and if it is unreduced, then of its partial sums."""
    collectives: tuple[Collective, ...] = ()
    """Those within the operation, such as a convolution's halos or a `shard_map`'s own."""
    method: Method = Method.ANNOTATED


class Reshard(NamedTuple):
    """One collective, or a local slice, that fills a buffer from another of the same value."""

    op: int
    """The operation that needs it."""
    source: int
    target: int
    step: Step
    pricing: TransferPricing
    hoistable: bool
    """Whether it starts a gather that a compiler would like to do earlier, or only once."""
    barrier_before: tuple[int, ...] | None = None
    """If set, the source first passes through a barrier with these buffers, to wait for them."""
    barrier_after: bool = False
    """Keeps the compiler from merging this all-reduce with the next step."""


class Bucket(NamedTuple):
    """Small all-reduces that are sent as one."""

    op: int
    members: tuple[Reshard, ...]


class Barrier(NamedTuple):
    """An `optimization_barrier`: nothing reads any of these buffers until all have been filled."""

    op: int
    buffers: tuple[int, ...]


class Region(NamedTuple):
    """A loop or a `cond`, which runs the blocks of these scopes."""

    op: int
    scopes: tuple[int, ...]


Instruction = Compute | Reshard | Bucket | Barrier | Region


class Guards(NamedTuple):
    """Which barriers a schedule has, to keep a compiler from using more memory than was planned."""

    gathers: bool = False
    """Gathers are neither hoisted nor merged."""
    forward: bool = False
    """The loss is not computed late, and scanned arrays are not transposed early."""
    by_trip: bool = False
    """There is room for each trip of a scan to gather the next one's weights in one collective."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """It refers to no search, and can be priced, lowered and saved as it is."""

    workload: Workload
    sizes: Sizes
    buffers: list[Buffer]
    blocks: list[list[Instruction]]
    """By scope of the graph. The first is the function's own."""
    repeats: bool
    """Whether some value is resharded in the same way more than once, to save memory."""
    guards: Guards = Guards()  # noqa: RUF009
    implied: Callable[[], frozenset[int]] = frozenset
    """Gives the results that get no sharding constraint, as XLA infers it. Only lowering asks."""
    collective_matmuls: bool = False
    """Whether the compiler is to run gathers and scatters inside the products that they serve."""

    @property
    def graph(self) -> Graph:
        return self.workload.graph

    @cached_property
    def computes(self) -> dict[int, Compute]:
        """By operation. Regions and barriers have none."""
        return {each.op: each for each in self.in_program_order if isinstance(each, Compute)}

    @cached_property
    def reshards(self) -> list[Reshard]:
        return [each for each in self.in_program_order if isinstance(each, Reshard)]

    @cached_property
    def in_program_order(self) -> list[Compute | Reshard]:
        """All work in the graph's order: each operation's reshards, and then the operation."""
        computes, reshards = list[Compute | Reshard](), list[Compute | Reshard]()
        for each in itertools.chain(*self.blocks):
            if type(each) is Compute:
                computes.append(each)
            else:
                reshards += work_of(each)
        reshards.sort(key=attrgetter("target"))
        return sorted(reshards + computes, key=attrgetter("op"))

    @cached_property
    def uneven(self) -> frozenset[int]:
        """The buffers whose blocks end in padding."""
        is_uneven = cache(lambda shape, sharding: sharding.is_uneven(shape, self.sizes))
        found = (is_uneven(self.graph.types[value].shape, each) for value, each in self.buffers)
        return frozenset(itertools.compress(itertools.count(), found))

    @cached_property
    def trip_gathers(self) -> dict[int, list[Reshard]]:
        """By scan: the last steps of the gathers that a compiler could do ahead of their trip."""
        found: dict[int, list[Reshard]] = {}
        for each in self.reshards:
            scope = self.graph.ops[each.op].scope
            if self.graph.scopes[scope].kind == "scan" and self.graph.scopes[scope].trips > 1:
                gathers = found.get(scope, [])
                if gathers and (gathers[-1].op, gathers[-1].target) == (each.op, each.source):
                    gathers[-1] = each
                elif each.hoistable:
                    found[scope] = [*gathers, each]
        return found

    @cached_property
    def trip_gather_bytes(self) -> int:
        """The most that one trip holds by them."""
        sums = (sum(self.nbytes(each.target) for each in own) for own in self.trip_gathers.values())
        return max(sums, default=0)

    def at_edge(self, edge: int) -> int:
        """The buffer that is an argument or a result."""
        compute = self.computes[self.graph.edge_ops[edge][0]]
        return (compute.results + compute.operands)[0]

    def type(self, buffer: int) -> Type:
        return self.graph.types[self.buffers[buffer].value]

    def nbytes(self, buffer: int) -> int:
        """On one device."""
        return self.buffers[buffer].sharding.local_bytes(self.type(buffer), self.sizes)

    def is_picked(self, buffer: int) -> bool:
        """Whether it holds floats from a table, of which one device has each and the rest -0.0."""
        maker, dtype = self.graph.maker(self.buffers[buffer].value), self.type(buffer).dtype
        return bool(maker and maker.primitive == "gather" and jnp.issubdtype(dtype, jnp.inexact))

    def split(self, compute: Compute) -> Split:
        count = len(self.workload.program.rules[compute.op].sizes)
        return Split(compute.assignment[:count], self.sizes)


def work_of(instruction: Instruction) -> Iterator[Compute | Reshard]:
    """The parts of an instruction that take time."""
    if isinstance(instruction, Bucket):
        yield from instruction.members
    elif not isinstance(instruction, Barrier | Region):
        yield instruction
