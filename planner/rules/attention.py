"""`planner.attention`, forward and backward. It splits by batch, by heads and by sequence.

Context parallelism takes two forms, and the search prices both. The queries' sequence may be split
here, while the keys' stays whole: the keys are then gathered, and their gradients are partial sums.
Or the heads are split here and the sequence around it, and the reshards between are all-to-alls.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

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
    """Query heads are two factors. The first splits the key heads with them, and the second only
    them. So an axis of 16 can take 64 query heads and leave 8 key heads whole, of which each device
    reads one."""
    backward, segmented = call.name == BACKWARD.name, call.params["segmented"]
    query, key, value = call.operands[:3]
    *batch, queries, heads, width = query.shape
    keys, key_heads, _ = key.shape[-3:]
    window, factors = call.params["window"], Factors(call)
    leading, rows = factors.each(batch), factors.new(queries)
    shared, group = factors.new(key_heads), factors.new(heads if heads > key_heads else 1)
    named = {"t": rows, "n": shared + group, "k": shared, "s": WHOLE, "h": WHOLE}
    names = dimensions(backward, segmented)
    ins, outs = ([(*leading, *map(named.__getitem__, dims)) for dims in side] for side in names)

    def cut(split: Split) -> SequenceSplit:
        return SequenceSplit(queries, keys, split.count(rows), window)

    def local(split: Split, bind: Bind, *blocks: Any) -> list[Any]:
        def run(*arrays: Any) -> list[Any]:
            passes = {"backward": backward, "segmented": segmented}
            return cut(split).run(bind, split.axes(rows), arrays, mesh_axes=split.sizes, **passes)

        if split.count(group) == 1 or (held := blocks[1].shape[-2]) == 1:
            return run(*blocks)
        head = split.index(group) // (split.count(group) // held)
        return _with_one_key_head(run, head, blocks, backward)

    def exchanges(split: Split) -> list[Exchange] | None:
        if shared and (count := split.count(group)) > 1:
            held = key_heads // split.count(shared)
            if count % held or count == held or heads % split.count(shared, group):
                return None
        return list(trades(split))

    def trades(split: Split) -> Iterator[Exchange]:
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
        chained=False,
        exchanges=exchanges,
    )


def _with_one_key_head(
    run: Callable[..., list[Any]], head: Any, blocks: Sequence[Any], backward: bool
) -> list[Any]:
    """A pass on queries that all read this key head. The other heads' gradients are zero."""
    query, key, value, *rest = blocks
    results = run(query, *(lax.dynamic_slice_in_dim(x, head, 1, -2) for x in (key, value)), *rest)
    if backward:
        zeros = jnp.zeros_like(key)
        results[1:] = (lax.dynamic_update_slice_in_dim(zeros, x, head, -2) for x in results[1:])
    return results


def attention_flops(scores: float, width: int, value_width: int, backward: bool) -> float:
    """Two products for each unmasked score. The backward pass has five, the scores' among them."""
    return 2.0 * scores * (3 * width + 2 * value_width if backward else width + value_width)


def backward_workspace(query: Type, key: Type, value: Type, group: int) -> int:
    """A kernel adds up the query's gradient in float32, and has the others' for each query head."""
    return 4 * query.size + (key.nbytes + value.nbytes) * group * (group > 1)


RULES = {FORWARD.name: attention, BACKWARD.name: attention}
