"""JAX code for one part of an array, given the part's number. `marks.py` says what a part is."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from planner.graph.ir import Op
from planner.transforms.microbatches.marks import Mark, OpMarks

_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}
_SHAPES |= {"dynamic_slice": "slice_sizes", "slice": "limit_indices"}
"""The parameter that has an entry for each of the result's dimensions."""


def shrunk(shape: Sequence[int], mark: Mark | None, count: int) -> tuple[int, ...]:
    return tuple(n // count if mark and d == mark.dim else n for d, n in enumerate(shape))


def on_part(op: Op, marks: OpMarks, count: int) -> Op:
    """The operation with the parameters that it needs for operands of a part's size."""
    if not op.primitive:
        return op
    params, mark = dict(op.eqn.params), marks.results[0]
    if name := _SHAPES.get(op.primitive):
        params[name] = shrunk(params[name], mark, count)
    elif op.primitive == "gather" and (own := marks.operands[0]):
        if params["slice_sizes"][own.dim] > 1:
            params["slice_sizes"] = shrunk(params["slice_sizes"], own, count)
    else:
        return op
    return op._replace(eqn=op.eqn.replace(params=params))


def take(whole: Any, part: Any, *, mark: Mark, count: int) -> Any:
    shape, d = whole.shape, mark.dim
    cut = whole.reshape(*shape[:d], -1, count, mark.stride, *shape[d + 1 :])
    taken = lax.dynamic_slice_in_dim(cut, part, 1, d + 1, allow_negative_indices=False)
    return taken.reshape(shrunk(shape, mark, count))


def join(stack: Any, *, mark: Mark) -> Any:
    """The whole array, from its parts along the leading dimension."""
    (count, *shape), d = stack.shape, mark.dim
    cut = stack.reshape(count, *shape[:d], -1, mark.stride, *shape[d + 1 :])
    return jnp.moveaxis(cut, 0, d + 1).reshape(*shape[:d], -1, *shape[d + 1 :])


def once(whole: Any, part: Any) -> Any:
    """Terms that add up to `whole`."""
    return lax.select(lax.eq(part, np.int32(0)), whole, jnp.zeros_like(whole))


def wide(dtype: Any) -> Any:
    """The type in which terms of this one are added up."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype("float32") if is_narrow else dtype


def positions(shape: Sequence[int], part: Any, mark: Mark, count: int) -> Any:
    """An array of a part's `shape`, with each element's place in the whole marked dimension."""
    own, stride = lax.broadcasted_iota(np.uint32, shape, mark.dim), np.uint32(mark.stride)
    part = lax.convert_element_type(part, np.uint32)
    if stride == 1:
        return own * np.uint32(count) + part
    return (lax.div(own, stride) * np.uint32(count) + part) * stride + lax.rem(own, stride)


def random_bits(
    keys: Any, part: Any, *, shape: Sequence[int], bit_width: int, mark: Mark, count: int
) -> Any:
    """A part of what each key would draw for the whole `shape`: a hash of each element's place.

    The place has 64 bits, and is worked out in halves, since JAX may have no wider type.
    """
    rank, full = keys.ndim, (*keys.shape, *shape)
    own = shrunk(full, mark, count)

    def flat(dims: range, at: Sequence[int]) -> Any:
        found = jnp.zeros(at, np.uint32)
        for d in dims:
            if d == mark.dim:
                index = positions(at, part, mark, count)
            else:
                index = lax.broadcasted_iota(np.uint32, at, d)
            found = found * np.uint32(full[d]) + index
        return found

    inner, lead = math.prod(full[mark.dim + 1 :]), mark.dim + 1
    row = flat(range(rank, lead), (*own[:lead], *[1] * (len(own) - lead)))
    start = row * np.uint32(inner)
    low = start + flat(range(lead, len(own)), (*[1] * lead, *own[lead:]))
    high = jnp.zeros_like(row)
    if math.prod(shape) > 2**32:
        high = _high_word(row, inner) + lax.convert_element_type(low < start, np.uint32)
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    words = tuple(lax.broadcast_in_dim(each, own, tuple(range(rank))) for each in words)
    first, second = threefry2x32_p.bind(*words, *(jnp.broadcast_to(x, own) for x in (high, low)))
    dtype = np.dtype(f"uint{bit_width}")
    if bit_width == 64:
        return first.astype(dtype) << np.uint64(32) | second.astype(dtype)
    return (first ^ second).astype(dtype)


def _high_word(array: Any, factor: int) -> Any:
    """The upper 32 bits of a product of two such words."""
    half, mask = np.uint32(16), np.uint32(0xFFFF)
    (a, b), (c, d) = (array >> half, array & mask), map(np.uint32, divmod(factor, 2**16))
    middle = a * d + (b * d >> half)
    return a * c + (middle >> half) + ((b * c + (middle & mask)) >> half)
