"""Writes the schedule that XLA's partitioner would, once every value has a sharding."""

import functools
import math
from collections.abc import Sequence

from planner.analysis.workload import Workload
from planner.backend.fusion import Fusion
from planner.estimating.network import Network
from planner.estimating.products import ByFactor, Splitting
from planner.estimating.projection import Layout
from planner.estimating.reshards import Hop, moves
from planner.estimating.splits import split_operation
from planner.graph.ir import OpKind, Type
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from planner.rules.factors import Assignment, Dims, OpShardingRule
from planner.schedule.builder import ScheduleBuilder
from planner.schedule.instructions import Schedule
from planner.sharding.prices import Prices
from planner.sharding.routes import Step
from planner.sharding.specs import Axes, TensorSharding, ways
from planner.sharding.steps import LOCAL, SLICE

_ADDITIONS = ("add", "add_any")


def partition(workload: Workload, network: Network, prices: Prices, compiler: Fusion) -> Schedule:
    """`network` has been propagated, and `compiler` says what becomes of all-reduces."""
    return _Partitioner(workload, network, prices, compiler).build()


class _Partitioner(ScheduleBuilder):
    def __init__(
        self, workload: Workload, network: Network, prices: Prices, compiler: Fusion
    ) -> None:
        super().__init__(workload, network.sizes, prices)
        self.network, self.compiler, self.rules = network, compiler, workload.program.rules
        self._split = functools.cache(functools.partial(split_operation, sizes=self.sizes))
        self._moves = functools.cache(lambda a, b: moves(a, b, self.sizes, self._scatters))
        self.splittings: dict[int, Splitting] = {}
        self.suited: dict[int, Layout] = {}
        """For each value that is made from constants: the layout that its first reader needs."""
        for index in reversed(range(len(self.graph.ops))):
            self._choose(index)
        self.unreduced = self._find_unreduced()
        self._passed = 0
        self._paths: dict[int, list[TensorSharding]] = {}

    def _scatters(self, axes: Axes) -> bool:
        allowed = REDUCE_SCATTER not in self.prices.forbidden and self.prices.model.can_scatter(
            axes
        )
        return self.compiler.scatters_sums and allowed

    def _layout(self, value: int) -> Layout | None:
        tensor = self.network.of_value.get(value)
        return None if tensor is None else self.network.layouts[tensor]

    def _read(self, index: int, position: int) -> Layout | None:
        """The layout in which an operation finds an operand."""
        if (tensor := self.network.read_as.get((index, position))) is not None:
            return self.network.layouts[tensor]
        return self._layout(self.graph.ops[index].operands[position])

    def _choose(self, index: int) -> None:
        op, rule, types = self.graph.ops[index], self.rules[index], self.graph.types
        if op.kind in (OpKind.BARRIER, OpKind.REGION):
            return
        if op.edge >= 0:
            own = self.network.layouts[self.network.of_edge[op.edge]]
            (dims,) = rule.operands + rule.results
            found = Splitting(self._along(rule, dims[len(dims) - len(own) :], own))
        else:
            count = len(rule.operands)
            layouts = [self._read(index, position) for position in range(count)]
            layouts += [self._layout(value) or self.suited.get(value) for value in op.results]
            kinds = tuple([types[value] for value in op.operands[:count] + op.results])
            found = self._split(op.primitive, rule, kinds, tuple(layouts))
        self.splittings[index] = found
        for value, dims in zip(op.operands, rule.operands, strict=False):
            if dims and value not in self.network.of_value:
                self.suited[value] = _laid(dims, dict(enumerate(found.assignment)))

    def _along(self, rule: OpShardingRule, dims: Dims, layout: Layout) -> Assignment:
        axes = {dim[0]: each for dim, each in zip(dims, layout, strict=True) if dim}
        return tuple(axes.get(factor, ()) for factor in range(len(rule.sizes)))

    def _find_unreduced(self) -> dict[int, Axes]:
        return {}

    def begin(self, index: int) -> Assignment:
        graph = self.graph
        for op in graph.ops[self._passed : index]:
            if op.kind is OpKind.BARRIER:  # what comes out of it is resharded anew
                for value in op.operands:
                    self.copies.pop(self.origin(value, index), None)
        self._passed = index
        op, rule, found = graph.ops[index], self.rules[index], self.splittings[index]
        self._paths = {}
        for position, (value, dims) in enumerate(zip(op.operands, rule.operands, strict=False)):
            stops = [self._layout(value), self._read(index, position)]
            if position < len(found.waypoints):
                stops += [_laid(dims, each) for each in found.waypoints[position]]
            if stops[0] is not None and op.operands.count(value) == 1:
                self._paths[value] = [TensorSharding(each) for each in stops if each is not None]
        if index in self.workload.program.unreduced:
            return (*found.assignment, self.unreduced.get(index, ()))
        return found.assignment

    def obtain(self, value: int, sharding: TensorSharding, index: int) -> int:
        buffer = origin = self.origin(value, index)
        at_hand = self.copies.get(origin, {})
        if self.buffers[origin].sharding == sharding:
            return origin
        if sharding in at_hand:
            return at_hand[sharding]
        if value not in self.network.of_value and not self.buffers[origin].sharding.partial:
            return self._take(index, origin, [(SLICE, (), sharding)])
        stops = [] if sharding.partial else self._paths.get(value, [])
        for stop in (*stops, sharding):
            if self.buffers[origin].sharding == stop:
                buffer = origin
            else:
                buffer = self._take(index, buffer, self._moves(self.buffers[buffer].sharding, stop))
        return buffer

    def _take(self, index: int, source: int, route: Sequence[Hop]) -> int:
        """Takes those of a route's steps that have not been taken for an earlier reader."""
        value = self.buffers[source].value
        at_hand = self.copies.get(self.origin(value, index), {})
        for done in range(len(route), 0, -1):
            if route[done - 1][2] in at_hand:
                source, route = at_hand[route[done - 1][2]], route[done:]
                break
        if not route:
            return source
        pricing = self.workload.pricing(value, [index])
        kind, before, steps = (
            pricing.sent_as or self.graph.types[value],
            self.buffers[source][1],
            [],
        )
        for move in route:
            steps.append(self._step(kind, before, move))
            before = move[2]
        fetches = self.workload.slack.early[value] and any(s.kind == ALL_GATHER for s in steps)
        return self.reshard(index, source, steps, pricing, hoistable=fetches)

    def _step(self, array: Type, before: TensorSharding, move: Hop) -> Step:
        kind, axes, after = move
        if kind in LOCAL:
            return Step(kind, axes, after, 0, 0.0)
        size = math.prod(before.block(array.shape, self.sizes))
        by_all_reduce = False
        if kind == ALL_GATHER:
            is_vector = array.size in array.shape
            by_all_reduce = is_vector and size % self.prices.model.vector_tile() != 0
            size *= ways(axes, self.sizes)
        nbytes = self.prices.nbytes(ALL_REDUCE if by_all_reduce else kind, size, array.dtype)
        return Step(kind, axes, after, nbytes, 0.0, by_all_reduce)


def _laid(dims: Dims, axes: ByFactor) -> Layout:
    return tuple(sum((axes.get(factor, ()) for factor in dim), ()) for dim in dims)
