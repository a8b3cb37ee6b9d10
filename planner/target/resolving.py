"""Settles what a search is for: the mesh, the hardware behind it, and its backend."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from planner.backend import flags, registry
from planner.backend.contract import Backend
from planner.backend.fusion import Fusion
from planner.backend.generic import guessed_profile
from planner.backend.optimization import KNOWN, REDUCE_SCATTER, Optimization
from planner.errors import PlannerError
from planner.hardware import fields
from planner.hardware.calibration import in_step
from planner.hardware.collectives import Collective
from planner.hardware.costs import CostModel
from planner.hardware.profile import Link, Profile
from planner.hardware.topology import Level, Request, Span, Topology
from planner.target import lookup
from planner.target.attached import as_priced, as_wired
from planner.target.cluster import Cluster
from planner.target.stand_ins import is_stand_in


@dataclass(frozen=True, eq=False)
class Target:
    """A mesh on known hardware."""

    mesh: Mesh | AbstractMesh
    """The user's own mesh, or a `Cluster`'s. It is a `Mesh` only if it has real devices: a mesh of
    stand-ins becomes its cluster, and an `AbstractMesh` that states the chip."""
    profile: Profile
    costs: CostModel
    optimizations: Mapping[str, Optimization]
    """Those that the search may use, by name."""
    backend: Backend
    """The backend that prices the plan."""
    topology: Topology
    compiler: Backend
    """The backend that compiles: another one, if the plan is for other devices than the mesh's."""
    compile_with: tuple[Optimization, ...]
    """What the compile hook is given."""
    disabled: frozenset[str]
    compiler_options: Mapping[str, Any]
    """The user's own."""
    cluster: Cluster | None
    own_mesh: Mesh | AbstractMesh
    """The mesh that a plan's shardings are on: the one of stand-ins, if the user gave such."""

    def on(self, cluster: Cluster) -> "Target":
        """With the same options on another cluster, or on another mesh of the same."""
        return resolve(
            cluster,
            backend=self.backend,
            disable=self.disabled,
            compiler_options=self.compiler_options,
        )

    @property
    def platform(self) -> str:
        """The platform to lower for when the mesh has no devices."""
        return self.profile.platform or jax.default_backend()

    @property
    def fusion(self) -> Fusion:
        """The model of the compiler."""
        return self.compiler.fusion

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The mesh's axes, less those of size one, which split nothing."""
        return {name: size for name, size in self.mesh.shape.items() if size > 1}

    def device_mesh(self) -> Mesh:
        """The user's mesh if it has devices; else the same axes on compile-only devices."""
        return self.mesh if isinstance(self.mesh, Mesh) else self._found_mesh

    @cached_property
    def _found_mesh(self) -> Mesh:
        """Kept, because JAX cannot mix two sets of compile-only devices in one module."""
        devices = as_priced(self.compiler.devices(self.topology), self.topology)
        return Mesh(devices, self.mesh.axis_names, axis_types=self.mesh.axis_types)

    def compile(
        self, lowered: jax.stages.Lowered, optimizations: Sequence[Optimization] | None = None
    ) -> jax.stages.Compiled:
        """Runs the backend's hook, by default with `compile_with`."""
        if isinstance(self.mesh, Mesh):
            _check_pgle()
        given = self.compile_with if optimizations is None else tuple(optimizations)
        return self.compiler.compile(lowered, given)

    def read_collectives(self, compiled: jax.stages.Compiled) -> tuple[Collective, ...]:
        """What a module that was compiled for `device_mesh()` communicates."""
        return tuple(self.compiler.collectives(compiled, self.device_mesh()))


def resolve(
    mesh: Any,
    *,
    backend: Any = None,
    profile: Any = None,
    disable: Iterable[str] = (),
    compiler_options: Mapping[str, Any] | None = None,
) -> Target:
    """Checks these arguments of `search`, and fills in their defaults."""
    chosen = None if backend is None else registry.find_backend(backend)
    given = None if profile is None else lookup.find_profile(profile, chosen)
    stand_ins = _checked(mesh) if is_stand_in(mesh) else None
    if stand_ins is not None:
        mesh = Cluster._behind(stand_ins)
    cluster = mesh._as_wired() if isinstance(mesh, Cluster) else None
    if cluster is not None:
        pricer, topology = _on_cluster(cluster, chosen, given)
        mesh, compiler = cluster._abstract_mesh(), pricer
        if cluster._devices():
            mesh = cluster.jax_mesh(mesh.axis_types)
    else:
        pricer, topology, compiler = _on_mesh(_checked(mesh), chosen, given)

    if isinstance(mesh, Mesh):
        _check_pgle()
    own = {} if compiler_options is None else fields.table("compiler_options", compiler_options)
    environment = flags.from_environment([*pricer.flag_variables, *compiler.flag_variables])
    options = environment | own

    plain = bool(topology.profile.axes)
    rules = registry.GENERIC if plain else pricer
    priced = replace(topology, compiler_options=options)
    offered = {each.name: each for each in rules.optimizations(priced)}
    hooks = offered if compiler is rules else _by_name(compiler, mesh, topology, options)
    off = _disabled(disable, [*KNOWN, *offered, *hooks])
    used = {
        name: each
        for name, each in offered.items()
        if name not in off and not flags.is_switched_off(each, options)
    }
    if REDUCE_SCATTER in used and hooks is not offered:
        used[REDUCE_SCATTER] = replace(used[REDUCE_SCATTER], explicit=True)
    return Target(
        mesh=mesh,
        profile=topology.profile,
        costs=in_step(rules.cost_model, lookup.priced_by(rules, priced)),
        optimizations=used,
        backend=pricer,
        topology=topology,
        compiler=compiler,
        compile_with=flags.for_hook(hooks.values(), environment, off, own),
        disabled=frozenset(off),
        compiler_options=own,
        cluster=cluster,
        own_mesh=stand_ins or mesh,
    )


def _checked(mesh: Any) -> Any:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise PlannerError(
            "mesh must be a jax.sharding.Mesh, an AbstractMesh or a planner.Cluster, not "
            f"{type(mesh).__name__}. Make one with jax.make_mesh((jax.device_count(),), ('x',))."
        )
    if not mesh.axis_names:
        raise PlannerError("The mesh has no axes. Make one with jax.make_mesh((1,), ('x',)).")
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    if manual := [name for name, kind in types.items() if kind == AxisType.Manual]:
        raise PlannerError(
            f"The mesh axes {manual} are Manual, so there is nothing to plan on them. Give search "
            "a mesh with Auto or Explicit axes, and call shard_map inside the function."
        )
    return mesh


def _on_cluster(
    cluster: Cluster, chosen: Backend | None, given: Profile | None
) -> tuple[Backend, Topology]:
    if given is not None and given != cluster._profile:
        raise PlannerError(
            f"{cluster!r} has a profile already, and `profile` is another one. "
            "Give the profile to Cluster instead."
        )
    if chosen is None:
        return cluster._backend, cluster._laid(cluster._topology)
    described = chosen.topology(cluster._profile, cluster._request)
    return chosen, cluster._laid(as_wired(chosen, described))


def _on_mesh(
    mesh: Mesh | AbstractMesh, chosen: Backend | None, given: Profile | None
) -> tuple[Backend, Topology, Backend]:
    """The backend that prices, the topology, and the backend that compiles."""
    devices = list(mesh.devices.flat) if isinstance(mesh, Mesh) else []
    if given is None and devices:
        compiler = chosen or registry.backend_of(devices[0])
        pricer, profile = _detected(compiler, devices, warn=chosen is not registry.GENERIC)
        return pricer, _laid(pricer, profile, mesh, devices), compiler
    if given is None:
        names = sorted({profile.name for _, profile in registry.installed_profiles()})
        raise PlannerError(
            "An AbstractMesh has no devices to tell the hardware from. Pass `profile`: a path, "
            f"Profile.from_axes(...), or a name. {fields.choices('', names)}"
        )
    # An AbstractMesh is compiled for the profile's platform, or else for the local one.
    device = devices[0] if devices else jax.devices()[0] if given.platform is None else None
    pricer = chosen or lookup.backend_for(given, device)
    own = device is None or _serves(pricer, given, device)
    where = devices if own and devices else Request(num_devices=mesh.size)
    return pricer, _laid(pricer, given, mesh, where), pricer if own else registry.backend_of(device)


def _detected(backend: Backend, devices: Sequence[Any], *, warn: bool) -> tuple[Backend, Profile]:
    """The devices' profile and who prices by it. Unknown devices get a guess and a warning."""
    if profile := backend.profile_for(devices):
        return backend, profile
    guess, device = guessed_profile(devices), devices[0]
    known = [profile.name for profile in backend.profiles()]
    if not _serves(backend, guess, device):
        raise PlannerError(
            f"The mesh's devices are {device.device_kind!r}, which the backend {backend.name!r} "
            f"does not know. To plan for its hardware, pass `profile`. {fields.choices('', known)}"
        )
    if warn:
        remedy = (
            f"The backend {backend.name!r} has only the profiles {known}: pass the nearest"
            if known
            else "A backend plugin would price it better: install one with a profile for them"
        )
        registry.registry().warn_once(
            f"The plan for these {device.device_kind!r} devices is priced by guessed figures. "
            f"{remedy}. Or make a profile in two minutes with `planner profile measure -o "
            "mine.toml`, and pass profile='mine.toml'; or pass planner.Profile.from_axes(...)."
        )
    return (registry.GENERIC if known else backend), guess


def _serves(backend: Backend, profile: Profile, device: Any) -> bool:
    """Whether the device is of the hardware that this backend and profile describe."""
    types = registry.device_types(device)
    if profile.platform is not None:
        return profile.platform in types
    if backend is registry.backend_of(device) or not backend.device_types:
        return True
    return any(each in types for each in backend.device_types)


def _laid(
    backend: Backend, profile: Profile, mesh: Mesh | AbstractMesh, where: Request | Sequence[Any]
) -> Topology:
    if not profile.axes:
        return backend.topology(profile, where).with_mesh(mesh.shape)
    missing = [name for name, size in mesh.shape.items() if size > 1 and name not in profile.axes]
    if missing:
        raise PlannerError(
            f"The profile has no figures for the mesh axes {missing}, only for "
            f"{list(profile.axes)}. Add `(seconds a hop, bytes a second)` for each to its axes."
        )
    unused = Link("none", 0.0, 1.0)
    levels = [Level(size, profile.axes.get(name, unused)) for name, size in mesh.shape.items()]
    axes = {
        name: (Span(level.size, level.link, i),)
        for i, (name, level) in enumerate(zip(mesh.shape, levels, strict=True))
    }
    places = () if isinstance(mesh, Mesh) else tuple(np.ndindex(*mesh.axis_sizes))
    return Topology(profile, axes, tuple(levels), places)


def _by_name(
    compiler: Backend, mesh: Mesh | AbstractMesh, topology: Topology, options: Mapping[str, Any]
) -> dict[str, Optimization]:
    """The optimizations of a backend that compiles a plan which it did not price."""
    if isinstance(mesh, Mesh):
        devices = list(mesh.devices.flat)
        if profile := compiler.profile_for(devices):
            topology = compiler.topology(profile, devices).with_mesh(mesh.shape)
    offered = compiler.optimizations(replace(topology, compiler_options=options))
    return {each.name: each for each in offered}


def _disabled(disable: Any, valid: Sequence[str]) -> set[str]:
    if isinstance(disable, str):
        raise PlannerError(f"disable takes a list of names. Write disable=[{disable!r}].")
    if not isinstance(disable, Iterable):
        raise fields.wrong("disable", disable, "a list of optimizations' names")
    names = list(disable)
    for name in names:
        mistake = f"disable names {name!r}, which is not an optimization here."
        fields.check_known(name, valid, mistake)
    return set(names)


def _check_pgle() -> None:
    if jax.config.values["jax_enable_pgle"] and jax.config.values["jax_pgle_profiling_runs"] > 0:
        raise PlannerError(
            "jax_enable_pgle is on, and automatic profile-guided scheduling (PGLE) works only "
            "through jax.jit's own dispatch: a planned function is compiled once, ahead of time. "
            "Unset JAX_ENABLE_PGLE, or call jax.config.update('jax_enable_pgle', False). To "
            "schedule by a profile, trace a few planned steps, and give the result to XLA as "
            "xla_gpu_pgle_profile_file_or_directory_path: see docs/backends.md."
        )
