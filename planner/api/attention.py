"""`planner.attention`: checks its arguments, and joins its two primitives into one function."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util
from jax.typing import ArrayLike

import planner.lowering.attention  # noqa: F401  (registers how the primitives are lowered)
from planner import compat
from planner.errors import PlannerError
from planner.kernels.primitives import BACKWARD, FORWARD
from planner.kernels.windows import Window

source_info_util.register_exclusion(__file__)  # an operation's line is its caller's

OUTPUT_NAME, STATISTICS_NAME = "attention_output", "attention_statistics"
_DTYPES = ("bfloat16", "float16", "float32", "float64")


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    is_causal: bool = False,
    scale: float | jax.Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
) -> jax.Array:
    """What `jax.nn.dot_product_attention` computes, with no score matrix in memory.

    The backend supplies the kernel. A plan may split it by batch, by heads and by sequence, and
    under plain `jax.jit` it is split as its query is.

    Args:
        query: `(batch, queries, heads, width)`. All arrays may leave the batch out.
        key: `(batch, keys, key heads, width)`. The key heads must divide the query's.
        value: Like `key`.
        is_causal: Whether query `i` sees only the keys up to `i`.
        scale: Multiplies the scores. By default it is `width ** -0.5`.
        local_window_size: `(left, right)`: query `i` sees the keys from `i - left` to `i + right`.
            One number serves for both.
        segment_ids: Integers of shape `(batch, queries)`, for packed sequences: a query sees only
            the keys with its own id. Or a pair, of the queries' ids and the keys'.

    Returns:
        An array like `query`. A query that sees no key gets the mean of all values, as in JAX.

    The backward pass reads the output and one statistic for each row. To keep `jax.checkpoint` from
    running the kernel again, save the names "attention_output" and "attention_statistics".
    """
    query, key, value = _array("query", query), _array("key", key), _array("value", value)
    _check_arrays(query, key, value)
    if query.ndim != key.ndim:  # one has a batch of one, and the other has none
        key, value = (each.reshape(*query.shape[:-3], *each.shape[-3:]) for each in (key, value))
    queries, keys = query.shape[-3], key.shape[-3]
    window = _window(is_causal, local_window_size).within(queries, keys)
    ids = _segments(segment_ids, query, key)
    factor = _scale(scale, query.shape[-1])
    if not (query.size and key.size):
        return jnp.zeros_like(query)
    if not isinstance(factor, float):
        query, factor = _scaled(query, factor), 1.0
    params = {
        "window": window,
        "scale": factor,
        "segmented": bool(ids),
        "precision": compat.config.jax_default_matmul_precision,
        "end": None,
    }
    output, statistics = _attend(tuple(params.items()), *_varying_alike(query, key, value, *ids))
    out_of_reach = window.left is not None and queries > keys + window.left
    if out_of_reach or (ids and ids[0] is not ids[1]):
        return _with_blind_rows(output, statistics, value)
    return jnp.asarray(output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(params: Any, *arrays: Any) -> tuple[Any, Any]:
    """The output, and the statistics, which pass no gradient on."""
    output, statistics = FORWARD.bind(*arrays, **dict(params))
    return checkpoint_name(output, OUTPUT_NAME), checkpoint_name(statistics, STATISTICS_NAME)


def _forward(params: Any, *arrays: Any) -> tuple[Any, Any]:
    results = _attend.fun(params, *arrays)
    return results, (arrays, results)


def _backward(params: Any, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    (query, key, value, *ids), results = saved
    gradients = BACKWARD.bind(query, key, value, *results, cotangents[0], *ids, **dict(params))
    return (*gradients, *[None] * len(ids))


_attend.defvjp(_forward, _backward)


def _varying_alike(*arrays: Any) -> list[Any]:
    """Under `shard_map`, the arrays marked as varying along every axis that one of them does."""
    own = [compat.varying_axes(each) for each in arrays]
    every = frozenset[str]().union(*own)
    return [
        jax.lax.pcast(array, tuple(sorted(every - axes)), to="varying") if every - axes else array
        for array, axes in zip(arrays, own, strict=True)
    ]


def _scaled(query: jax.Array, factor: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return (query * factor).astype(query.dtype)


def _with_blind_rows(output: Any, statistics: Any, value: Any) -> jax.Array:
    """`output`, with the mean of the values for each query that sees no key."""
    mean = value.mean(-3, keepdims=True, dtype=statistics.dtype).astype(value.dtype)
    *batch, _, key_heads, width = mean.shape
    grouped = (*batch, 1, key_heads, output.shape[-2] // key_heads, width)
    mean = jnp.broadcast_to(mean[..., None, :], grouped).reshape(*batch, 1, -1, width)
    return jnp.where((statistics == -jnp.inf).mT[..., None], mean, output)


def _array(name: str, given: Any) -> jax.Array:
    try:
        return jnp.asarray(given)
    except (TypeError, ValueError):
        raise _wrong(f"{name} must be an array, not {type(given).__name__}.") from None


def _wrong(message: str) -> PlannerError:
    return PlannerError(f"planner.attention: {message}")


def _check_arrays(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    for name, array in ("query", query), ("key", key), ("value", value):
        if array.ndim not in (3, 4):
            raise _wrong(
                f"{name} has shape {array.shape}, but must be (batch, length, heads, width) or "
                "(length, heads, width). Reshape it, or use jax.vmap for more batch dimensions."
            )
    if not query.dtype == key.dtype == value.dtype or query.dtype.name not in _DTYPES:
        raise _wrong(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}. Cast all "
            f"three to one of {', '.join(_DTYPES)}."
        )
    shapes = [(1, *each.shape)[-4:] for each in (query, key, value)]
    if shapes[1] != shapes[2] or key.ndim != value.ndim:
        raise _wrong(f"key has shape {key.shape} and value {value.shape}. They must be the same.")
    for name, d in ("batch", 0), ("width", 3):
        if shapes[0][d] != shapes[1][d]:
            raise _wrong(
                f"query has shape {query.shape} and key {key.shape}, but their {name} must be the "
                "same. Both are (batch, length, heads, width)."
            )
    if not key.shape[-2] or query.shape[-2] % key.shape[-2]:
        raise _wrong(
            f"query has {query.shape[-2]} heads, which is not a multiple of the key's "
            f"{key.shape[-2]}. Both are (batch, length, heads, width)."
        )


def _window(is_causal: Any, size: Any) -> Window:
    if not isinstance(is_causal, bool | np.bool_):
        raise _wrong(
            f"is_causal must be True or False, not {type(is_causal).__name__}. Under jax.jit, "
            "make it a static argument."
        )
    if size is None:
        return Window(None, 0 if is_causal else None)
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    whole = all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in sides)
    if len(sides) != 2 or not whole or min(sides) < 0:
        raise _wrong(
            f"local_window_size is {size!r}, but must be a static whole number that is not "
            "negative, or a pair (left, right) of them."
        )
    return Window(int(sides[0]), 0 if is_causal else int(sides[1]))


def _scale(scale: Any, width: int) -> float | jax.Array:
    """A number, unless it is an array of JAX's, which may be traced or learned."""
    if scale is None:
        return 1 / math.sqrt(max(width, 1))
    is_array = isinstance(scale, jax.Array | np.ndarray)
    if is_array and not scale.shape and jnp.isrealobj(scale):
        return scale if isinstance(scale, jax.core.Tracer) else float(scale)
    if isinstance(scale, numbers.Real) and math.isfinite(scale):
        return float(scale)
    given = f"an array of shape {scale.shape}" if is_array else repr(scale)
    raise _wrong(f"scale must be one finite, real number, not {given}.")


def _segments(given: Any, query: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
    """The queries' ids and the keys', which are the same object if one array was given."""
    if given is None:
        return ()
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if is_pair and all(hasattr(each, "shape") for each in given):
        return _ids("segment_ids[0]", given[0], query), _ids("segment_ids[1]", given[1], key)
    if query.shape[-3] != key.shape[-3]:
        raise _wrong(
            f"there are {query.shape[-3]} queries and {key.shape[-3]} keys, so segment_ids must be "
            "a pair of arrays: (the queries' ids, the keys' ids)."
        )
    return (_ids("segment_ids", given, query),) * 2


def _ids(name: str, given: Any, array: jax.Array) -> jax.Array:
    ids = _array(name, given)
    if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.shape != array.shape[:-2]:
        raise _wrong(
            f"{name} is {ids.dtype} of shape {ids.shape}, but must be integers of shape "
            f"{array.shape[:-2]}: one for each token."
        )
    return ids.astype(jnp.int32)
