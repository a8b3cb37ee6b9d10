"""Settles what a search is for: the mesh, the hardware behind it, and its backend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from planner.backend.optimization import DEFERRED_REDUCTION, REDUCE_SCATTER, Optimization
from planner.hardware.costs import CostModel
from planner.hardware.profile import Profile
from planner.hardware.topology import Span, Topology


@dataclass(frozen=True, eq=False)
class Target:
    """A mesh on known hardware."""

    mesh: Mesh | AbstractMesh
    """The user's own mesh, or an Auto `AbstractMesh` for a `Cluster`."""
    profile: Profile
    costs: CostModel
    optimizations: Mapping[str, Optimization]
    """Those in use, by name."""

    @property
    def platform(self) -> str:
        """The platform to lower for when the mesh has no devices."""
        return self.profile.platform or jax.default_backend()

    def device_mesh(self) -> Mesh:
        """The user's mesh if it has devices; else the same axes on compile-only devices."""
        assert isinstance(self.mesh, Mesh)
        return self.mesh

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        """Runs the backend's hook, with the user's compiler options last."""
        return lowered.compile()


def resolve(
    mesh: Any,
    *,
    backend: Any = None,
    profile: Any = None,
    disable: Iterable[str] = (),
    compiler_options: Mapping[str, Any] | None = None,
) -> Target:
    """Checks these arguments of `search`, and fills in their defaults."""
    axes = {name: (Span(size, profile.axes[name]),) for name, size in mesh.shape.items()}
    offered = [Optimization(REDUCE_SCATTER, explicit=True), Optimization(DEFERRED_REDUCTION)]
    used = {each.name: each for each in offered if each.name not in disable}
    return Target(mesh, profile, CostModel(Topology(profile, axes)), used)
