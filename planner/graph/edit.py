"""The one way to rewrite a graph: copy it operation by operation, and change some on the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from planner.graph.build import build_graph
from planner.graph.ir import Graph, Op, OpKind, Type
from planner.graph.prune import prune


class Editor:
    """Builds a new graph from an old one, which stays as it is and can be queried throughout.

    A pass iterates over the editor, and adds what should stand in each operation's place:

        editor = Editor(graph)
        for _, op in editor:
            if op.primitive == "copy":
                editor.rename(op.results[0], op.operands[0])
            else:
                editor.add(op)
        return editor.finish()

    Old values keep their numbers, and new ones follow them. Saved plans rely on that.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.ops: list[Op] = []
        self.types, self.constants = list(graph.types), dict(graph.constants)
        self.edges, self.scopes = list(graph.edges), list(graph.scopes)
        self._renamed: dict[int, int] = {}

    def __iter__(self) -> Iterator[tuple[int, Op]]:
        """Each old operation's index, and the operation with its operands renamed."""
        for index, op in enumerate(self.graph.ops):
            if not self._renamed.keys().isdisjoint(op.operands):
                op = op._replace(operands=tuple(map(self.current, op.operands)))
            yield index, op

    def rename(self, old: int, new: int) -> None:
        """Makes all later operations read the value `new` where they read `old`."""
        self._renamed[old] = new

    def current(self, value: int) -> int:
        """The value that stands for an old one."""
        return self._renamed.get(value, value)

    def value(self, kind: Type) -> int:
        """A new value, which an operation has yet to make."""
        self.types.append(kind)
        return len(self.types) - 1

    def add(self, op: Op, **changes: Any) -> int:
        """Appends an operation, with any of its fields changed. Returns its new index."""
        self.ops.append(op._replace(**changes) if changes else op)
        return len(self.ops) - 1

    def make(self, op: Op, result: Type, **changes: Any) -> int:
        """Appends an operation with one new result, and returns that value."""
        value = self.value(result)
        self.add(op, results=(value,), **changes)
        return value

    def trace(self, fn: Callable[..., Any], operands: Sequence[int], at: Op) -> int:
        """Appends the operations of the JAX function `fn`, and returns its one result.

        They get the scope, the phase and the source line of `at`. `fn` may have no control flow.
        """
        return self.inline(graph_of(fn, [self.types[value] for value in operands]), operands, at)[0]

    def inline(self, part: Graph, operands: Sequence[int], at: Op) -> list[int]:
        """The same for a function's graph, which may have several results."""
        first = len(self.types)
        self.types += part.types
        self.constants |= {first + value: content for value, content in part.constants.items()}
        numbers = [*operands, *range(first + len(operands), len(self.types))]
        for op in part.ops:
            if op.kind is OpKind.PRIMITIVE:
                ins, outs = (tuple(numbers[v] for v in side) for side in (op.operands, op.results))
                eqn = op.eqn.replace(source_info=(at.eqn or at.located() or op.eqn).source_info)
                self.add(Op(op.kind, ins, outs, at.scope, at.phase, at.context, eqn))
        return [numbers[part.at_edge(edge)] for edge in part.results]

    def finish(self) -> Graph:
        """The new graph. A pass that may leave dead code should `prune` it."""
        return replace(
            self.graph,
            ops=tuple(self.ops),
            types=tuple(self.types),
            constants=self.constants,
            scopes=tuple(self.scopes),
            edges=tuple(self.edges),
        )


def graph_of(fn: Callable[..., Any], kinds: Sequence[Type]) -> Graph:
    """That of a JAX function, for arrays of these types."""
    shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in kinds]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # not the user's
        return build_graph(jax.make_jaxpr(fn)(*shapes))


Replacement = tuple[Callable[..., Any], Sequence[int]]
"""A JAX function with one result, and the values that it takes."""


def replace_ops(graph: Graph, find: Callable[[Op], Replacement | None]) -> Graph:
    """`graph` with what `find` gives in each operation's place, or `graph` itself if nothing."""
    found = {index: each for index, op in enumerate(graph.ops) if (each := find(op))}
    if not found:
        return graph
    editor = Editor(graph)
    for index, op in editor:
        if index in found:
            fn, values = found[index]
            editor.rename(op.results[0], editor.trace(fn, list(map(editor.current, values)), op))
        else:
            editor.add(op)
    return prune(editor.finish())


def in_scope_order(graph: Graph) -> Graph:
    """With its scopes numbered in program order, as analyses expect, and the unused ones gone."""
    old = [0, *(scope for op in graph.ops if op.kind is OpKind.REGION for scope in op.detail)]
    new, editor = {scope: number for number, scope in enumerate(old)} | {-1: -1}, Editor(graph)
    editor.scopes = [graph.scopes[n]._replace(parent=new[graph.scopes[n].parent]) for n in old]
    for op in graph.ops:
        detail = tuple(map(new.get, op.detail)) if op.kind is OpKind.REGION else op.detail
        editor.add(op, scope=new[op.scope], detail=detail)
    return editor.finish()
