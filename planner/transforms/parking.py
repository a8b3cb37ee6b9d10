"""Leaves some of the state in the host's memory between steps, and fetches it for its update."""

from collections.abc import Mapping

import jax

from planner.graph.edit import Editor
from planner.graph.ir import Graph, OpKind


def park(graph: Graph, state: Mapping[int, int]) -> Graph:
    """`state` has the number of the result that replaces each argument which is to move.

    Those that cannot are passed over, as when a saved plan is for another program.
    """
    editor, results = Editor(graph), len(graph.results)
    state = {a: r for a, r in state.items() if r < results and can_park(graph, a, r)}
    waiting = {graph.at_edge(graph.arguments[argument]) for argument in state}
    leaving = {graph.results[result] for result in state.values()}
    for edge in (*(graph.arguments[argument] for argument in state), *leaving):
        editor.edges[edge] = graph.edges[edge]._replace(
            type=graph.edges[edge].type._replace(host=True)
        )
    for value in waiting:
        editor.types[value] = graph.types[value]._replace(host=True)
    for index, op in editor:
        for value in waiting.intersection(op.operands if op.kind is not OpKind.BARRIER else ()):
            fetched = editor.trace(
                lambda x: jax.device_put(x, jax.memory.Space.Device), [value], op
            )
            editor.rename(value, fetched)
            op = op._replace(operands=tuple(map(editor.current, graph.ops[index].operands)))
        if op.edge in leaving:
            maker = graph.maker(graph.ops[index].operands[0])
            assert maker is not None
            sent = editor.trace(
                lambda x: jax.device_put(x, jax.memory.Space.Host), op.operands, maker
            )
            op = op._replace(operands=(sent,))
        editor.add(op)
    return editor.finish()


def can_park(graph: Graph, argument: int, result: int) -> bool:
    """Whether plain operations read the old value, and one makes the new."""
    old, new = graph.at_edge(graph.arguments[argument]), graph.at_edge(graph.results[result])
    ops = [graph.maker(new), *(graph.ops[user] for user, _ in graph.uses[old])]
    kind = graph.types[old]
    is_array = kind.size > 1 and not (kind.host or kind.opaque or graph.types[new].host)
    return is_array and all(op and op.kind in (OpKind.PIN, OpKind.PRIMITIVE) for op in ops)
