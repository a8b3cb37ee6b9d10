"""Computes only the part of a matmul that is read, as in `(hidden @ table)[:, -1]`.

The gradient of `concatenate([a, b]) @ w` is such a product too, if that of `a` is not needed. The
unread rows would cost FLOPs, and all the more in a plan that repeats the product to save a gather.
"""

from functools import partial
from typing import Any

from jax import lax

from planner.graph.edit import Editor
from planner.graph.ir import Graph, Op
from planner.graph.prune import prune

_WORTH_TRIMMING = 0.75
"""A dimension is trimmed if no more than this share of it is read."""

_Box = list[tuple[int, int]]
"""The first row and the end of each dimension."""


def trim_products(graph: Graph) -> Graph:
    """`graph` itself if every product is read for the most part."""
    boxes = {n: box for n, op in enumerate(graph.ops) if (box := _box_read(graph, op))}
    if not boxes:
        return graph
    editor, trimmed = Editor(graph), dict[int, tuple[int, _Box]]()
    for index, op in editor:
        if index in boxes:
            trimmed[op.results[0]] = _add_product(editor, op, boxes[index]), boxes[index]
        elif op.operands and op.operands[0] in trimmed:
            product, box = trimmed[op.operands[0]]
            for value, piece in _pieces(graph, op):
                own = [(a - at, b - at) for (a, b), (at, _) in zip(piece, box, strict=True)]
                editor.rename(value, _add_slice(editor, product, own, op))
        else:
            editor.add(op)
    return prune(editor.finish())


def _box_read(graph: Graph, op: Op) -> _Box | None:
    """For a product of which only slices are read: a box around those, if it is much smaller."""
    if op.primitive != "dot_general" or op.results[0] in graph.barred:
        return None
    users = [graph.ops[user] for user, _ in graph.uses[op.results[0]]]
    if not all(map(_cuts, users)) or any(graph.types[value].opaque for value in op.operands):
        return None
    pieces = [piece for user in users for _, piece in _pieces(graph, user)]
    if not pieces or any(a == b for piece in pieces for a, b in piece):
        return None
    box, shape = [], graph.types[op.results[0]].shape
    for d, size in enumerate(shape):
        first, end = min(piece[d][0] for piece in pieces), max(piece[d][1] for piece in pieces)
        box.append((first, end) if end - first <= _WORTH_TRIMMING * size else (0, size))
    return None if box == [(0, size) for size in shape] else box


def _cuts(op: Op) -> bool:
    is_slice = op.primitive == "slice" and set(op.eqn.params["strides"] or (1,)) == {1}
    return is_slice or op.primitive == "split"


def _pieces(graph: Graph, op: Op) -> list[tuple[int, _Box]]:
    """The results of a slice or a split that are needed, each with its place in the operand."""
    params = op.eqn.params
    if op.primitive == "slice":
        box = zip(params["start_indices"], params["limit_indices"], strict=True)
        return [(op.results[0], list(box))]
    found, axis, start = [], params["axis"], 0
    for value in op.results:
        piece = [(0, size) for size in graph.types[value].shape]
        piece[axis] = start, start + piece[axis][1]
        start = piece[axis][1]
        if graph.uses[value] or value in graph.barred:
            found.append((value, piece))
    return found


def _add_product(editor: Editor, op: Op, box: _Box) -> int:
    """Adds the product of the operands' parts that give this box of the result."""
    summed, batch = op.eqn.params["dimension_numbers"]
    operands, free = [], iter(box[len(batch[0]) :])
    for value, own_summed, own_batch in zip(op.operands, summed, batch, strict=True):
        given = dict(zip(own_batch, box, strict=False))
        part = [
            (0, size) if d in own_summed else given.get(d) or next(free)
            for d, size in enumerate(editor.types[value].shape)
        ]
        operands.append(_add_slice(editor, value, part, op))
    params = {**op.eqn.params, "out_sharding": None}
    return editor.trace(partial(op.eqn.primitive.bind, **params), operands, op)


def _add_slice(editor: Editor, value: int, box: _Box, at: Op) -> int:
    if box == [(0, size) for size in editor.types[value].shape]:
        return value

    def cut(array: Any) -> Any:
        return lax.slice(array, [first for first, _ in box], [end for _, end in box])

    return editor.trace(cut, [value], at)
