"""Writes the schedule that XLA's partitioner would, once every value has a sharding.

Each operation is split to suit its operands and results. An operand that lies otherwise is
resharded, once for all of its readers, and a partial sum is reduced at once.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from planner.analysis.workload import Workload
from planner.backend.fusion import Fusion
from planner.estimating.network import Network
from planner.estimating.projection import Layout, Splitting, along, laid
from planner.estimating.reshards import Hop, hops, is_rematerialized
from planner.estimating.splits import split_operation
from planner.estimating.sums import Sums
from planner.graph.ir import OpKind, Type
from planner.hardware.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, Collective
from planner.rules.factors import Assignment, OpShardingRule, Split
from planner.schedule.builder import ScheduleBuilder
from planner.sharding.prices import Prices
from planner.sharding.routes import Step
from planner.sharding.specs import Axes, TensorSharding, ways
from planner.sharding.steps import LOCAL, SLICE


class Partitioner(ScheduleBuilder):
    """`network` has been propagated, and `compiler` says what becomes of all-reduces."""

    def __init__(
        self, workload: Workload, network: Network, prices: Prices, compiler: Fusion
    ) -> None:
        super().__init__(workload, network.sizes, prices)
        self.network, self.mesh, self.rules = network, network.mesh, workload.program.rules
        self.compiler = compiler
        self.rematerialized: list[tuple[int, int]] = []
        """Each operation and operand that XLA gathers whole, only to split it in another way."""
        self._split = functools.cache(functools.partial(split_operation, mesh=self.mesh))
        self._hops = functools.cache(lambda a, b: hops(a, b, self.sizes, self._scatters))
        self._splittings: dict[int, Splitting] = {}
        self._suited: dict[int, Layout] = {}
        """For each value that is made from constants: the layout that its first reader needs."""
        for index in reversed(range(len(self.graph.ops))):
            self._choose(index)
        self._sums = Sums(workload.program, network, self._splittings)
        if compiler.merges_sums:
            self._sums.merge()
        if compiler.scatters_sums:
            self._sums.scatter(self._scatters)
        self._passed, self._obtained = 0, (-1, -1)
        self._stops: dict[int, list[TensorSharding]] = {}
        """By operand of the current operation: the shardings that it takes on its way there."""

    def _scatters(self, axes: Axes) -> bool:
        allowed = self.compiler.scatters_sums and REDUCE_SCATTER not in self.prices.forbidden
        return allowed and self.prices.model.can_scatter(self.mesh.wholes(axes))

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
            found = Splitting(along(rule, dims, own[len(own) - len(dims) :]))
        else:
            count = len(rule.operands)
            layouts = [self._read(index, position) for position in range(count)]
            layouts += [self._layout(value) or self._suited.get(value) for value in op.results]
            kinds = tuple([types[value] for value in op.operands[:count] + op.results])
            found = self._split(op.primitive, rule, kinds, tuple(layouts))
        self._splittings[index] = found
        for value, dims in zip(op.operands, rule.operands, strict=False):
            if dims and value not in self.network.of_value:
                self._suited[value] = laid(dims, dict(enumerate(found.assignment)))

    def begin(self, index: int) -> Assignment:
        graph = self.graph
        for op in graph.ops[self._passed : index]:
            if op.kind is OpKind.BARRIER:  # what comes out of it is resharded anew
                for value in op.operands:
                    self.copies.pop(self.origin(value, index), None)
        self._passed, self._stops = index, {}
        op, rule, found = graph.ops[index], self.rules[index], self._splittings[index]
        for position, (value, dims) in enumerate(zip(op.operands, rule.operands, strict=False)):
            stops = [self._layout(value), self._read(index, position)]
            if position < len(found.waypoints):
                stops += [laid(dims, each) for each in found.waypoints[position]]
            if op.operands.count(value) == 1:
                self._stops[value] = [TensorSharding(each) for each in stops if each is not None]
        if index in self.workload.program.unreduced:
            return (*found.assignment, self._sums.unreduced.get(index, ()))
        return found.assignment

    def inside(self, rule: OpShardingRule, assignment: Assignment) -> list[Collective] | None:
        """A `shard_map`'s body names the mesh's own axes, where the assignment has their parts."""
        sizes = {axis: math.prod(cuts) for axis, cuts in self.mesh.cuts.items()} | dict(self.sizes)
        found = self.prices.inside(rule, Split(assignment[: len(rule.sizes)], sizes))
        op = self.graph.ops[self._passed]
        if op.primitive in ("reduce_max", "reduce_min") and rule.local and found:
            found = [replace(each, bytes=each.bytes // 2) for each in found]  # with no flag for NaN
        return found and [replace(each, axes=self.mesh.wholes(each.axes)) for each in found]

    def obtain(self, value: int, sharding: TensorSharding, index: int) -> int:
        buffer = origin = self.origin(value, index)
        at_hand, own = self.copies.get(origin, {}), self.buffers[origin].sharding
        is_second_copy = self._is_second_copy(value, index)
        if own == sharding:
            return origin
        if is_second_copy:
            return self._take(index, origin, self._hops(own, sharding), shares=False)
        if sharding in at_hand:
            return at_hand[sharding]
        if value not in self.network.of_value and not (own.partial or sharding.partial):
            return self._take(index, origin, [Hop(SLICE, (), sharding, ())])  # it is made again
        for stop in (*(() if sharding.partial else self._stops.get(value, ())), sharding):
            route = self._hops(self.buffers[buffer].sharding, stop)
            if is_rematerialized(route):
                self.rematerialized.append((index, value))
            buffer = origin if stop == own else self._take(index, buffer, route)
        return buffer

    def _is_second_copy(self, value: int, index: int) -> bool:
        """XLA reshards the two sides of a value's product with itself apart."""
        op, is_again = self.graph.ops[index], self._obtained == (value, index)
        self._obtained = value, index
        return is_again and op.primitive == "dot_general" and value in self.network.of_value

    def _take(self, index: int, source: int, route: Sequence[Hop], *, shares: bool = True) -> int:
        """Takes those of a route's steps that have not been taken for an earlier reader."""
        value = self.buffers[source].value
        at_hand = self.copies.setdefault(origin := self.origin(value, index), {})
        if not shares:
            self.copies[origin] = {}
            buffer = self._take(index, source, route)
            self.copies[origin] = at_hand
            return buffer
        for done in range(len(route), 0, -1):
            if route[done - 1].sharding in at_hand:
                source, route = at_hand[route[done - 1].sharding], route[done:]
                break
        if not route:
            return source
        pricing = self.workload.pricing(value, [index])
        if self.compiler.gathers_narrowed and (narrow := self._narrowed(value, index, route)):
            pricing = pricing._replace(sent_as=narrow)
        steps = [self._step(pricing.sent_as or self.graph.types[value], hop) for hop in route]
        fetches = self.workload.slack.early[value] and any(s.kind == ALL_GATHER for s in steps)
        return self.reshard(index, source, steps, pricing, hoistable=fetches)

    def _narrowed(self, value: int, index: int, route: Sequence[Hop]) -> Type | None:
        """The type to which a value is cast as soon as it is gathered, if that is narrower."""
        graph, op = self.graph, self.graph.ops[index]
        while op.kind is OpKind.PIN and len(uses := graph.uses[op.results[0]]) == 1:
            op = graph.ops[uses[0][0]]
        if op.primitive != "convert_element_type" or route[0].kind != ALL_GATHER:
            return None
        wide, narrow = graph.types[value], graph.types[op.results[0]]
        return wide.cast(narrow.dtype) if narrow.itemsize < wide.itemsize else None

    def _step(self, array: Type, hop: Hop) -> Step:
        """A collective over a sub-axis is priced as one of as many bytes over the whole axis."""
        kind, parts, after, carried = hop
        axes = self.mesh.wholes(parts)
        if kind in LOCAL:
            return Step(kind, axes, after, 0, 0.0)
        size = math.prod(-(-n // count) for n, count in zip(array.shape, carried, strict=True))
        by_all_reduce = kind == ALL_GATHER and array.size in array.shape
        shard = size // ways(parts, self.sizes)
        by_all_reduce = by_all_reduce and shard % self.prices.model.vector_tile() != 0
        nbytes = self.prices.nbytes(ALL_REDUCE if by_all_reduce else kind, size, array.dtype)
        return Step(kind, axes, after, nbytes, 0.0, by_all_reduce)
