"""Turns shardings and constraints on arguments and results into axes fixed on factors."""

import fnmatch
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import PartitionSpec

from planner.errors import PlannerError
from planner.formulation.constraints import BatchOn, Constraint, DataParallel, Like, Pin
from planner.formulation.nodes import Fixed
from planner.formulation.program import Program
from planner.graph.ir import Crossing, Phase, Role, Type
from planner.hardware import fields
from planner.layouts.layout import Axes
from planner.rules.manual import spec_axes

Wanted = tuple[Axes | None, ...]
"""The axes on each dimension, or `None` where the search may choose."""


class Leaf(NamedTuple):
    """An array among the arguments or the results."""

    path: str
    type: Type
    port: int


class Pins:
    """Collects what is fixed, and checks each demand against the mesh and the earlier ones."""

    def __init__(
        self,
        program: Program,
        mesh: Mapping[str, int],
        arguments: Sequence[Leaf],
        results: Sequence[Leaf],
        state: Sequence[tuple[int, int]],
    ) -> None:
        self.program, self.mesh = program, mesh
        self.arguments, self.results, self.state = arguments, results, state
        self.wanted: dict[int, tuple[Wanted, str]] = {}
        """By port: a layout, and who asked for it."""
        self.batches: dict[int, Axes] = {}

    def pin(self, leaf: Leaf, spec: PartitionSpec, who: str, *, yields: bool = False) -> None:
        """Fixes a leaf's layout. A demand that `yields` gives way to any earlier one."""
        wanted = self._checked(leaf, spec, who)
        if leaf.port not in self.wanted:
            self.wanted[leaf.port] = (wanted, who)
        elif not yields:
            earlier, other = self.wanted[leaf.port]
            merged = _merged(earlier, wanted)
            if merged is None:
                raise PlannerError(
                    f"{other} and {who} give {leaf.path} different layouts. Drop one of them, or "
                    "narrow its pattern."
                )
            self.wanted[leaf.port] = (merged, other)

    def apply(self, constraints: Iterable[Constraint]) -> None:
        """Pins come first, since they override what `Like` and `DataParallel` would choose."""
        for each in sorted(constraints, key=lambda each: not isinstance(each, Pin)):
            if isinstance(each, Pin):
                leaves = _matching(each.pattern, [*self.arguments, *self.results], each)
                fitting = [leaf for leaf in leaves if len(leaf.type.shape) >= len(each.spec)]
                for leaf in fitting or leaves:
                    self.pin(leaf, each.spec, repr(each))
            elif isinstance(each, BatchOn):
                self._batch(each.pattern, tuple(each.axes), each)
            elif isinstance(each, DataParallel):
                self._batch(each.batch_pattern, tuple(self.mesh), each)
                self._zero(each)
            elif isinstance(each, Like):
                self._like(each)

    def resolve(self) -> tuple[Fixed, list[tuple[int, int]]]:
        """The fixed factors, and the state pairs whose two sides can have one layout."""
        graph, rules = self.program.graph, self.program.rules
        pairs = [
            (a, b)
            for a, b in self.state
            if a not in self.wanted
            or b not in self.wanted
            or _merged(self.wanted[a][0], self.wanted[b][0]) is not None
        ]
        fixed: dict[int, dict[int, Axes]] = defaultdict(dict)
        self._follow_batches(fixed)
        for port, (wanted, _) in self.wanted.items():
            (index,) = graph.port_ops[port]
            (dims,) = rules[index].operands + rules[index].results
            pinned = zip(dims, wanted, strict=True)
            fixed[index] = {dim[0]: axes for dim, axes in pinned if dim and axes is not None}
        return fixed, pairs

    def _checked(self, leaf: Leaf, spec: PartitionSpec, who: str) -> Wanted:
        shape = leaf.type.shape
        if spec.unreduced or spec.reduced:
            raise PlannerError(f"{who} makes {leaf.path} unreduced. Give it a plain spec.")
        if len(spec) > len(shape):
            raise PlannerError(
                f"{who} gives {leaf.path} the spec {spec}, but its shape is {shape}. A spec has at "
                "most one entry for each dimension."
            )
        wanted: list[Axes | None] = []
        seen: list[str] = []
        for size, entry in zip(shape, (*spec, *[None] * len(shape)), strict=False):
            axes = () if entry is PartitionSpec.UNCONSTRAINED else spec_axes(entry)
            for axis in axes:
                if axis not in self.mesh:
                    raise PlannerError(
                        f"{who} puts {leaf.path} on the axis {axis!r}, which the mesh does not "
                        f"have. {fields.choices(axis, self.mesh)}"
                    )
                if axis in seen:
                    raise PlannerError(f"{who} uses {axis!r} twice for {leaf.path}. Use it once.")
                seen.append(axis)
            if size % (count := math.prod(self.mesh[axis] for axis in axes)):
                raise PlannerError(
                    f"{who} splits a dimension of {size} in {leaf.path}, of shape {shape}, "
                    f"{count} ways. Choose axes that divide it, or pad the array."
                )
            active = tuple(axis for axis in axes if self.mesh[axis] > 1)
            wanted.append(None if entry is PartitionSpec.UNCONSTRAINED else active)
        return tuple(wanted)

    def _batch(self, pattern: str, axes: Axes, who: Constraint) -> None:
        leaves = _matching(pattern, self.arguments, who)
        for leaf in [leaf for leaf in leaves if leaf.type.shape] or leaves:
            free = [PartitionSpec.UNCONSTRAINED] * (len(leaf.type.shape) - 1)
            self.pin(leaf, PartitionSpec(axes or None, *free), repr(who))
            self.batches[leaf.port] = tuple(axis for axis in axes if self.mesh[axis] > 1)

    def _zero(self, who: DataParallel) -> None:
        graph, state = self.program.graph, {argument for argument, _ in self.state}
        devices = math.prod(self.mesh.values())
        for leaf in self.arguments:
            if leaf.port in self.batches:
                continue
            (value,) = graph.ops[graph.port_ops[leaf.port][0]].results
            split = who.zero == 3 or (
                who.zero and leaf.port in state and not self._is_weight(value)
            )
            even = [d for d, size in enumerate(leaf.type.shape) if size % devices == 0 and split]
            entries: list[Axes | None] = [None] * len(leaf.type.shape)
            if even:
                entries[max(even, key=lambda d: leaf.type.shape[d])] = tuple(self.mesh)
            self.pin(leaf, PartitionSpec(*entries), repr(who), yields=True)

    def _is_weight(self, value: int) -> bool:
        """Whether the differentiated part of the program reads it, or a cast of it."""
        graph = self.program.graph
        for user, _ in graph.uses[value]:
            op = graph.ops[user]
            if op.phase is not Phase.PLAIN:
                return True
            onward = op.results if len(op.operands) == 1 else ()
            if op.role is Role.SINK and graph.ports[op.port].crossing is Crossing.SHARED:
                onward = tuple(v for end in graph.port_ops[op.port] for v in graph.ops[end].results)
            if any(self._is_weight(result) for result in onward):
                return True
        return False

    def _like(self, like: Like) -> None:
        theirs = like.plan._leaves
        matched = False
        for leaf in (*self.arguments, *self.results):
            names = [leaf.path] if like.paths is None else []
            for own, its in (like.paths or {}).items():
                if leaf.path == own or leaf.path.startswith(f"{own}/"):
                    names.append(its + leaf.path[len(own) :])
            for other in (theirs[name] for name in names if name in theirs):
                if (other.shape, other.dtype) == (leaf.type.shape, leaf.type.dtype):
                    self.pin(leaf, other.sharding.spec, repr(like), yields=True)
                    matched = True
        if not matched:
            raise PlannerError(
                f"{like!r} finds no array of the same path, shape and dtype. This function has "
                f"{_some(leaf.path for leaf in self.arguments)}, and that plan has "
                f"{_some(theirs)}. Map one to the other, as in "
                "Like(plan, {'params': 'state/params'})."
            )

    def _follow_batches(self, fixed: dict[int, dict[int, Axes]]) -> None:
        graph, rules = self.program.graph, self.program.rules
        ports = {port: (0, axes) for port, axes in self.batches.items()}
        marked: dict[int, tuple[int, Axes]] = {}
        for index, (op, rule) in enumerate(zip(graph.ops, rules, strict=True) if ports else ()):
            found = [ports[op.port]] if op.role is Role.SOURCE and op.port in ports else []
            for value, dims in zip(op.operands, rule.operands, strict=False):
                if value in marked and dims[marked[value][0]]:
                    found.append((dims[marked[value][0]][0], marked[value][1]))
            if not found or not rule.sizes:
                continue
            factor, axes = found[0]
            minor = any(factor in dim[1:] for each in rule.operands + rule.results for dim in each)
            if minor or rule.sizes[factor] % math.prod(self.mesh[axis] for axis in axes):
                continue
            if op.role is Role.SINK:
                ports[op.port] = found[0]
            if rule.fixed is None and op.port not in graph.results:
                fixed[index][factor] = axes
            for value, dims in zip(op.results, rule.results, strict=True):
                if (factor,) in (majors := [dim[:1] for dim in dims]):
                    marked[value] = (majors.index((factor,)), axes)


def _merged(first: Wanted, second: Wanted) -> Wanted | None:
    if any(a != b for a, b in zip(first, second, strict=True) if None not in (a, b)):
        return None
    merged = tuple(b if a is None else a for a, b in zip(first, second, strict=True))
    axes = [axis for each in merged for axis in each or ()]
    return merged if len(axes) == len(set(axes)) else None


def _matching(pattern: str, leaves: Sequence[Leaf], who: Constraint) -> list[Leaf]:
    found = [
        leaf
        for leaf in leaves
        if fnmatch.fnmatchcase(leaf.path, pattern) or fnmatch.fnmatchcase(leaf.path, f"{pattern}/*")
    ]
    if not found:
        raise PlannerError(
            f"{who!r} matches no array. The paths are {_some(leaf.path for leaf in leaves)}. "
            "Start the pattern with '*/' to match at any depth."
        )
    return found


def _some(paths: Iterable[str]) -> str:
    listed = list(paths)
    return ", ".join(listed[:6]) + (f" and {len(listed) - 6} more" if len(listed) > 6 else "")
