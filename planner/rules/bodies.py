"""Prices an operation by the code inside it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from planner.graph.ir import Graph, Op, OpKind, Type
from planner.graph.known import Frame
from planner.hardware.collectives import ALL_REDUCE
from planner.rules.factors import Body, Call, Exchange, OpShardingRule, Split, joined

LOOP = "The while loop"
"""What `doubts` calls a loop whose count is unknown."""


def opened(rule: OpShardingRule, call: Call, jaxpr: Any) -> OpShardingRule:
    """`rule`, priced by the `jaxpr` that its operation runs. A split divides all of that evenly."""
    frame, factors = call.site.frame, tuple(range(len(rule.sizes)))
    graph = frame.body(call.site.op, jaxpr, annotations=False)
    rules = call.site.rules_in(Frame(graph, is_known=frame.is_known))
    body = Body(graph, rules, (factors,) * len(graph.ops), (factors,) * len(graph.types))
    return replace(rule, body=body, flops=rule.flops if rule.kernel else body.flops)


def all_reduces(
    results: Sequence[Type], rule: OpShardingRule, summed: Sequence[int], split: Split
) -> Iterator[Exchange]:
    """For each result, the all-reduce over the axes of the `summed` factors that it lacks."""
    for kind, dims in zip(results, rule.results, strict=True):
        lacking = tuple(factor for factor in summed if factor not in joined(dims))
        yield Exchange(ALL_REDUCE, split.axes(lacking), kind.size // split.count(*dims), kind.dtype)


def doubts(graph: Graph, rules: tuple[OpShardingRule, ...]) -> Iterator[tuple[str, str, str]]:
    """The name, the source line and the reason of each operation whose price is in doubt."""
    for op, rule in zip(graph.ops, rules, strict=True):
        if rule.doubt:
            yield _name(op), op.source(), rule.doubt
        elif op.kind is OpKind.REGION and not graph.scopes[op.detail[0]].is_known:
            trips = graph.scopes[op.detail[0]].trips
            reason = f"is counted as {trips} trip{'s' * (trips != 1)}, but when it stops is unknown"
            yield LOOP, op.source(), f"{reason}. Give its count with planner.Trips"
        if rule.body and not rule.kernel and not (rule.doubt and op.primitive == "shardable"):
            for name, source, reason in doubts(rule.body.graph, rule.body.rules):
                yield name, source or op.source(), reason


def _name(op: Op) -> str:
    params = op.eqn.params
    own = params.get("what") or params.get("target_name") or params.get("name")
    return own if isinstance(own, str) else op.primitive
