"""Infers what each dimension is from how the products use it, for when nobody has named a batch.

The batch is the dimension that passes through the most products without being summed. Features are
the dimensions of the arguments without a batch that products or look-ups read, and a sequence is
any other dimension that the model sums over.
"""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum

from planner.analysis import dimensions
from planner.analysis.dimensions import CLOSED_OVER, Dimensions
from planner.analysis.program import Program
from planner.analysis.stages import stage_factors
from planner.graph.ir import Phase
from planner.kernels.primitives import FORWARD
from planner.rules.factors import joined


class Parallelism(StrEnum):
    """What a mesh axis does in a product."""

    DATA = "data parallel"
    SEQUENCE = "sequence parallel"
    SPATIAL = "spatially parallel"
    TENSOR = "tensor parallel"
    EXPERT = "expert parallel"
    PIPELINE = "pipeline parallel"
    MANUAL = "split by your shard_map"
    WORK = "splits the work"
    """In a program that has no weights to tell the others by."""
    NONE = "repeats the products"
    IDLE = "repeats the work"
    """In a program that has no products."""


_PER_EXAMPLE = (Parallelism.DATA, Parallelism.SEQUENCE, Parallelism.SPATIAL)


class DimensionUse:
    """The dimensions of one program. `state` is as in `Roles`."""

    def __init__(self, program: Program, state: Mapping[int, int]) -> None:
        self.program, self.graph, self.state = program, program.graph, state
        graph = self.graph
        self.roots = dimensions.roots(program)
        self.dimensions = Dimensions(program, self.roots)
        self.differentiated = any(op.phase is Phase.BACKWARD for op in graph.ops)
        self.products = [index for index, rule in enumerate(program.rules) if rule.flops]
        self._forward = [
            index
            for index in self.products
            if graph.ops[index].phase is not Phase.BACKWARD and program.rules[index].fixed is None
        ]
        self._stages = {index: factor for index, factor, _ in stage_factors(program)}
        self._reach, self._batch = self._find_batch()
        self.weights = self._find_weights()
        """By product or look-up: the positions of the operands that are weights."""
        self._splits = self._find_splits()
        self._per_example = {
            number
            for index in self._forward
            for number in self.dimensions.factors(index).values()
            if self._splits.get(number, Parallelism.DATA) in _PER_EXAMPLE
        }
        self.multiplied = {
            self.roots[graph.ops[n].operands[p]] for n, at in self.weights.items() for p in at
        }
        """The numbers of the arguments that those come from."""

    def splits(self, index: int) -> dict[int, Parallelism]:
        """What it amounts to when each factor of a product is split."""
        if self.program.rules[index].fixed is not None:
            return dict.fromkeys(range(len(self.program.rules[index].sizes)), Parallelism.MANUAL)
        factors = self.dimensions.factors(index)
        found = {f: self._splits.get(number, Parallelism.DATA) for f, number in factors.items()}
        stages = self._stages.get(index)
        return found if stages is None else found | {stages: Parallelism.PIPELINE}

    def has_batch(self, value: int) -> bool:
        return self._batch in self.dimensions.of(value)

    def batch_dims(self, value: int) -> list[int]:
        """Those that are the batch, or that the user's own microbatches are cut out of."""
        ours = {
            self._batch,
            *(whole for part, whole in self.dimensions.parts if part == self._batch),
        }
        return [d for d, number in enumerate(self.dimensions.of(value)) if number in ours]

    def is_per_example(self, value: int) -> bool:
        """Whether it has a dimension of the batch, of a sequence or of an image."""
        return not self._per_example.isdisjoint(self.dimensions.of(value))

    def _summed(self, index: int) -> set[int]:
        rule = self.program.rules[index]
        if self.graph.ops[index].primitive == FORWARD.name:
            return set(rule.operands[0][-3])  # attention sums over the keys' side of the sequence
        return set(joined(sum(rule.operands, ()))) - set(joined(sum(rule.results, ())))

    def _is_trained(self, value: int) -> bool:
        return self.differentiated and self.roots[value] in self.state

    def _find_batch(self) -> tuple[Counter[int], int | None]:
        """By dimension, the products that keep it less those that sum it; and the batch."""
        reach: Counter[int] = Counter()
        trained: set[int] = set()
        for index in self._forward:
            summed = self._summed(index)
            for factor, number in self.dimensions.factors(index).items():
                reach[number] += -1 if factor in summed else 1
            for value in filter(self._is_trained, self.graph.ops[index].operands):
                trained.update(self.dimensions.of(value))
        trained.update(self.dimensions.factors(n).get(f, -1) for n, f in self._stages.items())
        batch = max((n for n in reach if n not in trained), key=reach.__getitem__, default=None)
        return reach, batch if batch is not None and 2 * reach[batch] > len(self._forward) else None

    def _find_weights(self) -> dict[int, list[int]]:
        """The backward pass has the weights that the model has."""
        ops = self.graph.ops
        found = {n: given for n in range(len(ops)) if (given := self._given(n))}
        model = {
            n: self._chosen(n, given)
            for n, given in found.items()
            if ops[n].phase is not Phase.BACKWARD
        }
        roots = {self.roots[ops[n].operands[p]] for n, chosen in model.items() for p in chosen}
        for n, given in found.items():
            model.setdefault(n, [p for p in given if self.roots[ops[n].operands[p]] in roots])
        return {n: chosen for n, chosen in model.items() if chosen}

    def _given(self, index: int) -> list[int]:
        """The operands of a product or a look-up that come from outside, and have no batch."""
        op, rule = self.graph.ops[index], self.program.rules[index]
        if op.primitive == "gather":
            count = int(self.has_batch(op.results[0]))
        else:
            count = 2 if rule.flops and rule.fixed is None else 0
        return [
            position
            for position, value in enumerate(op.operands[:count])
            if (self.roots[value] >= 0 or self.roots[value] == CLOSED_OVER)
            and not self.has_batch(value)
        ]

    def _chosen(self, index: int, given: list[int]) -> list[int]:
        """Of two that could be weights, the one whose dimensions go less far is."""
        operands = self.graph.ops[index].operands

        def reach(position: int) -> int:
            return max((self._reach[n] for n in self.dimensions.of(operands[position])), default=0)

        return [p for p in given if self._is_trained(operands[p])] or [min(given[::-1], key=reach)]

    def _find_splits(self) -> dict[int, Parallelism]:
        """By dimension, unless it is data parallel."""
        sequence, tensor, expert, spatial = (set[int]() for _ in range(4))
        of = self.dimensions.of
        for index, positions in self.weights.items():
            tensor.update(*(of(self.graph.ops[index].operands[position]) for position in positions))
        for index in self._forward:
            op, rule = self.graph.ops[index], self.program.rules[index]
            name, numbers = op.primitive, self.dimensions.factors(index)
            sequence.update(numbers[f] for f in self._summed(index) if f in numbers)
            if name == "conv_general_dilated":
                lhs, _, out = op.eqn.params["dimension_numbers"]
                for value, spec in (op.operands[0], lhs), (op.results[0], out):
                    spatial.update(of(value)[d] for d in spec[2:])
            elif name == "ragged_dot_general":
                groups = op.eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
                expert.update(of(op.operands[1])[d] for d in groups)
            elif name == "dot_general" and len(self.weights.get(index, ())) == 1:
                stacked = set.intersection(*(set(joined(d)) for d in rule.operands + rule.results))
                expert.update(numbers[factor] for factor in stacked)
        for _ in range(3):  # features are cut into heads, and those into groups
            tensor.update([part for part, whole in self.dimensions.parts if whole in tensor])
        splits = dict.fromkeys(sequence, Parallelism.SEQUENCE)
        splits |= dict.fromkeys(tensor, Parallelism.TENSOR)
        splits |= dict.fromkeys(expert, Parallelism.EXPERT)
        if self._batch in tensor | expert:
            del splits[self._batch]
        return splits | dict.fromkeys(spatial, Parallelism.SPATIAL)
