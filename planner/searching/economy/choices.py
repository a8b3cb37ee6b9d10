"""What a plan keeps, offloads, recomputes and runs in parts, each with its price."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from planner import text
from planner.graph import sources
from planner.graph.ir import EdgeKind, Op, OpKind, Phase
from planner.graph.names import Names
from planner.searching.plan_data import PlanData
from planner.transforms.residuals.segments import own_cuts, segment_of, segmented

CARRY, STATE = "what a loop carries", "optimizer state"
_PRODUCTS = ("conv_general_dilated", "dot_general", "ragged_dot_general")
_SAME = ("convert_element_type", "reduce_precision", "reshape", "transpose")
_SLIGHT = 0.02
"""Unnamed values under this share of their kind are added up."""


class Fate(StrEnum):
    PARTS = "in parts"
    SPLIT = "cut"
    KEPT = "kept"
    OFFLOADED = "offloaded"
    RECOMPUTED = "recomputed"


class Choice(NamedTuple):
    """The bytes are one device's, and the seconds are what a step takes longer by."""

    fate: Fate
    what: str
    nbytes: int = 0
    seconds: float = 0.0
    is_named: bool = False
    """Whether `what` is one of the user's `checkpoint_name`s."""

    @property
    def row(self) -> tuple[str, str, str]:
        where = {Fate.PARTS: " of sums", Fate.OFFLOADED: " on the host"}.get(self.fate, "")
        price = [text.size(self.nbytes) + where] * bool(self.nbytes)
        if self.fate not in (Fate.KEPT, Fate.SPLIT):
            price.append(text.seconds(round(self.seconds, 12)))
        return self.fate.value, self.what, ", ".join(price)


def choices_of(plan: PlanData) -> list[Choice]:
    """By fate, the dearest first. Empty if the program runs as it was written."""
    reader = _ChoiceReader(plan)
    found = [*reader.loops(), *reader.parked()]
    if plan.variant.keeping:
        found += [*reader.halves(), *_added(reader.kept()), *_added(reader.recomputed())]
    return sorted(found, key=lambda each: list(Fate).index(each.fate))


def _added(choices: Iterator[Choice]) -> list[Choice]:
    """Those of one name together, and the slight ones too."""
    groups: dict[tuple[Fate, str, bool], list[Choice]] = defaultdict(list)
    for each in choices:
        groups[each.fate, each.what, each.is_named].append(each)
    sizes = {key: sum(x.nbytes or x.seconds for x in group) for key, group in groups.items()}
    for key in [key for key in sizes if not key[2] and sizes[key] < _SLIGHT * sum(sizes.values())]:
        groups[key[0], "the rest", False] += groups.pop(key)
    found = [
        Choice(fate, what, sum(x.nbytes for x in group), sum(x.seconds for x in group), is_named)
        for (fate, what, is_named), group in groups.items()
    ]
    return sorted(found, key=lambda x: (x.what == "the rest", -(x.nbytes or x.seconds)))


class _ChoiceReader:
    def __init__(self, plan: PlanData) -> None:
        self.plan, self.schedule, self.graph = plan, plan.schedule, plan.schedule.graph
        self.seconds = defaultdict[int, float](float)
        """By operation, with its collectives."""
        for event in plan.timeline.events:
            self.seconds[event.instruction.op] += event.total

    def loops(self) -> Iterator[Choice]:
        graph = self.graph
        scopes = [number for number, scope in enumerate(graph.scopes) if scope.parts]
        for cut, number in zip(self.plan.variant.cuts, scopes, strict=False):
            edges = (e for e in graph.scopes[number].edges if graph.edge_ops[e])
            sums = [graph.sunk(e) for e in edges if graph.edges[e].kind is EdgeKind.CARRIED]
            seconds = sum(self.seconds[graph.producers[value]] for value in sums)
            what = f"{cut.count} " + ("chunks of the loss" if cut.is_loss else "microbatches")
            yield Choice(Fate.PARTS, what, sum(map(self._bytes, sums)), seconds)

    def halves(self) -> Iterator[Choice]:
        if halving := self.plan.variant.halving:
            whole = self.plan.variant._replace(halving=None).cutter(self.plan.request).graph
            rest = whole.scopes[halving.forward].trips - halving.trips
            yield Choice(
                Fate.SPLIT,
                f"a scan into {halving.trips} and {rest} trips, which keep different values",
            )

    def parked(self) -> Iterator[Choice]:
        graph, nbytes, seconds = self.graph, 0, 0.0
        for argument, result in self.plan.variant.parked:
            old, new = (
                graph.at_edge(graph.arguments[argument]),
                graph.at_edge(graph.results[result]),
            )
            nbytes += self._bytes(old)
            seconds += sum(self.seconds[n] for n in (graph.uses[old][0][0], graph.producers[new]))
        if nbytes:
            yield Choice(Fate.OFFLOADED, STATE, nbytes, seconds)

    def kept(self) -> Iterator[Choice]:
        variant, request, keeping = self.plan.variant, self.plan.request, self.plan.variant.keeping
        assert keeping is not None
        graph, held = variant.cutter(request).graph, {*keeping.kept, *keeping.offloaded}
        copies = [n for n, task in enumerate(self.schedule.workload.tasks) if task.host_way]
        found = []
        for pair in variant.pairs(request):
            own = segmented(pair, cuts := own_cuts(graph, pair, keeping.cuts))
            ours = {number for number, value in pair.keepable.items() if value in held}
            recipes, leaves = own.closure(own.needed, ours.__contains__)
            if not pair.is_scanned:  # most of what a forward pass leaves is not open to choice
                again = {
                    segment_of(pair, cuts, n)
                    for each in recipes
                    for n in each.makes
                    if n in pair.twins
                }
                leaves = [n for n in leaves if n in ours or segment_of(pair, cuts, n) in again]
            for value in (pair.keepable[n] for n in leaves if n in pair.keepable):
                trips = graph.scopes[pair.forward].trips if pair.is_scanned else 1
                share = self._bytes(value) or graph.types[value].nbytes // request.target.mesh.size
                fate = Fate.OFFLOADED if value in keeping.offloaded else Fate.KEPT
                what, is_named = _name(Names(graph, request.paths), value)
                found.append(Choice(fate, what, trips * share, 0.0, is_named))
        moved = sum(each.nbytes for each in found if each.fate is Fate.OFFLOADED)
        seconds = sum(self.seconds[n] for n in copies if self.graph.ops[n].phase is not Phase.PLAIN)
        for each in found:
            is_moved = each.fate is Fate.OFFLOADED and moved
            yield each._replace(seconds=seconds * each.nbytes / moved if is_moved else 0.0)

    def recomputed(self) -> Iterator[Choice]:
        rules = self.schedule.workload.program.rules
        names = Names(self.graph, self.plan.request.paths)
        for index, op in enumerate(self.graph.ops):
            if op.phase is Phase.RECOMPUTE and self.seconds[index]:
                what, is_named = "the rest", False
                if rules[index].flops:
                    what, is_named = _name(names, op.results[0])
                yield Choice(Fate.RECOMPUTED, what, 0, self.seconds[index], is_named)

    def _bytes(self, value: int) -> int:
        """Zero for one that the plan's graph no longer has."""
        if (index := self.graph.producers[value]) < 0:
            return 0
        position = self.graph.ops[index].results.index(value)
        return self.schedule.nbytes(self.schedule.computes[index].results[position])


def _name(names: Names, value: int) -> tuple[str, bool]:
    """The `checkpoint_name` of the value or of a form of it, or else where it is computed."""
    graph = names.graph

    def is_form(op: Op) -> bool:
        return op.kind in (OpKind.MOVE, OpKind.PIN) or op.primitive in _SAME

    while (maker := graph.maker(value)) and is_form(maker):
        value = maker.operands[0]
    forms = [value]
    users = (graph.ops[user] for each in forms for user, _ in graph.uses[each])
    for op in itertools.chain([maker] if maker else [], users):
        if op.primitive == "name":
            return text.printable(str(op.eqn.params["name"])), True
        forms += op.results * is_form(op)
    if maker is None or not maker.primitive:
        return CARRY, False
    if maker.primitive in _PRODUCTS:
        for path in map(names.of, maker.operands[::-1]):
            if path in names.paths.values():
                return f"product with {re.sub(r'(?<=/)[0-9]+(?=/)', '*', path)}", False
    first, *callers = map(text.short, sources.lines(maker))
    return f"{maker.primitive} at {first}" + "".join(f", from {x}" for x in callers[:1]), False
