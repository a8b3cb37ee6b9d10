"""A schedule as a jitted function with the user's own arguments and results."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from planner import compat
from planner.backend.optimization import COLLECTIVE_MATMUL, USER_OPTIONS, Optimization
from planner.frontend.boundary import Boundary
from planner.frontend.request import PlanRequest
from planner.frontend.tracing import auto_view, sharding_on, stand_in, under
from planner.hardware import fields
from planner.lowering.arrays import with_weak_type_of
from planner.lowering.attention import kernels_from
from planner.lowering.emit import emit
from planner.schedule.instructions import Schedule
from planner.target.processes import ProcessGroup


class Executable:
    """Lowers and compiles a schedule when that is first asked for, and keeps each stage."""

    def __init__(self, request: PlanRequest, schedule: Schedule, boundary: Boundary) -> None:
        self.request, self.schedule = request, schedule
        self.name, self.target = request.options.name, request.target
        self.signature, self.traced = request.signature, request.traced
        self.arguments, self.results = boundary.arguments, boundary.results
        self.donated = tuple(n for n, place in enumerate(request.places) if place.donated)
        """The numbers of the donated arrays."""

    def run(
        self,
        leaves: Sequence[Any],
        dynamic: Any = None,
        compiled: jax.stages.Compiled | None = None,
    ) -> Any:
        """The result for arguments in the plan's layouts. `dynamic` is their tree, if at hand."""
        compiled = compiled or self.compiled
        if self.is_flat:
            result = self.traced.results.unflatten(compiled(*leaves))
        else:
            args, kwargs = dynamic or self.signature.tree.unflatten(leaves)
            result = compiled(*args, **kwargs)
        if self.gives_auto_results:
            outputs = jax.device_put(jax.tree.leaves(result), self.out_shardings(self.target.mesh))
            return self.traced.results.unflatten(outputs)
        return result

    def out_shardings(self, mesh: Mesh | AbstractMesh) -> list[NamedSharding]:
        return [sharding_on(mesh, spec, array) for array, spec in self.results]

    def is_stated(self, array: int) -> bool:
        """Whether the module fixes an array's sharding. Results are numbered after arguments."""
        return True

    def _view(self, mesh: Mesh | AbstractMesh) -> Any:
        """The mesh to lower under."""
        return auto_view(mesh)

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
                results = emit(self.schedule, self.target, jax.tree.leaves((args, kwargs)))
            pairs = zip(results, self.traced.jaxpr.out_avals, strict=True)
            return as_result([with_weak_type_of(aval, array) for array, aval in pairs])

        planned.__name__ = self.name
        outs = self.out_shardings(auto_view(mesh) if self.gives_auto_results else mesh)
        donated = map(self.signature.positions.index, self.request.donated_positions)
        jitted = jax.jit(
            planned,
            out_shardings=as_result(outs),
            donate_argnums=self.donated if self.is_flat else tuple(donated),
            donate_argnames=sorted(self.request.options.donated.names),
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

    def _stage(self, mesh: Mesh | AbstractMesh) -> jax.stages.Traced:
        jitted, args, kwargs = self._jitted(mesh)
        # Under debug_nans JAX would drop the donation, from a module that outlasts that setting.
        with self._lowering(mesh), jax.debug_nans(False):
            return jitted.trace(*args, **kwargs)

    @contextlib.contextmanager
    def _lowering(self, mesh: Mesh | AbstractMesh) -> Iterator[None]:
        alike = (
            contextlib.nullcontext() if ProcessGroup.of(mesh).alone else compat.without_locations()
        )
        with under(self._view(mesh)), alike, kernels_from(self.target.compiler):
            yield

    @cached_property
    def staged(self) -> jax.stages.Traced:
        return self._stage(self.target.mesh)

    def lower(self, **options: Any) -> jax.stages.Lowered:
        """With the options of `jax.stages.Traced.lower`."""
        mesh = self.target.mesh
        if not isinstance(mesh, Mesh) and options.get("lowering_platforms") is None:
            options["lowering_platforms"] = (self.target.platform,)
        with self._lowering(mesh):
            return self.staged.lower(**options)

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        return self.lower()

    @cached_property
    def _for_devices(self) -> jax.stages.Lowered:
        mesh = self.target.device_mesh()
        if mesh is self.target.mesh:
            return self.lowered
        with self._lowering(mesh):
            return self._stage(mesh).lower()

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.target.compile(self._for_devices, self._optimizations)

    @property
    def _optimizations(self) -> list[Optimization]:
        """The target's, as this schedule needs them. Collective matmuls can slow a step that has no
        need of them, such as one of FSDP."""
        schedule, found = self.schedule, []
        for each in self.target.compile_with:
            if each.trip_option and schedule.guards.by_trip:
                own = {**each.compiler_options, each.trip_option: schedule.trip_gather_bytes + 1}
                each = replace(each, compiler_options=own)
            if each.name != COLLECTIVE_MATMUL or schedule.collective_matmuls:
                found.append(each)
        return found

    def compiled_with(self, options: Mapping[str, Any] | None) -> jax.stages.Compiled:
        """With compiler options that override both the backend's and those given to `search`."""
        target = self.target
        own = {**target.compiler_options, **fields.table("compiler_options", options or {})}
        if own == target.compiler_options:
            return self.compiled
        others = [each for each in self._optimizations if each.name != USER_OPTIONS]
        last = Optimization(USER_OPTIONS, compiler_options=own)
        return target.compiler.compile(self._for_devices, (*others, last))

    def export(self) -> jax.export.Exported:
        mesh = self.target.mesh
        jitted, args, kwargs = self._jitted(mesh)
        platforms = None if isinstance(mesh, Mesh) else [self.target.platform]
        # A plan may pin an order in memory, which JAX does not list among its stable calls.
        orders = jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")
        with under(self._view(mesh)), kernels_from(self.target.compiler):
            export = jax.export.export(jitted, platforms=platforms, disabled_checks=[orders])
            return export(*args, **kwargs)
