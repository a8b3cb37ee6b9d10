"""What a backend does. The defaults make a working backend for any JAX platform."""

import contextlib
import dataclasses
import inspect
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from planner.backend import shipped
from planner.backend.compiled import read_collectives, read_refusal
from planner.backend.fusion import Fusion
from planner.backend.optimization import (
    REDUCE_SCATTER,
    REWRITES,
    USER_OPTIONS,
    Optimization,
)
from planner.errors import PlannerError, PlannerWarning
from planner.hardware import figures, hosts
from planner.hardware.collectives import Collective
from planner.hardware.costs import CostModel
from planner.hardware.profile import Profile
from planner.hardware.topology import Request, Topology
from planner.kernels.blockwise import BlockwiseAttention
from planner.kernels.contract import AttentionCase, AttentionKernel

API_VERSION = 1


class Backend:
    """Prices and compiles plans for one family of devices.

    Subclass it, set `name` and `device_types`, and override what differs on your hardware.
    """

    name: str = "generic"
    device_types: tuple[str, ...] = ()
    """JAX's names for the platforms whose devices get this backend by default."""
    api_version: int = API_VERSION
    """The version of this contract that the backend needs."""
    fusion = Fusion()
    """What its compiler fuses, for the prediction of memory."""
    queue_depth: int | None = 8
    """A planned function waits for its results once in this many calls, or never if `None`.

    Devices that are threads of the host deadlock in a collective when too many steps are queued.
    """
    extra_fields: tuple[str, ...] = ()
    """What it reads from a profile's `extra`. A file that misspells one of these is refused."""
    flag_variables: tuple[str, ...] = ("XLA_FLAGS",)
    """The environment variables from which its compiler reads options."""
    device_order: tuple[str, ...] = ("partition_index", "slice_index", "process_index", "id")
    """The attributes that sort its devices into the order of their grid, for `Plan.as_python`."""
    matmul_bits: tuple[int, int] = (7, 15)
    """The mantissa bits that a float32 matmul keeps of its operands, at the default precision and
    at "high". `Plan.verify` allows for that rounding."""

    def profiles(self) -> Sequence[Profile]:
        """Its hardware: by default, the files `profiles/*.toml` beside the class's module."""
        for cls in type(self).__mro__:
            file = getattr(inspect.getmodule(cls), "__file__", None)
            if file and (paths := sorted(Path(file).parent.glob("profiles/*.toml"))):
                found = [dataclasses.replace(shipped.load(p), backend=self.name) for p in paths]
                if getattr(cls, "cost_model", None) in (None, type(self).cost_model):
                    return found
                # A subclass that prices in its own way must not be corrected back to its parent.
                return [dataclasses.replace(profile, curves=()) for profile in found]
        return []

    def profile_for(self, devices: Sequence[Any]) -> Profile | None:
        """The profile that lists these devices' kind, with the memory that JAX may use on them.

        One that another package ships for this backend comes before the backend's own.
        """
        for profile in (*filter(self._prices, shipped.profiles()), *self.profiles()):
            if devices[0].device_kind in profile.device_kinds:
                memory = usable_memory(devices)
                return figures.as_read(profile, {"memory_bytes": memory}) if memory else profile
        return None

    def usable_bytes(self, profile: Profile) -> int:
        """What the runtime will hand out on one device of `profile`, when none can be asked."""
        return profile.memory_bytes

    def _prices(self, profile: Profile) -> bool:
        if profile.backend is not None:
            return profile.backend == self.name
        return profile.platform in (None, *self.device_types) or not self.device_types

    def topology(self, profile: Profile, where: Request | Sequence[Any]) -> Topology:
        """The grid of a requested cluster, or of real devices along with their `places`.

        Raises `PlannerError`, with the valid choices, for hardware that does not exist.
        """
        if isinstance(where, Request):
            return hosts.described(profile, where)
        return hosts.attached(profile, where)

    def cost_model(self, topology: Topology) -> CostModel:
        """Prices compute, and collectives on the mesh that is laid on `topology`."""
        return CostModel(topology)

    def optimizations(self, topology: Topology) -> Sequence[Optimization]:
        """What the compiler really does on this hardware. The default ones need nothing of it."""
        return [
            Optimization(
                REDUCE_SCATTER, "Partial sums are reduced straight into shards.", explicit=True
            ),
            *REWRITES,
        ]

    def compile(
        self, lowered: jax.stages.Lowered, optimizations: Sequence[Optimization]
    ) -> jax.stages.Compiled:
        """Compiles the annotated module. Later optimizations' options override earlier ones'.

        Compilers retire options. One that a backend asks for in vain is dropped with a warning.
        """
        options = {k: v for each in optimizations for k, v in each.compiler_options.items()}
        owners = {key: each.name for each in optimizations for key in each.compiler_options}
        former = {k: v for each in optimizations for k, v in each.former_options.items()}
        while True:
            try:
                return lowered.compile(compiler_options=options or None)
            except jax.errors.JaxRuntimeError as error:
                match = re.search(r"No such compile option: '(.*?)'", str(error))
                if match is None or match[1] not in options:
                    raise
            if match[1] in former and owners[match[1]] != USER_OPTIONS:
                instead = former.pop(match[1])
                owners |= dict.fromkeys(instead, owners[match[1]])
                del options[match[1]]
                options |= instead
                continue
            if owners[match[1]] == USER_OPTIONS:
                raise PlannerError(
                    f"compiler_options has {match[1]!r}, which this compiler does not know. "
                    "Correct or remove it."
                )
            warnings.warn(
                f"This compiler has no option {match[1]!r}, so the optimization "
                f"{owners[match[1]]!r} may not apply. Upgrade the backend {self.name!r}.",
                PlannerWarning,
                stacklevel=2,
            )
            del options[match[1]]

    def attention_kernel(self, case: AttentionCase, device: Any | None) -> AttentionKernel:
        """The kernel for one pass of `planner.attention`. The default is plain JAX.

        `device` is one of the attached devices that will run it, or `None` if they are absent.
        """
        return BlockwiseAttention()

    def may_be_attached(self) -> bool:
        """False if this machine has no such devices. Planning for a `Cluster` then opens none."""
        return True

    def devices(self, topology: Topology) -> Sequence[Any]:
        """Devices to compile for, attached or compile-only, in the grid's row-major order."""
        platform, wanted = topology.profile.platform, topology.num_devices
        found = devices_of(platform)
        if len(found) < wanted:
            raise PlannerError(
                f"Compiling this plan takes {wanted} {platform or jax.default_backend()} devices, "
                f"and JAX has {len(found)} here. Use plan.lower() or plan.export(), which need "
                "none; or compile where the devices are attached; or plan for a Cluster whose "
                "backend brings a compiler."
            )
        return found[:wanted]

    def device_attributes(self, topology: Topology, place: tuple[int, ...]) -> dict[str, Any]:
        """What only this platform's devices state, for an absent one at `place` in the grid."""
        return {}

    def refusal(self, error: Exception) -> tuple[int, int] | None:
        """If `compile` raised this for want of memory: the bytes needed, and those that there are.

        Both are 0 if the error does not say. By default they are read from XLA's message.
        """
        return read_refusal(error)

    def collectives(self, compiled: jax.stages.Compiled, mesh: Mesh) -> Sequence[Collective]:
        """What the compiled module communicates: by default, read from its HLO text."""
        return read_collectives(compiled, mesh)

    def __repr__(self) -> str:
        return f"<planner backend {self.name!r}>"


def devices_of(platform: str | None) -> Sequence[Any]:
    """`jax.devices`, or none if JAX cannot start that platform."""
    try:
        return jax.devices(platform)
    except RuntimeError:
        return []


def host_memory() -> int:
    """The bytes of this machine's memory that this process may have, in whole GiB."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # outside a container it is "max", or absent
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total >> 30 << 30


def usable_memory(devices: Sequence[Any]) -> int | None:
    """The allocator's limit on these devices, where one is attached and reports it."""
    limits = []
    for device in devices:
        try:
            limits.append(device.memory_stats()["bytes_limit"])
        except (AttributeError, KeyError, RuntimeError, TypeError):
            continue
    if not limits or min(limits) <= 0:
        return None
    # Hosts differ by a few megabytes, and must agree on the plan: keep the top seven bits.
    spare = max(0, min(limits).bit_length() - 7)
    return int(min(limits)) >> spare << spare
