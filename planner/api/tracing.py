"""Traces the user's function under their mesh."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from planner import compat
from planner.api.signature import (
    HOST,
    Abstract,
    Place,
    Signature,
    result_places,
    under_transformation,
)
from planner.errors import PlannerError

Body = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Any]]
"""From the dynamic arguments to the results, and whatever else its caller wants to keep."""


@dataclass(frozen=True, eq=False)
class Traced:
    jaxpr: Any
    results: PyTreeDef
    places: Sequence[Place]
    """Of the results."""
    aside: Any
    mesh: Mesh | AbstractMesh
    """The user's mesh or its Auto view, whichever the function traced under."""
    specs: Sequence[PartitionSpec]
    """The arguments' specs that it was traced with."""
    given: Sequence[PartitionSpec] = ()
    """Those that they arrived with, if the trace may depend on them."""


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
) -> Traced:
    """Traces under Auto axes if the function allows it, where every annotation is the user's.

    Code that is written for Explicit axes does not, and a `shard_map` may take its specs from
    types. Both are traced under the user's own mesh, with the `given` specs in the arguments'
    types, and failing that with replicated arguments.
    """
    inside = get_opaque_trace_state()
    with jax.core.eval_context():
        if inside != get_opaque_trace_state():
            raise under_transformation()
    replicated = [PartitionSpec()] * len(signature.arrays)
    typed = [spec or PartitionSpec() for spec in given]
    if not mesh.explicit_axes:
        return _trace(body, signature, mesh, replicated)
    errors: list[Exception] = []

    def attempt(view: Mesh | AbstractMesh, specs: Sequence[PartitionSpec]) -> Traced | None:
        try:
            return _trace(body, signature, view, specs)
        except Exception as error:
            errors.append(error)
            return None

    auto = attempt(auto_view(mesh), replicated)
    if auto and not compat.contains(auto.jaxpr, lambda eqn: eqn.primitive.name == "shard_map"):
        return auto
    traced = attempt(mesh, typed) if auto is None or typed != replicated else None
    traced = traced or auto or (attempt(mesh, replicated) if typed != replicated else None)
    if traced is None:
        raise errors[1]
    return replace(traced, given=typed)


def _trace(
    body: Body, signature: Signature, mesh: Mesh | AbstractMesh, specs: Sequence[PartitionSpec]
) -> Traced:
    kept: list[Any] = []

    def flat(*leaves: Any) -> list[Any]:
        result, aside = body(*signature.tree.unflatten(leaves))
        outputs, tree = jax.tree.flatten(result)
        kept[:] = [tree, result_places(result), aside]
        if mesh.explicit_axes and any(jax.typeof(x).sharding.spec.unreduced for x in outputs):
            raise PlannerError(
                "The function returns an unreduced array, and a plan reduces every result. Reduce "
                "it with jax.reshard, or move the loop that sums it inside the function."
            )
        return outputs

    arrays = [stand_in(a, mesh, spec) for a, spec in zip(signature.arrays, specs, strict=True)]
    with under(mesh):
        jaxpr = compat.low_level(jax.make_jaxpr(flat)(*arrays), arrays)
    return Traced(jaxpr, kept[0], kept[1], kept[2], mesh, specs)
