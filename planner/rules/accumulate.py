"""The primitive by which a pipeline adds one layer's gradients to those of all its layers.

    accumulate(sums [layers, stages, ...], terms [stages, ...], layer, is_busy [stages])

It works in place, and an idle stage adds nothing, not even a NaN. Unlike the slice, the select and
the update that it stands for, it is linear, so partial sums can wait until all ticks are over.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from planner.rules.factors import WHOLE, Call, Factors, Kernel, OpShardingRule, Work


def _added(sums: Any, terms: Any, layer: Any, is_busy: Any) -> Any:
    old = lax.dynamic_slice_in_dim(sums, layer, 1, allow_negative_indices=False)
    chosen = lax.broadcast_in_dim(is_busy, terms.shape, (0,))
    new = old + lax.select(chosen, terms, jnp.zeros_like(terms)).astype(sums.dtype)[None]
    return lax.dynamic_update_slice_in_dim(sums, new, layer, 0, allow_negative_indices=False)


def _batched(arrays: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, int]:
    return jax.vmap(_added, tuple(dims))(*arrays), 0


accumulate_p = Primitive("accumulate")
accumulate_p.def_impl(_added)
accumulate_p.def_abstract_eval(lambda sums, *_: sums)
mlir.register_lowering(accumulate_p, mlir.lower_fun(_added, multiple_results=False))
batching.primitive_batchers[accumulate_p] = _batched


def accumulate(call: Call) -> OpShardingRule:
    """It reads and writes one layer's sums, and reads terms that are mostly half as wide."""
    factors, (sums, terms, *_) = Factors(call), call.operands
    dims = factors.each(terms.shape)
    return factors.rule(
        [(WHOLE, *dims), dims, (), dims[:1]],
        [(WHOLE, *dims)],
        work=Work.UPDATE,
        linear=(0, 1) * jnp.issubdtype(sums.dtype, jnp.inexact),
        untouched=(0,),
        kernel=Kernel(traffic=2.5 * terms.size * sums.itemsize),
    )


RULES = {accumulate_p.name: accumulate}
