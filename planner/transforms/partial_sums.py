"""Gives each operation its rule, and marks the places where partial sums are reduced.

An operation whose reduction factor is split leaves a partial sum on each device. A `MOVE` follows
it at once, where the sum is reduced, so that the full-size array need not wait for its consumer.
The exception is a chain of linear operations that leads to another partial sum or round a loop. In
`a @ b + c @ d`, adding first needs one all-reduce, not two. Such operations are `unreduced`: they
may run on partial sums, and the move that must reduce them follows the last.
"""

from collections.abc import Sequence

from planner import tuning
from planner.analysis.program import Program
from planner.graph.edit import Editor
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.scalars import SCALINGS, known_scalar, scales_terms
from planner.rules.accumulate import accumulate_p
from planner.rules.dtypes import has_room
from planner.rules.factors import OpShardingRule
from planner.rules.registry import RuleBook

_MERGES = ("add", "add_any", "sub")


def build_program(
    graph: Graph, *, through_loops: bool, narrow: bool = False, factors: Sequence[int] = ()
) -> Program:
    """Adds rules and moves. Partial sums outlast a loop's trips only if `through_loops`.

    Which operations are worth leaving unreduced depends on the values of constants, which may
    change between saving and loading. So a saved plan's choice, which its `factors` show, stands.
    """
    book = RuleBook(narrowed=narrow)
    rules = tuple(book.rule(graph, op) for op in graph.ops)
    chains = _Chains(Program(graph, rules), through_loops)
    counts = zip(factors, rules, strict=False)
    saved = {index for index, (count, rule) in enumerate(counts) if count > len(rule.sizes)}
    unreduced = saved if len(factors) == len(rules) and chains.allows(saved) else chains.unreduced()

    editor = Editor(graph)
    kept: dict[int, OpShardingRule] = {}
    now_unreduced: set[int] = set()
    waiting: list[Op] = []
    """Moves, which follow a whole run of sources."""
    handed_on: list[int] = []
    """The results of the moves that may hand a partial sum on."""
    for index, op in editor:
        if waiting and not (op.kind is OpKind.SOURCE and op.scope == waiting[0].scope):
            editor.ops += waiting
            waiting.clear()
        kept[at := editor.add(op)] = rules[index]
        if index in unreduced:
            now_unreduced.add(at)
        for value in op.results:
            goes_on = chains.goes_on(value, unreduced)
            if graph.uses[value] and (chains.is_sum(value) or (index in unreduced and not goes_on)):
                editor.rename(value, reduced := editor.value(graph.types[value]))
                waiting.append(Op(OpKind.MOVE, (value,), (reduced,), *op[3:7]))
                handed_on += [reduced] if goes_on else []
    editor.ops += waiting
    moved = editor.finish()
    now_unreduced.update(moved.producers[value] for value in handed_on)
    found = (kept.get(index) or book.rule(moved, op) for index, op in enumerate(moved.ops))
    return Program(moved, tuple(found), frozenset(now_unreduced))


class _Chains:
    """Finds the operations that can run on partial sums, and gain by it.

    It starts from all linear operations, and strikes out those whose operands cannot be partial
    sums or that save no reduction, until nothing changes.
    """

    def __init__(self, program: Program, through_loops: bool) -> None:
        graph, rules = program.graph, program.rules
        self.graph, self.rules, self.is_sum = graph, rules, program.may_be_partial
        # A unit is one linear operation, or all the ends of one edge.
        self.units = [
            [index]
            for index, op in enumerate(graph.ops)
            if op.kind is OpKind.PRIMITIVE and rules[index].linear
            if op.primitive not in SCALINGS or scales_terms(graph, op, *rules[index].linear)
        ]
        if through_loops:
            edge_kinds = (EdgeKind.CARRIED, EdgeKind.STACKED)
            self.units += [
                ends
                for edge, ends in zip(graph.edges, graph.edge_ops, strict=True)
                if ends and edge.kind in edge_kinds and not edge.type.host
            ]
        self.units.sort()
        self.alive = {index for unit in self.units for index in unit}

    def allows(self, unreduced: set[int]) -> bool:
        """Whether each of these operations can take partial sums, whatever the constants are."""
        graph = self.graph
        scaled = {
            index
            for index in unreduced
            if (op := graph.ops[index]).primitive in SCALINGS
            for position in self.rules[index].linear
            if known_scalar(graph, op.operands[1 - position]) is not None
        }
        return unreduced <= self.alive | scaled and all(
            has_room(graph.types[value].dtype)
            for index in unreduced
            for value in self.terms([index])
        )

    def unreduced(self) -> set[int]:
        while True:
            before = len(self.units)
            for order, keep in ((self.units, self.fed), (self.units[::-1], self.pays)):
                for unit in order:
                    if unit[0] in self.alive and not keep(unit):
                        self.alive.difference_update(unit)
            self.units = [unit for unit in self.units if unit[0] in self.alive]
            if len(self.units) == before:
                return self.alive

    def terms(self, unit: list[int]) -> list[int]:
        """The values that would have to be partial sums. A carry may start from anything."""
        graph = self.graph
        return [
            op.operands[position]
            for index in unit
            if not graph.is_outer(op := graph.ops[index])
            for position in self.rules[index].linear
            if not self.is_zero(op.operands[position])
        ]

    def is_zero(self, value: int) -> bool:
        return value in self.graph.constants and bool(known_scalar(self.graph, value) == 0)

    def fed(self, unit: list[int]) -> bool:
        """Whether every term may be a partial sum that nothing else needs."""
        graph, terms = self.graph, self.terms(unit)
        shape = graph.types[terms[0]].shape if terms else None
        result = graph.ops[unit[0]].results
        is_slotted = graph.ops[unit[0]].primitive == accumulate_p.name
        if len(terms) > 1 and graph.types[result[0]].shape != shape:
            return False
        return bool(terms) and all(
            len(graph.uses[value]) == 1
            and (is_slotted or graph.types[value].shape == shape)
            and has_room(graph.types[value].dtype)
            and (self.is_sum(value) or graph.producers[value] in self.alive)
            for value in terms
        )

    def goes_on(self, value: int, unreduced: set[int]) -> bool:
        """Whether a value's only use is as a term of one of the `unreduced` operations."""
        uses = self.graph.uses[value]
        user, position = uses[0] if len(uses) == 1 else (-1, -1)
        return user in unreduced and position in self.rules[user].linear

    def pays(self, unit: list[int]) -> bool:
        """Whether it saves a reduction, or leads to something that does."""
        graph, alive, first = self.graph, self.alive, self.graph.ops[unit[0]]
        if first.kind is OpKind.PRIMITIVE:
            merges = first.primitive in _MERGES and len(self.terms(unit)) > 1
            sums = bool(self.rules[unit[0]].reduction_factors)
            return merges or sums or self.goes_on(first.results[0], alive)
        sources = [op for index in unit if (op := graph.ops[index]).kind is OpKind.SOURCE]
        if graph.edges[first.edge].kind is EdgeKind.STACKED:
            (stack,), repeats = sources[0].results, graph.scopes[first.scope].trips > 1
            small = graph.types[first.operands[0]].nbytes <= tuning.STACKED_SUM_BYTES
            return self.goes_on(stack, alive) or (small and repeats and bool(graph.uses[stack]))
        inner = [op for op in sources if not graph.is_outer(op)]
        alone = len(inner) == 1 and not self.batched(inner[0])
        return alone and self.goes_on(inner[0].results[0], alive)

    def batched(self, op: Op) -> bool:
        """Whether a loop has a predicate for each element, and so selects between its carries."""
        edges = (self.graph.edges[edge] for edge in self.graph.scopes[op.scope].edges)
        return any(edge.kind is EdgeKind.CONTROL and edge.type.shape for edge in edges)
