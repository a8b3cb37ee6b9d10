"""Prices a search space over one set of candidates, as a `Problem` for the solver."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from planner import tuning
from planner.formulation.guides import Guide
from planner.formulation.nodes import End
from planner.formulation.space import Charge, NodeWork, SearchSpace, SharedReshard, UseGroup
from planner.formulation.tables import Choices, Tables
from planner.graph.ir import Type
from planner.rules.factors import Assignment
from planner.sharding.caching import cached_method
from planner.sharding.routes import Column
from planner.sharding.specs import Axes, TensorSharding
from planner.solver.problem import Costs, Edge, Problem, Usage


class Mode(IntEnum):
    """Where a group of uses gets its copy of a value from.

    A weight that is gathered for the forward pass can be `KEPT` for the backward pass, which costs
    memory, or be `FRESH` again, which costs time. Gathering it again is FSDP.
    """

    ALIAS = 0
    """It is the value itself: free, and in the producer's sharding."""
    FRESH = 1
    """It pays for the route from the producer, and holds memory while the group lasts."""
    KEPT = 2
    """It is the previous group's copy: free, but it holds memory in between too."""


class Copy(NamedTuple):
    sharding: TensorSharding
    mode: Mode


@dataclass(frozen=True, eq=False)
class Decision:
    """A choice for every node, in terms that outlive one set of candidates."""

    assignments: list[Assignment]
    copies: list[Copy]
    """For the nodes that follow those."""

    def copy(self, group: UseGroup) -> Copy:
        return self.copies[group.node - len(self.assignments)]

    def renamed(self, axes: Mapping[str, Axes]) -> "Decision":
        """The same choices on a mesh that has one or more `axes` for each of this one's."""

        @functools.cache
        def each(groups: tuple[Axes, ...]) -> tuple[Axes, ...]:
            return tuple(sum((axes[axis] for axis in group), ()) for group in groups)

        copies = [
            Copy(TensorSharding(each(sharding.dims), *each((sharding.partial,))), mode)
            for sharding, mode in self.copies
        ]
        return Decision([each(assignment) for assignment in self.assignments], copies)


class _Copies(NamedTuple):
    """A copy node's candidates: every sharding of `column` in each of `modes`, mode by mode."""

    column: Column
    modes: tuple[Mode, ...]

    def get(self, choice: int) -> Copy:
        mode, position = divmod(choice, len(self.column.shardings))
        return Copy(self.column.shardings[position], self.modes[mode])

    def find(self, copy: Copy) -> int:
        shardings = self.column.shardings
        return self.modes.index(copy.mode) * len(shardings) + shardings.index(copy.sharding)


@dataclass(frozen=True, eq=False)
class Round:
    """A `Problem`, and what its choices mean. It has no limit yet."""

    problem: Problem
    choices: list[Choices]
    copies: list[_Copies]

    def decode(self, picks: Sequence[int]) -> Decision:
        count = len(self.choices)
        return Decision(
            [each.assignments[n] for each, n in zip(self.choices, picks[:count], strict=True)],
            [each.get(n) for each, n in zip(self.copies, picks[count:], strict=True)],
        )

    def encode(self, decision: Decision) -> list[int]:
        pairs = zip(self.choices, decision.assignments, strict=True)
        picks = [choices.index[assignment] for choices, assignment in pairs]
        return picks + [a.find(b) for a, b in zip(self.copies, decision.copies, strict=True)]


def formulate(
    space: SearchSpace,
    tables: Tables,
    bundles: tuple[Axes, ...],
    base: Decision | None,
    guide: Guide | None = None,
) -> Round:
    """The problem of placing `bundles` of mesh axes, with the other axes as `base` has them.

    Its nodes are those of the operations, and then one for the copy of each `UseGroup`. A node's
    cost is its operations' time, an edge's cost is a reshard, and each live range is a `Usage`. The
    objective is a sum, and so only approximates the simulator's `Timeline`.
    """
    tables.forget()
    domains = space.nodes.domains
    starts = base.assignments if base else [None] * len(domains)
    choices = [tables.choices(d, bundles, a, guide) for d, a in zip(domains, starts, strict=True)]
    return _Formulation(space, tables, choices, base).round()


class _Formulation:
    def __init__(
        self, space: SearchSpace, tables: Tables, choices: list[Choices], base: Decision | None
    ) -> None:
        self.space, self.tables, self.choices, self.base = space, tables, choices, base
        self.copies: list[_Copies] = []
        self.unary: dict[int, list[Costs]] = defaultdict(list)
        self.edges: list[Edge] = []
        self.usages: list[Usage] = []
        self.known: dict[Hashable, Costs] = {}

    def once(self, key: Hashable, make: Callable[[], Costs]) -> Costs:
        """For what is made from arrays, which no cache can hash: `key` has their identities."""
        found = self.known.get(key)
        if found is None:
            found = self.known[key] = make()
        return found

    def column(self, end: End) -> Column:
        return self.tables.column(self.choices[end.node], end.view)

    def round(self) -> Round:
        space, tables = self.space, self.tables
        for kind, source, target, charge in space.links:
            table = tables.transfer(kind, self.column(source), self.column(target), charge)
            self.edge(source.node, target.node, table)
        for share in space.shares:
            self.share(share)
        for kind, where, start, end, size in space.live_ranges:
            sizes = tables.held_bytes(kind, self.column(where), size)
            self.usages.append(Usage(where.node, start, end, sizes))
        for kind, where, price in space.rents:
            nbytes = self.column(where).nbytes(kind)
            self.unary[where.node].append(np.asarray(price * nbytes, np.float64))

        graph = space.workload.graph
        everything = sum(kind.nbytes for kind in graph.types) / math.prod(tables.sizes.values())
        floor = 1 / tables.router.prices.model.topology.profile.memory_bandwidth
        byte = tuning.TIE_BREAK * (space.least_seconds / max(everything, 1) or floor)
        pairs = zip(self.choices, space.work, strict=True)
        own = [self.work_cost(choices, work, byte) for choices, work in pairs]
        zeros = functools.cache(np.zeros)
        own += [zeros(len(modes) * len(column.shardings)) for column, modes in self.copies]
        costs = tuple(self.summed(node, each) for node, each in enumerate(own))
        problem = Problem(costs, tuple(self.edges), tuple(self.usages))
        return Round(problem, self.choices, self.copies)

    @cached_method
    def work_cost(self, choices: Choices, work: NodeWork, byte: float) -> Costs:
        """The time of a node's operations. Each `byte` of their results costs, to break ties."""
        total = np.zeros(len(choices.assignments))
        for (task, member, weight), count in work:
            each = self.tables.task(choices, task, member)
            total += count * (weight * each.seconds)
            total += count * byte * each.result_bytes
        return total

    def summed(self, node: int, own: Costs) -> Costs:
        parts = self.unary.get(node)
        if not parts:
            return own
        return self.once(("sum", id(own), *map(id, parts)), lambda: sum(parts, own))

    def edge(self, first: int, second: int, table: Costs) -> None:
        """Adds an edge, or a node's cost if only one node has a say in it."""
        if first == second:
            self.unary[first].append(self.once(("same", id(table)), lambda: table.diagonal()))
        elif table.shape[1] == 1:
            self.unary[first].append(self.once(("first", id(table)), lambda: table[:, 0]))
        elif table.shape[0] == 1:
            self.unary[second].append(self.once(("second", id(table)), lambda: table[0]))
        else:
            self.edges.append(Edge(first, second, table))

    def share(self, share: SharedReshard) -> None:
        kind, source, counted = share.type, self.column(share.source), share.counted
        previous: UseGroup | None = None
        for group in share.groups:
            node, charge, sent_as = group.node, group.charge, group.charge.pricing.sent_as or kind
            targets = tuple(self.column(target) for target in group.targets)
            modes = tuple(Mode)[: 3 if group.may_keep else 2] if counted else (Mode.FRESH,)
            had = self.base.copy(group).sharding if self.base else None
            copies = _Copies(self.candidates(source, targets, had), modes)
            self.edge(share.source.node, node, self.inward(kind, source, copies, charge))
            if previous and Mode.KEPT in modes:
                self.edge(previous.node, node, self.keeping(self.copies[-1], copies))
                if previous.end < group.start:
                    sizes = self.held(sent_as, copies, Mode.KEPT)
                    self.usages.append(Usage(node, previous.end, group.start, sizes))
            alone = len(targets) == 1
            for target, column in zip(group.targets, targets, strict=True):
                table = self.outward(kind, copies, column, charge.onward, alone, counted)
                self.edge(node, target.node, table)
            if counted:
                sizes = self.held(sent_as, copies, Mode.FRESH)
                self.usages.append(Usage(node, group.start, group.end, sizes))
            self.copies.append(copies)
            previous = group

    @cached_method
    def candidates(self, source: Column, targets: tuple[Column, ...], had: Any) -> Column:
        """The shardings that a copy may have, among them any that it `had` in the last round."""
        shardings = [sharding for column in targets for sharding in column.shardings]
        if len(targets) > 1:
            shardings += [*source.shardings, TensorSharding.replicated(len(shardings[0].dims))]
        return self.tables.column_of(*dict.fromkeys(shardings + [had] * (had is not None)))

    @cached_method
    def equal(self, first: Column, second: Column) -> Costs:
        """Zero where two shardings are the same, and forbidden elsewhere."""
        numbers: dict[TensorSharding, int] = {}
        a, b = (
            np.array([numbers.setdefault(each, len(numbers)) for each in column.shardings])
            for column in (first, second)
        )
        return np.where(a[:, None] == b, 0.0, np.inf)

    @cached_method
    def inward(self, kind: Type, source: Column, copies: _Copies, charge: Charge) -> Costs:
        """From a producer to a copy."""
        fresh = self.tables.transfer(kind, source, copies.column, charge)
        if len(copies.modes) == 1:
            return fresh
        alias = self.equal(source, copies.column)
        blocks = [alias, np.where(alias == 0, np.inf, fresh), np.zeros_like(fresh)]
        return np.hstack([blocks[mode] for mode in copies.modes])

    @cached_method
    def keeping(self, before: _Copies, after: _Copies) -> Costs:
        """From one group's copy to the next's. There is no point in keeping an alias."""
        same = self.equal(before.column, after.column)
        free, never = np.zeros_like(same), np.full_like(same, np.inf)
        rows = [[free, free, never if mode is Mode.ALIAS else same] for mode in before.modes]
        return np.block(rows)

    @cached_method
    def outward(
        self, kind: Type, copies: _Copies, use: Column, charge: Charge, alone: bool, counted: bool
    ) -> Costs:
        """From a copy to a use. If memory counts, a use may not need more of it than the copy."""
        if alone:
            table = self.equal(copies.column, use)
        else:
            table = self.tables.transfer(kind, copies.column, use, charge)
            if counted:
                table = np.where(self.tables.is_smaller(copies.column, use), np.inf, table)
        return np.tile(table, (len(copies.modes), 1))

    @cached_method
    def held(self, kind: Type, copies: _Copies, least: Mode) -> Any:
        """The bytes of a copy in modes from `least` on."""
        packing = self.space.workload.liveness.fusion.packing
        sizes = self.tables.held_bytes(kind, copies.column, packing)
        return np.concatenate([sizes * (mode >= least) for mode in copies.modes])
