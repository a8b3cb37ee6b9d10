"""JAX code for what goes on around a pipeline's layers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from planner.transforms.microbatches import resizing
from planner.transforms.microbatches.forms import TERM, Form
from planner.transforms.microbatches.marks import Mark


def by_stage(stack: Any, *, stages: int) -> Any:
    """`[layers, ...]` as `[stages, layers of one, ...]`, filled up with copies of the first."""
    if extra := -len(stack) % stages:
        stack = lax.concatenate([stack, lax.slice_in_dim(stack, 0, extra)], 0)
    return stack.reshape(stages, len(stack) // stages, *stack.shape[1:])


def by_layer(blocks: Any, *, dim: int, layers: int, dtype: Any) -> Any:
    """The reverse, for an array that has the stages along `dim`."""
    blocks = jnp.moveaxis(blocks, dim, 0)
    stack = blocks.reshape(blocks.shape[0] * blocks.shape[1], *blocks.shape[2:])
    stack = lax.slice_in_dim(stack, 0, layers) if layers < len(stack) else stack
    return stack if stack.dtype == dtype else stack.astype(dtype)


def part_of(tick: Any, *, stage: Any, count: int) -> Any:
    """The part that a stage works on, or the nearest one if it is idle."""
    return lax.clamp(np.int32(0), tick - stage, np.int32(count - 1))


def is_busy(tick: Any, *, stages: int, count: int) -> Any:
    part = tick - lax.iota(np.int32, stages)
    return (part >= 0) & (part < count)


def one_part(whole: Any, part: Any, *, form: Form, count: int) -> Any:
    if isinstance(form, Mark):
        return resizing.take(whole, part, mark=form, count=count)
    return resizing.once(whole, part) if form is TERM else whole


def where(chosen: Any, new: Any, old: Any, *, dim: int = 0) -> Any:
    """`new` for the `chosen` stages, which lie along `dim`."""
    return lax.select(lax.broadcast_in_dim(chosen, old.shape, (dim,)), new, old)


def fed(held: Any, part: Any, *, stage: int) -> Any:
    """What the stages start a tick from: what they were handed, but for the first."""
    is_first = lax.iota(np.int32, len(held)) == stage
    return where(is_first, lax.broadcast(part, held.shape[:1]), held)


def collected(by_tick: Any, *, stage: int, form: Form, count: int) -> Any:
    """The whole carry, from what the last `stage` gave at each tick."""
    rest = by_tick.shape[2:]
    own = lax.slice(by_tick, (stage, stage, *[0] * len(rest)), (stage + count, stage + 1, *rest))
    parts = lax.squeeze(own, (1,))
    if isinstance(form, Mark):
        return resizing.join(parts, mark=form)
    if form is TERM:
        return parts.sum(0, dtype=resizing.wide(parts.dtype)).astype(parts.dtype)
    return lax.index_in_dim(parts, 0, keepdims=False)


def joined(by_tick: Any, *, dim: int, mark: Mark, count: int) -> Any:
    """Each stage's whole array, from its parts. `by_tick` has the stages along `dim`."""

    def own(ticks: Any, stage: Any) -> Any:
        parts = lax.dynamic_slice_in_dim(ticks, stage, count, allow_negative_indices=False)
        return resizing.join(parts, mark=mark)

    return jax.vmap(own, (dim, 0))(by_tick, lax.iota(np.int32, by_tick.shape[dim]))
