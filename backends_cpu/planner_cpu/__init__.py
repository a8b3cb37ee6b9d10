"""The planner's backend for JAX's CPU devices."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from planner import Profile
from planner.backend import Backend, CostModel, Fusion, Optimization, Topology
from planner_cpu import host
from planner_cpu.costs import SLOWDOWNS, CpuCostModel

__all__ = ["CpuBackend"]

_SMALL_LOOPS_TAKE_BARRIERS = jax.__version_info__ >= (0, 12, 1)
"""Whether the compiler can make one kernel of a small loop that has a barrier in it."""

# Left alone, XLA orders operations for concurrency, drops optimization barriers before it does so,
# and merges all-reduces without a size limit. Each keeps buffers alive that the plan had freed.
_LOW_MEMORY_SCHEDULE = Optimization(
    "low_memory_schedule",
    "Operations run in the order that needs least memory, and the plan's barriers are kept.",
    compiler_options={
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_disable_hlo_passes": "cse_barrier_expander,cpu-all-reduce-combiner"
        + ("" if _SMALL_LOOPS_TAKE_BARRIERS else ",small-while-loop-hoisting"),
    },
)
_COMBINING = Optimization(
    "collective_combining",
    "Independent all-reduces are sent together, up to 256 KiB.",
    threshold_bytes=256 * 2**10,
    kinds=("all_reduce",),
    packed=("all_reduce",),
)


class CpuBackend(Backend):
    """Virtual devices that share a host's cores and memory."""

    name = "cpu"
    device_types = ("cpu",)
    fusion = Fusion(scheduler="breadth_first", calls_libraries=True)
    matmul_bits = (23, 23)
    extra_fields = ("cores", *SLOWDOWNS)

    def profile_for(self, devices: Sequence[Any]) -> Profile | None:
        """The measured rates, with this host's cores and an equal share of its memory."""
        profile = super().profile_for(devices)
        if profile is None:
            return None
        sharing = max(Counter(device.process_index for device in devices).values())
        memory = host.memory_bytes()
        return dataclasses.replace(
            profile,
            memory_bytes=memory // sharing if memory else profile.memory_bytes,
            extra={**profile.extra, "cores": host.cores()},
        )

    def cost_model(self, topology: Topology) -> CostModel:
        return CpuCostModel(topology)

    def optimizations(self, topology: Topology) -> Sequence[Optimization]:
        return [*super().optimizations(topology), _COMBINING, _LOW_MEMORY_SCHEDULE]
