"""Traces the user's function under their mesh.

The function must see what it would see under `jax.jit`, since it may compute with the layouts in
its arguments' types. But under Explicit axes JAX refuses much ordinary code, and writes shardings
of its own into the rest, which would bind the search. So there it is traced twice, under the user's
axes and under Auto ones. The Auto trace is planned if it computes the same, or is the only one.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from planner import compat
from planner.errors import PlannerError
from planner.frontend import views
from planner.frontend.signature import HOST, Abstract, Place, Signature, result_places
from planner.frontend.views import MeshView
from planner.graph.meaning import same_meaning

Body = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Any]]
"""From the dynamic arguments to the results, and whatever else its caller wants to keep."""


@dataclass(frozen=True, eq=False)
class Traced:
    """The jaxpr of the user's function, with the mesh and the layouts that it was traced under."""

    jaxpr: Any
    results: PyTreeDef
    places: Sequence[Place]
    """Of the results."""
    aside: Any
    mesh: Mesh | AbstractMesh
    """The user's mesh, with the axis types that the function traced under."""
    specs: Sequence[PartitionSpec]
    """The arguments' specs that it was traced with."""
    view: MeshView
    arrived: Sequence[PartitionSpec | None] = ()
    """Those that they arrived with, and `None` for a bare shape."""
    twins: Sequence["Traced"] = ()
    """Other traces of the function that compute the same."""
    foreign_axis: str = ""
    """JAX's message for a spec that names an axis which the mesh lacks. If there is one, the trace
    serves only a search that ignores annotations."""
    with_specs: "Callable[[Sequence[PartitionSpec | None]], Traced] | None" = None
    """Traces again for arguments with other specs. `None` if their types have no specs."""

    def check_axes(self) -> None:
        """Raises as `jax.jit` would, if an annotation names an axis that the mesh lacks."""
        if self.foreign_axis:
            raise ValueError(
                f"{self.foreign_axis} Give the mesh that axis, or drop the function's own "
                "shardings with constraints=[planner.IgnoreAnnotations()]."
            )

    def as_typed(self) -> "Traced":
        """The trace that `jax.jit` would make: under Explicit axes, if the mesh has any."""
        typed = next((each for each in self.twins if each.mesh.explicit_axes), self)
        return replace(self, jaxpr=typed.jaxpr, mesh=typed.mesh, specs=typed.specs)

    def holds_for(
        self, specs: Sequence[PartitionSpec | None], fed_back: Collection[int] = ()
    ) -> bool:
        """Whether this is what the function computes on arguments with these specs, so that its
        plan serves them. `None` stands for any spec. It may trace the function again.

        The arguments `fed_back` are state in the layout that the plan left it in. They count as
        they first arrived, which is how `jax.jit` would have left them.
        """
        if self.with_specs is None:
            return True
        same = {n for n in fed_back if self.arrived[n] is not None}
        specs = [None if n in same else spec for n, spec in enumerate(specs)]
        if all(spec in (None, first) for spec, first in zip(specs, self.arrived, strict=True)):
            return True
        other = self.with_specs(specs)
        return other.jaxpr is self.jaxpr or _alike(self, other)

    def equivalents(self, specs: Sequence[PartitionSpec]) -> Iterator["Traced"]:
        """The traces that compute the same, including any for replicated arguments or `specs`."""
        yield from self.twins
        for each in [PartitionSpec()] * len(specs), specs:
            with contextlib.suppress(Exception):  # whatever the function raises for those
                if self.with_specs and _alike(self, other := self.with_specs(each)):
                    yield from (other, *other.twins)


def auto_view(mesh: Any) -> Any:
    """The same mesh with Auto axes."""
    types = (AxisType.Auto,) * len(mesh.axis_names)
    return mesh if mesh.axis_types == types else mesh.update(axis_types=types)


@contextlib.contextmanager
def under(mesh: Mesh | AbstractMesh) -> Iterator[None]:
    """Makes `mesh` the current one, whatever the user has set."""
    if isinstance(mesh, Mesh):
        with jax.set_mesh(mesh):
            yield
    else:
        with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
            yield


def sharding_on(mesh: Mesh | AbstractMesh, spec: PartitionSpec, array: Abstract) -> NamedSharding:
    return NamedSharding(mesh, spec, memory_kind=HOST if array.host else None)


def stand_in(array: Abstract, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> Any:
    sharding = sharding_on(mesh, spec, array)
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=sharding, weak_type=array.weak_type
    )


def trace(
    body: Body,
    signature: Signature,
    mesh: Mesh | AbstractMesh,
    given: Sequence[PartitionSpec | None],
    shardings: Iterable[Any] = (),
) -> Traced:
    """Traces under `mesh`, or else under the view of it that the function was written for.

    `given` has the spec that each argument arrives with, or `None` for a bare shape. If the
    arguments' own `shardings` are on Explicit axes, their types have those specs on any `mesh`.
    """
    tracer = _Tracer(body, signature, mesh, [_in_type(spec) for spec in given])
    queue, errors, dead_ends = [views.first(mesh, shardings)], list[Exception](), list[Exception]()
    for view in queue:
        try:
            traced = replace(tracer.as_held(view), arrived=given)
        except Exception as error:
            errors.append(error)
            further = list(views.suggested(view, error))
            dead_ends += [error] * (not further)
            queue += [each for each in dict.fromkeys(further) if each not in queue]
            continue
        if view.mesh.axis_names == mesh.axis_names:
            return traced
        foreign = next(filter(views.lacks_axis, errors))
        if compat.contains(traced.jaxpr, lambda eqn: eqn.primitive.name == "shard_map"):
            raise foreign  # the axes of a shard_map are part of what it computes
        return replace(traced, foreign_axis=str(foreign))
    raise (dead_ends or errors)[0]


def _in_type(spec: PartitionSpec | None) -> PartitionSpec:
    if spec is None:
        return PartitionSpec()
    free = PartitionSpec.UNCONSTRAINED
    return spec.update(partitions=[None if each is free else each for each in spec.partitions])


def _alike(first: Traced, second: Traced) -> bool:
    try:
        same = bool(first.results == second.results and first.aside == second.aside)
    except (TypeError, ValueError):  # static results that cannot be compared
        return False
    return same and same_meaning(first.jaxpr, second.jaxpr)


class _Tracer:
    """Traces one call under any view, and for any specs of its arguments."""

    def __init__(
        self,
        body: Body,
        signature: Signature,
        mesh: Mesh | AbstractMesh,
        given: Sequence[PartitionSpec],
    ) -> None:
        self._body, self._signature, self._mesh, self._given = body, signature, mesh, given
        self._done: dict[tuple[MeshView, tuple[PartitionSpec, ...]], Traced] = {}
        """Errors are not kept: their tracebacks would keep the call's arrays alive."""

    def as_held(self, view: MeshView) -> Traced:
        """Prefers the mesh that the function's own shardings are on, if it has the same axes.

        Where two meshes meet, JAX adds operations that the program would not have on its devices,
        and a saved plan would not fit there.
        """
        traced = self.under(view, self._given)
        held = views.held_mesh(traced.jaxpr, view.mesh)
        if held is None or held.shape_tuple != view.mesh.shape_tuple:
            return traced
        try:
            other = self.under(view._replace(mesh=held), self._given)
        except Exception:  # it may ask for the chip, which only `view` states rightly
            return traced
        if _alike(traced, other):
            return replace(other, twins=(*other.twins, traced, *traced.twins))
        return other if held.abstract_device == view.mesh.abstract_device else traced

    def under(self, view: MeshView, specs: Sequence[PartitionSpec | None]) -> Traced:
        replicated = [PartitionSpec()] * len(specs)
        if not view.mesh.explicit_axes:
            return _unless_failed(self._attempt(view, replicated))
        pairs = zip(specs, self._given, strict=True)
        typed = [first if spec is None else _in_type(spec) for spec, first in pairs]
        auto = self._attempt(view.typed(AxisType.Auto), replicated)
        chosen = own = self._most_typed(view, typed, auto)
        if isinstance(own, Traced):
            if isinstance(auto, Traced) and _alike(own, auto):
                chosen = replace(auto, twins=(own,))
        elif isinstance(auto, Traced):
            chosen = auto
        elif views.lacks_axis(auto):
            raise auto
        elif typed != replicated:
            chosen = self._attempt(view, replicated)
        traced = _unless_failed(own if isinstance(chosen, Exception) else chosen)
        return replace(traced, with_specs=lambda others: self.under(view, others))

    def _most_typed(
        self, view: MeshView, specs: list[PartitionSpec], auto: Traced | Exception
    ) -> Traced | Exception:
        """With all specs, or if JAX refuses that, with those of the parameters that matter.

        State comes back in the plan's layouts, which JAX's rules for Explicit axes may refuse. The
        function must then still see how its batch is split.
        """
        found = self._attempt(view, specs)
        if isinstance(found, Traced):
            return found
        split = [
            group
            for group in _parameters(self._signature)
            if any(any(specs[n].partitions) for n in group)
        ]
        if len(split) < 2:
            return found
        whole = [PartitionSpec()] * len(specs)
        last = auto if isinstance(auto, Traced) else self._attempt(view, whole)
        kept = set[int]()
        for group in sorted(split, key=len):
            tried = kept.union(group)
            some = [spec if n in tried else PartitionSpec() for n, spec in enumerate(specs)]
            attempt = self._attempt(view, some)
            if isinstance(attempt, Traced) and not (
                isinstance(last, Traced) and _alike(last, attempt)
            ):
                found, last, kept = attempt, attempt, tried
        return found

    def _attempt(self, view: MeshView, specs: Sequence[PartitionSpec]) -> Traced | Exception:
        key = view, tuple(specs)
        if key not in self._done:
            try:
                self._done[key] = self._trace(view, specs)
            except Exception as error:
                return error
        return self._done[key]

    def _trace(self, view: MeshView, specs: Sequence[PartitionSpec]) -> Traced:
        mesh, signature, kept = view.current(self._mesh), self._signature, list[Any]()

        def flat(*leaves: Any) -> list[Any]:
            result, aside = self._body(*signature.tree.unflatten(leaves))
            outputs, tree = jax.tree.flatten(result)
            kept[:] = [tree, result_places(result), aside]
            if mesh.explicit_axes and any(jax.typeof(x).sharding.spec.unreduced for x in outputs):
                raise PlannerError(
                    "The function returns an unreduced array, and a plan reduces every result. "
                    "Reduce it with jax.reshard, or move the loop that sums it inside the function."
                )
            return outputs

        arrays = [stand_in(a, mesh, spec) for a, spec in zip(signature.arrays, specs, strict=True)]
        with under(mesh):
            jaxpr = compat.low_level(jax.make_jaxpr(flat)(*arrays), arrays)
        own = self._mesh.update(axis_types=mesh.axis_types[: len(self._mesh.axis_names)])
        return Traced(jaxpr, kept[0], kept[1], kept[2], own, specs, view)


def _unless_failed(attempt: Traced | Exception) -> Traced:
    if isinstance(attempt, Exception):
        raise attempt
    return attempt


def _parameters(signature: Signature) -> list[list[int]]:
    """The numbers of each parameter's arrays."""
    args, kwargs = signature.tree.children()
    numbers = itertools.count()
    return [
        list(itertools.islice(numbers, each.num_leaves))
        for each in (*args.children(), *kwargs.children())
    ]
