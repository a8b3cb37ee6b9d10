"""Finds the `arange` in `x[jnp.arange(batch), chosen]`, and makes a batch dimension of it.

As it is written, any example could read or write any other's row. With a batch dimension each has
only its own, so the lookup can be split with the batch, and run on microbatches.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from planner.graph.edit import Replacement, replace_ops
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.replay import bind
from planner.graph.scalars import known_scalar

_SAME = ("copy", "name", "stage", "stop_gradient")


def batch_counted_indices(graph: Graph) -> Graph:
    """`graph` itself if it has no such gather or scatter."""
    return replace_ops(graph, partial(_batched, graph))


def _batched(graph: Graph, op: Op) -> Replacement | None:
    if op.primitive != "gather" and not op.primitive.startswith("scatter"):
        return None
    # The dimension numbers of both have these fields in this order, under other names.
    _, dropped, indexed, batching, index_batching = op.eqn.params["dimension_numbers"]
    array, indices = (graph.types[value] for value in op.operands[:2])
    joined = _origin(graph, op.operands[1])
    if joined is None or joined.primitive != "concatenate" or array.host or array.opaque:
        return None
    if (joined.eqn.params["dimension"] + 1, len(joined.operands)) != (
        len(indices.shape),
        len(indexed),
    ):
        return None
    pairs = dict(zip(batching, index_batching, strict=True))
    for d, column in zip(indexed, joined.operands, strict=True):
        along = _counts_along(graph, column)
        is_free = along is not None and along not in pairs.values() and d in dropped
        others = any(each != d and each not in pairs for each in indexed)
        if is_free and others and 1 < array.shape[d] == indices.shape[along or 0]:
            pairs[d] = along
    if len(pairs) == len(batching):
        return None
    return partial(_with_batches, op.eqn, dict(sorted(pairs.items()))), op.operands


def _with_batches(eqn: Any, pairs: dict[int, int], array: Any, indices: Any, *rest: Any) -> Any:
    numbers = eqn.params["dimension_numbers"]
    window, dropped, indexed, *_ = numbers
    kept = [n for n, d in enumerate(indexed) if d not in pairs]
    columns = lax.concatenate(
        [lax.slice_in_dim(indices, n, n + 1, axis=-1) for n in kept], indices.ndim - 1
    )
    dropped, indexed = (tuple(d for d in each if d not in pairs) for each in (dropped, indexed))
    numbers = type(numbers)(window, dropped, indexed, tuple(pairs), tuple(pairs.values()))
    return bind(eqn, [array, columns, *rest], dimension_numbers=numbers, indices_are_sorted=False)[
        0
    ]


def _counts_along(graph: Graph, value: int) -> int | None:
    """The dimension along which each element of an array is its own index, if there is one."""
    if (op := _origin(graph, value)) is None:
        return None
    kind = graph.types[value]
    if not jnp.issubdtype(kind.dtype, jnp.integer) or jnp.iinfo(kind.dtype).max < max(
        kind.shape, default=0
    ):
        return None
    if op.primitive == "iota":
        return int(op.eqn.params["dimension"])
    if op.primitive == "convert_element_type":
        return _counts_along(graph, op.operands[0])
    if (
        op.primitive == "broadcast_in_dim"
        and (own := _counts_along(graph, op.operands[0])) is not None
    ):
        dim = int(op.eqn.params["broadcast_dimensions"][own])
        return dim if kind.shape[dim] == graph.types[op.operands[0]].shape[own] else None
    if op.primitive == "select_n" and (test := _origin(graph, op.operands[0])):
        # Indexing wraps negative numbers round, and a count has none.
        is_count = test.primitive == "lt" and _counts_along(graph, test.operands[0]) is not None
        if is_count and known_scalar(graph, test.operands[1]) == 0:
            return _counts_along(graph, op.operands[1])
    return None


def _origin(graph: Graph, value: int) -> Op | None:
    """What computes a value, which may since have been handed into a loop or stored by one."""
    while op := graph.maker(value):
        kind = graph.edge_kind(op)
        if op.kind is OpKind.PIN or op.primitive in _SAME:
            value = op.operands[0]
        elif kind is EdgeKind.SHARED:
            value = graph.at_edge(op.edge)
        elif kind is EdgeKind.SLICED:
            stack = graph.maker(graph.at_edge(op.edge))
            if stack is None or graph.edge_kind(stack) is not EdgeKind.STACKED:
                return None
            value = graph.at_edge(stack.edge)
        else:
            break
    return op
