"""Drops the operations that no result and no effect depends on, inside regions too."""

from dataclasses import replace

from planner.graph.ir import Crossing, Graph, Op, Role


def prune(graph: Graph) -> Graph:
    """`graph` without dead code. Arguments stay, used or not."""
    ops = graph.ops
    regions = {
        scope: index
        for index, op in enumerate(ops)
        if op.role is Role.REGION
        for scope in op.detail
    }
    pending = [index for port in graph.arguments + graph.results for index in graph.port_ops[port]]
    pending += [index for index, op in enumerate(ops) if _has_effects(op)]
    live = [False] * len(ops)
    while pending:
        index = pending.pop()
        if index < 0 or live[index]:
            continue
        live[index] = True
        op = ops[index]
        pending += [graph.producers[value] for value in op.operands]
        if op.scope:
            pending.append(regions[op.scope])
        if op.role is Role.SOURCE:
            pending += [end for end in graph.port_ops[op.port] if ops[end].role is Role.SINK]
        elif op.role is Role.REGION:
            for port in graph.scopes[op.detail[0]].ports:
                if graph.ports[port].crossing is Crossing.CONTROL:
                    pending += graph.port_ops[port]
        if op.role is Role.SINK and graph.ports[op.port].crossing is Crossing.CARRIED:
            # The outer source stands for the carry's buffer, even if nothing reads it.
            pending.append(graph.port_ops[op.port][-1])

    kept = []
    for op, alive in zip(ops, live, strict=True):
        if op.role is Role.BARRIER:
            made = tuple(v for v in op.operands if graph.producers[v] >= 0)
            operands = tuple(v for v in made if live[graph.producers[v]])
            op, alive = op._replace(operands=operands), bool(operands)
        if alive:
            kept.append(op)
    return replace(graph, ops=tuple(kept))


def _has_effects(op: Op) -> bool:
    if op.role is not Role.PRIMITIVE:
        return False
    return bool(op.eqn.effects) or op.eqn.primitive.name == "dce_sink"
