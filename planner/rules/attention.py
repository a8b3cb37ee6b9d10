"""`planner.attention`, forward and backward. It splits by batch, by heads and by sequence.

Context parallelism takes two forms, and the search prices both. The queries' sequence may be split
here, while the keys' stays whole: the keys are then gathered, and their gradients are partial sums.
Or the heads are split here and the sequence around it, and the reshards between are all-to-alls.
"""

import math
from collections.abc import Iterator
from typing import Any

from planner.graph.ir import Type
from planner.hardware.collectives import PERMUTE
from planner.hardware.matmuls import Attention
from planner.kernels.primitives import BACKWARD, FORWARD, dimensions
from planner.kernels.sequences import SequenceSplit, traded_together
from planner.rules.factors import (
    WHOLE,
    Bind,
    Call,
    Exchange,
    Factors,
    Kernel,
    OpShardingRule,
    Split,
)


def attention(call: Call) -> OpShardingRule:
    """Query heads are two factors: the key head that they read, and their place in its group."""
    backward, segmented = call.name == BACKWARD.name, call.params["segmented"]
    query, key, value = call.operands[:3]
    *batch, queries, heads, width = query.shape
    keys, key_heads, _ = key.shape[-3:]
    window, factors = call.params["window"], Factors(call)
    leading, rows = factors.each(batch), factors.new(queries)
    shared, group = factors.new(key_heads), factors.new(heads // key_heads)
    named = {"t": rows, "n": shared + group, "k": shared, "s": WHOLE, "h": WHOLE}
    names = dimensions(backward, segmented)
    ins, outs = ([(*leading, *map(named.__getitem__, dims)) for dims in side] for side in names)

    def cut(split: Split) -> SequenceSplit:
        return SequenceSplit(queries, keys, split.count(rows), window)

    def local(split: Split, bind: Bind, *blocks: Any) -> list[Any]:
        axes = split.axes(rows)
        return cut(split).run(
            bind, axes, blocks, mesh_axes=split.sizes, backward=backward, segmented=segmented
        )

    def exchanges(split: Split) -> Iterator[Exchange]:
        part = cut(split)
        sides = zip((call.operands, call.results), (ins, outs), names, strict=True)
        for kinds, dims, letters in sides if part.traded else ():
            for first, *others in traded_together(letters):
                row = math.prod(split.shape(kinds[first].shape, dims[first])) // part.block
                size = row * part.traded * (1 + len(others))
                yield Exchange(PERMUTE, split.axes(rows), size, kinds[first].dtype)

    scores = window.scores(0, queries, keys)
    return factors.rule(
        ins,
        outs,
        [group, rows] * backward,
        flops=attention_flops(math.prod(batch) * heads * scores, width, width, backward),
        kernel=Kernel(
            workspace=backward_workspace(query, key, value, heads // key_heads) * backward,
            attention=Attention(backward, width, scores / queries),
        ),
        local=local,
        always_local=True,
        paddable=factors.all(),
        exchanges=exchanges,
    )


def attention_flops(scores: float, width: int, value_width: int, backward: bool) -> float:
    """Two products for each unmasked score. The backward pass has five, the scores' among them."""
    return 2.0 * scores * (3 * width + 2 * value_width if backward else width + value_width)


def backward_workspace(query: Type, key: Type, value: Type, group: int) -> int:
    """A kernel adds up the query's gradient in float32, and has the others' for each query head."""
    return 4 * query.size + (key.nbytes + value.nbytes) * group * (group > 1)


RULES = {FORWARD.name: attention, BACKWARD.name: attention}
