"""Moves broadcasts into the scans that read them, where they fuse.

Differentiation hoists whatever is the same on every trip. A mask that is broadcast to the size of
the scores would then be stored, and be read again by each layer.
"""

from planner.graph.edit import Editor
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.prune import prune

_GROWTH = 4


def sink_broadcasts(graph: Graph) -> Graph:
    """`graph` itself if it has no such broadcast. Each pass takes them into one loop."""
    while found := _sinkable(graph):
        editor, given = Editor(graph), dict[int, int]()
        for edge, broadcast in found.items():
            given[edge] = broadcast.operands[0]
            editor.edges[edge] = graph.edges[edge]._replace(type=graph.types[given[edge]])
        for _, op in editor:
            if op.edge not in found:
                editor.add(op)
            elif op.kind is OpKind.SINK:
                editor.add(op, operands=(given[op.edge],))
            else:
                small = editor.make(op, editor.edges[op.edge].type)
                editor.add(found[op.edge], operands=(small,), results=op.results, scope=op.scope)
        graph = prune(editor.finish())
    return graph


def _sinkable(graph: Graph) -> dict[int, Op]:
    """By edge: the broadcast that makes what enters it."""
    found = {}
    for number, (edge, ends) in enumerate(zip(graph.edges, graph.edge_ops, strict=True)):
        if edge.kind is EdgeKind.SHARED and ends and not edge.type.opaque:
            maker, scope = graph.maker(graph.at_edge(number)), graph.ops[ends[-1]].scope
            if (
                maker
                and maker.primitive == "broadcast_in_dim"
                and graph.scopes[scope].kind == "scan"
            ):
                grows = _GROWTH * graph.types[maker.operands[0]].size <= edge.type.size
                found.update({number: maker} if grows and len(maker.operands) == 1 else {})
    return found
