"""The user's own shardings: sharding constraints, and `shard_map`s with their bodies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from planner.graph.ir import Graph, Op, OpKind, Type, spec_axes
from planner.hardware.collectives import ALL_GATHER
from planner.rules.bodies import all_reduces
from planner.rules.factors import Body, Call, Dims, Exchange, Factors, OpShardingRule, Split, Work
from planner.rules.independence import has_work_beside
from planner.rules.threads import Threads, find_threads

_MOVES_INSIDE = (
    "changes layouts along its automatic axes, which has no price. Make those axes manual too"
)


def constraint(kind: Type, sharding: NamedSharding, pads: bool) -> OpShardingRule:
    """A sharding constraint: the identity, with its factors fixed to the user's axes.

    An axis that does not divide its dimension splits it unevenly if the value `pads`. Otherwise it
    holds at the constraint, and is gathered after it.
    """
    factors, sizes = Factors(), sharding.mesh.shape
    dims = factors.each(kind.shape)
    fixed: list[tuple[str, ...] | None] = []
    block, uneven = list(kind.shape), list[str]()
    for d, size in enumerate(kind.shape):
        entry = sharding.spec[d] if d < len(sharding.spec) else None
        free = entry is PartitionSpec.UNCONSTRAINED
        axes = () if free else tuple(axis for axis in spec_axes(entry) if sizes[axis] > 1)
        block[d] = -(-size // math.prod(sizes[axis] for axis in axes))
        while not pads and size % math.prod(sizes[axis] for axis in axes):
            axes, uneven = axes[:-1], [*uneven, axes[-1]]
        fixed += [None if free else axes] * len(dims[d])
    gathered = math.prod(block) * math.prod(sizes[axis] for axis in uneven)
    sent = [Exchange(ALL_GATHER, tuple(uneven), gathered, kind.dtype)]
    exchanges = (lambda split: sent) if uneven else None
    return factors.rule([dims], [dims], work=Work.VIEW, fixed=tuple(fixed), exchanges=exchanges)


def shard_map(call: Call, *, automatic: bool = True) -> OpShardingRule:
    """A `shard_map`, priced by its body. Each group of manual axes in its specs is a fixed factor.

    With `automatic`, the other axes may split the dimensions that `find_threads` finds.
    """
    sizes: Mapping[str, int] = call.params["mesh"].shape
    frame = call.site.frame.inside(call.site.op)
    graph, rules = frame.graph, call.site.rules_in(frame)
    threads = Threads([], [{}] * len(graph.ops), [{}] * len(graph.types))
    if automatic and any(size > 1 and axis not in frame.sizes for axis, size in sizes.items()):
        threads = find_threads(graph, rules)
    fixed = [thread.axes for thread in threads.all]
    counts = [thread.size for thread in threads.all]

    def factor(axes: tuple[str, ...]) -> tuple[int, ...]:
        if axes and axes not in fixed:
            fixed.append(axes)
            counts.append(math.prod(sizes[axis] for axis in axes))
        return (fixed.index(axes),) if axes else ()

    def dims(edge: int, spec: Any) -> Dims:
        value = graph.at_edge(edge)
        entries = (*spec.partitions, *[None] * len(graph.types[value].shape))
        inner = threads.of_values[value]
        return tuple(
            factor(tuple(axis for axis in spec_axes(entries[d]) if sizes[axis] > 1))
            + ((inner[d],) if d in inner else ())
            for d in range(len(graph.types[value].shape))
        )

    operands, results = (
        tuple(dims(*pair) for pair in zip(edges, call.params[key], strict=True))
        for edges, key in ((graph.arguments, "in_specs"), (graph.results, "out_specs"))
    )
    manual = math.prod(
        sizes[axis] for axis in {a for x in fixed[len(threads.all) :] for a in x or ()}
    )
    used = {axis for axes in fixed for axis in axes or ()}
    if threads.all:  # the compiler has no say in the manual axes that no spec names, either
        factor(tuple(a for a, size in frame.sizes.items() if size > 1 and a not in used))
    by_op, by_value = (
        tuple(tuple(sorted(each.values())) for each in side)
        for side in (threads.of_ops, threads.of_values)
    )
    body = Body(graph, rules, by_op, by_value)
    beside = has_work_beside(body)
    return OpShardingRule(
        operands,
        results,
        tuple(counts),
        flops=body.flops * manual,
        exchanges=lambda split: _sent(body, threads.of_ops, beside, split),
        fixed=tuple(fixed),
        body=body,
        doubt=_MOVES_INSIDE * _has_own_layouts(graph, rules, threads),
    )


def _has_own_layouts(graph: Graph, rules: Sequence[OpShardingRule], threads: Threads) -> bool:
    """Whether a constraint in a body splits a dimension that does not stay split throughout."""
    return any(
        axes and factor not in threaded
        for op, rule, threaded in zip(graph.ops, rules, threads.of_ops, strict=True)
        for factor, axes in enumerate(rule.fixed or () if op.kind is OpKind.PIN else ())
    )


def _sent(
    body: Body, threads: Sequence[Mapping[int, int]], beside: Sequence[bool], outer: Split
) -> list[Exchange]:
    """The collectives of one run of a body. Of a `cond`, the branch that sends the most counts."""
    graph = body.graph
    by_op = [
        list(_sent_by(graph, op, rule, threaded, outer))
        for op, rule, threaded in zip(graph.ops, body.rules, threads, strict=True)
    ]
    runs = graph.runs_given([sum(each.size * each.trips for each in sent) for sent in by_op])
    return [
        each._replace(trips=each.trips * runs[op.scope], beside=each.beside or free)
        for op, sent, free in zip(graph.ops, by_op, beside, strict=True)
        for each in (sent if runs[op.scope] else ())
    ]


def _sent_by(
    graph: Graph, op: Op, rule: OpShardingRule, threads: Mapping[int, int], outer: Split
) -> Iterator[Exchange]:
    """One operation's own collectives, and the all-reduces of its sums that `outer` splits."""
    if not (rule.exchanges or rule.reduction_factors):
        return
    axes = {factor: outer.assignment[thread] for factor, thread in threads.items()}
    own = rule.fixed or (None,) * len(rule.sizes)
    split = Split(tuple(axes.get(f) or own[f] or () for f in range(len(own))), outer.sizes)
    blocks = split.count(tuple(axes)) if rule.kernel else 1
    for each in (rule.exchanges(split) or ()) if rule.exchanges else ():
        yield each._replace(size=each.size // blocks)
    sums = all_reduces([graph.types[v] for v in op.results], rule, rule.reduction_factors, split)
    yield from (each for each in sums if each.axes)


RULES = {"shard_map": shard_map}
