"""An annotated function with its arguments' and results' layouts, ready to lower on a mesh."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from planner import compat
from planner.api.processes.team import Team
from planner.api.signature import Abstract, Signature
from planner.api.target import Target
from planner.api.tracing import Traced, auto_view, sharding_on, stand_in, under
from planner.lowering.annotate import Annotated
from planner.lowering.arrays import with_weak_type_of


@dataclass(frozen=True, eq=False)
class Executable:
    name: str
    target: Target
    signature: Signature
    traced: Traced
    annotated: Annotated
    arguments: Sequence[tuple[Abstract, PartitionSpec]]
    results: Sequence[tuple[Abstract, PartitionSpec]]
    donate_argnums: tuple[int, ...]
    """Counted among the dynamic arguments."""
    donate_argnames: tuple[str, ...]
    donated: tuple[int, ...]
    """The same arguments' leaves."""

    def run(self, leaves: Sequence[Any], dynamic: Any = None) -> Any:
        """The result for arguments in the plan's layouts. `dynamic` is their tree, if at hand."""
        if self.is_flat:
            result = self.traced.results.unflatten(self.compiled(*leaves))
        else:
            args, kwargs = dynamic or self.signature.tree.unflatten(leaves)
            result = self.compiled(*args, **kwargs)
        if self.gives_auto_results:
            outputs = jax.device_put(jax.tree.leaves(result), self.out_shardings(self.target.mesh))
            return self.traced.results.unflatten(outputs)
        return result

    def out_shardings(self, mesh: Mesh | AbstractMesh) -> list[NamedSharding]:
        return [sharding_on(mesh, spec, array) for array, spec in self.results]

    def _stand_ins(self, mesh: Mesh | AbstractMesh) -> list[Any]:
        return [stand_in(array, auto_view(mesh), spec) for array, spec in self.arguments]

    @cached_property
    def is_flat(self) -> bool:
        """Whether the module takes and gives leaves, since a pytree class holds only arrays."""
        try:
            self.signature.tree.unflatten(self._stand_ins(self.target.mesh))
            self.traced.results.unflatten(self.out_shardings(self.target.mesh))
        except Exception:  # whatever the class's constructor raises
            return True
        return False

    def _jitted(self, mesh: Mesh | AbstractMesh) -> tuple[Any, Any, Any]:
        """A jitted function with the user's dynamic arguments, and stand-ins for those.

        It works on the Auto view of `mesh`, since Explicit axes take no constraints, and gives its
        results on `mesh` itself.
        """
        as_result = list if self.is_flat else self.traced.results.unflatten

        def planned(*args: Any, **kwargs: Any) -> Any:
            # The user's strict modes have had their say. The rules' own code is not strict.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                results = self.annotated(*jax.tree.leaves((args, kwargs)))
            pairs = zip(results, self.traced.jaxpr.out_avals, strict=True)
            return as_result([with_weak_type_of(aval, array) for array, aval in pairs])

        planned.__name__ = self.name
        outs = self.out_shardings(auto_view(mesh) if self.gives_auto_results else mesh)
        jitted = jax.jit(
            planned,
            out_shardings=as_result(outs),
            donate_argnums=self.donated if self.is_flat else self.donate_argnums,
            donate_argnames=self.donate_argnames,
            keep_unused=True,
        )
        arrays = self._stand_ins(mesh)
        args, kwargs = (arrays, {}) if self.is_flat else self.signature.tree.unflatten(arrays)
        return jitted, args, kwargs

    @cached_property
    def gives_auto_results(self) -> bool:
        """Whether results must be put on the user's Explicit mesh after the call, which moves no
        data. JAX lowers some primitives only in programs that have one view of the mesh."""
        return bool(self.target.mesh.explicit_axes) and compat.contains(
            self.traced.jaxpr, compat.needs_one_mesh
        )

    def _lower(self, mesh: Mesh | AbstractMesh) -> jax.stages.Lowered:
        jitted, args, kwargs = self._jitted(mesh)
        platforms = None if isinstance(mesh, Mesh) else (self.target.platform,)
        alike = contextlib.nullcontext() if Team.of(mesh).alone else compat.without_locations()
        with under(auto_view(mesh)), alike:
            return jitted.trace(*args, **kwargs).lower(lowering_platforms=platforms)

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        return self._lower(self.target.mesh)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        mesh = self.target.device_mesh()
        return self.target.compile(self.lowered if mesh is self.target.mesh else self._lower(mesh))

    def export(self) -> jax.export.Exported:
        mesh = self.target.mesh
        jitted, args, kwargs = self._jitted(mesh)
        platforms = None if isinstance(mesh, Mesh) else [self.target.platform]
        with under(auto_view(mesh)):
            return jax.export.export(jitted, platforms=platforms)(*args, **kwargs)
