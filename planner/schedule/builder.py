"""Writes a schedule down, operation by operation, for a decision or for a saved plan."""

import abc
from collections.abc import Hashable, Sequence

from planner.analysis.workload import TransferPricing, Workload
from planner.graph.ir import OpKind
from planner.hardware.collectives import PERMUTE, Collective
from planner.rules.factors import Assignment, OpShardingRule, Split
from planner.schedule.instructions import (
    Barrier,
    Buffer,
    Compute,
    Instruction,
    Region,
    Reshard,
    Schedule,
)
from planner.sharding.prices import Prices
from planner.sharding.routes import Step
from planner.sharding.specs import Sizes, TensorSharding, factor_views

_CONVOLUTION = "conv_general_dilated"


class ScheduleBuilder(abc.ABC):
    """A subclass says how each operation is split, and how its operands get their shardings."""

    def __init__(self, workload: Workload, sizes: Sizes, prices: Prices) -> None:
        self.workload, self.graph, self.sizes, self.prices = workload, workload.graph, sizes, prices
        self.buffers: list[Buffer] = []
        self.copies: dict[int, dict[TensorSharding, int]] = {}
        """By the buffer that a value was made in: its other buffers that are at hand."""
        self.repeats = False
        self._blocks: list[list[Instruction]] = [[] for _ in self.graph.scopes]
        self._origins: dict[Hashable, int] = {}
        self._read_at: dict[int, int] = {}
        self._shardings: dict[Hashable, list[list[TensorSharding]]] = {}
        self._halos: dict[Hashable, int] = {}

    @abc.abstractmethod
    def begin(self, index: int) -> Assignment:
        """The assignment of the operation at `index`, as `Compute` holds it."""

    @abc.abstractmethod
    def obtain(self, value: int, sharding: TensorSharding, index: int) -> int:
        """A buffer with `value` in `sharding`, for the operation at `index`."""

    def inside(self, rule: OpShardingRule, assignment: Assignment) -> list[Collective] | None:
        """The collectives within an operation."""
        return self.prices.inside(rule, Split(assignment[: len(rule.sizes)], self.sizes))

    def build(self) -> Schedule:
        """The schedule, with no buckets or guards yet: `finishing` adds those."""
        for index, op in enumerate(self.graph.ops):
            instruction: Instruction
            if op.kind is OpKind.BARRIER:
                origins = [self._origins[value] for value in dict.fromkeys(op.operands)]
                held = (each for o in origins for each in (o, *self.copies.get(o, {}).values()))
                instruction = Barrier(index, tuple(held))
            elif op.kind is OpKind.REGION:
                instruction = Region(index, op.detail)
            else:
                instruction = self._compute(index)
            self._blocks[op.scope].append(instruction)
        blocks = [[self._trimmed(each) for each in block] for block in self._blocks]
        return Schedule(self.workload, self.sizes, self.buffers, blocks, self.repeats)

    def origin(self, value: int, index: int) -> int:
        """The buffer that a value was made in. A constant has a replicated one in each scope."""
        if value in self._origins:
            return self._origins[value]
        if (key := (value, self.graph.ops[index].scope)) not in self._origins:
            rank = len(self.graph.types[value].shape)
            self._origins[key] = self._buffer(value, TensorSharding.replicated(rank))
        return self._origins[key]

    def reshard(
        self,
        index: int,
        source: int,
        route: Sequence[Step],
        pricing: TransferPricing,
        *,
        hoistable: bool,
    ) -> int:
        """Adds a route's steps before the operation at `index`. Returns the buffer at its end."""
        value = self.buffers[source].value
        at_hand = self.copies.setdefault(self.origin(value, index), {})
        block = self._blocks[self.graph.ops[index].scope]
        for step in route:
            target = at_hand[step.sharding] = self._buffer(value, step.sharding)
            block.append(Reshard(index, source, target, step, pricing, hoistable))
            self._read_at[source] = index
            source, hoistable = target, False
        return source

    def _buffer(self, value: int, sharding: TensorSharding) -> int:
        self.buffers.append(Buffer(value, sharding))
        return len(self.buffers) - 1

    def _compute(self, index: int) -> Compute:
        op, program, assignment = self.graph.ops[index], self.workload.program, self.begin(index)
        rule, unreduced = program.rules[index], index in program.unreduced
        if (key := (rule, unreduced, assignment)) not in self._shardings:
            views = factor_views(rule, range(len(rule.sizes)), unreduced)
            self._shardings[key] = [[v.sharding(assignment, self.sizes) for v in x] for x in views]
        ins, outs = self._shardings[key]
        if op.primitive == "inspect_sharding":  # it reports whatever sharding it finds
            operands = [self.origin(value, index) for value in op.operands]
        else:
            operands = [self.obtain(*pair, index) for pair in zip(op.operands, ins, strict=True)]
        self._read_at.update(dict.fromkeys(operands, index))
        results = [self._buffer(*pair) for pair in zip(op.results, outs, strict=True)]
        self._origins.update(zip(op.results, results, strict=True))
        inside = self.inside(rule, assignment) if rule.exchanges else None
        for each in inside or ():
            if each.kind == PERMUTE and op.primitive == _CONVOLUTION:
                self._halos[operands[0], each] = index
        return Compute(index, tuple(operands), tuple(results), assignment, tuple(inside or ()))

    def _trimmed(self, instruction: Instruction) -> Instruction:
        """Drops what later operations have made needless."""
        index = instruction.op
        if isinstance(instruction, Barrier):
            op = self.graph.ops[index]
            own = {self._origins[value] for value in op.operands if op.detail}
            needed = (b for b in instruction.buffers if self._read_at.get(b, 0) > index or b in own)
            return Barrier(index, tuple(needed))
        if isinstance(instruction, Compute) and self.graph.ops[index].primitive == _CONVOLUTION:
            # A convolution and its filter's gradient share a halo, which XLA sends once.
            first, inside = instruction.operands[0], instruction.collectives
            sent = (each for each in inside if self._halos.get((first, each), index) == index)
            return instruction._replace(collectives=tuple(sent))
        return instruction
