"""Rewrites each scan over layers as a loop of ticks, around a scan over one stage's layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from planner.graph.edit import Editor, in_scope_order
from planner.graph.ir import EdgeKind, Graph, Op
from planner.graph.loops import NewScan
from planner.graph.prune import prune
from planner.rules.accumulate import accumulate_p
from planner.rules.resizing import roll_p
from planner.transforms.microbatches import resizing
from planner.transforms.microbatches.forms import TERM, Form
from planner.transforms.microbatches.marks import Mark
from planner.transforms.microbatches.part import COUNTER, PartWriter
from planner.transforms.pipelines import glue
from planner.transforms.pipelines.layers import Layers, find_layers
from planner.transforms.pipelines.side_by_side import SideBySide


class Staging(NamedTuple):
    """A pipeline of `stages` along the mesh's `axis`, for a batch in `count` parts."""

    axis: str
    stages: int
    count: int  # type: ignore[assignment]

    @property
    def ticks(self) -> int:
        return self.count + self.stages - 1


def pipelined(graph: Graph, staging: Staging) -> Graph:
    """Raises an `Obstacle` if it cannot be."""
    layers = find_layers(graph, staging.stages, staging.count)
    editor, stores = Editor(layers.graph), _Stores({}, {})
    together = SideBySide(editor, staging.axis, staging.stages)
    replaced = {index for forms in layers.scans.values() for index in forms.wants}
    for index, op in editor:
        if index in layers.scans:
            _Ticks(together, layers, index, staging, stores).write()
        elif index not in replaced:
            editor.add(op)
    return in_scope_order(prune(editor.finish()))


class _Stores(NamedTuple):
    """What one scan leaves for the next, by the old graph's stack."""

    by_tick: dict[int, tuple[int, Form]]
    """For one of parts: `[ticks, a stage's layers, ...]`."""
    by_stage: dict[tuple[int, int], int]
    """For any other, in a scope: `[a stage's layers, stages, ...]`."""


class _Ticks:
    """Rewrites one scan. Its four lists are the code before and after each of the two loops."""

    def __init__(
        self, together: SideBySide, layers: Layers, region: int, staging: Staging, stores: _Stores
    ) -> None:
        self.together, self.editor, self.graph = together, together.editor, layers.graph
        self.marks, self.forms, self.stores = layers.marks, layers.scans[region], stores
        self.staging, self.stages, self.count = staging, staging.stages, staging.count
        at = self.graph.ops[region]
        self.old = self.graph.scopes[at.detail[0]]
        eqn = at.eqn.replace(params={**at.eqn.params, "unroll": 1})
        self.ticks = NewScan(self.editor, at, eqn, staging.ticks)
        depth = -(-self.old.trips // self.stages)
        self.layers = NewScan(self.editor, self.ticks.inside, at.eqn, depth, at.detail[0])
        busy = self.count / staging.ticks * self.old.trips / (depth * self.stages)
        self.ticks.describe(axis=staging.axis, busy=busy)
        self.first, self.last = (
            (self.stages - 1, 0) if eqn.params["reverse"] else (0, self.stages - 1)
        )
        self.before, self.after = (
            _Code(self.editor.ops, self.ticks.outside),
            _Code([], self.ticks.outside),
        )
        self.opening, self.closing = _Code([], self.ticks.inside), _Code([], self.ticks.inside)
        self.body = _Code([], self.layers.inside)

        self.tick = self.ticks.slice(self._add(self.before, _numbers, length=staging.ticks))
        self.parts = self._add(self.opening, self._parts, self.tick, staged=0)
        sizes = {"stages": self.stages, "count": self.count}
        self.busy = self._add(self.opening, glue.is_busy, self.tick, staged=0, **sizes)

    def write(self) -> None:
        graph, editor, scope = self.graph, self.editor, self.layers.scope
        writer = PartWriter(editor, self.marks, self.forms.values, self.forms.wants, self.count)
        writer.counters[scope], editor.ops = editor.value(COUNTER), []
        for index in self.forms.wants:
            if graph.ops[index].scope != self.old.parent:
                writer.write(index, graph.ops[index].scope)
        ops, given = editor.ops, {writer.counters[scope]: self.layers.share(self.parts)}
        edges = [edge for edge in self.old.edges if graph.edge_ops[edge]]
        entered = {e: self._enter(e) for e in edges if graph.edges[e].kind is not EdgeKind.STACKED}
        given |= {
            op.results[0]: entered[op.edge][0] for op in ops if op.edge in entered and op.results
        }
        editor.ops = self.body.ops
        for edge, value in self.together.write(ops, given, scope).items():
            editor.ops = self.body.ops
            whole = (
                self._carry(edge, value, *entered[edge])
                if edge in entered
                else self._stack(edge, value)
            )
            editor.rename(self._outer(edge), whole)
        tick = [*self.opening.ops, *self.layers.around(self.body.ops), *self.closing.ops]
        editor.ops = [*self.before.ops, *self.ticks.around(tick), *self.after.ops]

    def _enter(self, edge: int) -> tuple[int, int]:
        """What a layer gets through one of the old edges; and for a carry, what a tick does."""
        old, kind = self.graph.at_edge(edge), self.graph.edges[edge].kind
        whole, (form,) = self.editor.current(old), self.forms.wants[self.graph.edge_ops[edge][0]]
        part = functools.partial(glue.one_part, form=form, count=self.count)
        if kind is EdgeKind.SLICED:
            if (stored := self.stores.by_tick.get(old)) and stored[1] == form:
                return self.layers.slice(self.ticks.slice(stored[0])), -1
            blocks = self.ticks.share(self._by_stage(old))
            if form:
                blocks = self._add(
                    self.opening, jax.vmap(part, (1, 0), 1), blocks, self.parts, staged=1
                )
            return self.layers.slice(blocks), -1
        whole = self.ticks.share(whole)
        if kind is EdgeKind.SHARED:
            if form:
                whole = self._add(
                    self.opening, jax.vmap(part, (None, 0)), whole, self.parts, staged=0
                )
            return self.layers.share(whole), -1
        number = self._add(
            self.opening, glue.part_of, self.tick, stage=self.first, count=self.count
        )
        new = self._add(self.opening, part, whole, number)
        shape, dtype, *_ = self.editor.types[new]
        held = self._zeros((self.stages, *shape), dtype, 0)
        start = self._add(self.opening, glue.fed, held, new, staged=0, stage=self.first)
        return self.layers.carry(start), held

    def _carry(self, edge: int, value: int, old: int, held: int) -> int:
        """Hands a carry to the next layer and the next stage. Returns it whole, after them all."""
        new = self.together.along(value, 0, self.body.at)
        if self.old.trips % self.stages:
            new = self._add(self.body, glue.where, self._is_real, new, old, staged=0)
        done, rows = self.layers.hand_on(old, new), 1 if self.first < self.last else self.stages - 1
        moved = self._add(self.closing, roll_p.bind, done, staged=0, axis=0, rows=rows, wraps=True)
        self.ticks.hand_on(held, moved)
        (form,) = self.forms.wants[self.graph.edge_ops[edge][0]]
        own: dict[str, Any] = {"stage": self.last, "form": form, "count": self.count}
        return self._add(self.after, glue.collected, self.ticks.stack(done), **own)

    def _stack(self, edge: int, value: int) -> int:
        """Stores what a layer gives. Returns the whole stack, which may never be read."""
        (form,), types = self.forms.wants[self.graph.edge_ops[edge][0]], self.editor.types
        dim = types[value].stage or 0 if isinstance(form, Mark) else 0
        shape, dtype, *_ = types[value := self.together.along(value, dim, self.body.at)]
        if isinstance(form, Mark):
            mark, by_tick = (
                Mark(form.dim + 1, form.stride),
                self.ticks.stack(self.layers.stack(value)),
            )
            self.stores.by_tick[self._outer(edge)] = by_tick, mark
            own: dict[str, Any] = {"dim": dim + 2, "mark": mark, "count": self.count}
            blocks, at = self._add(self.after, glue.joined, by_tick, staged=0, **own), 0
        else:
            shape = (self.layers.trips, *shape)
            old = self._zeros(
                shape, resizing.wide(dtype) if form is TERM else dtype, 1, by_trip=True
            )
            if form is TERM:
                so_far, busy = self.layers.carry(old, by_trip=True), self.layers.share(self.busy)
                more = self._add(
                    self.body, accumulate_p.bind, so_far, value, self._layer, busy, staged=1
                )
                new = self.layers.hand_on(so_far, more)
            else:
                made = self.layers.stack(value)
                new = self._add(self.closing, glue.where, self.busy, made, old, staged=1, dim=1)
            blocks, at = self.ticks.hand_on(old, new), 1
        return self._add(
            self.after, glue.by_layer, blocks, dim=at, layers=self.old.trips, dtype=dtype
        )

    def _by_stage(self, old: int) -> int:
        """A stack with each stage's block of it. A forward and a backward pass share one."""
        if (key := (old, self.old.parent)) not in self.stores.by_stage:
            whole = self.editor.current(old)
            blocks = self._add(self.before, glue.by_stage, whole, staged=0, stages=self.stages)
            self.stores.by_stage[key] = self.together.along(blocks, 1, self.before.at)
        return self.stores.by_stage[key]

    @functools.cached_property
    def _layer(self) -> int:
        """The number of the layer within its stage."""
        return self.layers.slice(self._add(self.opening, _numbers, length=self.layers.trips))

    @functools.cached_property
    def _is_real(self) -> int:
        """By stage: whether its layer is one of the user's, and does not only fill it up."""

        def is_real(layer: Any) -> Any:
            return _numbers(length=self.stages) * self.layers.trips + layer < self.old.trips

        return self._add(self.body, is_real, self._layer, staged=0)

    def _parts(self, tick: Any) -> Any:
        return glue.part_of(tick, stage=_numbers(length=self.stages), count=self.count)

    def _zeros(self, shape: Sequence[int], dtype: Any, dim: int, by_trip: bool = False) -> int:
        """A carry of the ticks."""
        zeros = self._add(self.before, jnp.zeros, staged=dim, shape=tuple(shape), dtype=dtype)
        return self.ticks.carry(zeros, by_trip=by_trip)

    def _outer(self, edge: int) -> int:
        return self.graph.ops[self.graph.edge_ops[edge][-1]].results[0]

    def _add(
        self,
        place: "_Code",
        fn: Callable[..., Any],
        *operands: int,
        staged: int = -1,
        **fixed: Any,
    ) -> int:
        """Traces a function there. Its result may have the stages along the dimension `staged`."""
        self.editor.ops = place.ops
        value = self.editor.trace(functools.partial(fn, **fixed), operands, place.at)
        return value if staged < 0 else self.together.marked(value, staged)


class _Code(NamedTuple):
    ops: list[Op]
    at: Op


def _numbers(*, length: int) -> Any:
    return lax.iota(np.int32, length)
