"""Rebuilds loops and branches around their planned bodies."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from planner.graph.ir import EdgeKind, Graph, Op

Held = dict[int, Any]
"""Arrays by edge."""
RunScope = Callable[[int, Mapping[int, Any]], Held]
"""Replays a scope, given what its sources give, and returns what its sinks took."""


def run_region(graph: Graph, op: Op, entering: Held, run: RunScope) -> Held:
    """What leaves the region through each edge, given what its outer sinks took."""
    scope = graph.scopes[op.detail[0]]

    def through(edge_kind: EdgeKind, held: Held) -> Held:
        edges = (edge for edge in scope.edges if graph.edges[edge].kind is edge_kind)
        return {edge: held[edge] for edge in edges if edge in held}

    shared, first = through(EdgeKind.SHARED, entering), through(EdgeKind.CARRIED, entering)
    params = op.eqn.params
    if scope.kind == "scan":

        def trip(carried: Held, sliced: Held) -> tuple[Held, Held]:
            own = _tied(graph, carried, sliced) if scope.parts else carried | sliced
            taken = run(op.detail[0], shared | own)
            return through(EdgeKind.CARRIED, taken), through(EdgeKind.STACKED, taken)

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = jax.lax.scan(trip, first, through(EdgeKind.SLICED, entering), **options)
        return last | stacked

    if scope.kind == "while":

        def test(carried: Held) -> Any:
            (predicate,) = run(op.detail[0], shared | carried).values()
            return predicate

        def body(carried: Held) -> Held:
            return run(op.detail[1], shared | carried)

        (control,) = through(EdgeKind.CONTROL, dict(enumerate(graph.edges))).values()
        if control.type.shape:
            return _each_while(test, body, first)
        return jax.lax.while_loop(test, body, first)

    branches = [lambda scope=scope: run(scope, shared) for scope in op.detail]
    if platforms := params.get("branches_platforms"):
        pairs = zip(platforms, branches, strict=True)
        by_name = {name: branch for names, branch in pairs for name in names or ("default",)}
        return jax.lax.platform_dependent(**by_name)
    (index,) = through(EdgeKind.CONTROL, entering).values()
    return jax.lax.switch(index, branches)


def _tied(graph: Graph, carried: Held, sliced: Held) -> Held:
    """Both, with the slices made to follow from the largest carry.

    A microbatch depends on no earlier one. So to gather one of its activations a trip ahead, XLA's
    GPU compiler would run all that leads up to that twice. A scalar carry does not deter it.
    """
    if not (carried and sliced):
        return carried | sliced
    most = max(carried, key=lambda edge: graph.edges[edge].type.nbytes)
    tied: Held = jax.lax.optimization_barrier({most: carried[most], **sliced})
    return carried | tied


def _each_while(test: Callable[[Held], Any], body: Callable[[Held], Held], first: Held) -> Held:
    """A loop under `vmap`: it runs until all are done, and leaves those that are done alone."""

    def step(state: tuple[Any, Held]) -> tuple[Any, Held]:
        going, carried = state

        def choose(new: Any, old: Any) -> Any:
            mask = jax.lax.broadcast_in_dim(going, new.shape, tuple(range(going.ndim)))
            return jax.lax.select(mask, new, old)

        carried = jax.tree.map(choose, body(carried), carried)
        return test(carried), carried

    return jax.lax.while_loop(lambda state: jnp.any(state[0]), step, (test(first), first))[1]
