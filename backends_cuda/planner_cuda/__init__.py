"""The planner's backend for NVIDIA GPUs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from planner import Profile
from planner.backend import (
    AttentionCase,
    AttentionKernel,
    Backend,
    BlockwiseAttention,
    CostModel,
    Fusion,
    Optimization,
    Request,
    Topology,
    has_allocators_limit,
)
from planner_cuda import attention, memory, optimizations, rates
from planner_cuda.compiler import allow_without_driver, compile_only_devices, has_driver
from planner_cuda.costs import CudaCostModel

__all__ = ["CudaBackend"]


class CudaBackend(Backend):
    """GPUs joined by NVLink or PCIe in a host or a rack, and by a network beyond."""

    name = "cuda"
    device_types = ("cuda",)
    fusion = Fusion(
        repeats_costly=True,
        into_reductions=True,
        transposes_stacks=True,
        scatters_sums=True,
        merges_sums=True,
        gathers_narrowed=True,
        scheduler="latency_hiding",
        scratch={"conv_general_dilated": 2.0, "select_and_scatter_add": 3.0},
    )
    queue_depth = None
    matmul_bits = (10, 10)  # TensorFloat-32
    extra_fields = (
        *("launch_seconds", "ramp", "pair_share", "device"),
        *("matmul_slowdown", "memory_slowdown", "narrow_slowdown"),
        *("attention_share", "hidden_share"),
    )

    def usable_bytes(self, profile: Profile) -> int:
        """JAX's share of the GPU: 75%, unless the environment says otherwise."""
        share = memory.share()
        if not has_allocators_limit(profile):
            return int(share * profile.memory_bytes)
        # A measured profile holds a share already, of the environment that it was measured in.
        for known in self.profiles():
            if set(known.device_kinds) & set(profile.device_kinds):
                return int(share * known.memory_bytes)
        return int(min(1, share / memory.DEFAULT_SHARE) * profile.memory_bytes)

    def topology(self, profile: Profile, where: Request | Sequence[Any]) -> Topology:
        if isinstance(where, Request):
            allow_without_driver()
        return super().topology(profile, where)

    def cost_model(self, topology: Topology) -> CostModel:
        return CudaCostModel(topology)

    def optimizations(self, topology: Topology) -> Sequence[Optimization]:
        gpus = topology.num_devices // topology.num_workers
        return optimizations.under(topology.compiler_options, gpus)

    def attention_kernel(self, case: AttentionCase, device: Any | None) -> AttentionKernel:
        """cuDNN's, where it can. JAX traces that only on a machine with a GPU."""
        if device is not None and device.platform == "gpu" and attention.can_run(case, device):
            return attention.CudnnAttention()
        return BlockwiseAttention(block=512)  # each tile launches several kernels

    def may_be_attached(self) -> bool:
        return has_driver()

    def devices(self, topology: Topology) -> Sequence[Any]:
        """The attached GPUs if they are enough and of the right kind, or else compile-only ones."""
        if topology.profile.axes:
            return super().devices(topology)
        try:
            attached = jax.devices("cuda")
        except RuntimeError:
            attached = []
        kinds = topology.profile.device_kinds
        attached = [device for device in attached if not kinds or device.device_kind in kinds]
        if len(attached) >= topology.num_devices:
            return attached[: topology.num_devices]
        return compile_only_devices(topology)

    def device_attributes(self, topology: Topology, place: tuple[int, ...]) -> dict[str, Any]:
        domain = int(np.ravel_multi_index(place, topology.grid)) // topology.domain_size
        stated: dict[str, Any] = {"partition_index": domain, "slice_index": domain}
        if capability := rates.compute_capability(topology.profile):
            stated["core_count"] = topology.profile.extra["device"].get("core_count")
            stated["compute_capability"] = ".".join(map(str, capability))
        return stated
