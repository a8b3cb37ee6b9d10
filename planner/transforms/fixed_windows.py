"""Spells a window at a constant place, as in `u.at[1:-1:2].set(...)`, so that it can be split.

JAX traces it as a scatter, a gather or a dynamic slice, whose indices could be anywhere, so the
window could not be split along with its array. A large one becomes a pad or a slice, which can be,
for a halo. A small scatter becomes an update in place, where each device writes what falls to it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from planner.graph.edit import Replacement, replace_ops
from planner.graph.ir import Graph, Op, Type
from planner.graph.known import Frame
from planner.rules.dtypes import can_pad
from planner.transforms.aligned_updates import aligned_update
from planner.transforms.constant_indices import Window, find_window

_Combine = Callable[[Any, Any], Any]
_UPDATES: dict[str, _Combine] = {
    "dynamic_update_slice": lambda old, new: new,
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": lax.sub,
    "scatter-mul": jnp.multiply,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}
_READS = ("dynamic_slice", "gather")
_LARGE = 4
"""A window whose extent is more than this many times smaller is better written in place."""
_SPARSEST = 8
"""So is one that has fewer than one in this many of the elements within its extent."""


def fix_windows(graph: Graph) -> Graph:
    """`graph` itself if it has no such window."""
    return replace_ops(graph, partial(_rewritten, Frame(graph)))


def _rewritten(frame: Frame, op: Op) -> Replacement | None:
    if op.primitive not in _UPDATES and op.primitive not in _READS:
        return None
    graph, is_scatter = frame.graph, op.primitive.startswith("scatter")
    value = op.results[0] if op.primitive in _READS else op.operands[1 + is_scatter]
    array, part = graph.types[op.operands[0]], graph.types[value]
    applies = op.primitive == "scatter" and op.eqn.params["update_jaxpr"] is not None  # `.apply`
    if applies or not (0 < part.size < array.size and can_pad(array)):
        return None
    indices = graph.types[op.operands[1]]
    is_one_window = is_scatter and _is_one_window(op, array, part)
    # One row, as in `u.at[0]`, is split well enough by the rules of gathers and scatters.
    is_one_row = "dimension_numbers" in op.eqn.params and math.prod(indices.shape[:-1]) == 1
    if (is_one_row or array.size > _LARGE * _SPARSEST * part.size) and not is_one_window:
        return None
    if (window := find_window(frame, op, part.shape)) is None:
        return None
    extent = math.prod(rows.stop - rows.start for rows in window)
    is_large = array.size <= _LARGE * extent and extent <= _SPARSEST * part.size
    if op.primitive in _READS:
        return (partial(_read, window, part.shape), op.operands[:1]) if is_large else None
    combine, operands = _UPDATES[op.primitive], [op.operands[0], value]
    if not is_large:
        return (partial(_in_place, combine, window), operands) if is_one_window else None
    spread, inputs = aligned_update(graph, op, value, window) or (
        partial(_padded, window, array.shape),
        [value],
    )

    def write(old: Any, *arrays: Any) -> Any:
        return _masked(window, combine(old, spread(*arrays)), old)

    return write, [op.operands[0], *inputs]


def _is_one_window(scatter: Op, array: Type, update: Type) -> bool:
    window_dims = scatter.eqn.params["dimension_numbers"].update_window_dims
    return len(window_dims) == len(array.shape) == len(update.shape)


def _read(window: Window, shape: tuple[int, ...], array: Any) -> Any:
    starts, ends, steps = zip(*((rows.start, rows.stop, rows.step) for rows in window), strict=True)
    return lax.slice(array, starts, ends, steps).reshape(shape)


def _in_place(combine: _Combine, window: Window, old: Any, new: Any) -> Any:
    new, starts = combine(_read(window, new.shape, old), new), [rows.start for rows in window]
    return lax.dynamic_update_slice(old, new, starts, allow_negative_indices=False)


def _padded(window: Window, shape: tuple[int, ...], part: Any) -> Any:
    """An array of this shape with `part` in its window."""
    config = [(r.start, size - r.stop, r.step - 1) for r, size in zip(window, shape, strict=True)]
    return lax.pad(part.reshape(tuple(map(len, window))), np.zeros((), part.dtype), config)


def _masked(window: Window, new: Any, old: Any) -> Any:
    """`new` in the window, and `old` outside it."""
    for d, (rows, size) in enumerate(zip(window, old.shape, strict=True)):
        if len(rows) < size:
            at = lax.iota(jnp.int32, size)
            inside = (at >= rows.start) & (at < rows.stop)
            if rows.step > 1:
                inside &= lax.rem(at, np.int32(rows.step)) == rows.start % rows.step
            new = lax.select(lax.broadcast_in_dim(inside, old.shape, (d,)), new, old)
    return new
