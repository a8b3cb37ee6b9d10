"""Where a planned function runs: on the mesh that `search` was given, or on one that is found."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from planner import compat
from planner.backend import registry
from planner.errors import PlannerError
from planner.frontend.constraints import Like
from planner.frontend.limits import with_host_limit, with_limit
from planner.frontend.named_axes import settled
from planner.frontend.options import Options
from planner.frontend.signature import abstract
from planner.frontend.tracing import Body, auto_view
from planner.target.cluster import Cluster
from planner.target.resolving import Target, resolve

_MOST_AXES = 5


@dataclasses.dataclass(frozen=True)
class Placement:
    """The arguments of `search` that cannot be checked until there is a mesh."""

    backend: Any
    profile: Any
    disable: Iterable[str]
    compiler_options: Mapping[str, Any] | None
    memory_limit: int | None
    host_memory_limit: int | None = None

    def on(self, mesh: Any, options: Options) -> tuple[Target, Options]:
        """The target, and the options with their memory limit."""
        if isinstance(mesh, Cluster):
            mesh = settled(mesh, options.constraints, (options.in_shardings, options.out_shardings))
        target = resolve(
            mesh,
            backend=self._backend(),
            profile=self.profile,
            disable=self.disable,
            compiler_options=self.compiler_options,
        )
        if sum(size > 1 for size in target.mesh.axis_sizes) > _MOST_AXES:
            raise PlannerError(
                f"The mesh {dict(target.mesh.shape)} has more than {_MOST_AXES} axes longer than "
                "one. Merge axes that run over the same links."
            )
        options = with_host_limit(options, target, self.host_memory_limit)
        return target, with_limit(options, target, self.memory_limit)

    def attached(self) -> Cluster | Mesh:
        """All attached devices, as a cluster whose mesh the search will choose.

        They are one axis instead if no cluster describes them, as under another device's profile.
        """
        devices = self._devices()
        line = Mesh(np.array(devices), ("x",), axis_types=(AxisType.Auto,))
        target = resolve(line, backend=self._backend(), profile=self.profile)
        grid = target.topology.grid
        requests: list[dict[str, Any]] = [
            {"num_devices": len(devices), "num_hosts": target.topology.num_workers},
            {"num_devices": len(devices)},
            {"topology": "x".join(map(str, grid[1:-1])), "num_slices": grid[0]},
        ]
        for request in requests if target.backend is target.compiler else ():
            try:
                cluster = Cluster(target.profile, backend=target.backend, **request)
            except PlannerError:  # each backend takes its own kind of request
                continue
            if (
                set(cluster._devices()) == set(devices)
                and cluster._as_wired()._topology.grid == grid
            ):
                return cluster
        return line

    def _backend(self) -> Any:
        """`jax.jit` takes "gpu" for whichever vendor's devices are attached."""
        if self.backend != "gpu" or "gpu" in registry.backends():
            return self.backend
        try:
            return registry.backend_of(jax.devices("gpu")[0])
        except RuntimeError:
            raise PlannerError(
                'backend="gpu" stands for the attached GPUs, and JAX has none. To plan for absent '
                "ones, give a planner.Cluster as the mesh."
            ) from None

    def _devices(self) -> Sequence[Any]:
        """As under `jax.jit`, a `backend` may name another platform than the default one."""
        backend = self._backend()
        kinds = () if backend is None else registry.find_backend(backend).device_types
        for kind in kinds:
            try:
                return jax.devices(kind)
            except RuntimeError:
                continue
        return jax.devices()


def named_mesh(shardings: Any, constraints: Iterable[Any]) -> Mesh | None:
    """The mesh of the user's shardings or of a `Like`'s plan, or else the one that is set."""
    entries = jax.tree.leaves(shardings)
    entries += jax.tree.leaves([getattr(each, "shardings", None) for each in entries])  # NNX's
    meshes = [each.mesh for each in entries if isinstance(each, NamedSharding)]
    meshes += [each.plan.mesh for each in constraints if isinstance(each, Like)]
    return _first_with_devices([*meshes, jax.sharding.get_mesh()])


def typed_mesh(leaves: Sequence[Any]) -> Mesh | None:
    """The Auto view of a mesh over whose Explicit axes an argument is split. The function can read
    that split in the argument's type, so on another mesh it might compute something else."""
    layouts = [getattr(leaf, "sharding", None) for leaf in leaves]
    return _first_with_devices(
        auto_view(each.mesh)
        for each in layouts
        if isinstance(each, NamedSharding) and each.mesh.explicit_axes and any(each.spec.partitions)
    )


def held_mesh(body: Body, leaves: Sequence[Any], tree: Any) -> Mesh | None:
    """The mesh of the function's own `shard_map`s and sharding constraints, which a trace shows."""
    try:
        arrays = [a for leaf in leaves if (a := abstract(leaf))]
        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in arrays]
        jaxpr = jax.make_jaxpr(lambda *xs: jax.tree.leaves(body(*tree.unflatten(xs))[0]))(*shapes)
    except Exception:  # it needs the planner's mesh, or has a mistake that the next trace reports
        return None
    meshes: list[Any] = []
    for eqn in compat.equations(jaxpr):
        params = jax.tree.leaves([eqn.params.get(name) for name in ("sharding", "devices")])
        meshes += [each.mesh for each in params if isinstance(each, NamedSharding)]
        meshes.append(eqn.params.get("mesh"))
    return _first_with_devices(meshes)


def _first_with_devices(meshes: Iterable[Any]) -> Mesh | None:
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)
