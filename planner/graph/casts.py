"""Moves narrowing casts of a loop's inputs out of the loop.

A weight that each trip casts to bfloat16 can then be gathered once in that type, for the forward
and the backward loop alike. The price is the memory of the cast copy.
"""

from collections import defaultdict
from dataclasses import replace

import jax.numpy as jnp

from planner.graph.ir import Crossing, Graph, Op, Role
from planner.graph.prune import prune


def hoist_casts(graph: Graph) -> Graph:
    """`graph` itself if it has no such cast. Each pass lifts them out of one loop."""
    while lifted := _liftable(graph):
        graph = _without_echoes(_lift(graph, lifted))
    return graph


def _liftable(graph: Graph) -> dict[int, Op]:
    """By port: a cast that stands for everything that the loop's body does with it."""
    found = {}
    for number, port in enumerate(graph.ports):
        ends = [graph.ops[end] for end in graph.port_ops[number]]
        if port.crossing not in (Crossing.SHARED, Crossing.SLICED) or len(ends) != 2:
            continue
        if graph.scopes[ends[1].scope].kind == "cond" or port.type.host or port.type.size <= 1:
            continue
        users = [graph.ops[user] for user, _ in graph.uses[ends[1].results[0]]]
        casts = all(_narrows(graph, user) for user in users)
        if casts and len({graph.types[user.results[0]].dtype for user in users}) == 1:
            found[number] = users[0]
    return found


def _narrows(graph: Graph, op: Op) -> bool:
    if op.primitive != "convert_element_type":
        return False
    source, result = graph.types[op.operands[0]], graph.types[op.results[0]]
    return result.itemsize < source.itemsize and jnp.issubdtype(result.dtype, jnp.floating)


def _lift(graph: Graph, casts: dict[int, Op]) -> Graph:
    types, ports, ops = list(graph.types), list(graph.ports), []
    made: dict[tuple[int, int, object], int] = {}
    narrowed: set[int] = set()
    renamed: dict[int, int] = {}
    for op in graph.ops:
        is_lifted = op.role is Role.PRIMITIVE and not narrowed.isdisjoint(op.operands)
        op = op._replace(operands=tuple(renamed.get(value, value) for value in op.operands))
        if op.port in casts:
            cast = casts[op.port]
            like = graph.types[cast.results[0]]
            (value,) = op.operands + op.results
            kind = types[value]._replace(dtype=like.dtype, itemsize=like.itemsize)
            if op.role is Role.SOURCE:
                types[value], ports[op.port] = kind, ports[op.port]._replace(type=kind)
                narrowed.add(value)
            else:
                key = op.scope, value, like.dtype
                if key not in made:
                    made[key] = len(types)
                    types.append(kind)
                    cast = cast._replace(scope=op.scope, phase=op.phase)
                    ops.append(cast._replace(operands=(value,), results=(made[key],)))
                op = op._replace(operands=(made[key],))
        elif is_lifted:
            renamed[op.results[0]] = op.operands[0]
            continue
        ops.append(op)
    return replace(graph, ops=tuple(ops), types=tuple(types), ports=tuple(ports))


def _without_echoes(graph: Graph) -> Graph:
    """A scan that stacks the very slices that it was given need not: its input will do."""
    sinks: dict[int, list[int]] = defaultdict(list)
    for op in graph.ops:
        if op.role is Role.SINK:
            sinks[op.port] += op.operands
    renamed: dict[int, int] = {}
    ops = []
    for op in graph.ops:
        if op.role is Role.SOURCE and graph.ports[op.port].crossing is Crossing.STACKED:
            maker = graph.producers[sinks[op.port][0]]
            port = graph.ops[maker].port if maker >= 0 else -1
            if port >= 0 and graph.ports[port].crossing is Crossing.SLICED:
                renamed[op.results[0]] = renamed.get(sinks[port][0], sinks[port][0])
        ops.append(op._replace(operands=tuple(renamed.get(value, value) for value in op.operands)))
    return prune(replace(graph, ops=tuple(ops)))
