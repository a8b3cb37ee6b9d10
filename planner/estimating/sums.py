"""What a compiler makes of the all-reduces that the partitioner puts after each partial sum.

It may add two sums before it reduces them, reduce an accumulated sum once after its loop, and make
a reduce-scatter of an all-reduce whose result is only sliced.
"""

from collections.abc import Callable, MutableMapping
from typing import NamedTuple

from planner.analysis.program import Program
from planner.estimating.network import Network
from planner.estimating.projection import Layout, Splitting, along
from planner.graph.ir import EdgeKind, OpKind
from planner.sharding.specs import Axes, TensorSharding, factor_views

_SUM = "reduce_sum"
_ADDITIONS = ("add", "add_any")
_SEEN_THROUGH = ("convert_element_type", "reshape", "transpose")
"""What may stand between a sum and the carry that it is added to."""


_SLICED_THROUGH = ("convert_element_type", "transpose")


class _Waiting(NamedTuple):
    """A partial sum whose all-reduce could be put off."""

    sharding: TensorSharding
    ops: tuple[int, ...]
    """Those that would have to take it unreduced, to get as far as this value."""
    is_bare: bool = True
    """Whether nothing but additions has come between."""
    is_reduction: bool = False
    """Whether it is a `reduce_sum`'s, which a further one is merged with."""


class Sums:
    """Changes the `splittings` of the operations, and the network's layouts, where they gain."""

    def __init__(
        self, program: Program, network: Network, splittings: MutableMapping[int, Splitting]
    ) -> None:
        self.program, self.graph, self.network = program, program.graph, network
        self.splittings = splittings
        self.unreduced: dict[int, Axes] = {}
        """By operation: the axes over which it takes and gives partial sums."""

    def merge(self) -> None:
        graph, waiting = self.graph, dict[int, _Waiting]()
        for index, op in enumerate(graph.ops):
            terms = [waiting.get(value) for value in op.operands]
            if index not in self.program.unreduced:
                for position, value in enumerate(op.results if index in self.splittings else ()):
                    if self.program.may_be_partial(value):
                        sharding = self._sharding(index, len(op.operands) + position)
                        if sharding.partial:
                            waiting[value] = _Waiting(sharding, (), True, op.primitive == _SUM)
            elif op.primitive in _ADDITIONS:
                if (found := self._added(index, terms)) is not None:
                    waiting[op.results[0]] = found
            elif op.edge < 0 and terms and (term := terms[0]) is not None:
                passed = term._replace(ops=(*term.ops, index))
                if op.kind is OpKind.MOVE:
                    waiting[op.results[0]] = passed
                elif op.primitive == _SUM and term.is_reduction and self._fits(index, 0, term):
                    self._put_off(passed.ops, term.sharding, relay=False)
                    if not (sharding := self._sharding(index, 1)).partial:
                        sharding = sharding._replace(partial=term.sharding.partial)
                        waiting[op.results[0]] = passed._replace(sharding=sharding, ops=())
                elif op.primitive in _SEEN_THROUGH and self._fits(index, 0, term):
                    sharding = term.sharding._replace(dims=self._sharding(index, 1).dims)
                    waiting[op.results[0]] = passed._replace(sharding=sharding, is_bare=False)

    def _added(self, index: int, terms: list[_Waiting | None]) -> _Waiting | None:
        """The sum that an addition leaves waiting, if it takes its terms unreduced."""
        graph, (left, right) = self.graph, terms
        if left and right:
            if not (left.is_bare and right.is_bare and left.sharding == right.sharding):
                return None
            self._put_off((*left.ops, *right.ops, index), left.sharding, relay=True)
            return _Waiting(left.sharding, ())
        if (term := left or right) is None or not self._fits(index, terms.index(term), term):
            return None
        op = graph.ops[index]
        carry = graph.maker(op.operands[terms.index(None)])
        if carry is None or graph.edge_kind(carry) is not EdgeKind.CARRIED or graph.is_outer(carry):
            return None
        ends = graph.edge_ops[carry.edge]
        is_linear = self.program.unreduced.issuperset(ends)
        if is_linear and graph.sunk(carry.edge) == op.results[0] and self._fits(ends[0], 0, term):
            self._put_off((*term.ops, index, *ends), term.sharding, relay=False)
        return None

    def _fits(self, index: int, position: int, term: _Waiting) -> bool:
        return self._sharding(index, position).dims == term.sharding.dims

    def _put_off(self, ops: tuple[int, ...], sharding: TensorSharding, *, relay: bool) -> None:
        """With `relay`, the operations also take the sum's layout in place of their own."""
        for index in ops:
            self.unreduced[index] = sharding.partial
            if relay:
                self._lay(index, sharding.dims)

    def scatter(self, scatters: Callable[[Axes], bool]) -> None:
        """Gives each reduced sum the layout of its one reader, if that only slices it further."""
        graph = self.graph
        for index, op in enumerate(graph.ops):
            if op.kind is not OpKind.MOVE or index in self.unreduced:
                continue
            maker = graph.producers[op.operands[0]]
            position = (graph.ops[maker].operands + graph.ops[maker].results).index(op.operands[0])
            summed = {*self._sharding(maker, position).partial, *self.unreduced.get(maker, ())}
            if not summed:
                continue
            chain, wanted = self._until_resharded(index)
            pairs = zip(self._sharding(chain[-1], 1).dims, wanted, strict=True)
            changed = [(own, other) for own, other in pairs if own != other]
            if len(changed) != 1 or changed[0][1][: len(changed[0][0])] != changed[0][0]:
                continue
            added = changed[0][1][len(changed[0][0]) :]
            for each in chain[::-1] if summed.issuperset(added) and scatters(added) else ():
                self._lay(each, wanted)
                if (tensor := self.network.of_value.get(graph.ops[each].results[0])) is not None:
                    self.network.layouts[tensor] = wanted
                wanted = self._sharding(each, 0).dims

    def _until_resharded(self, index: int) -> tuple[list[int], Layout]:
        """A move and the operations that only hand its result on, and the layout needed next."""
        graph, chain = self.graph, [index]
        while True:
            layout, uses = (
                self._sharding(chain[-1], 1).dims,
                graph.uses[graph.ops[chain[-1]].results[0]],
            )
            if len(uses) != 1:
                return chain, layout
            op, wanted = graph.ops[uses[0][0]], self._sharding(*uses[0]).dims
            hands_on = op.kind in (OpKind.PIN, OpKind.MOVE) or op.primitive in _SLICED_THROUGH
            if wanted != layout or not hands_on:
                return chain, wanted if len(wanted) == len(layout) else layout
            chain.append(uses[0][0])

    def _lay(self, index: int, layout: Layout) -> None:
        rule = self.program.rules[index]
        self.splittings[index] = Splitting(along(rule, rule.results[0], layout))

    def _sharding(self, index: int, array: int) -> TensorSharding:
        """Of one of an operation's operands and results, numbered in that order."""
        rule = self.program.rules[index]
        ins, outs = factor_views(rule, range(len(rule.sizes)), False)
        if array >= len(ins + outs):
            return TensorSharding(())
        return (ins + outs)[array].sharding(self.splittings[index].assignment, self.network.sizes)
