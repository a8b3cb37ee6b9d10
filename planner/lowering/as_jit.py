"""The executable of an estimate: the traced function under plain `jax.jit`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from planner import compat
from planner.backend.optimization import USER_OPTIONS, Optimization
from planner.frontend.boundary import Boundary
from planner.frontend.request import PlanRequest
from planner.frontend.tracing import stand_in
from planner.hardware import fields
from planner.lowering.executable import Executable
from planner.schedule.instructions import Schedule
from planner.target.stand_ins import is_stand_in


class JitExecutable(Executable):
    """XLA gets the shardings that were given and no others, and none of the backend's options.

    `stated` says for each argument and then each result whether its sharding was given.
    """

    def __init__(
        self, request: PlanRequest, schedule: Schedule, boundary: Boundary, stated: Sequence[bool]
    ) -> None:
        super().__init__(request, schedule, boundary)
        self.stated = tuple(stated)

    @property
    def gives_auto_results(self) -> bool:  # type: ignore[override]
        return False

    def is_stated(self, array: int) -> bool:
        return self.stated[array]

    def _as_traced(self, mesh: Mesh | AbstractMesh) -> Any:
        types = self.traced.mesh.axis_types
        return mesh if mesh.axis_types == types else mesh.update(axis_types=types)

    def _jitted(self, mesh: Mesh | AbstractMesh) -> tuple[Any, Any, Any]:
        mesh, count = self._as_traced(mesh), len(self.arguments)
        as_result = list if self.is_flat else self.traced.results.unflatten
        run = jaxpr_as_fun(_on(self.traced.jaxpr, mesh))

        def traced(*args: Any, **kwargs: Any) -> Any:
            return as_result(run(*jax.tree.leaves((args, kwargs))))

        traced.__name__ = self.name
        pairs = zip(self.out_shardings(mesh), self.stated[count:], strict=True)
        outs = [sharding if is_stated else None for sharding, is_stated in pairs]
        donated = map(self.signature.positions.index, self.request.donated_positions)
        jitted = jax.jit(
            traced,
            out_shardings=as_result(outs) if any(outs) else None,
            donate_argnums=self.donated if self.is_flat else tuple(donated),
            donate_argnames=sorted(self.request.options.donated.names),
            keep_unused=True,
        )
        arrays = [
            stand_in(array, mesh, spec)
            if is_stated or array.host or mesh.explicit_axes
            else jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)
            for (array, spec), is_stated in zip(self.arguments, self.stated, strict=False)
        ]
        args, kwargs = (arrays, {}) if self.is_flat else self.signature.tree.unflatten(arrays)
        return jitted, args, kwargs

    def _view(self, mesh: Mesh | AbstractMesh) -> Any:
        return self._as_traced(mesh)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self._compiled(self.target.compiler_options)

    def compiled_with(self, options: Mapping[str, Any] | None) -> jax.stages.Compiled:
        own = {**self.target.compiler_options, **fields.table("compiler_options", options or {})}
        return self.compiled if own == self.target.compiler_options else self._compiled(own)

    def _compiled(self, options: Mapping[str, Any]) -> jax.stages.Compiled:
        """What `disable` has turned off in the prediction is turned off here too."""
        target = self.target
        names = {f"no_{name}" for name in target.disabled}
        off = [each for each in target.compile_with if each.name in names]
        last = Optimization(USER_OPTIONS, compiler_options=options)
        return target.compiler.compile(self._for_devices, (*off, last))


def _on(value: Any, mesh: Mesh | AbstractMesh) -> Any:
    """A jaxpr, or one of its parameters, with `mesh`'s devices in place of any stand-ins."""
    if isinstance(value, Mesh) and is_stand_in(value):
        return mesh.update(axis_types=value.axis_types)
    if isinstance(value, NamedSharding):
        moved = _on(value.mesh, mesh)
        return value if moved is value.mesh else value.update(mesh=moved)
    if type(value) is tuple:
        parts = tuple(_on(each, mesh) for each in value)
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if not compat.is_jaxpr(value):
        return value
    old, new = compat.opened(value)[0].eqns, []
    for eqn in old:
        params = {name: _on(each, mesh) for name, each in eqn.params.items()}
        same = all(params[name] is each for name, each in eqn.params.items())
        new.append(eqn if same else eqn.replace(params=params))
    is_same = all(a is b for a, b in zip(old, new, strict=True))
    return value if is_same else compat.with_equations(value, new)
