"""Rewrites operations so that they run on one part of a batch, whose number is given at run time.

Literals stay as they are, so a mean stays that of the whole batch.
"""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from planner.graph.edit import Editor
from planner.graph.ir import DataFlowEdge, EdgeKind, Op, OpKind, Type
from planner.graph.loops import end_of
from planner.graph.scalars import copies, known_scalar
from planner.transforms.microbatches import resizing
from planner.transforms.microbatches.forms import Form
from planner.transforms.microbatches.marks import Mark, Marks

COUNTER = Type((), np.dtype("int32"), 4)


class PartWriter:
    """Adds the operations in `wants` to an editor, one by one. Their results keep their numbers."""

    def __init__(
        self,
        editor: Editor,
        marks: Marks,
        forms: Mapping[int, Form],
        wants: Mapping[int, tuple[Form, ...]],
        count: int,
    ) -> None:
        self.editor, self.graph, self.marks = editor, editor.graph, marks
        self.forms, self.wants, self.count = forms, wants, count
        self.made: Container[int] = forms
        """The values that those operations make."""
        self.counters: dict[int, int] = {}
        """By scope: the number of the part. The caller gives that of the outermost."""
        self._converted: dict[tuple[int, int, Form], int] = {}

    def outside(self, value: int) -> int | None:
        """What stands for a value that was made elsewhere, or `None` if it is not made yet."""
        return value

    def write(self, index: int, scope: int) -> None:
        """Adds the operation at `index`, in that scope."""
        editor, marks = self.editor, self.marks.ops.get(index)
        op = self.graph.ops[index]._replace(scope=scope)
        if scope not in self.counters:  # the first operation of a nested scope
            self.counters[scope] = value = editor.value(COUNTER)
            editor.add(end_of(editor.scopes[scope].edges[-1], OpKind.SOURCE, value, op))
        if op.kind is OpKind.BARRIER:
            held = (v if v in self.made else self.outside(v) for v in op.operands)
            editor.add(op, operands=tuple(v for v in held if v is not None))
            return
        if op.kind is OpKind.REGION:
            editor.edges.append(DataFlowEdge(EdgeKind.SHARED, COUNTER))
            editor.add(end_of(edge := len(editor.edges) - 1, OpKind.SINK, self.counters[scope], op))
            for inner in op.detail:
                own = editor.scopes[inner]
                editor.scopes[inner] = own._replace(parent=scope, edges=(*own.edges, edge))
        pairs = zip(op.operands, self.wants[index], strict=True)
        op = op._replace(operands=tuple(self._read(value, form, op) for value, form in pairs))
        for value, mark in zip(op.results, marks.results if marks else (), strict=False):
            kind = self.graph.types[value]
            editor.types[value] = kind._replace(shape=resizing.shrunk(kind.shape, mark, self.count))
        if marks and op.edge >= 0 and not self.graph.is_outer(self.graph.ops[index]):
            inside = editor.types[(op.operands + op.results)[0]]
            editor.edges[op.edge] = editor.edges[op.edge]._replace(type=inside)
        if not (marks and self._counts(op, marks.results)):
            editor.add(resizing.on_part(op, marks, self.count) if marks else op)

    def _traced(self, fn: Callable[..., Any], operands: Sequence[int], at: Op, **fixed: Any) -> int:
        return self.editor.trace(functools.partial(fn, **fixed), operands, at)

    def _read(self, value: int, form: Form, at: Op) -> int:
        """A value in the form that an operation wants."""
        if value in self.made and self.forms.get(value) == form:
            return value
        if (key := (value, at.scope, form)) in self._converted:
            return self._converted[key]
        if form is None:
            found = value if value in self.graph.constants else self.outside(value)
            assert found is not None
        else:
            whole = self._read(value, None, at), self.counters[at.scope]
            if isinstance(form, Mark):
                found = self._traced(resizing.take, whole, at, mark=form, count=self.count)
            elif self._is_zero(value):
                found = whole[0]
            else:
                found = self._traced(resizing.once, whole, at)
        return self._converted.setdefault(key, found)

    def _is_zero(self, value: int) -> bool:
        fills = ("broadcast_in_dim", "convert_element_type")
        chain = copies(self.graph, value, lambda op: op.kind is OpKind.PIN or op.primitive in fills)
        return bool(known_scalar(self.graph, chain[0]) == 0)

    def _counts(self, op: Op, marks: Sequence[Mark | None]) -> bool:
        """Adds what stands for an operation whose elements depend on their places, if it is one."""
        if op.primitive not in ("iota", "random_bits") or (mark := marks[0]) is None:
            return False
        params, kind, part = (
            op.eqn.params,
            self.editor.types[op.results[0]],
            self.counters[op.scope],
        )
        if op.primitive == "iota" and params["dimension"] == mark.dim:

            def iota(part: Any) -> Any:
                return resizing.positions(kind.shape, part, mark, self.count).astype(kind.dtype)

            made = self._traced(iota, [part], op)
        elif op.primitive == "random_bits" and mark.dim >= len(
            self.editor.types[op.operands[0]].shape
        ):
            own = {"shape": params["shape"], "bit_width": params["bit_width"], "count": self.count}
            made = self._traced(resizing.random_bits, [*op.operands, part], op, mark=mark, **own)
        else:
            return False
        last = self.editor.ops.pop()
        assert last.results == (made,)
        self.editor.add(last, results=op.results)
        return True
