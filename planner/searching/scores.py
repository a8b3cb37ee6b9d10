"""Finds attention's score matrices in a plan's memory, to point the user to `planner.attention`."""

import itertools
from collections import Counter
from collections.abc import Iterator

from planner import text
from planner.graph import sources
from planner.graph.ir import Graph, Op, OpKind, Phase
from planner.schedule.instructions import Schedule
from planner.schedule.memory import LiveBytes

_WORTH_SAYING = 0.25
"""Of the peak."""
_Shape = tuple[int, ...]


def score_advice(schedule: Schedule, memory: LiveBytes) -> list[str]:
    """A sentence on the score matrices, if they are much of the peak. Otherwise nothing."""
    makers = dict(_score_matrices(schedule.graph))
    held = Counter[str]()
    for each in memory.at_peak():
        if not each.inside:
            shape = schedule.type(each.buffer).shape
            # A scan stacks its layers' scores, along leading dimensions.
            stacked = (makers.get(_lengths(shape[n:])) for n in range(len(shape)))
            if op := next(filter(None, stacked), None):
                held[sources.located(op)] += each.nbytes
        elif body := schedule.workload.program.rules[memory.op_at(each.start)].body:
            for _, op in itertools.islice(_score_matrices(body.graph), 1):
                nbytes = body.graph.types[op.results[0]].nbytes
                held[sources.located(op)] += min(each.nbytes, nbytes)
    if (total := held.total()) < _WORTH_SAYING * memory.peak_bytes or not total:
        return []
    (line, _), *others = held.most_common()
    more = f" and {len(others)} more line{'s' * (len(others) > 1)}" * bool(others)
    return [
        f"Attention's scores, from {line}{more}, take {text.size(total)}: "
        f"{text.share(total, memory.peak_bytes)} of the peak. planner.attention gives the results "
        "of jax.nn.dot_product_attention with no score matrix in memory."
    ]


def _lengths(shape: _Shape) -> _Shape:
    """What transposes, and dimensions of length one, leave unchanged of a shape."""
    return tuple(sorted(length for length in shape if length > 1))


def _score_matrices(graph: Graph) -> Iterator[tuple[_Shape, Op]]:
    """Each shape that a score matrix takes, with the product that makes it.

    Scores are a product that is larger than its operands, and that reaches another product through
    a softmax, in the same pass. A loss's logits reach one only in the backward pass.
    """
    for op in graph.ops:
        if op.primitive != "dot_general" or op.phase is Phase.BACKWARD:
            continue
        size = graph.types[op.results[0]].size
        if any(graph.types[value].size >= size for value in op.operands):
            continue
        pending, seen, is_weighed = [(op.results[0], False)], {(op.results[0], False)}, False
        while pending:
            value, is_exponential = pending.pop()
            for user in (graph.ops[index] for index, _ in graph.uses[value]):
                if user.phase is Phase.BACKWARD or user.kind is OpKind.SINK:
                    continue
                if user.primitive == "dot_general":
                    is_weighed |= is_exponential
                    continue
                after = is_exponential or user.primitive in ("exp", "exp2")
                found = {(v, after) for v in user.results if graph.types[v].size == size} - seen
                seen |= found
                pending += found
        if is_weighed and any(after and _is_normalised(graph, value) for value, after in seen):
            yield from ((_lengths(graph.types[value].shape), op) for value, _ in seen)


def _is_normalised(graph: Graph, value: int) -> bool:
    """Whether it is summed along a dimension, as a softmax's exponentials are."""
    return any(graph.ops[index].primitive == "reduce_sum" for index, _ in graph.uses[value])
