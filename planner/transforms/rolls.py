"""Finds `jnp.roll`, which JAX traces as two slices and a concatenation, and makes it one operation.

Along a split dimension, it then takes one permute of the edge.
"""

from functools import partial

from planner.graph.edit import Replacement, replace_ops
from planner.graph.ir import Graph, Op
from planner.rules.resizing import roll_p


def join_rolls(graph: Graph) -> Graph:
    """`graph` itself if it has no roll."""
    return replace_ops(graph, partial(_roll, graph))


def _roll(graph: Graph, op: Op) -> Replacement | None:
    """For an operation that puts the two parts of one array together the other way round."""
    if op.primitive != "concatenate" or len(op.operands) != 2:
        return None
    tail, head = map(graph.maker, op.operands)
    if not (tail and head and tail.primitive == head.primitive == "slice"):
        return None
    array, axis = head.operands[0], op.eqn.params["dimension"]
    kind = graph.types[array]
    if tail.operands != head.operands or kind != graph.types[op.results[0]] or kind.host:
        return None
    if any(step != 1 for each in (tail, head) for step in each.eqn.params["strides"] or ()):
        return None
    # The lengths add up, so the parts meet if each has its end of the array.
    first, last = head.eqn.params["start_indices"][axis], tail.eqn.params["limit_indices"][axis]
    has_both = not any(graph.types[value].opaque for value in op.operands)
    if not has_both or (first, last) != (0, kind.shape[axis]):
        return None
    rows = graph.types[op.operands[0]].shape[axis]
    return partial(roll_p.bind, axis=axis, rows=rows, wraps=True), [array]
