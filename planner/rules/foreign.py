"""Operations whose inside the planner cannot see: callbacks, and primitives that have no rule."""

from dataclasses import replace

import jax.numpy as jnp

from planner import compat, tuning
from planner.graph.modules import OwnLowering
from planner.hardware.collectives import ALL_REDUCE
from planner.rules.factors import (
    WHOLE,
    Call,
    Exchange,
    Factors,
    OpShardingRule,
    Split,
    replicated,
)

_SMALL_TABLE_BYTES = 2**20
"""Work on smaller arrays of integers is bookkeeping, which cannot cost enough to warn of."""


def callback(call: Call) -> OpShardingRule:
    """One device hands whole arrays to its host, and sends the others what comes back.

    JAX spells that as an all-reduce. The callback of a check only runs if the step fails.
    """
    if compat.is_failed_check(call.site.op.eqn):
        return replicated(call)

    def exchanges(split: Split) -> list[Exchange]:
        arrays = (each for each in call.results if not each.opaque)
        return [Exchange(ALL_REDUCE, tuple(split.sizes), t.size, t.dtype) for t in arrays]

    nbytes = sum(each.nbytes for each in call.operands + call.results)
    doubt = "is priced by its transfers: the time of its Python code is left out"
    return replicated(
        call,
        exchanges=exchanges,
        fixed=(),
        seconds=tuning.CALLBACK_SECONDS + nbytes / tuning.HOST_BANDWIDTH,
        doubt=doubt * (not call.name.startswith("debug")),
    )


def unknown(call: Call) -> OpShardingRule:
    """A primitive with no rule, which could not be opened either."""
    arrays = [each for each in call.operands + call.results if each.size > 1]
    inexact = any(jnp.issubdtype(each.dtype, jnp.inexact) for each in arrays)
    if not inexact and all(each.nbytes < _SMALL_TABLE_BYTES for each in arrays):
        return replicated(call)
    doubt = "has no price: only its reading and writing count. Give it a Rule with `flops`"
    return replicated(call, doubt=doubt)


def propagated(call: Call) -> OpShardingRule:
    """The same, but priced by the matmuls that it lowers to, and left to XLA if XLA can split it.

    Any split then gives the right result. Those are offered that cut a dimension of the first
    result, and the operands' dimensions that have its place and its length.
    """
    rule, arrays = unknown(call), call.operands + call.results
    own: OwnLowering = call.site.op.detail or OwnLowering(call.site.op.eqn)
    if flops := own.flops:
        doubt = "is priced only by the matmuls that it lowers to. Give it a Rule with `flops`"
        rule = replace(rule, flops=flops, doubt=doubt)
    if not call.results or any(t.opaque for t in arrays) or not own.is_plain_xla:
        return rule
    factors, shape = Factors(), call.results[0].shape
    kept = [
        d for d, n in enumerate(shape) if any(t.shape[d : d + 1] == (n,) for t in call.operands)
    ]
    dims = factors.each(shape, set(range(len(shape))) - set(kept))
    ins, outs = (
        [
            [dims[d] if shape[d : d + 1] == (n,) else WHOLE for d, n in enumerate(t.shape)]
            for t in side
        ]
        for side in (call.operands, call.results)
    )
    return factors.rule(ins, outs, flops=rule.flops, doubt=rule.doubt)


RULES = dict.fromkeys(("debug_callback", "debug_print", "io_callback", "pure_callback"), callback)
