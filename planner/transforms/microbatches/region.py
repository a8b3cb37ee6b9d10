"""Chooses the operations that go into the loop over parts.

An operation that mixes examples, as a batch norm or a contrastive loss does, needs all parts of its
operands, and so does whatever reads a sum over them. Those stay outside, and end the loop.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from planner.graph.ir import Graph, Op, OpKind, Phase
from planner.graph.numbering import is_repeatable
from planner.rules.factors import OpShardingRule, Work
from planner.transforms.microbatches.forms import (
    BILINEAR,
    TERM,
    Form,
    acts,
    assign,
    forms_of,
    units_of,
)
from planner.transforms.microbatches.marks import Mark, Marks


@dataclass(frozen=True, eq=False)
class PartsLoop:
    """Of one scope. A *unit* is one of its operations, or a region with all that belongs to it."""

    scope: int
    before: list[int]
    inside: list[int]
    after: list[int]
    """These three have all the scope's operations, and those of its regions, in their new order."""
    forms: dict[int, Form]
    """By each value that is made inside."""
    wants: dict[int, tuple[Form, ...]]
    """By each operation inside: the forms of its operands."""
    made_bytes: int
    """Of all the parts that are made inside."""
    saved_bytes: int
    """Those, less what it costs that some of them leave."""
    summed: int
    """The elements of the sums that leave."""


def find_loop(
    graph: Graph, rules: Sequence[OpShardingRule], marks: Marks, scope: int
) -> PartsLoop | None:
    """The one that holds most. `None` if no operation can run in parts."""
    return _Units(graph, rules, marks, scope).loop()


class _Units:
    def __init__(
        self, graph: Graph, rules: Sequence[OpShardingRule], marks: Marks, scope: int
    ) -> None:
        self.graph, self.rules, self.marks, self.scope = graph, rules, marks, scope
        self.forms: dict[int, Form] = {}
        self.wants: dict[int, tuple[Form, ...]] = {}
        self.ops: dict[int, list[int]] = {}
        """By unit, which is known by its own or its region's index, in program order."""
        self.unit_of: dict[int, int] = {}
        for unit, index in units_of(graph, scope):
            self.unit_of[index] = unit
            self.ops.setdefault(unit, []).append(index)
        self.ops = dict(sorted(self.ops.items()))  # operations may stand between a region's sinks
        self.members = {unit for unit, ops in self.ops.items() if self._can_run(ops)}
        self.needs = {unit: dict(self._needs(unit)) for unit in self.ops}
        """By unit, and by each unit that it reads: whether one loop could hold them both."""
        effects = [unit for unit, ops in self.ops.items() if any(acts(graph, n) for n in ops)]
        for earlier, later in itertools.pairwise(effects):
            self.needs[later].setdefault(earlier, False)

    def loop(self) -> PartsLoop | None:
        inside = self._largest_stage()
        if not inside:
            return None
        after: set[int] = set()
        for unit, needs in self.needs.items():
            if unit in inside or not any(each in inside or each in after for each in needs):
                continue
            joins = after.isdisjoint(needs) and (
                all(needs[each] for each in needs if each in inside)
                if unit in self.members
                else self._goes_on(unit, inside)
            )
            (inside if joins else after).add(unit)
        self._pull_in(inside)
        first, needed = min(inside), set(inside)
        for unit in reversed(self.ops):
            needed.update(self.needs[unit] if unit in needed else ())
        before = [u for u in self.ops if u not in inside and (u in needed or u < first)]
        rest = sorted(self.ops.keys() - inside - set(before))
        parts = [[n for u in each for n in self.ops[u]] for each in (before, sorted(inside), rest)]
        sizes = self._sizes(inside)
        return PartsLoop(self.scope, parts[0], parts[1], parts[2], self.forms, self.wants, *sizes)

    def _can_run(self, ops: Sequence[int]) -> bool:
        """Whether a unit can run on parts. If so, it notes the forms of its values."""
        if not any(index in self.marks.ops for index in ops):
            return False
        found = forms_of(self.graph, self.marks, ops)
        if not found.blockers:
            self.forms |= found.values
            self.wants |= found.wants
        return not found.blockers

    def _needs(self, unit: int) -> Iterator[tuple[int, bool]]:
        graph, found = self.graph, defaultdict[int, bool](lambda: True)
        for index in self.ops[unit]:
            op = graph.ops[index]
            for n, value in enumerate(op.operands if op.kind is not OpKind.BARRIER else ()):
                if (maker := self.unit_of.get(graph.producers[value], unit)) != unit:
                    has = self.forms.get(value)
                    wanted = self.wants[index][n] if unit in self.members else None
                    is_member = {maker, unit} <= self.members
                    found[maker] &= is_member and has in (None, wanted)
        yield from found.items()

    def _largest_stage(self) -> set[int]:
        """Members run as late as they can, so that a count of tokens comes before all the rest."""
        depth = dict.fromkeys(self.ops, 0)
        for unit in reversed(self.ops):
            for maker, together in self.needs[unit].items():
                apart = maker in self.members and not together
                depth[maker] = max(depth[maker], depth[unit] + apart)
        stages = defaultdict[int, set[int]](set)
        for unit in sorted(self.members):
            stages[depth[unit]].add(unit)
        return max(stages.values(), key=self._made, default=set())

    def _made(self, units: set[int]) -> int:
        graph = self.graph
        values = (v for unit in units for n in self.ops[unit] for v in graph.ops[n].results)
        return sum(graph.types[v].nbytes for v in values if isinstance(self.forms.get(v), Mark))

    def _sizes(self, inside: set[int]) -> tuple[int, int, int]:
        graph, made = self.graph, self._made(inside)
        values = (v for unit in inside for n in self.ops[unit] for v in graph.ops[n].results)
        leaving = [
            v for v in values if any(self.unit_of[n] not in inside for n, _ in graph.uses[v])
        ]
        parts = sum(graph.types[v].nbytes for v in leaving if isinstance(self.forms.get(v), Mark))
        summed = sum(graph.types[v].size for v in leaving if self.forms.get(v) is TERM)
        return made, made - 4 * parts, summed  # a stack is copied, and much inside is fused

    def _goes_on(self, unit: int, inside: set[int]) -> bool:
        """Whether it should work on terms, as the addition of two gradients of one weight does."""
        graph, op = self.graph, self.graph.ops[unit]
        if len(self.ops[unit]) > 1 or op.edge >= 0 or op.phase is Phase.PLAIN or not op.results:
            return False
        made = [v for v in op.operands if v not in graph.constants]
        sizes = Counter(graph.types[value].size for value in (*made, *op.results))
        is_fed = all(
            self.unit_of.get(graph.producers[value]) in inside
            and self.forms.get(value) is TERM
            and len(graph.uses[value]) == 1
            for value in made
        )
        narrows = graph.types[op.results[0]].itemsize < graph.types[made[0]].itemsize
        if not is_fed or len(sizes) > 1 or narrows or op.primitive in (*BILINEAR, "div"):
            return False
        return assign(graph, self.marks, unit, self.forms, self.wants, set())

    def _pull_in(self, inside: set[int]) -> None:
        """Adds the casts and masks that only the loop reads, as if the user had written it."""
        graph = self.graph
        for unit in reversed(self.ops):
            op = graph.ops[unit]
            if unit in inside or len(self.ops[unit]) > 1:
                continue
            if op.kind is OpKind.BARRIER:
                if any(self.unit_of.get(graph.producers[v]) in inside for v in op.operands):
                    inside.add(unit)
                continue
            users = [user for value in op.results for user, _ in graph.uses[value]]
            is_light = self.rules[unit].work in (Work.VIEW, Work.CHEAP, Work.FUSED)
            if unit in self.members or op.phase is Phase.PLAIN or not is_repeatable(graph, op):
                continue
            if is_light and users and all(self._reads_whole(u, op, inside) for u in users):
                inside.add(unit)
                self.wants[unit] = (None,) * len(op.operands)
                self.forms.update(dict.fromkeys(op.results))

    def _reads_whole(self, user: int, maker: Op, inside: set[int]) -> bool:
        if self.unit_of[user] not in inside:
            return False
        pairs = zip(self.graph.ops[user].operands, self.wants[user], strict=True)
        return not any(isinstance(form, Mark) for value, form in pairs if value in maker.results)
