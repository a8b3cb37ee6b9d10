"""Chooses the operations that go into the loop over parts.

An operation that mixes examples, as a batch norm or a contrastive loss does, needs all parts of its
operands, and so does whatever reads a sum over them. Those stay outside, and end the loop.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import jax.numpy as jnp

from planner.graph.ir import EdgeKind, Graph, Op, OpKind, Phase
from planner.graph.numbering import is_repeatable
from planner.rules.factors import OpShardingRule, Work
from planner.transforms.microbatches.marks import Mark, Marks


class Term(Enum):
    TERM = auto()
    """One part's term of a sum over all parts."""


TERM = Term.TERM
Form = Mark | Term | None
"""How the loop holds a value: a part of it, a term of it, or all of it."""

_LINEAR = """
    add add_any broadcast_in_dim concatenate copy name neg pad reduce_sum reshape rev slice split
    squeeze stack stop_gradient sub transpose unstack
"""
_BILINEAR = ("conv_general_dilated", "dot_general", "mul")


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


def linear_in(graph: Graph, op: Op, is_term: Sequence[bool]) -> tuple[int, ...]:
    """The operands that must be terms for the results to be. Empty if these cannot be terms."""
    name, every = op.primitive, tuple(range(len(op.operands)))
    found: tuple[int, ...] = ()
    if op.kind is OpKind.PIN or name in _LINEAR.split():
        found = every
    elif name == "reduce_precision":  # each term would be rounded on its own, as to bfloat16
        found = every * (
            op.eqn.params["exponent_bits"] >= 8 and op.eqn.params["mantissa_bits"] >= 7
        )
    elif name == "convert_element_type":
        kinds = [graph.types[value].dtype for value in op.operands + op.results]
        is_wide = kinds[1] == jnp.bfloat16 or kinds[1].itemsize >= max(4, kinds[0].itemsize)
        found = every * (is_wide and all(jnp.issubdtype(each, jnp.floating) for each in kinds))
    elif name in _BILINEAR:
        found = (is_term.index(True),)
    elif name == "select_n":
        found = every[1:]
    elif name == "dynamic_slice" or name == "div":
        found = (0,) * jnp.issubdtype(graph.types[op.results[0]].dtype, jnp.inexact)
    elif name in ("dynamic_update_slice", "scatter-add"):
        found = (0, 1 + (name == "scatter-add"))
    return found if all(n in found for n in every if is_term[n]) else ()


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
        for unit, index in _units(graph, scope):
            self.unit_of[index] = unit
            self.ops.setdefault(unit, []).append(index)
        self.ops = dict(sorted(self.ops.items()))  # operations may stand between a region's sinks
        self.members = {unit for unit, ops in self.ops.items() if self._can_run(ops)}
        self.needs = {unit: dict(self._needs(unit)) for unit in self.ops}
        """By unit, and by each unit that it reads: whether one loop could hold them both."""
        effects = [unit for unit, ops in self.ops.items() if any(map(self._acts, ops))]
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

    def _acts(self, index: int) -> bool:
        op = self.graph.ops[index]
        is_plain = op.kind is not OpKind.PRIMITIVE or is_repeatable(self.graph, op)
        return not is_plain and (op.primitive != "device_put" or bool(op.eqn.effects))

    def _can_run(self, ops: Sequence[int]) -> bool:
        """Whether a unit can run on parts. If so, it notes the forms of its values."""
        if not any(index in self.marks.ops for index in ops) or any(map(self._acts, ops)):
            return False
        terms: set[int] = set()
        """The edges that carry terms."""
        while True:
            count, forms, wants = len(terms), dict[int, Form](), dict[int, tuple[Form, ...]]()
            is_sound = all(self._assign(index, forms, wants, terms) for index in ops)
            if len(terms) == count:
                break
        if is_sound:
            self.forms |= forms
            self.wants |= wants
        return is_sound

    def _assign(
        self,
        index: int,
        forms: dict[int, Form],
        wants: dict[int, tuple[Form, ...]],
        terms: set[int],
    ) -> bool:
        """A whole value can be had in any form. Any other is of use only as it is."""
        op, marks = self.graph.ops[index], self.marks.ops.get(index)
        given = [forms.get(value) for value in op.operands]
        wanted: list[Form] = [None] * len(given)
        made: Sequence[Form] = [None] * len(op.results)
        if op.kind is OpKind.BARRIER:
            wanted = given
        elif marks:
            wanted, made = list(marks.operands), [each or TERM for each in marks.results]
            if op.primitive == "scatter-add" and TERM in made:
                wanted[0] = TERM
        elif op.edge >= 0:
            kind, inner, _ = self.graph.edges[op.edge]
            if kind is EdgeKind.CONTROL and inner.shape:
                return False  # a loop under `vmap`, whose predicate lines up with all its carries
            if TERM in given and kind is not EdgeKind.CONTROL:
                terms.add(op.edge)
            if op.edge in terms:
                wanted, made = [TERM] * len(wanted), [TERM] * len(made)
        elif TERM in given:
            for position in linear_in(self.graph, op, [each is TERM for each in given]):
                wanted[position], made = TERM, [TERM] * len(made)
        wants[index] = tuple(wanted)
        forms.update(zip(op.results, made, strict=True))
        return all(has in (None, wants) for has, wants in zip(given, wanted, strict=True))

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
        if not is_fed or len(sizes) > 1 or narrows or op.primitive in (*_BILINEAR, "div"):
            return False
        return self._assign(unit, self.forms, self.wants, set())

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


def _units(graph: Graph, scope: int) -> Iterator[tuple[int, int]]:
    """Each operation of a scope and of its regions, after the number of its unit."""
    regions = [op.detail for op in graph.ops if op.kind is OpKind.REGION and op.scope == scope]
    root = {inner: scopes[0] for scopes in regions for inner in scopes}
    edges = {edge: scopes[0] for scopes in regions for edge in graph.scopes[scopes[0]].edges}
    for number, each in enumerate(graph.scopes):
        if each.parent in root:
            root[number] = root[each.parent]
    starts = {op.detail[0]: n for n, op in enumerate(graph.ops) if op.kind is OpKind.REGION}
    for index, op in enumerate(graph.ops):
        if op.scope in root:
            yield starts[root[op.scope]], index
        elif op.scope == scope:
            yield starts[edges[op.edge]] if op.edge in edges else index, index
