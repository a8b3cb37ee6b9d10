"""Computes a stencil's update where it will be written, so that it need not be moved there.

In `u.at[1:-1].set(u[2:] + u[:-2])` the sum is two rows shorter than `u`. Its blocks do not line up
with `u`'s, so both slices and the write would each fetch a halo, one after the other. If the sum is
taken over all of `u`, rolled by one row each way, only the rolls need any. Its rows outside the
window hold anything, and the write masks them.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from planner.graph.edit import Replacement
from planner.graph.ir import Graph, Op
from planner.rules.dtypes import can_pad
from planner.rules.elementwise import ARITHMETIC
from planner.rules.resizing import roll_p
from planner.transforms.constant_indices import Window

_MOST_OPERATIONS = 256


def aligned_update(graph: Graph, write: Op, update: int, window: Window) -> Replacement | None:
    """A function that gives an array of the written one's shape, with `update` in its `window`.

    There is one if the update is arithmetic on scalars and on slices of arrays of that shape, and
    if nothing else needs that arithmetic.
    """
    shape, part = graph.types[write.operands[0]].shape, graph.types[update].shape
    steps, slices, scalars = dict[int, Op](), dict[int, Op](), set[int]()
    pending = [update]
    while pending:
        if (value := pending.pop()) in steps:
            continue
        op, kind = graph.maker(value), graph.types[value]
        if not kind.shape:
            scalars.add(value)
        elif not op or kind.shape != part or value in graph.barred:
            return None
        elif op.primitive == "slice" and _is_alike(graph, op, shape, window):
            slices[value] = op
        elif _is_arithmetic(graph, op) and len(steps) < _MOST_OPERATIONS:
            steps[value] = op
            pending += op.operands
        else:
            return None
    inside = {graph.producers[value] for value in (*steps, write.results[0])}
    if any(user not in inside for value in steps for user, _ in graph.uses[value]):
        return None
    inputs = sorted(scalars | {op.operands[0] for op in slices.values()})

    def compute(*arrays: Any) -> Any:
        known, moved = dict(zip(inputs, arrays, strict=True)), dict[tuple[int, ...], Any]()
        for value, op in slices.items():
            key, array = op.operands[:1], known[op.operands[0]]
            for axis, start in enumerate(op.eqn.params["start_indices"]):
                key += (rows := window[axis].start - start,)
                if rows and key not in moved:
                    moved[key] = roll_p.bind(array, axis=axis, rows=rows, wraps=False)
                array = moved[key] if rows else array
            known[value] = array
        for value in sorted(steps, key=graph.producers.__getitem__):
            known[value] = _bound(steps[value], shape)(*(known[v] for v in steps[value].operands))
        return known[update]

    return compute, inputs


def _is_alike(graph: Graph, op: Op, shape: tuple[int, ...], window: Window) -> bool:
    """Whether a slice is the window of an array of this shape, but for where it starts."""
    array, part = graph.types[op.operands[0]], graph.types[op.results[0]].shape
    strides = op.eqn.params["strides"] or (1,) * len(part)
    alike = (
        len(rows) == n and rows.step == s for rows, n, s in zip(window, part, strides, strict=True)
    )
    return array.shape == shape and can_pad(array) and all(alike)


def _is_arithmetic(graph: Graph, op: Op) -> bool:
    if op.primitive == "broadcast_in_dim":
        return not graph.types[op.operands[0]].shape
    # The incomplete gamma and beta functions loop until every element converges, even a masked one.
    loops = "gamma" in op.primitive or "beta" in op.primitive
    return op.primitive == "convert_element_type" or (op.primitive in ARITHMETIC and not loops)


def _bound(op: Op, shape: tuple[int, ...]) -> Callable[..., Any]:
    """The operation, for arrays of this shape."""
    if op.primitive == "broadcast_in_dim":
        return lambda scalar: jnp.broadcast_to(scalar, shape)
    params = {k: None if k in ("sharding", "out_sharding") else v for k, v in op.eqn.params.items()}
    return lambda *operands: op.eqn.primitive.bind(*operands, **params)
