"""Finds the transfers that nothing waits for, and how much compute each can hide behind.

There are two kinds: a weight on its way to a matrix product, which can be fetched early, and a
sum that is not needed until a later phase, such as a gradient. Each product lends its time to the
weight that it reads, or to the sum that it makes, and all other compute of the pass is shared out
likewise. No transfer gets more than lies between its value being ready and being needed, unless
its loop is pipelined. That is the ILP's view: the simulator plays the transfers on their streams.

Reductions that are made side by side, as a batch norm's two are, hide behind nothing, but they can
share one collective.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner import tuning
from planner.analysis import roles
from planner.analysis.liveness import Liveness
from planner.analysis.program import Program
from planner.analysis.tasks import Task
from planner.graph.ir import OpKind, Phase
from planner.rules.factors import Work

_MOVES = (Work.VIEW, Work.CHEAP)
_LEAST_SHARE = 0.1
"""Of an even share of its pass, a transfer gets at least this, as a bias's gradient does."""


@dataclass(frozen=True, eq=False)
class Slack:
    """How long a program's transfers can wait, and which of them can travel together."""

    early: list[bool]
    """By value: see `roles.ready_at_start`."""
    constant: list[bool]
    """By value: see `roles.from_constants`."""
    windows: dict[tuple[int, int], float]
    """Seconds, by value and the operation that needs it. Only these transfers can be combined."""
    sums: list[int]
    """The bytes of the sums that wait for a later phase, in the scope where most of them run."""
    together: dict[int, int]
    """By small sum that is waited for: how many are made side by side with it, itself included."""
    exposed_copies: dict[int, float]
    """By copy to or from the host: the share of its time that its pass is too short to hide."""
    products: dict[tuple[int, int], float]
    """As `windows`, for what a large product waits for: that product's seconds."""


class _Pass(NamedTuple):
    """Operations whose compute can hide the same transfers."""

    scope: int
    walls: int
    """How many loops and branches of its scope come before it."""
    phase: Phase


class _Movable(NamedTuple):
    """A value that may travel while others compute, for the operation `op`."""

    value: int
    op: int
    needed: int
    """The first operation that must wait for it."""
    lender: int
    """The product that reads it, or whatever made it."""


def find_slack(
    program: Program,
    liveness: Liveness,
    tasks: Sequence[Task],
    least_seconds: Sequence[float],
    *,
    across_trips: bool,
) -> Slack:
    """`least_seconds` is each operation's time if all devices share it."""
    graph, early = program.graph, roles.ready_at_start(program)
    elapsed, passes = [0.0] * len(graph.ops), list[_Pass]()
    walls, pools = Counter[int](), defaultdict[_Pass, float](float)
    totals, pass_of = defaultdict[int, float](float), functools.cache(_Pass)
    for index, op in enumerate(graph.ops):
        if op.kind is OpKind.REGION:
            walls[op.scope] += 1
            totals[op.scope] = 0.0
        phase = Phase.BACKWARD if op.phase is Phase.RECOMPUTE else op.phase
        passes.append(pass_of(op.scope, walls[op.scope], Phase.PLAIN if op.scope else phase))
        elapsed[index] = totals[op.scope]
        if not tasks[index].host_way:
            totals[op.scope] += least_seconds[index]
            pools[passes[index]] += least_seconds[index]

    stretches = {each[:2]: elapsed[index] for index, each in enumerate(passes)}
    sites = list(_sites(program, liveness, _without_products(program, early)))
    lenders: dict[_Pass, set[int]] = defaultdict(set)
    sums: dict[int, list[int]] = defaultdict(list)
    for site in sites:
        lenders[passes[site.op]].add(site.lender)
        if site.needed > site.op:
            sums[graph.ops[site.op].scope].append(graph.types[site.value].nbytes)
    lent = {key: math.fsum(least_seconds[each] for each in ops) for key, ops in lenders.items()}
    windows = {}
    for value, index, needed, lender in sites:
        key, scope = passes[index], graph.scopes[graph.ops[index].scope]
        if across_trips and scope.kind == "scan" and scope.trips > 1:
            room = pools[key]
        elif needed == index:
            room = elapsed[index]
        else:
            end = elapsed[needed] if passes[needed][:2] == key[:2] else stretches[key[:2]]
            room = end - elapsed[index]
        share = max(least_seconds[lender] / (lent[key] or 1), _LEAST_SHARE / len(lenders[key]))
        windows[value, index] = min(room, share * pools[key])

    copies = defaultdict[tuple[_Pass, str], float](float)
    ways = {index: (passes[index], t.host_way) for index, t in enumerate(tasks) if t.host_way}
    for index, way in ways.items():
        copies[way] += least_seconds[index]
    exposed = {n: max(0, 1 - pools[way[0]] / (copies[way] or 1)) for n, way in ways.items()}
    busiest = max(sums, key=lambda scope: len(sums[scope]) * graph.runs[scope], default=0)
    together = _side_by_side(program, windows)
    constant, products = roles.from_constants(graph), _products(program, tasks, least_seconds)
    return Slack(early, constant, windows, sums[busiest], together, exposed, products)


def _products(
    program: Program, tasks: Sequence[Task], least_seconds: Sequence[float]
) -> dict[tuple[int, int], float]:
    found = {}
    for index, op in enumerate(program.graph.ops):
        product = _summed_by(program, op.operands[0]) if op.kind is OpKind.MOVE else index
        if tasks[product].is_dot and least_seconds[product] >= tuning.LEAST_COLLECTIVE_MATMUL:
            found.update({(value, index): least_seconds[product] for value in op.operands})
    return found


def _without_products(program: Program, early: Sequence[bool]) -> list[bool]:
    """By value: whether it is made from `early` ones with no product, as a quantized weight is."""
    ready = list(early)
    for op, rule in zip(program.graph.ops, program.rules, strict=True):
        if op.edge < 0 and not rule.flops and all(ready[value] for value in op.operands):
            for value in op.results:
                ready[value] = True
    return ready


def _sites(program: Program, liveness: Liveness, early: Sequence[bool]) -> Iterator[_Movable]:
    graph, rules = program.graph, program.rules
    needed = [len(graph.ops)] * len(graph.ops)
    for index in range(len(graph.ops) - 1, -1, -1):
        op = graph.ops[index]
        users = [needed[user] for value in op.results for user, _ in graph.uses[value]]
        # Arithmetic on scalars, such as the division in a mean loss, can wait as long.
        scalar = op.kind is OpKind.PRIMITIVE and not any(graph.types[v].shape for v in op.operands)
        needed[index] = min(users) if users and (scalar or rules[index].work in _MOVES) else index
        if op.kind is OpKind.MOVE:
            later = needed[index]
            other_phase = liveness.phases[later] != liveness.phases[index]
            if other_phase or graph.ops[later].kind is OpKind.SINK:
                yield _Movable(op.operands[0], index, later, _summed_by(program, op.operands[0]))
        elif rules[index].flops:
            yield from (
                _Movable(value, index, index, index) for value in op.operands if early[value]
            )


def _summed_by(program: Program, value: int) -> int:
    """The operation that made a partial sum, before it was transposed, cast or scaled."""
    graph = program.graph
    while (index := graph.producers[value]) in program.unreduced:
        earlier = [each for each in graph.ops[index].operands if graph.producers[each] >= 0]
        if not earlier or graph.ops[index].edge >= 0:
            break
        value = max(earlier, key=lambda each: (graph.types[each].size, graph.producers[each]))
    return index


def _side_by_side(program: Program, waiting: Container[tuple[int, int]]) -> dict[int, int]:
    """Counts the small sums that follow equally many moves, so that none needs another."""
    graph = program.graph
    depth = [0] * len(graph.types)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, op in enumerate(graph.ops):
        before = max([depth[value] for value in op.operands], default=0)
        if op.kind is OpKind.MOVE:
            (value,) = op.operands
            maker = graph.producers[value]
            small = graph.types[value].nbytes <= tuning.LATENCY_BYTES
            if small and (value, index) not in waiting and program.rules[maker].work is Work.REDUCE:
                summed = graph.types[graph.ops[maker].operands[0]]
                groups[op.scope, op.phase, before, summed.shape, graph.types[value]].append(value)
        # What comes out of a loop may follow from anything that went in.
        after = index if op.kind is OpKind.SOURCE and graph.is_outer(op) else before
        for value in op.results:
            depth[value] = after + (op.kind is OpKind.MOVE)
    return {value: len(group) for group in groups.values() for value in group}
