"""Turns shardings and constraints on arguments and results into axes fixed on factors."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from jax.sharding import PartitionSpec

from planner.analysis.batches import Batch, Followed, follow
from planner.analysis.program import Program
from planner.analysis.roles import Roles
from planner.analysis.stages import stage_factors
from planner.constraints import paths
from planner.constraints.demands import Demands, Wanted
from planner.constraints.paths import Leaf
from planner.constraints.zero import ZeroStage
from planner.errors import PlannerError
from planner.frontend import shardings
from planner.frontend.constraints import BatchOn, Constraint, DataParallel, Like, Pin
from planner.frontend.request import EARLIER, PlanRequest
from planner.graph.ir import spec_axes
from planner.hardware import fields
from planner.sharding.candidates import Domain, candidates
from planner.sharding.specs import Axes, TensorSharding, ways

_AS_IN_JIT = ("in_shardings", "out_shardings")


def find_demands(request: PlanRequest, program: Program, state: Mapping[int, int]) -> Demands:
    """What a request's shardings and constraints ask of a program. Raises if they conflict.

    `state` has the number of the result that replaces each argument that is state.
    """
    pins = _Pins(request, program, state)
    sides = (pins.arguments, request.in_shardings), (pins.results, request.out_shardings)
    for who, (leaves, given) in zip(_AS_IN_JIT, sides, strict=True):
        for leaf, entry in zip(leaves, given, strict=True):
            if entry is not None:
                pins.pin(leaf, shardings.spec_of(entry), who)
    pins.apply(request.options.constraints)
    for number, spec in request.earlier.items():
        pins.pin(pins.arguments[number], spec, EARLIER, yields=True)
    return pins.resolve()


class _Pins:
    """Collects what is fixed, and checks each demand against the mesh and the earlier ones."""

    def __init__(self, request: PlanRequest, program: Program, state: Mapping[int, int]) -> None:
        self.program, self.mesh, graph = program, request.target.mesh.shape, program.graph
        ends = zip(request.paths, graph.arguments + graph.results, strict=True)
        leaves = [Leaf(path, graph.edges[edge].type, edge) for path, edge in ends]
        self.arguments, self.results = leaves[: len(request.places)], leaves[len(request.places) :]
        self.state = state
        pairs = {graph.arguments[a]: graph.results[b] for a, b in state.items()}
        self.wanted: dict[int, tuple[Wanted, str]] = {}
        """By edge: a layout, and who asked for it first."""
        self._demands: dict[int, list[tuple[Wanted, str]]] = defaultdict(list)
        self._paths = {leaf.edge: leaf.path for leaf in leaves}
        self._partners = pairs | {b: a for a, b in pairs.items()}
        self._followed = Followed(program, {}, {})
        self._stage = ZeroStage(0, Roles(program, state), 1)
        self._spread: set[int] = set()
        """The edges that must be split as far as they go."""

    def pin(self, leaf: Leaf, spec: PartitionSpec, who: str, *, yields: bool = False) -> None:
        """Fixes a leaf's layout. A demand that `yields` gives way to any earlier one."""
        wanted = self._checked(leaf, spec, who)
        edges = [leaf.edge]
        if leaf.edge in self._partners and not self._changes_on_purpose(leaf.edge, who):
            edges.append(self._partners[leaf.edge])
        earlier = [(edge, *demand) for edge in edges for demand in self._demands[edge]]
        clashes = [each for each in earlier if _merged(each[1], wanted) is None]
        if yields and (clashes or (leaf.edge in self._spread and not self._spreads(leaf, wanted))):
            return
        if clashes:
            raise self._conflict(leaf, wanted, who, *clashes[0])
        self._demands[leaf.edge].append((wanted, who))
        before, first = self.wanted.get(leaf.edge, (wanted, who))
        self.wanted[leaf.edge] = (_merged(before, wanted) or wanted, first)

    def apply(self, constraints: Iterable[Constraint]) -> None:
        """The order of `constraints` makes no difference."""
        constraints = list(constraints)
        batches: dict[int, Batch] = {}
        optional: list[tuple[paths.Copied, str]] = []
        stages = [each for each in constraints if isinstance(each, DataParallel)]
        for stage in stages:
            if stage.zero != stages[0].zero:
                raise PlannerError(
                    f"{stages[0]!r} and {stage!r} conflict: they ask for different stages of ZeRO. "
                    "Give both the same `zero`."
                )
        for each in constraints:
            if isinstance(each, Pin):
                self._pattern(each)
            elif isinstance(each, BatchOn):
                batches.update(self._batch(each.pattern, tuple(each.axes), each))
            elif isinstance(each, DataParallel):
                batches.update(self._batch(each.batch_pattern, tuple(self.mesh), each))
            elif isinstance(each, Like):
                for copy in paths.copied(each, self.mesh, self.arguments, self.results):
                    if copy.binds:
                        self.pin(copy.leaf, copy.spec, repr(each))
                    else:
                        optional.append((copy, repr(each)))
        self._followed = follow(self.program, self.mesh, batches)
        if stages:
            self._zero(stages[0])
        for copy, who in optional:
            self.pin(copy.leaf, copy.spec, who, yields=True)

    def resolve(self) -> Demands:
        graph, rules, stage = self.program.graph, self.program.rules, self._stage

        def can_agree(argument: int, result: int) -> bool:
            a, b = (self.wanted.get(e) for e in (graph.arguments[argument], graph.results[result]))
            return not (a and b) or _merged(a[0], b[0]) is not None

        fixed: dict[int, dict[int, Axes]] = {
            index: dict.fromkeys(range(len(rules[index].sizes)), ()) for index in stage.whole
        }
        results = set(graph.results)
        for index, marks in self._followed.factors.items():
            if rules[index].fixed is None and graph.ops[index].edge not in results:
                fixed[index] = {factor: batch.axes for factor, batch in marks.items()}
        for index, factor, axis in stage_factors(self.program):
            fixed[index] = {f: x for f, x in fixed.get(index, {}).items() if axis not in x}
            fixed[index][factor] = (axis,)
        for edge, (wanted, _) in self.wanted.items():
            (index,) = graph.edge_ops[edge]
            (dims,) = rules[index].operands + rules[index].results
            pinned = zip(dims, wanted, strict=True)
            fixed[index] = {dim[0]: axes for dim, axes in pinned if dim and axes is not None}
        state = {a: b for a, b in self.state.items() if can_agree(a, b)}
        spread = stage.spread.union(graph.edge_ops[edge][0] for edge in self._spread)
        return Demands(fixed, state, spread, stage.apart, stage.regathered, self.wanted)

    def _changes_on_purpose(self, edge: int, who: str) -> bool:
        """As in `jax.jit`, `in_shardings` and `out_shardings` may differ for one array."""
        earlier = self._demands[edge] + self._demands[self._partners[edge]]
        sides = [who, *(other for _, other in earlier)]
        return all(side in sides for side in _AS_IN_JIT)

    def _conflict(
        self, leaf: Leaf, wanted: Wanted, who: str, edge: int, theirs: Wanted, other: str
    ) -> PlannerError:
        names = f"{other} and {who} give" if other != who else f"{who} gives"
        specs = f"{_shown(theirs)} and {_shown(wanted)}"
        if edge == leaf.edge:
            return PlannerError(
                f"{names} {leaf.path} different layouts, {specs}. Drop one of them, or narrow it."
            )
        return PlannerError(
            f"{names} {self._paths[edge]} and {leaf.path} different layouts, {specs}. They are one "
            "array of the state, which would be moved on every step. Drop one of them, or change "
            "the layout on purpose with both in_shardings and out_shardings."
        )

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
            if size % (count := ways(axes, self.mesh)):
                raise PlannerError(
                    f"{who} splits a dimension of {size} in {leaf.path}, of shape {shape}, "
                    f"{count} ways. Choose axes that divide it, or pad the array."
                )
            active = tuple(axis for axis in axes if self.mesh[axis] > 1)
            wanted.append(None if entry is PartitionSpec.UNCONSTRAINED else active)
        return tuple(wanted)

    def _pattern(self, pin: Pin) -> None:
        """What an optimizer keeps under a weight's name need not have its shape: Adafactor has
        row and column means, and placeholders of one element. The spec is not meant for those."""
        leaves = paths.matching(pin.pattern, [*self.arguments, *self.results], pin, "array")
        rank = max(len(leaf.type.shape) for leaf in leaves)
        largest = max(leaf.type.size for leaf in leaves)
        fitting = [
            leaf
            for leaf in leaves
            if len(leaf.type.shape) >= len(pin.spec) and (leaf.type.size > 1 or largest <= 1)
        ]
        weights = {leaf.path.split("/")[-1] for leaf in leaves if len(leaf.type.shape) == rank}
        for leaf in fitting or leaves:
            if len(leaf.type.shape) < rank and leaf.path.split("/")[-1] in weights:
                counts = (self._count(entry) for entry in pin.spec)
                if any(size % n for size, n in zip(leaf.type.shape, counts, strict=False)):
                    continue
            self.pin(leaf, pin.spec, repr(pin))

    def _count(self, entry: object) -> int:
        axes = () if entry is PartitionSpec.UNCONSTRAINED else spec_axes(entry)
        return math.prod(self.mesh.get(axis, 1) for axis in axes)

    def _batch(self, pattern: str, axes: Axes, who: Constraint) -> dict[int, Batch]:
        leaves = paths.matching(pattern, self.arguments, who, "argument")
        leaves = [leaf for leaf in leaves if leaf.type.shape]
        if not leaves:
            raise PlannerError(f"{who!r} matches only scalars. Name the arrays of the batch.")
        for leaf in leaves:
            free = [PartitionSpec.UNCONSTRAINED] * (len(leaf.type.shape) - 1)
            self.pin(leaf, PartitionSpec(axes or None, *free), repr(who))
        batch = Batch(tuple(axis for axis in axes if self.mesh[axis] > 1), repr(who))
        return {leaf.edge: batch for leaf in leaves if leaf.type.shape[0] > 1}

    def _zero(self, who: DataParallel) -> None:
        roles = Roles(self.program, self.state, self._followed)
        stage = self._stage = ZeroStage(who.zero, roles, math.prod(self.mesh.values()))
        for leaf in self.arguments:
            edges = list(dict.fromkeys([leaf.edge, self._partners.get(leaf.edge, leaf.edge)]))
            values = [self.program.graph.at_edge(edge) for edge in edges]
            is_state = len(edges) > 1
            # The layout of an argument that is not state may be the data loader's.
            if any(map(roles.has_batch, values)) or (not is_state and leaf.edge in self.wanted):
                continue
            if not stage.add_argument(values[0], is_state=is_state):
                self.pin(leaf, PartitionSpec(), repr(who))
                continue
            for edge in edges[: 1 if is_state and self._changes_on_purpose(leaf.edge, "") else 2]:
                for wanted, other in self._demands[edge]:
                    if not self._spreads(leaf, wanted):
                        raise PlannerError(
                            f"{other} and {who!r} conflict: that stage splits {leaf.path} over the "
                            f"whole mesh, and {_shown(wanted)} does not. Drop one of them, or use "
                            "BatchOn, which leaves the state to pins and to the search."
                        )
            self._spread.add(leaf.edge)
            self.wanted.setdefault(leaf.edge, ((None,) * len(leaf.type.shape), repr(who)))
        stage.add_gradients()

    def _spreads(self, leaf: Leaf, wanted: Wanted) -> bool:
        """Whether `wanted` lets a leaf be cut into as many blocks as its shape does."""
        mesh = tuple((axis, size) for axis, size in self.mesh.items() if size > 1)
        shape = leaf.type.shape
        return _most_blocks(shape, wanted, mesh) == _most_blocks(shape, (), mesh)


@functools.lru_cache(maxsize=256)
def _most_blocks(shape: tuple[int, ...], wanted: Wanted, mesh: tuple[tuple[str, int], ...]) -> int:
    sizes = dict(mesh)
    domain = Domain(tuple(max(size, 1) for size in shape), fixed=wanted)
    found = candidates(domain, sizes, [(axis,) for axis in sizes])
    return max(TensorSharding(each).blocks(sizes) for each in found)


def _merged(first: Wanted, second: Wanted) -> Wanted | None:
    if any(a != b for a, b in zip(first, second, strict=True) if None not in (a, b)):
        return None
    merged = tuple(b if a is None else a for a, b in zip(first, second, strict=True))
    axes = [axis for each in merged for axis in each or ()]
    return merged if len(axes) == len(set(axes)) else None


def _shown(wanted: Wanted) -> str:
    entries = [
        "UNCONSTRAINED" if axes is None else repr(axes[0] if len(axes) == 1 else axes or None)
        for axes in wanted
    ]
    return f"P({', '.join(entries)})"
