"""Describes hardware that need not be attached."""

import copy
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

from jax.sharding import AbstractMesh, AxisType

from planner.api import lookup
from planner.api.meshes.attached import attached_devices
from planner.api.meshes.shapes import NAMES
from planner.backend import registry
from planner.backend.contract import Backend
from planner.errors import PlannerError
from planner.hardware import fields
from planner.hardware.calibration import calibrated
from planner.hardware.collectives import KINDS
from planner.hardware.curves import MAX_DEVICES
from planner.hardware.profile import Profile
from planner.hardware.topology import Request


class Cluster:
    """Hardware to plan for, which `search` takes in place of a mesh.

        Cluster("h100-sxm", num_hosts=2)
        Cluster("tpu-v5e", topology="4x4", num_slices=2).with_mesh(data=2, model=16)

    `profile` is a name, a path or a `Profile`. Its backend decides which of the sizes apply, and
    raises for hardware that does not exist. `backend` overrides the one that the profile names.

    Without `with_mesh`, the search chooses the mesh. If JAX has these very devices, the plan is on
    them, and the planned function can be called.
    """

    def __init__(
        self,
        profile: str | os.PathLike[str] | Profile,
        *,
        num_hosts: int | None = None,
        num_devices: int | None = None,
        topology: str | None = None,
        num_slices: int | None = None,
        backend: str | Backend | None = None,
    ) -> None:
        chosen = None if backend is None else registry.find_backend(backend)
        self._profile = lookup.find_profile(profile, chosen)
        if self._profile.axes:
            raise PlannerError(
                "A profile of mesh axes does not describe a cluster. Pass it to search as "
                "`profile`, with a jax.sharding.AbstractMesh that has those axes."
            )
        self._backend = chosen or lookup.backend_for(self._profile)
        self._request = Request(
            num_devices=_count("num_devices", num_devices),
            num_hosts=_count("num_hosts", num_hosts),
            topology=None if topology is None else fields.text("topology", topology),
            num_slices=_count("num_slices", num_slices),
        )
        self._topology = self._backend.topology(self._profile, self._request)
        _count("The number of devices", self.num_devices)
        self._axes: dict[str, int] = {}

    @property
    def num_devices(self) -> int:
        """JAX devices in all."""
        return self._topology.num_devices

    @property
    def num_workers(self) -> int:
        """The processes that drive them: one for each host."""
        return self._topology.num_workers

    @property
    def resources_per_worker(self) -> dict[str, float]:
        """What each worker must ask of Ray, such as `{"GPU": 8}`."""
        return dict(self._topology.resources_per_worker)

    def with_mesh(self, /, **axes: int) -> "Cluster":
        """The same hardware with this mesh on it. The first axis gets the slowest links."""
        sizes = {name: fields.count(f"The mesh axis {name}", size) for name, size in axes.items()}
        if not sizes or math.prod(sizes.values()) != self.num_devices:
            raise PlannerError(
                f"with_mesh({_arguments(sizes)}) does not cover the {self.num_devices} devices of "
                f"{self!r}. Give axes whose sizes multiply to {self.num_devices}."
            )
        laid = copy.copy(self)
        laid._axes = sizes
        return laid

    def collective_seconds(self, kind: str, nbytes: float) -> float:
        """Predicted seconds for one collective over all devices, sized as nccl-tests sizes it."""
        if kind not in KINDS:
            raise PlannerError(f"There is no collective {kind!r}. {fields.choices(kind, KINDS)}")
        nbytes = fields.figure("nbytes", nbytes, "bytes", zero=True)
        topology = self._topology.with_mesh({"all": self.num_devices})
        costs = calibrated(self._backend.cost_model, lookup.priced_by(self._backend, topology))
        return costs.collective_seconds(kind, ("all",), nbytes)

    def _devices(self) -> Sequence[Any]:
        """Its devices if they are attached, in the grid's order."""
        return attached_devices(self._backend, self._topology)

    def _with_profile(self, profile: Profile) -> "Cluster":
        other = Cluster(profile, backend=self._backend, **dataclasses.asdict(self._request))
        other._axes = self._axes
        return other

    def _mesh(self) -> AbstractMesh:
        """The mesh that was asked for, or else an axis for each level of the hardware."""
        axes = self._axes
        if not axes:
            sizes = [size for size in self._topology.grid if size > 1] or [1]
            last = len(NAMES) - 1
            if len(sizes) > last:
                sizes[last:] = [math.prod(sizes[last:])]
            axes = dict(zip(NAMES, sizes, strict=False))
        return AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes))

    def _key(self) -> tuple[object, ...]:
        hardware = self._profile, self._backend.name, self._topology.grid, self.num_workers
        return *hardware, tuple(self._axes.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cluster) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        sizes = {k: v for k, v in dataclasses.asdict(self._request).items() if v is not None}
        text = ", ".join(filter(None, [repr(self._profile.name), _arguments(sizes)]))
        return f"Cluster({text})" + (f".with_mesh({_arguments(self._axes)})" if self._axes else "")


def _count(name: str, value: int | None) -> int | None:
    if value is not None and fields.count(name, value) > MAX_DEVICES:
        raise fields.wrong(name, value, f"at most {MAX_DEVICES}")
    return None if value is None else int(value)


def _arguments(values: dict[str, int]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())
