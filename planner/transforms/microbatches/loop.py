"""Rewrites a graph so that part of it runs as a scan over parts of one dimension.

Sums over the examples are added up in float32 or wider.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from planner.graph.edit import Editor, in_scope_order
from planner.graph.ir import Graph, Op, Phase
from planner.graph.loops import NewScan
from planner.graph.prune import prune
from planner.transforms.microbatches import resizing
from planner.transforms.microbatches.forms import TERM
from planner.transforms.microbatches.marks import Marks
from planner.transforms.microbatches.part import PartWriter
from planner.transforms.microbatches.region import PartsLoop


def looped(graph: Graph, marks: Marks, loop: PartsLoop, count: int) -> Graph:
    """The new scan's scope has `Scope.parts` set."""
    return in_scope_order(prune(_LoopWriter(graph, marks, loop, count).rewritten()))


class _LoopWriter(PartWriter):
    def __init__(self, graph: Graph, marks: Marks, loop: PartsLoop, count: int) -> None:
        super().__init__(Editor(graph), marks, loop.forms, loop.wants, count)
        self.loop, inside = loop, [graph.ops[index] for index in loop.inside]
        self.made = {value for op in inside for value in op.results}
        self.ready = {value for index in loop.before for value in graph.ops[index].results}
        first = max((op for op in inside if op.eqn), key=lambda op: bool(op.source()))
        phase = Phase.PLAIN if all(op.phase is Phase.PLAIN for op in inside) else Phase.FORWARD
        at = first._replace(scope=loop.scope, phase=phase)
        eqn = _scan().replace(source_info=first.eqn.source_info)
        self.scan = NewScan(self.editor, at, eqn, count)
        self.scan.describe(parts=True)

    def outside(self, value: int) -> int | None:
        return self.scan.share(value) if value in self.ready else None

    def rewritten(self) -> Graph:
        graph, editor, loop, scan = self.graph, self.editor, self.loop, self.scan
        own = [*loop.before, *loop.inside, *loop.after]
        editor.ops += [*graph.ops[: min(own)], *(graph.ops[index] for index in loop.before)]
        numbers = editor.trace(lambda: jnp.arange(self.count, dtype=np.int32), [], scan.outside)
        self.counters[scan.scope] = scan.slice(numbers)
        before, editor.ops = editor.ops, []
        for index in loop.inside:
            scope = graph.ops[index].scope
            self.write(index, scan.scope if scope == loop.scope else scope)
        body, joins = editor.ops, list[Op]()
        read = {value for index in loop.after for value in graph.ops[index].operands}
        for value in sorted(value for value in read if value in self.made):
            self._leave(value, before, body, joins)
        editor.ops = [*before, *scan.around(body), *joins]
        for op in map(graph.ops.__getitem__, loop.after):
            editor.add(op, operands=tuple(map(editor.current, op.operands)))
        editor.ops += graph.ops[max(own) + 1 :]
        return editor.finish()

    def _leave(self, value: int, before: list[Op], body: list[Op], joins: list[Op]) -> None:
        """Makes the whole value after the loop, adding operations to each of these lists."""
        editor, scan, maker = self.editor, self.scan, self.graph.maker(value)
        assert maker is not None
        form, kind = self.forms.get(value), editor.types[value]
        outside, inside = maker._replace(scope=self.loop.scope), maker._replace(scope=scan.scope)
        if form is TERM:
            editor.ops = before
            zeros = editor.trace(
                lambda: jnp.zeros(kind.shape, resizing.wide(kind.dtype)), [], outside
            )
            so_far, editor.ops = scan.carry(zeros), body
            total = editor.trace(lambda a, b: a + b.astype(a.dtype), [so_far, value], inside)
            outer = scan.hand_on(so_far, total, maker)
            whole: Callable[[Any], Any] = lambda x: x.astype(kind.dtype)  # noqa: E731
        else:
            outer = scan.stack(value, maker)
            whole = functools.partial(resizing.join, mark=form) if form else lambda x: x[0]
        editor.ops = joins
        editor.rename(value, editor.trace(whole, [outer], outside))


@functools.cache
def _scan() -> Any:
    """The equation of a scan, whose body and length are of no account."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        traced = jax.make_jaxpr(lambda x: jax.lax.scan(lambda c, _: (-c, None), x, length=2)[0])
        return traced(np.int32(0)).eqns[-1]
