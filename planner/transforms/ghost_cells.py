"""Reads a stencil's neighbours from the array itself, and not from a copy with ghost cells.

In `p = jnp.pad(u, 1, mode="wrap"); p[2:, 1:-1] + p[:-2, 1:-1]`, the blocks of `p` do not line up
with those of `u`, so the pad and every slice would each fetch a halo. But each slice is only `u`
with its rows moved by one. Spelled that way it takes one permute, and `p` is never made.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from planner.graph.edit import Editor
from planner.graph.ir import Graph, Op
from planner.graph.prune import prune
from planner.graph.scalars import known_scalar
from planner.rules.dtypes import can_pad
from planner.rules.halos import padded
from planner.rules.resizing import roll_p

_DEEPEST = 24
"""How many operations back a value is followed. `jnp.pad` takes up to five for a dimension."""
_WIDEST = 4
"""A wider border is cut out and sent to every device, since each of its rows could take a mask."""


class _Run(NamedTuple):
    """`length` rows of an array from `start` on, in steps of 1, 0 or -1. With no `start`, zeros."""

    start: int | None
    step: int
    length: int


_Rows = tuple[_Run, ...]


class _Rearranged(NamedTuple):
    """A value whose elements are all zeros or copies of `base`'s: its rows, by dimension."""

    base: int
    rows: tuple[_Rows, ...]


def drop_ghost_cells(graph: Graph) -> Graph:
    """`graph` itself if it has no padded array of which only slices are read."""
    copies = {index: each for index, op in enumerate(graph.ops) if (each := _window(graph, op))}
    if not copies:
        return graph
    editor, made = Editor(graph), dict[tuple[int, int, int, _Rows], int]()

    def taken(at: Op, value: int, axis: int, rows: _Rows) -> int:
        """The slices of one array share what they can, so that each halo is fetched once."""
        length, key = editor.types[value].shape[axis], (at.operands[0], value, axis, rows)
        if rows == _all(length):
            return value
        if key not in made and (shifts := _shifts(rows, length)):
            moved = [taken(at, value, axis, _shifted(length, by)) for by in shifts]
            made[key] = editor.trace(partial(_chosen, list(shifts.values()), axis), moved, at)
        elif key not in made:
            made[key] = editor.trace(partial(_take, rows, axis), [value], at)
        return made[key]

    for index, op in editor:
        if index not in copies:
            editor.add(op)
            continue
        value = editor.current(copies[index].base)
        for axis, rows in enumerate(copies[index].rows):
            value = taken(op, value, axis, rows)
        editor.rename(op.results[0], value)
    return prune(editor.finish())


def _window(graph: Graph, op: Op) -> _Rearranged | None:
    """For a large slice of an array with a narrow border, if nothing but slices read that array."""
    maker = graph.maker(op.operands[0]) if op.primitive == "slice" else None
    if not maker or maker.primitive not in ("concatenate", "pad"):
        return None
    if any(graph.ops[user].primitive != "slice" for user, _ in graph.uses[op.operands[0]]):
        return None
    found = _Origins(graph).copy(op.results[0], _DEEPEST)
    base, bordered, window = (graph.types[v] for v in (found.base, op.operands[0], op.results[0]))
    has_border = base.size < bordered.size <= 2 * window.size and bordered.size < 2 * base.size
    is_plain = can_pad(base) and found.base != op.results[0] and all(map(_is_plain, found.rows))
    return found if has_border and is_plain else None


def _is_plain(rows: _Rows) -> bool:
    """Whether they are copies alone, or one stretch of the array with zeros around it."""
    copied = [run for run in rows if run.start is not None]
    return len(copied) == len(rows) or [run.step for run in copied] == [1]


def _shifts(rows: _Rows, length: int) -> dict[int, list[int]]:
    """If all but a few rows move alike, and those come from nearby, as a mirrored border's do.

    By distance: the rows that move by it. The first is that of the many, which are not listed.
    """
    many = max(rows, key=lambda run: run.length)
    few = length - many.length
    if sum(run.length for run in rows) != length or not 0 < few <= _WIDEST or many.step != 1:
        return {}
    common, found, at = 0, dict[int, list[int]](), 0
    for run in rows:
        if run.start is None:
            return {}
        if run is many:
            common = at - run.start
        for n in range(0 if run is many else run.length):
            found.setdefault(at + n - run.start - n * run.step, []).append(at + n)
        at += run.length
    found.pop(common, None)
    return {common: [], **found} if max(map(abs, found), default=0) <= _WIDEST else {}


def _chosen(places: Sequence[Sequence[int]], axis: int, *arrays: Any) -> Any:
    """The first array, with each other one's rows at its `places`."""
    result, at = arrays[0], lax.iota(jnp.int32, arrays[0].shape[axis])
    for rows, array in zip(places[1:], arrays[1:], strict=True):
        here = reduce(operator.or_, (at == row for row in rows))
        result = lax.select(lax.broadcast_in_dim(here, array.shape, (axis,)), array, result)
    return result


def _take(rows: _Rows, axis: int, array: Any) -> Any:
    """These rows of `array`, by one roll or one pad where that is enough."""
    length, total = array.shape[axis], sum(run.length for run in rows)
    copied = [(run.start, run.step, run.length) for run in rows if run.start is not None]
    start, _, count = copied[0]
    if len(copied) < len(rows):
        low = rows[0].length * (rows[0].start is None)
        if total == length and count == length - abs(low - start):
            return roll_p.bind(array, axis=axis, rows=low - start, wraps=False)
        stretch = lax.slice_in_dim(array, start, start + count, axis=axis)
        return padded(stretch, axis, (low, total - low - count, 0))
    if copied == [(start, 1, length - start), (0, 1, start)]:
        return roll_p.bind(array, axis=axis, rows=count, wraps=True)
    parts = []
    for start, step, count in copied:
        first, last = sorted((start, start + step * (count - 1)))
        part = lax.slice_in_dim(array, first, last + 1, axis=axis)
        shape = (*part.shape[:axis], count, *part.shape[axis + 1 :])
        parts.append(lax.rev(part, (axis,)) if step < 0 else jnp.broadcast_to(part, shape))
    return lax.concatenate(parts, axis)


class _Origins:
    """Follows a value back through the operations that `jnp.pad` is made of."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._known = graph, dict[int, _Rearranged]()

    def copy(self, value: int, depth: int) -> _Rearranged:
        """The earliest value that this one copies, which may be itself."""
        if value not in self._known:
            op, shape = self.graph.maker(value), self.graph.types[value].shape
            follows = op and op.primitive and depth and value not in self.graph.barred
            found = self._result(op, shape, depth - 1) if op and follows else None
            self._known[value] = found or _Rearranged(value, tuple(map(_all, shape)))
        return self._known[value]

    def _result(self, op: Op, shape: tuple[int, ...], depth: int) -> _Rearranged | None:
        graph, name, params = self.graph, op.primitive, op.eqn.params
        if name == "concatenate":
            parts = [self.copy(value, depth) for value in op.operands if graph.types[value].size]
            return _concatenated(parts, params["dimension"])
        rows: Iterable[_Rows]
        if name == "slice" and set(params["strides"] or (1,)) == {1}:
            base, before = self.copy(op.operands[0], depth)
            rows = map(_cut, before, params["start_indices"], params["limit_indices"])
        elif name == "rev":
            base, before = self.copy(op.operands[0], depth)
            rows = (_reversed(x) if d in params["dimensions"] else x for d, x in enumerate(before))
        elif name == "pad" and _adds_zeros(graph, op):
            base, before = self.copy(op.operands[0], depth)
            rows = (
                _merged([_Run(None, 0, low), *own, _Run(None, 0, high)])
                for own, (low, high, _) in zip(before, params["padding_config"], strict=True)
            )
        elif name == "reshape" and (repeated := _repeated(graph, op)) is not None:
            base, before = self.copy(repeated, depth)
            rows = (
                own if was == now else (_Run(own[0].start, 0, now),)
                for own, was, now in zip(before, graph.types[repeated].shape, shape, strict=True)
            )
        else:
            return None
        return _Rearranged(base, tuple(rows))


def _adds_zeros(graph: Graph, pad: Op) -> bool:
    fill, config = known_scalar(graph, pad.operands[1]), pad.eqn.params["padding_config"]
    is_zero = fill is not None and not any(fill.tobytes())  # which -0.0 is not
    return is_zero and all(low >= 0 and high >= 0 and not gaps for low, high, gaps in config)


def _repeated(graph: Graph, reshape: Op) -> int | None:
    """The array whose dimensions of one row a broadcast and this reshape repeat, if they do."""
    broadcast = graph.maker(reshape.operands[0])
    if not broadcast or broadcast.primitive != "broadcast_in_dim":
        return None
    values = broadcast.operands[0], reshape.operands[0], reshape.results[0]
    first, middle, last = (graph.types[value].shape for value in values)
    kept = [[d for d, size in enumerate(shape) if size != 1] for shape in (middle, last)]
    if reshape.eqn.params["dimensions"] or [middle[d] for d in kept[0]] != [
        last[d] for d in kept[1]
    ]:
        return None
    moved, places = dict(zip(*kept, strict=True)), broadcast.eqn.params["broadcast_dimensions"]
    stays = all(size == 1 or moved[places[d]] == d for d, size in enumerate(first))
    return values[0] if stays and len(first) == len(last) else None


def _concatenated(parts: Sequence[_Rearranged], axis: int) -> _Rearranged | None:
    if len({(base, rows[:axis], rows[axis + 1 :]) for base, rows in parts}) != 1:
        return None
    (base, rows), along = parts[0], _merged(run for part in parts for run in part.rows[axis])
    return _Rearranged(base, (*rows[:axis], along, *rows[axis + 1 :]))


def _all(length: int) -> _Rows:
    return (_Run(0, 1, length),)


def _shifted(length: int, by: int) -> _Rows:
    """Every row `by` places further on, with zeros in the places that this leaves."""
    moved = _Run(max(-by, 0), 1, length - abs(by))
    return _merged([_Run(None, 0, by), moved, _Run(None, 0, -by)])


def _merged(runs: Iterable[_Run]) -> _Rows:
    """The same rows, without empty runs, and with any that continue each other joined."""
    found: list[_Run] = []
    for start, step, length in (run for run in runs if run.length > 0):
        run = _Run(start, 0 if start is None else 1 if length == 1 else step, length)
        last = found[-1] if found else None
        follows = last and start == (None if last.start is None else last.start + last.length)
        if last and follows and last.step == run.step == (start is not None):
            found[-1] = last._replace(length=last.length + length)
        else:
            found.append(run)
    return tuple(found)


def _cut(rows: _Rows, first: int, end: int) -> _Rows:
    parts = []
    for start, step, length in rows:
        skipped = max(first, 0)
        at = None if start is None else start + step * skipped
        parts.append(_Run(at, step, min(end, length) - skipped))
        first, end = first - length, end - length
    return _merged(parts)


def _reversed(rows: _Rows) -> _Rows:
    return _merged(
        _Run(None if start is None else start + step * (length - 1), -step, length)
        for start, step, length in reversed(rows)
    )
