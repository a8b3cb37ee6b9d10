"""The planner's backend for Google TPUs."""

from collections.abc import Sequence
from typing import Any

import jax

from planner import Profile
from planner.backend import (
    AttentionCase,
    AttentionKernel,
    Backend,
    CostModel,
    Optimization,
    Request,
    Topology,
    has_allocators_limit,
)
from planner_tpu import compiler, memory, optimizations, slices
from planner_tpu.costs import TpuCostModel
from planner_tpu.tiles import LANES, TpuFusion

__all__ = ["TpuBackend"]

_MEGACORE = ("v4", "v5p")
"""The generations in which a chip's two cores make one device."""


class TpuBackend(Backend):
    """Slices of chips in a torus, joined by the data-centre network."""

    name = "tpu"
    device_types = ("tpu",)
    fusion = TpuFusion(
        repeats_costly=True,
        into_matmuls=True,
        into_reductions=True,
        scratch={},
        lanes=LANES,
        copies_caches=True,
        packs_stacks=True,
        scatters_sums=True,
        merges_sums=True,
    )
    queue_depth = None
    device_order = ("slice_index", "coords", "core_on_chip", "id")
    flag_variables = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
    extra_fields = (
        *("generation", "chip_config", "topologies", "max_cubes", "wraps_at", "launch_seconds"),
        *("devices_per_chip", "chips_in_one_host", "sparse_core", "collective_fusion"),
        *("matmul_slowdown", "memory_slowdown", "narrow_slowdown"),
        *("attention_share", "hidden_share"),
        "grouped_share",
    )

    def usable_bytes(self, profile: Profile) -> int:
        """The compiler's capacity, which is up to 4% less than the chip's memory."""
        if has_allocators_limit(profile):
            return profile.memory_bytes
        alike = [p for p in self.profiles() if set(p.device_kinds) & set(profile.device_kinds)]
        named = (each.extra.get("generation") for each in (profile, *alike))
        return memory.capacity(str(next(filter(None, named), "")), profile.memory_bytes)

    def topology(self, profile: Profile, where: Request | Sequence[Any]) -> Topology:
        if not isinstance(where, Request):
            return slices.attached(profile, where)
        # Not left until the compile: JAX loads libtpu with its first array, which tracing may make.
        compiler.keep_offline()
        return slices.described(profile, where)

    def cost_model(self, topology: Topology) -> CostModel:
        return TpuCostModel(topology)

    def optimizations(self, topology: Topology) -> Sequence[Optimization]:
        if "generation" not in topology.profile.extra:
            # The compiler fails on another generation's options, so an unknown one gets none.
            return super().optimizations(topology)
        return optimizations.for_topology(topology)

    def attention_kernel(self, case: AttentionCase, device: Any | None) -> AttentionKernel:
        """Pallas kernels, which are lowered with no chip and no libtpu."""
        from planner_tpu import attention  # Pallas is slow to import

        if attention.can_run(case):
            return attention.PallasAttention()
        return super().attention_kernel(case, device)

    def may_be_attached(self) -> bool:
        return compiler.has_chips()

    def devices(self, topology: Topology) -> Sequence[Any]:
        """The attached chips if they are just this hardware, or else compile-only ones."""
        profile = topology.profile
        if profile.axes:
            return super().devices(topology)
        attached = jax.devices() if compiler.has_chips() else []
        alike = attached and attached[0].device_kind in profile.device_kinds
        if alike and slices.attached(profile, attached).grid == topology.grid:
            return slices.in_grid_order(attached)
        return compiler.compile_only_devices(topology)

    def device_attributes(self, topology: Topology, place: tuple[int, ...]) -> dict[str, Any]:
        slice_index, *coords, core = place
        return {
            "slice_index": slice_index,
            "coords": [*coords, 0, 0][:3],
            "core_on_chip": core,
            "num_cores": 2 if topology.profile.extra.get("generation") in _MEGACORE else 1,
        }
