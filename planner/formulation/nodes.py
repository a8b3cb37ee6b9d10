"""Groups operations into nodes, each of which takes one decision for all of its members.

Neighbouring elementwise operations share a node, with the reductions and broadcasts around them:
a change of sharding between two of them could as well be made before or after both. So do the ends
of an edge, and an argument and the result that replaces it.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from planner.analysis.padding import Padding
from planner.analysis.program import Program
from planner.constraints.demands import Demands
from planner.graph.ir import EdgeKind, OpKind
from planner.rules.factors import Assignment, Dims, OpShardingRule, Work
from planner.sharding.candidates import PARTIAL, Domain
from planner.sharding.specs import FactorView, factor_views

REPLICATED = 0
"""The node of every operation that has nothing to split."""


@dataclass(frozen=True, eq=False)
class NodeMember:
    """An operation in terms of its node's factors. Operations that are alike share one."""

    rule: OpShardingRule
    factors: tuple[int, ...]
    """The node's factor for each of the rule's."""
    operands: tuple[FactorView, ...]
    results: tuple[FactorView, ...]

    def own(self, assignment: Assignment) -> Assignment:
        """A node's assignment in the order of the rule's factors, with partial sums' axes last."""
        return (*[assignment[f] for f in self.factors], *assignment[len(self.factors) :])


class End(NamedTuple):
    """Where a value is made or needed."""

    node: int
    view: FactorView


@dataclass(frozen=True, eq=False)
class Nodes:
    """The decisions of a search, and where each operation and value stands among them."""

    domains: list[Domain]
    """By node."""
    of: list[int]
    """By operation."""
    members: list[NodeMember]
    """By operation."""
    origins: list[End]
    """By value."""


def group_nodes(program: Program, padding: Padding, demands: Demands) -> Nodes:
    """Each node starts from one operation, and takes in all that are linked to it."""
    graph, rules, fixed = program.graph, program.rules, demands.fixed
    divisors = [padding.divisors(n, even=n in demands.spread) for n in range(len(rules))]
    links = _links(program, divisors, demands)
    domains = [Domain(())]
    node_of = [-1] * len(graph.ops)
    maps: list[tuple[int, ...]] = [()] * len(graph.ops)
    for root, rule in enumerate(rules):
        if node_of[root] >= 0:
            continue
        if not rule.sizes and root not in program.unreduced:
            node_of[root] = REPLICATED
            continue
        node = len(domains)
        pinned = {f: axes for f, axes in enumerate(rule.fixed or ()) if axes is not None}
        node_of[root], maps[root] = node, tuple(range(len(rule.sizes)))
        pending, spread = [root], False
        while pending:
            index = pending.pop()
            spread = spread or index in demands.spread
            for factor, axes in fixed.get(index, {}).items():
                if not any(axis in taken for taken in pinned.values() for axis in axes):
                    pinned.setdefault(maps[index][factor], axes)
            for other, mine, theirs in links[index]:
                if node_of[other] < 0:
                    pairs = sorted(zip(theirs, [maps[index][f] for f in mine], strict=True))
                    node_of[other], maps[other] = node, tuple([f for _, f in pairs])
                    pending.append(other)
        sizes = divisors[root] + (PARTIAL,) * (root in program.unreduced)
        chosen = tuple(pinned.get(factor) for factor in range(len(sizes))) if pinned else ()
        domains.append(Domain(sizes, _chains(rule), chosen, spread))

    shared = functools.cache(lambda r, f, partial: NodeMember(r, f, *factor_views(r, f, partial)))
    members = [shared(rule, maps[n], n in program.unreduced) for n, rule in enumerate(rules)]
    whole = functools.cache(lambda rank: End(REPLICATED, FactorView(((),) * rank)))
    origins = [whole(len(kind.shape)) for kind in graph.types]
    for op, node, member in zip(graph.ops, node_of, members, strict=True):
        for value, view in zip(op.results, member.results, strict=False):
            origins[value] = End(node, view)
    return Nodes(domains, node_of, members, origins)


@functools.lru_cache(maxsize=16)  # an operation asks once for each of its operands
def _chains(rule: OpShardingRule) -> tuple[tuple[int, int], ...]:
    dims = [dim for each in rule.operands + rule.results for dim in each if len(dim) > 1]
    dims = dims if rule.chained else []
    return tuple(sorted({pair for dim in dims for pair in itertools.pairwise(dim)}))


_Link = tuple[int, tuple[int, ...], tuple[int, ...]]
"""Another operation, then this one's factors and the other's, in pairs."""


def _links(
    program: Program, divisors: list[tuple[int, ...]], demands: Demands
) -> list[list[_Link]]:
    """By operation: the others that must share its node."""
    graph, rules, unreduced = program.graph, program.rules, program.unreduced
    links: list[list[_Link]] = [[] for _ in graph.ops]

    def link(a: int, b: int, mine: tuple[int, ...], theirs: tuple[int, ...]) -> None:
        links[a].append((b, mine, theirs))
        links[b].append((a, theirs, mine))

    state = ((graph.arguments[a], graph.results[b]) for a, b in demands.state.items())
    together = [graph.edge_ops[a] + graph.edge_ops[b] for a, b in state]
    for ends in together + graph.edge_ops:
        for other in ends[1:]:
            same = tuple(range(len(rules[other].sizes)))
            link(ends[0], other, same, same)

    kept = {index for ends in together for index in ends}
    closed = set(demands.fixed)
    closed |= {end for ends in together if closed.intersection(ends) for end in ends}

    def is_open(index: int) -> bool:
        op, rule = graph.ops[index], rules[index]
        if op.edge < 0:
            alone = rule.work is Work.HEAVY or (rule.work is Work.CHEAP and rule.sliding)
            return not (op.kind is OpKind.PIN or alone or index in demands.apart)
        edge_kind = graph.edges[op.edge].kind
        if edge_kind is EdgeKind.ARGUMENT:
            return index not in closed and len(graph.uses[op.results[0]]) == 1
        return edge_kind is EdgeKind.RESULT and index not in closed and index not in kept

    opened = [is_open(index) for index in range(len(graph.ops))]
    spanning = functools.cache(_spanning)
    for index, (op, rule) in enumerate(zip(graph.ops, rules, strict=True)):
        if not opened[index]:
            continue
        for value, dims in zip(op.results, rule.results, strict=True):
            kind = graph.types[value]
            if kind.opaque or (mine := spanning(rule, dims, kind.shape)) is None:
                continue
            for user, at in graph.uses[value]:
                alike = (index in unreduced) == (user in unreduced)
                if opened[user] and alike and (user not in unreduced or at in rules[user].linear):
                    theirs = spanning(rules[user], rules[user].operands[at], kind.shape)
                    ways = [divisors[index][f] for f in mine]
                    if theirs is not None and ways == [divisors[user][f] for f in theirs]:
                        link(index, user, mine, theirs)
    return links


def _spanning(rule: OpShardingRule, dims: Dims, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The rule's factors in the order of `dims`, if they are exactly this array's dimensions."""
    found = [(dim, size) for dim, size in zip(dims, shape, strict=True) if size > 1]
    if len(found) != len(rule.sizes) or _chains(rule):
        return None
    exact = all(len(dim) == 1 and rule.sizes[dim[0]] == size for dim, size in found)
    return tuple(dim[0] for dim, _ in found) if exact else None
