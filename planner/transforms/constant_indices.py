"""Finds the window of an array that an operation reads or writes, if its indices are constants.

JAX traces `u.at[1:-1].set(...)` as a scatter at one constant index, and `u.at[1:-1:2].set(...)` as
one at `1 + 2 * iota`. Either way, what it touches is a `range` of each dimension.
"""

from typing import Any, NamedTuple

import numpy as np

from planner.graph.ir import EdgeKind, Op
from planner.graph.known import Frame
from planner.graph.scalars import copies, known_scalar

_MOST_STEPS = 32
"""A constant that takes more operations than this to compute is not worth looking for."""

Window = tuple[range, ...]
"""The rows of each dimension, in rising order."""


class _Progression(NamedTuple):
    """An array of integers that grows by `step` along dimension `along`, and along no other."""

    start: int
    step: int = 0
    along: int = -1


def find_window(frame: Frame, op: Op, part: tuple[int, ...]) -> Window | None:
    """For a gather, a scatter or a dynamic slice or update, whose result or update has this shape.

    The part's elements are then the window's, in the same order, and all lie within the array.
    """
    shape = frame.graph.types[op.operands[0]].shape
    if op.primitive.startswith("dynamic"):
        starts = [_constant(frame, value) for value in op.operands[-len(shape) :]]
        pairs = zip(starts, part, strict=True)
        found = [range(int(at), int(at) + size) for at, size in pairs if at is not None]
    else:
        found = _indexed(frame, op, part)
    if len(found) != len(shape):
        return None
    inside = all(rows[0] >= 0 and rows[-1] < size for rows, size in zip(found, shape, strict=True))
    return tuple(found) if inside else None


def _indexed(frame: Frame, op: Op, part: tuple[int, ...]) -> list[range]:
    """The rows of a gather or a scatter, or an empty list if they are no window."""
    # The dimension numbers of both have these fields in this order, under other names.
    window_dims, dropped, indexed, batching, _ = op.eqn.params["dimension_numbers"]
    if batching or not (columns := _columns(frame, op.operands[1])):
        return []
    given = dict(zip(indexed, columns, strict=True))
    batch_dims, windows = [d for d in range(len(part)) if d not in window_dims], iter(window_dims)
    found, order = [], []
    for d in range(len(frame.graph.types[op.operands[0]].shape)):
        start, step, along = given.get(d, _Progression(0))
        if step < 0 or (step and d not in dropped):
            return []
        source = batch_dims[along] if step else None if d in dropped else next(windows)
        count = 1 if source is None else part[source]
        step = step if step and count > 1 else 1
        found.append(range(start, start + (count - 1) * step + 1, step))
        order += [source] * (count > 1)
    return found if order == [d for d, size in enumerate(part) if size > 1] else []


def _columns(frame: Frame, indices: int) -> list[_Progression]:
    """Each entry along the last dimension of `indices`, or an empty list if one is unknown."""
    graph = frame.graph
    op, shape = graph.maker(indices), graph.types[indices].shape
    if len(shape) == 1:
        row = _constant(frame, indices)
        return [] if row is None else [_Progression(start) for start in row.tolist()]
    is_joined = op and op.primitive == "concatenate" and len(op.operands) == shape[-1]
    values = op.operands if op and is_joined else (indices,)
    if any(graph.types[value].shape != (*shape[:-1], 1) for value in values):
        return []
    found = [each for value in values if (each := _progression(frame, value))]
    return found if len(found) == len(values) else []


def _progression(frame: Frame, value: int, depth: int = 0) -> _Progression | None:
    """Reads it off the operations where it can, since the indices may be too many to compute."""
    graph = frame.graph
    op, kind = graph.maker(copies(graph, value, lambda op: False)[0]), graph.types[value]
    name = op.primitive if op and depth < _MOST_STEPS else ""
    if op and name == "iota":
        found: _Progression | None = _Progression(0, 1, op.eqn.params["dimension"])
    elif op and name == "broadcast_in_dim":
        found = _progression(frame, op.operands[0], depth + 1)
        if found and found.step:
            found = found._replace(along=op.eqn.params["broadcast_dimensions"][found.along])
    elif (
        op
        and name in ("add", "mul")
        and (scalar := known_scalar(graph, op.operands[0])) is not None
    ):
        found = _shifted(_progression(frame, op.operands[1], depth + 1), name, int(scalar))
    elif (
        op
        and name in ("add", "mul")
        and (scalar := known_scalar(graph, op.operands[1])) is not None
    ):
        found = _shifted(_progression(frame, op.operands[0], depth + 1), name, int(scalar))
    else:
        found = _evaluated(_constant(frame, value))
    if not found:
        return None
    if not found.step or kind.shape[found.along] == 1:
        found = _Progression(found.start)
    ends = (
        found.start,
        found.start + found.step * (kind.shape[found.along] - 1 if found.step else 0),
    )
    limits = np.iinfo(kind.dtype)
    return found if limits.min <= min(ends) and max(ends) <= limits.max else None


def _shifted(found: _Progression | None, primitive: str, scalar: int) -> _Progression | None:
    if found and primitive == "mul":
        return found._replace(start=found.start * scalar, step=found.step * scalar)
    return found and found._replace(start=found.start + scalar)


def _evaluated(array: np.ndarray[Any, Any] | None) -> _Progression | None:
    if array is None or array.size != max(array.shape, default=1):
        return None
    flat = array.ravel().astype(np.int64)
    if len(flat) == 1:
        return _Progression(int(flat[0]))
    steps = np.diff(flat)
    found = _Progression(int(flat[0]), int(steps[0]), array.shape.index(array.size))
    return found if (steps == found.step).all() else None


def _constant(frame: Frame, value: int) -> np.ndarray[Any, Any] | None:
    """A value that is the same on every call, and in every trip of its loops."""
    graph, pending = frame.graph, [value]
    for _ in range(_MOST_STEPS):
        if not pending:
            return frame.known(value, last=False)
        op = graph.maker(pending.pop())
        if op and graph.edge_kind(op) is EdgeKind.SHARED:
            pending.append(graph.at_edge(op.edge))
        elif op and not op.primitive:
            break
        elif op:
            pending += op.operands
    return None
