"""What there is to decide, to pay and to hold in memory, before any candidates are listed."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planner import tuning
from planner.analysis.interiors import Interior
from planner.analysis.liveness import Storage, stored_peak
from planner.analysis.tasks import Task
from planner.analysis.workload import TransferPricing, Workload
from planner.backend.fusion import Scratch
from planner.constraints.demands import Demands
from planner.formulation.nodes import REPLICATED, End, NodeMember, Nodes, group_nodes
from planner.graph.ir import Graph, OpKind, Phase, Type
from planner.rules.factors import Work
from planner.sharding.candidates import Domain
from planner.sharding.specs import FactorView

Size = float | Scratch | Interior
"""A multiple of an array's block, or what an operation holds while it runs."""
NodeWork = tuple[tuple[tuple[Task, NodeMember, float], int], ...]
"""How many of a node's operations have each task, at each weight."""


class Charge(NamedTuple):
    """How the ILP pays for a reshard: at which price, and how many times a step."""

    pricing: TransferPricing
    weight: float

    @property
    def onward(self) -> "Charge":
        return Charge(self.pricing.onward, self.weight)


class DirectReshard(NamedTuple):
    """A value that goes straight from where it is made to where it is needed."""

    type: Type
    source: End
    target: End
    charge: Charge


class UseGroup(NamedTuple):
    """A value's uses in one phase. They start from one copy, whose sharding is a node's choice."""

    node: int
    targets: tuple[End, ...]
    start: int
    end: int
    charge: Charge
    may_keep: bool
    """Whether it may be the previous group's copy, held in between."""


class SharedReshard(NamedTuple):
    """A value that is resharded into copies, each of which serves several uses."""

    type: Type
    source: End
    groups: tuple[UseGroup, ...]
    counted: bool
    """Whether its copies count against the memory limit."""


class LiveRange(NamedTuple):
    """Memory that is held from operation `start` up to `end`, in the sharding that `where` has."""

    type: Type
    where: End
    start: int
    end: int
    size: Size


class Rent(NamedTuple):
    """A price on an array's block, in the sharding that `where` has."""

    type: Type
    where: End
    seconds_a_byte: float


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """It holds for any mesh of the same devices on which the user's demands are the same."""

    workload: Workload
    demands: Demands
    nodes: Nodes
    work: list[NodeWork]
    least_seconds: float
    """A bound on any plan's cost: all work shared by all devices, and nothing sent."""
    links: list[DirectReshard] = field(default_factory=list)
    shares: list[SharedReshard] = field(default_factory=list)
    live_ranges: list[LiveRange] = field(default_factory=list)
    """Empty if the limit is too high to matter."""
    passages: dict[tuple[int, int], UseGroup | Charge] = field(default_factory=dict)
    """By value and user: how a value gets to an operation outside its node."""
    rents: tuple[Rent, ...] = ()

    def table_entries(self, count: Callable[[Domain], int]) -> int:
        """About how many a problem has, given the `count` of a node's candidates."""
        counts = [count(domain) for domain in self.nodes.domains]
        entries = sum(counts[a.node] * counts[b.node] for _, a, b, _ in self.links)
        for share in self.shares:
            width = count(Domain(tuple(size for size in share.type.shape if size > 1)))
            for group in share.groups:
                ends = sum(counts[end.node] for end in (share.source, *group.targets))
                entries += width * ends * (3 if share.counted else 1)
        return entries


def build_space(workload: Workload, demands: Demands, devices: int, limit: int) -> SearchSpace:
    """Memory is left out if even a few times the unsplit program would fit in `limit`."""
    graph, liveness, least = workload.graph, workload.liveness, workload.least_seconds
    nodes, weights = (
        group_nodes(workload.program, workload.padding, demands),
        _scope_weights(graph, least),
    )
    work = [Counter[tuple[Task, NodeMember, float]]() for _ in nodes.domains]
    for index, op in enumerate(graph.ops):
        weight = weights[op.scope] * workload.slack.exposed_copies.get(index, 1.0)
        work[nodes.of[index]][workload.tasks[index], nodes.members[index], weight or 1e-6] += 1
    bound = math.fsum(weights[op.scope] * each for op, each in zip(graph.ops, least, strict=True))
    space = SearchSpace(workload, demands, nodes, [tuple(each.items()) for each in work], bound)

    tight = 3 * stored_peak(graph, liveness, unfused=True) + workload.constant_bytes > limit
    small = tuning.SMALL_COPIES * stored_peak(graph, liveness) / devices
    counts = Counter(graph.types if tight else ())
    large = {kind for kind, count in counts.items() if kind.nbytes * count > small and kind.shape}
    flows = _Flows(space, weights, large)
    for value, producer in enumerate(graph.producers):
        if producer >= 0 and not graph.types[value].opaque:
            flows.add(value)
    for index, (scratch, end) in liveness.scratch.items():
        op, member = graph.ops[index], nodes.members[index]
        kind = graph.types[(op.operands + op.results)[scratch.array]]
        where = End(nodes.of[index], (member.operands + member.results)[scratch.array])
        space.live_ranges.append(LiveRange(kind, where, index, end, scratch))
    for index, interior in liveness.interiors.items():
        where = End(nodes.of[index], FactorView(tuple((f,) for f in nodes.members[index].factors)))
        kind = graph.types[graph.ops[index].results[0]]
        space.live_ranges.append(LiveRange(kind, where, index, index + 1, interior))
    if not tight:
        space.live_ranges.clear()
    return space


def _scope_weights(graph: Graph, least: Sequence[float]) -> list[float]:
    """How many times a step each scope's costs count: `Graph.runs_given`, made linear.

    Which branch of a `cond` is the dearest depends on the answer. So its branches get weights that
    add up to one, nearly all on the one with the most work, and the objective stays a lower bound.
    """
    work = [0.0] * len(graph.scopes)
    for op, seconds in zip(graph.ops, least, strict=True):
        work[op.scope] += seconds
    for number in range(len(graph.scopes) - 1, 0, -1):
        work[graph.scopes[number].parent] += work[number] * graph.scopes[number].trips
    runs = [1.0] * len(graph.scopes)
    for op in graph.ops:
        if op.kind is OpKind.REGION:
            shares = [float(graph.scopes[scope].trips) for scope in op.detail]
            if graph.scopes[op.detail[0]].kind == "cond":
                most = max(work[s] * trips for s, trips in zip(op.detail, shares, strict=True))
                parts = ((work[s] / most) ** 4 if most else 1.0 for s in op.detail)
                shares = [max(part * n, 1e-3) for part, n in zip(parts, shares, strict=True)]
                shares = [share / sum(shares) for share in shares]
            for scope, share in zip(op.detail, shares, strict=True):
                runs[scope] = runs[op.scope] * max(share, 1e-6)
    return runs


class _Flows:
    """Fills in how each value reaches its uses, and whose sharding its memory follows."""

    def __init__(self, space: SearchSpace, weights: Sequence[float], large: set[Type]) -> None:
        self.space, self.weights, self.large = space, weights, large
        self.workload, self.graph, self.nodes = space.workload, space.workload.graph, space.nodes
        self.liveness, self.regathered = space.workload.liveness, space.demands.regathered
        self.new_nodes = itertools.count(len(space.nodes.domains))

    def add(self, value: int) -> None:
        space, liveness = self.space, self.liveness
        kind, source = self.graph.types[value], self.nodes.origins[value]
        storage, packing = liveness.storage[value], liveness.packings[value]
        start, end = liveness.live_start[value], liveness.live_end(value)
        outside: list[tuple[int, End]] = []
        inside = -1
        for user, position in self.graph.uses[value]:
            target = End(self.nodes.of[user], self.nodes.members[user].operands[position])
            if target == source:
                inside = max(inside, liveness.reads_until[user])
            else:
                outside.append((user, target))

        if outside and (source.node != REPLICATED or kind.host):
            first, target = outside[0]
            counted = (kind in self.large or value in self.regathered) and not kind.host
            one_place = all(other == target for _, other in outside)
            # The first use takes over the buffer, so its sharding is the one held from then on.
            handed_over = storage is Storage.OWN and inside < first < end and one_place
            one_phase = liveness.phases[first] == liveness.phases[outside[-1][0]]
            if one_place and (not counted or (handed_over and one_phase)):
                charge = self.charge(value, [user for user, _ in outside])
                space.links.append(DirectReshard(kind, source, target, charge))
                space.passages.update({(value, user): charge for user, _ in outside})
                if handed_over and counted:
                    space.live_ranges.append(LiveRange(kind, target, first, end, packing))
                    end = first
            else:
                groups = self.groups(value, outside, counted)
                space.shares.append(SharedReshard(kind, source, groups, counted))
        if storage in (Storage.OWN, Storage.KEPT) and start < end:
            space.live_ranges.append(LiveRange(kind, source, start, end, packing))

    def charge(self, value: int, users: Sequence[int]) -> Charge:
        weight = self.weights[self.graph.ops[users[0]].scope]
        weight *= tuning.CONSTANT_WEIGHT if self.workload.slack.constant[value] else 1
        return Charge(self.workload.pricing(value, users), weight)

    def groups(
        self, value: int, uses: list[tuple[int, End]], counted: bool
    ) -> tuple[UseGroup, ...]:
        """If memory counts, each phase has a group of its own, and so may let its copy go."""
        ops, groups = self.graph.ops, list[UseGroup]()
        model = [user for user, _ in uses if ops[user].phase is not Phase.PLAIN]
        rounded = self.workload.is_narrowed(value, model)

        def key(use: tuple[int, End]) -> tuple[int, bool]:
            """An optimizer cannot read the rounded copy that the model's matmuls get."""
            exact = ops[use[0]].phase is Phase.PLAIN and rounded
            return counted and self.liveness.phases[use[0]], exact

        for (_, exact), run in itertools.groupby(uses, key):
            users, targets = zip(*run, strict=True)
            heavy = any(map(self.leads_to_kernel, users))
            forward = groups and ops[groups[-1].start].phase is Phase.FORWARD
            dropped = forward and value in self.regathered
            group = UseGroup(
                next(self.new_nodes),
                tuple(dict.fromkeys(targets)),
                users[0],
                max(self.liveness.reads_until[user] for user in users) + 1,
                self.charge(value, users),
                may_keep=bool(groups) and heavy and not (exact or dropped),
            )
            groups.append(group)
            self.space.passages.update({(value, user): group for user in users})
        return tuple(groups)

    def leads_to_kernel(self, index: int) -> bool:
        """A convolution's gradient reads its filter through a `rev`."""
        flips = self.graph.ops[index].primitive == "rev"
        return flips or self.workload.program.rules[index].work in (Work.HEAVY, Work.VIEW)
