"""The order in which XLA lists a program's operations, which is not the order of the trace.

It walks from the results back to the arguments, depth first, and lists each operation after its
operands. Propagation settles conflicts in this order.
"""

from planner.graph.ir import EdgeKind, Graph, OpKind


def post_order(graph: Graph) -> list[int]:
    """Every operation once. A region's own operations follow it, before its results."""
    needs, order, seen = dependencies(graph), list[int](), [False] * len(graph.ops)
    roots: list[list[int]] = [[] for _ in graph.scopes]
    returned = [op.kind is OpKind.SINK and not graph.is_outer(op) for op in graph.ops]
    for index in sorted(range(len(graph.ops)), key=lambda index: not returned[index]):
        roots[graph.ops[index].scope].append(index)

    def walk(scope: int) -> None:
        stack = [(index, False) for index in reversed(roots[scope])]
        while stack:
            index, is_ready = stack.pop()
            if is_ready:
                order.append(index)
                for inner in graph.ops[index].detail if index in regions else ():
                    walk(inner)
            elif not seen[index]:
                seen[index] = True
                stack.append((index, True))
                stack += [(each, False) for each in reversed(needs[index]) if not seen[each]]

    regions = {index for index, op in enumerate(graph.ops) if op.kind is OpKind.REGION}
    walk(0)
    return order


def dependencies(graph: Graph) -> list[list[int]]:
    """By operation: those of its scope that must come before it, in the order of its operands."""
    needs: list[list[int]] = []
    after = dict(enumerate(graph.producers))
    """By value: its maker, or the last barrier that it has passed."""
    region_of: dict[int, int] = {}
    for index, op in enumerate(graph.ops):
        found = [after[value] for value in op.operands if graph.producers[value] >= 0]
        if op.kind is OpKind.BARRIER:
            after.update(dict.fromkeys(op.operands, index))
        elif op.kind is OpKind.REGION:
            edges = graph.scopes[op.detail[0]].edges
            region_of.update(dict.fromkeys(edges, index))
            carries_first = sorted(edges, key=lambda e: graph.edges[e].kind is not EdgeKind.CARRIED)
            ends = (end for edge in carries_first for end in graph.edge_ops[edge])
            found = [end for end in ends if end < index]
        elif op.kind is OpKind.SOURCE and graph.is_outer(op):
            found = [region_of[op.edge]]
        needs.append(found)
    return needs
