"""Turns a decision into the very steps that will run.

A slot is one value in one layout. Operations read and fill slots, and a transfer fills a slot from
another of the same value. The lowering replays these, and the predictions add them up.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from planner.formulation.problem import Decision, Mode
from planner.formulation.structure import Group, Structure, Terms
from planner.formulation.tables import Tables
from planner.graph.ir import Role
from planner.hardware.collectives import ALL_GATHER
from planner.layouts.layout import Layout, View
from planner.layouts.routes import Step
from planner.rules.einsum import Assignment


class Slot(NamedTuple):
    value: int
    layout: Layout


class Transfer(NamedTuple):
    source: int
    target: int
    step: Step
    exposed: float
    """The part of its seconds that no compute hides."""
    hoistable: bool
    """It starts a gather that a compiler would like to do earlier, or only once."""


class Action(NamedTuple):
    """What happens at one operation: its transfers, and then the operation itself."""

    transfers: tuple[Transfer, ...]
    operands: tuple[int, ...]
    results: tuple[int, ...]
    assignment: Assignment
    """Of its node's factors."""


@dataclass(frozen=True, eq=False)
class Schedule:
    structure: Structure
    slots: list[Slot]
    actions: list[Action]
    """By operation."""
    repeats: bool
    """Whether some value is gathered in the same way more than once, to save memory."""


def build_schedule(structure: Structure, tables: Tables, decision: Decision) -> Schedule:
    return _Deciding(structure, tables, decision).schedule()


class Scheduler:
    """Goes through the operations. A subclass says how each is split, and moves its operands."""

    def __init__(self, structure: Structure, tables: Tables) -> None:
        self.structure, self.router = structure, tables.router
        self.graph = structure.program.graph
        self.slots: list[Slot] = []
        self.origins: dict[int, int] = {}
        self.moved: dict[int, dict[Layout, int]] = {}
        """By an origin's slot, the other layouts that are at hand."""
        self.gathers: Counter[tuple[int, Layout]] = Counter()
        self.pending: list[Transfer] = []
        self.constants: dict[tuple[int, int], int] = {}
        self.layouts: dict[tuple[View, Assignment], Layout] = {}

    def schedule(self) -> Schedule:
        nodes, actions = self.structure.nodes, []
        read_at: dict[int, int] = {}
        for index, op in enumerate(self.graph.ops):
            member, assignment = nodes.members[index], self.begin(index)
            if op.role is Role.BARRIER:
                origins = [self.origins[value] for value in dict.fromkeys(op.operands)]
                held = [slot for o in origins for slot in (o, *self.moved.get(o, {}).values())]
                actions.append(Action((), tuple(held), (), assignment))
                continue
            observes = op.primitive == "inspect_sharding"
            operands = [
                self.origin(value, index)
                if observes
                else self.obtain(value, self.layout(view, assignment), index)
                for value, view in zip(op.operands, member.operands, strict=True)
            ]
            results = []
            for value, view in zip(op.results, member.results, strict=True):
                self.origins[value] = self.slot(value, self.layout(view, assignment))
                results.append(self.origins[value])
            for slot in (*operands, *[transfer.source for transfer in self.pending]):
                read_at[slot] = index
            actions.append(Action(tuple(self.pending), tuple(operands), tuple(results), assignment))
            self.pending.clear()

        for index, op in enumerate(self.graph.ops):
            if op.role is Role.BARRIER:
                own = {self.origins[value] for value in op.operands if op.detail}
                held = [s for s in actions[index].operands if read_at.get(s, 0) > index or s in own]
                actions[index] = actions[index]._replace(operands=tuple(held))
        return Schedule(
            self.structure, self.slots, actions, max(self.gathers.values(), default=0) > 1
        )

    def layout(self, view: View, assignment: Assignment) -> Layout:
        found = self.layouts.get((view, assignment))
        if found is None:
            found = self.layouts[view, assignment] = view.layout(assignment, self.router.sizes)
        return found

    def slot(self, value: int, layout: Layout) -> int:
        self.slots.append(Slot(value, layout))
        return len(self.slots) - 1

    def origin(self, value: int, index: int) -> int:
        if value in self.origins:
            return self.origins[value]
        key = (value, self.graph.ops[index].scope)  # a constant's slices belong to one scope
        if key not in self.constants:
            rank = len(self.graph.types[value].shape)
            self.constants[key] = self.slot(value, Layout.replicated(rank))
        return self.constants[key]

    def begin(self, index: int) -> Assignment:
        """The operation's assignment, in its node's factors."""
        raise NotImplementedError

    def obtain(self, value: int, layout: Layout, index: int) -> int:
        """A slot with `value` in `layout`, for the operation at `index`."""
        raise NotImplementedError


class _Deciding(Scheduler):
    def __init__(self, structure: Structure, tables: Tables, decision: Decision) -> None:
        super().__init__(structure, tables)
        self.decision = decision
        self.groups: dict[int, Group] = {}

    def begin(self, index: int) -> Assignment:
        return self.decision.assignments[self.structure.nodes.of[index]]

    def obtain(self, value: int, layout: Layout, index: int) -> int:
        origin = self.origin(value, index)
        if self.slots[origin].layout == layout:
            return origin
        passage = self.structure.passages.get((value, index), Terms(1.0))
        if isinstance(passage, Terms):
            return self.move(origin, origin, layout, passage)

        copy = self.decision.copy(passage)
        if self.groups.get(value) is not passage:
            self.groups[value] = passage
            before = self.moved.get(origin, {})
            kept = copy.mode is Mode.KEPT and copy.layout in before
            self.moved[origin] = {copy.layout: before[copy.layout]} if kept else {}
        if copy.layout != layout:
            direct = self.seconds(value, self.slots[origin].layout, layout)
            if direct <= self.seconds(value, copy.layout, layout):
                return self.move(origin, origin, layout, passage.terms.onward)
        shared = self.move(origin, origin, copy.layout, passage.terms)
        return self.move(origin, shared, layout, passage.terms.onward)

    def seconds(self, value: int, source: Layout, target: Layout) -> float:
        route = self.router.route(self.graph.types[value], source, target)
        return float("inf") if route is None else sum(step.seconds for step in route)

    def move(self, origin: int, source: int, layout: Layout, terms: Terms) -> int:
        """Takes the steps from `source` to `layout` that have not been taken yet."""
        value, start = self.slots[source]
        kind = terms.sent_as or self.graph.types[value]
        route = self.router.route(kind, start, layout, terms.combined)
        assert route is not None, "the solver chose a forbidden transfer"
        at_hand = self.moved.setdefault(origin, {})
        for done in range(len(route), 0, -1):
            if route[done - 1].layout in at_hand:
                source, route = at_hand[route[done - 1].layout], route[done:]
                break
        gathers = any(step.kind == ALL_GATHER for step in route)
        hoistable = gathers and self.structure.slack.early[value]
        for step in route:
            if step.seconds and source == origin:
                self.gathers[value, layout] += 1
                hoistable = hoistable or self.gathers[value, layout] > 1
                break
        window, prices = terms.window, self.router.prices
        hides = 1 - prices.model.hidden_share
        for step in route:
            target = at_hand[step.layout] = self.slot(value, step.layout)
            hidden = min(window, hides * step.seconds) * (step.kind in prices.overlapped)
            exposed = (step.seconds - hidden) * terms.share
            self.pending.append(Transfer(source, target, step, exposed, hoistable))
            source, window, hoistable = target, window - hidden, False
        return source
