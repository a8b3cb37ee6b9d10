"""Rewrites a layer's operations so that all stages run them at once, as under `jax.vmap`.

A value that differs between stages gains a dimension, its type's `stage`. Others do not.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from planner.graph.edit import Editor, graph_of
from planner.graph.ir import EdgeKind, Graph, Op, OpKind, Type, spec_axes
from planner.graph.loops import stacked
from planner.graph.replay import bind
from planner.rules.elementwise import ARITHMETIC
from planner.transforms.pipelines.layers import Obstacle

_ANY_RANK = ARITHMETIC | {"convert_element_type", "name", "stop_gradient"}


class SideBySide:
    """Adds operations to an editor, for `stages` stages along the mesh's `axis`."""

    def __init__(self, editor: Editor, axis: str, stages: int) -> None:
        self.editor, self.axis, self.stages = editor, axis, stages
        self._new: dict[int, int] = {}
        self._graphs: dict[Hashable, Graph] = {}

    def write(self, ops: Sequence[Op], given: dict[int, int], scope: int) -> dict[int, int]:
        """Adds the body of the scan `scope`. `given` has what stands for the values of its sources.

        Its own sinks are left out. Returns what they would take, by edge.
        """
        editor, self._new = self.editor, given
        staged = {old for old, new in given.items() if editor.types[new].stage is not None}
        edges = _staged_edges(ops, staged)
        if (sink := next((x for x in ops if self._decides(x, edges)), None)) is not None:
            return self.write(self._without_region(ops, sink), given, scope)
        own, taken = editor.graph.scopes[scope].edges, {}
        for op in ops:
            op = op._replace(operands=tuple(given.get(value, value) for value in op.operands))
            if op.edge in own:
                taken.update({op.edge: op.operands[0]} if op.operands else {})
            elif op.edge in edges:
                self._end(op)
            elif op.kind is OpKind.PIN:
                self._pin(op)
            elif op.primitive and any(editor.types[v].stage is not None for v in op.operands):
                given.update(zip(op.results, self._primitive(op), strict=True))
            else:
                editor.add(op)
        return taken

    def along(self, value: int, dim: int, at: Op) -> int:
        """A value with its stages along `dim`. One that has none is the same for all."""
        if (own := self.editor.types[value].stage) == dim:
            return value
        spread = jax.vmap(lambda x: x, (own,), dim, axis_size=self.stages)
        return self.marked(self.editor.trace(spread, [value], at), dim)

    def marked(self, value: int, dim: int) -> int:
        """Notes which of a new value's dimensions is that of the stages."""
        self.editor.types[value] = self.editor.types[value]._replace(stage=dim)
        return value

    def _decides(self, op: Op, edges: set[int]) -> bool:
        return op.edge in edges and self.editor.edges[op.edge].kind is EdgeKind.CONTROL

    def _without_region(self, ops: Sequence[Op], control: Op) -> list[Op]:
        """Stages may take different branches of a `cond`. So all run, and each selects its own."""
        editor = self.editor
        regions = (op for op in ops if op.kind is OpKind.REGION)
        region = next(op for op in regions if control.edge in editor.scopes[op.detail[0]].edges)
        if editor.scopes[region.detail[0]].kind != "cond":
            raise Obstacle(
                region, "the while loop", "may take more trips in one layer than another"
            )
        own, sunk = editor.scopes[region.detail[0]].edges, dict[int, list[int]]()
        written, editor.ops, same = editor.ops, [], dict[int, int]()
        for op in ops:
            scope = region.scope if op.scope in region.detail else op.scope
            op = op._replace(operands=tuple(same.get(v, v) for v in op.operands), scope=scope)
            if op.edge in own and op.kind is OpKind.SINK:
                sunk.setdefault(op.edge, []).extend(op.operands)
            elif op.edge in own and editor.edges[op.edge].kind is EdgeKind.SHARED:
                same[op.results[0]] = sunk[op.edge][0]
            elif op.edge in own:
                same[op.results[0]] = editor.trace(_chosen, sunk[control.edge] + sunk[op.edge], op)
            elif op.kind is not OpKind.REGION or op.detail != region.detail:
                editor.add(op)
                for inner in op.detail if op.kind is OpKind.REGION else ():
                    editor.scopes[inner] = editor.scopes[inner]._replace(parent=scope)
        flat, editor.ops = editor.ops, written
        return flat

    def _end(self, op: Op) -> None:
        """A sink or a source of a nested region, for a value that differs between stages."""
        editor, edge = self.editor, self.editor.edges[op.edge]
        if op.kind is OpKind.SINK:
            own, is_sliced = editor.types[op.operands[0]].stage, edge.kind is EdgeKind.SLICED
            is_joined = edge.kind in (EdgeKind.CARRIED, EdgeKind.CHOSEN)
            dim = int(edge.by_trip) if is_joined else max(own or 0, int(is_sliced))
            kind = editor.types[value := self.along(op.operands[0], dim, op)]
            inner = kind._replace(shape=kind.shape[1:], stage=dim - 1) if is_sliced else kind
            editor.edges[op.edge] = edge._replace(type=inner)
            editor.add(op, operands=(value,))
            return
        kind, (old,) = edge.type, op.results
        if edge.kind is EdgeKind.STACKED:
            kind = stacked(kind, editor.types[old].shape[0])
        self._new[old] = editor.make(op, kind)

    def _pin(self, op: Op) -> None:
        """The stages' axis leaves the user's constraint. One that no longer divides is dropped."""
        kind, sharding = self.editor.types[op.operands[0]], op.detail
        entries = [
            entry
            if entry is PartitionSpec.UNCONSTRAINED
            else tuple(axis for axis in spec_axes(entry) if axis != self.axis) or None
            for entry in sharding.spec
        ]
        if kind.stage is not None:
            entries += [None] * (kind.stage - len(entries))
            entries.insert(kind.stage, (self.axis,))
        sizes = sharding.mesh.shape
        ways = (math.prod(sizes[a] for a in x) if isinstance(x, tuple) else 1 for x in entries)
        if any(length % count for length, count in zip(kind.shape, ways, strict=False)):
            self._new[op.results[0]] = op.operands[0]
        else:
            detail = sharding.update(spec=PartitionSpec(*entries))
            self._new[op.results[0]] = self.editor.make(op, kind, detail=detail)

    def _primitive(self, op: Op) -> list[int]:
        editor = self.editor
        kinds = tuple(editor.types[value] for value in op.operands)
        arrays = {(kind.shape, kind.stage) for kind in kinds if kind.shape}
        if op.primitive in _ANY_RANK and len(arrays) == 1:
            ((shape, stage),) = arrays
            return [editor.make(op, editor.types[op.results[0]]._replace(shape=shape, stage=stage))]
        try:
            hash(key := (op.eqn.primitive, kinds, tuple(op.eqn.params.items())))
        except TypeError:
            return self._inlined(self._mapped(op, kinds), op)
        if key not in self._graphs:
            self._graphs[key] = self._mapped(op, kinds)
        return self._inlined(self._graphs[key], op)

    def _inlined(self, part: Graph, op: Op) -> list[int]:
        return [self.marked(value, 0) for value in self.editor.inline(part, op.operands, op)]

    def _mapped(self, op: Op, kinds: Sequence[Type]) -> Graph:
        dims = tuple(kind.stage for kind in kinds)

        def one_by_one(*arrays: Any) -> list[Any]:
            def of(stage: int) -> list[Any]:
                pairs = zip(arrays, dims, strict=True)
                own = (
                    x if d is None else jax.lax.index_in_dim(x, stage, d, False) for x, d in pairs
                )
                return bind(op.eqn, list(own))

            return list(map(jnp.stack, zip(*map(of, range(self.stages)), strict=True)))

        together = jax.vmap(lambda *arrays: bind(op.eqn, arrays), dims)
        try:
            found = graph_of(one_by_one if _draws_otherwise(op, kinds) else together, kinds)
        except Exception as error:  # a batching rule is missing, or covers only some cases
            raise Obstacle(op, op.primitive, "cannot run under jax.vmap") from error
        if len(found.scopes) > 1:
            raise Obstacle(op, op.primitive, "becomes a loop under jax.vmap")
        return found


def _staged_edges(ops: Sequence[Op], staged: set[int]) -> set[int]:
    """The edges whose values differ between stages, given some such values, which it adds to."""
    edges: set[int] = set()
    while True:
        count = len(edges)
        for op in ops:
            if (op.edge in edges) or not staged.isdisjoint(op.operands):
                staged.update(op.results)
                edges.update([op.edge] * (op.edge >= 0))
        if len(edges) == count:
            return edges


def _chosen(index: Any, *branches: Any) -> Any:
    return jax.lax.select_n(jnp.clip(index, 0, len(branches) - 1), *branches)


def _draws_otherwise(op: Op, kinds: Sequence[Type]) -> bool:
    """Under `jax.vmap`, all keys but JAX's default ones draw other numbers than they do alone."""
    is_draw = op.primitive in ("random_bits", "random_fold_in", "random_split")
    return op.primitive == "rng_bit_generator" or (is_draw and str(kinds[0].dtype) != "key<fry>")
