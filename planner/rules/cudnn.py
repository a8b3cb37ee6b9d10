"""JAX's cuDNN attention, forward and backward. It splits by batch and by heads."""

import math

from planner.graph.ir import Type
from planner.hardware.matmuls import Attention
from planner.rules.attention import attention_flops, backward_workspace
from planner.rules.factors import WHOLE, Call, Dim, Factors, Kernel, OpShardingRule, on_blocks

_BIAS, _LENGTHS, _PAGES, _SAVED = 3, slice(4, 8), 8, 10
"""Positions among the operands, which are empty if unused. The backward kernel has three more from
`_SAVED` on: the softmax's statistics, the forward result and its cotangent."""


def attention(call: Call) -> OpShardingRule:
    """The batch and the heads split. Grouped queries have one more factor, for within a group."""
    backward, fp8 = "_bwd" in call.name, "_fp8" in call.name
    query, key, value = call.operands[:3]
    heads_first = call.params["layout"] == 1
    batch, length, heads, width = _heads_third(query, heads_first)
    _, keys, kv_heads, _ = _heads_third(key, heads_first)
    scores = _scores(call, length, keys)
    flops = attention_flops(batch * heads * scores, width, value.shape[-1], backward)
    kernel = Kernel(
        workspace=backward_workspace(query, key, value, heads // kv_heads) * backward,
        attention=Attention(backward, width, scores / length),
    )
    factors = Factors(call)
    if fp8 or not call.operands[_PAGES].opaque or call.params.get("score_mod"):
        # These stay whole: float8's scales span the batch, any sequence may use any page, and a
        # `score_mod` may read its position.
        return factors.rule([], [], flops=flops, kernel=kernel)

    b, n = factors.new(batch), factors.new(kv_heads)
    groups = n + factors.new(heads // kv_heads)
    queries, memory = ([b, dim] if heads_first else [b, WHOLE, dim] for dim in (groups, n))
    operands = [queries, memory, memory, _leading(call.operands[_BIAS], b, groups)]
    operands += [_leading(lengths, b) for lengths in call.operands[_LENGTHS]]
    statistics = [b, groups]
    if backward:
        operands += [[]] * (_SAVED - len(operands)) + [statistics, queries, queries]
    results = operands[:4] if backward else [queries, statistics]
    return factors.rule(operands, results, [b, groups], flops=flops, kernel=kernel, local=on_blocks)


def _heads_third(array: Type, heads_first: bool) -> tuple[int, ...]:
    batch, second, third, width = array.shape
    return (batch, third, second, width) if heads_first else array.shape


def _leading(array: Type, *dims: Dim) -> list[Dim]:
    """`dims` as the array's leading dimensions, except where it is broadcast or unused."""
    pairs = zip(dims, () if array.opaque else array.shape, strict=False)
    return [dim if size > 1 else WHOLE for dim, size in pairs]


def _scores(call: Call, queries: int, keys: int) -> float:
    """How many of one head's scores are not masked."""
    mask = getattr(call.params.get("mask_type"), "name", "")
    window = call.params.get("sliding_window_length") or math.inf
    if "CAUSAL" not in mask and not call.params.get("use_causal_mask") and window == math.inf:
        return queries * keys
    widest = min(window, keys, queries)
    return queries * widest - widest**2 / 2


RULES = {
    f"dot_product_attention{precision}_{way}_wrapper": attention
    for precision in ("", "_fp8")
    for way in ("fwd", "bwd")
}
