"""What the TPU compiler does on each generation, and the options that make it do so."""

from typing import Any

from planner import Profile
from planner.backend import Optimization

_THRESHOLD = 32 * 2**20
_COMBINER = "xla_jf_crs_combiner_threshold_in_bytes"
_OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload_"
_OFFLOADED = [
    _OFFLOAD + kind for kind in ("all_reduce", "all_gather", "2d_all_gather", "3d_all_gather")
]
_FUSION = "xla_tpu_enable_async_collective_fusion"

# A SparseCore's reduce-scatter works along several sides of the torus at once, so the compiler has
# no cause to replace it with an all-reduce.
_SCATTER_ON_SPARSE_CORE = {
    _OFFLOAD + "reduce_scatter": True,
    _OFFLOAD + "nd_reduce_scatter": True,
    "xla_tpu_enable_sparse_core_reduce_scatter_v2": True,
    "xla_tpu_enable_3d_reduce_scatter_decomposer": False,
}
# On a torus that wraps around on three sides, the compiler would gather by an all-reduce.
_GATHER_ON_CUBES = {"xla_tpu_prefer_async_allgather_to_allreduce": True}
_OVERLAP_BY_FUSION = {
    _FUSION: True,
    _FUSION + "_fuse_all_gather": True,
    _FUSION + "_fuse_all_reduce": True,
    _FUSION + "_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
    "xla_enable_async_all_gather": "true",
    "xla_enable_async_all_reduce": "true",
}


def for_profile(profile: Profile) -> list[Optimization]:
    sparse_core = bool(profile.extra.get("sparse_core"))
    overlap: dict[str, Any]
    if sparse_core:
        overlap = dict.fromkeys(_OFFLOADED, True)
        overlapped = ["all_gather", "all_reduce", "reduce_scatter"]
    elif profile.extra.get("collective_fusion"):
        overlap, overlapped = _OVERLAP_BY_FUSION, ["all_gather", "all_reduce"]
    else:
        overlap, overlapped = {"xla_enable_async_all_gather": "true"}, ["all_gather"]
    return [
        Optimization(
            "reduce_scatter",
            "Partial sums are reduced straight into shards, which are whole tiles.",
            explicit=True,
            compiler_options=_SCATTER_ON_SPARSE_CORE if sparse_core else {},
            disabled_options={
                "xla_tpu_enable_all_reduce_scatter_fusion": False,
                _OFFLOAD + "reduce_scatter": False,
            },
        ),
        Optimization(
            "collective_combining",
            "Independent all-reduces are sent together, up to 32 MiB.",
            compiler_options={_COMBINER: _THRESHOLD},
            disabled_options={_COMBINER: 0},
            threshold_bytes=_THRESHOLD,
            kinds=("all_reduce",),
        ),
        Optimization(
            "overlap",
            "Collectives run beside independent compute.",
            compiler_options=overlap,
            disabled_options=dict.fromkeys(
                [*_OFFLOADED, _FUSION, "xla_tpu_enable_latency_hiding_scheduler"], False
            ),
            kinds=(*overlapped, "permute"),
        ),
        Optimization("deferred_reduction", "A sum over a loop is reduced once, after it."),
        Optimization(
            "whole_collectives",
            "Gathers and scatters stay as planned, rather than becoming permutes inside a matmul.",
            compiler_options={
                "xla_tpu_all_gather_collective_matmul_mode": "none",
                "xla_tpu_reduce_scatter_collective_matmul_mode": "none",
                **(_GATHER_ON_CUBES if profile.extra.get("max_cubes") else {}),
            },
        ),
    ]
