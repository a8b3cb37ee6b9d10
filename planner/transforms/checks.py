"""Keeps Equinox's `error_if` from holding a whole copy of the arrays that it guards.

It is a `cond` that hands those arrays on, or else runs callbacks that raise the error. These
claim to return the arrays, so XLA would set their whole size aside on every device, although they
give no data. Here they return scalars, which are then broadcast. Their branch is given no trips,
since a step that takes it never ends: the branch that passes is the one to price.
"""

from functools import partial

import jax
import jax.numpy as jnp

from planner import compat
from planner.graph.edit import Editor
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.prune import prune


def shrink_checks(graph: Graph) -> Graph:
    """`graph` itself if it has no such check."""
    failing = {
        index
        for index, op in enumerate(graph.ops)
        if op.primitive == "pure_callback" and compat.is_failed_check(op.eqn)
    }
    if not failing:
        return graph
    editor, scalars = Editor(graph), dict[int, int]()
    for index, op in editor:
        if index not in failing:
            editor.add(op)
            continue
        if graph.scopes[op.scope].kind == "cond":
            editor.scopes[op.scope] = graph.scopes[op.scope]._replace(trips=0)
        kinds = [graph.types[value] for value in op.results]
        results = tuple(editor.value(kind._replace(shape=(), opaque=False)) for kind in kinds)
        avals = tuple(jax.core.ShapedArray((), kind.dtype) for kind in kinds)
        eqn = op.eqn.replace(params={**op.eqn.params, "result_avals": avals})
        operands = tuple(scalars.get(value, value) for value in op.operands)
        editor.add(op, operands=operands, results=results, eqn=eqn)
        for old, kind, scalar in zip(op.results, kinds, results, strict=True):
            spread = editor.trace(partial(jnp.broadcast_to, shape=kind.shape), [scalar], op)
            editor.rename(old, spread)
            scalars[spread] = scalar
    return _reduce_on_failure(prune(editor.finish()))


def _reduce_on_failure(graph: Graph) -> Graph:
    """Moves a maximum that only a failing branch reads into that branch.

    Under `vmap`, the error's message is chosen by one over the batch, which takes an all-reduce.
    """
    late: dict[int, Op] = {}
    for op in graph.ops:
        if graph.edge_kind(op) is not EdgeKind.SHARED or not op.operands:
            continue
        maker = graph.maker(op.operands[0])
        if maker and maker.primitive == "reduce_max" and len(graph.uses[op.operands[0]]) == 1:
            sources = (graph.ops[end] for end in graph.edge_ops[op.edge][1:])
            scopes = [graph.scopes[each.scope] for each in sources if graph.uses[each.results[0]]]
            if all(scope.kind == "cond" and not scope.trips for scope in scopes):
                late[op.edge] = maker
    editor, waiting = Editor(graph), list[Op]()
    for _, op in editor:
        if op.kind is not OpKind.SOURCE:  # a scope's sources come first, in one run
            editor.ops += waiting
            waiting.clear()
        if not (maker := late.get(op.edge)):
            editor.add(op)
            continue
        kind = graph.types[maker.operands[0]]
        if op.operands:
            editor.edges[op.edge] = graph.edges[op.edge]._replace(type=kind)
            editor.add(op, operands=maker.operands)
        else:
            array = editor.make(op, kind)
            waiting.append(maker._replace(operands=(array,), results=op.results, scope=op.scope))
    return prune(editor.finish()) if late else graph
