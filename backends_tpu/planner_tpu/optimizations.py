"""What the TPU compiler does on each generation, and the options that make it do so.

A collective overlaps compute in one of two ways: it is offloaded to a SparseCore, or it is fused
into the compute on the TensorCore. For each kind of collective the two exclude each other, so the
options that ask for one also refuse the other. Where the user has chosen, that choice stands.
"""

from collections.abc import Mapping
from typing import Any

from planner.backend import REWRITES, Optimization, Topology, flags

_THRESHOLD = 32 * 2**20
_COMBINER = "xla_jf_crs_combiner_threshold_in_bytes"
_SCHEDULER = "xla_tpu_enable_latency_hiding_scheduler"
_OFFLOAD = "xla_tpu_enable_sparse_core_collective_offload_"
_FUSION = "xla_tpu_enable_async_collective_fusion"
_FUSE = _FUSION + "_fuse_"
_ASYNC = "xla_enable_async_"

_MATMUL_MODES = {
    kind: f"xla_tpu_{kind}_collective_matmul_mode" for kind in ("all_gather", "reduce_scatter")
}

# The options that offload each kind, along one side of the torus and along several.
_OFFLOADS = {
    "all_gather": [_OFFLOAD + sides + "all_gather" for sides in ("", "2d_", "3d_")],
    "all_reduce": [_OFFLOAD + "all_reduce"],
    "reduce_scatter": [_OFFLOAD + sides + "reduce_scatter" for sides in ("", "nd_")],
}
_FOR_ANY_OFFLOAD = {
    "xla_tpu_use_tc_device_shape_on_sc": True,
    "xla_sc_enable_instruction_fusion": False,
    "xla_sc_disjoint_spmem": False,
    "xla_sc_disable_megacore_partitioning": True,
}
_FOR_ANY_FUSION = {
    _FUSION: True,
    _FUSION + "_multiple_steps": True,
    "xla_tpu_overlap_compute_collective_tc": True,
}
# A SparseCore's reduce-scatter works along several sides of the torus at once, so the compiler has
# no cause to replace it with an all-reduce.
_SCATTER_ON_SPARSE_CORE = {
    "xla_tpu_enable_sparse_core_reduce_scatter_v2": True,
    "xla_tpu_enable_3d_reduce_scatter_decomposer": False,
}
# On a torus that wraps around on three sides, the compiler would gather by an all-reduce.
_GATHER_ON_CUBES = {"xla_tpu_prefer_async_allgather_to_allreduce": True}


def _is_offloaded(topology: Topology, kind: str) -> bool:
    """Whether collectives of this kind run on the SparseCores."""
    options = topology.compiler_options
    chosen = flags.switch(options, _OFFLOAD + kind)
    wanted = not _asks_for_fusion(options, kind) if chosen is None else chosen
    return wanted and bool(topology.profile.extra.get("sparse_core"))


def _asks_for_fusion(options: Mapping[str, Any], kind: str) -> bool:
    """The main switch, when it is set alone, is taken to ask for the gathers."""
    main, own = flags.switch(options, _FUSION), flags.switch(options, _FUSE + kind)
    if own is None:
        return bool(main) and kind == "all_gather"
    return own and main is not False


def _is_fused(topology: Topology, kind: str) -> bool:
    options = topology.compiler_options
    if _is_offloaded(topology, kind):
        return False
    refused = False in (flags.switch(options, name) for name in (_FUSION, _FUSE + kind))
    usual = bool(topology.profile.extra.get("collective_fusion")) and kind != "reduce_scatter"
    return _asks_for_fusion(options, kind) or (usual and not refused)


def _placing(topology: Topology, kind: str) -> dict[str, Any]:
    """The options that put one kind of collective on a SparseCore, into fusions, or neither."""
    if _is_offloaded(topology, kind):
        return {**dict.fromkeys(_OFFLOADS[kind], True), _FUSE + kind: False, **_FOR_ANY_OFFLOAD}
    # The newest generation offloads unless it is told not to.
    has_sparse_core = topology.profile.extra.get("sparse_core")
    options: dict[str, Any] = dict.fromkeys(_OFFLOADS[kind] if has_sparse_core else (), False)
    if _is_fused(topology, kind):
        options |= {**_FOR_ANY_FUSION, _FUSE + kind: True}
    return options


def _overlap(topology: Topology) -> Optimization:
    given, extra = topology.compiler_options, topology.profile.extra
    options = _placing(topology, "all_gather") | _placing(topology, "all_reduce")
    # A v4 has neither means, and can still make its gathers asynchronous.
    has_neither = not (extra.get("sparse_core") or extra.get("collective_fusion"))
    kinds = []
    for kind in _OFFLOADS:
        can_start = _is_fused(topology, kind) or (has_neither and kind == "all_gather")
        if _is_offloaded(topology, kind):
            kinds.append(kind)
        elif can_start and flags.switch(given, _ASYNC + kind) is not False:
            kinds.append(kind)
            if kind != "reduce_scatter":
                options[_ASYNC + kind] = "true"
    if flags.switch(given, _ASYNC + "collective_permute") is not False:
        kinds.append("permute")
    offloads = [*_OFFLOADS["all_gather"], *_OFFLOADS["all_reduce"]]
    return Optimization(
        "overlap",
        "Collectives run beside independent compute.",
        compiler_options={name: value for name, value in options.items() if name not in given},
        disabled_options=dict.fromkeys([*offloads, _FUSION, _SCHEDULER], False),
        kinds=() if flags.switch(given, _SCHEDULER) is False else tuple(kinds),
        across_trips=True,
    )


def for_topology(topology: Topology) -> list[Optimization]:
    """The optimizations on offer, given the generation and the options that the user has set."""
    given = topology.compiler_options
    threshold = flags.size(given, _COMBINER, _THRESHOLD)
    scatter = _placing(topology, "reduce_scatter")
    if _is_offloaded(topology, "reduce_scatter"):
        scatter |= _SCATTER_ON_SPARSE_CORE
    return [
        Optimization(
            "reduce_scatter",
            "Partial sums are reduced straight into shards, which are whole tiles.",
            explicit=True,
            compiler_options={name: value for name, value in scatter.items() if name not in given},
            disabled_options={
                "xla_tpu_enable_all_reduce_scatter_fusion": False,
                _OFFLOAD + "reduce_scatter": False,
            },
        ),
        Optimization(
            "collective_combining",
            f"Independent all-reduces are sent together, up to {threshold / 2**20:g} MiB.",
            compiler_options={_COMBINER: threshold},
            disabled_options={_COMBINER: 0},
            threshold_bytes=threshold,
            kinds=("all_reduce",) if threshold > 0 else (),
        ),
        _overlap(topology),
        *REWRITES,
        Optimization("offload", "Activations and an optimizer's state may wait on the host."),
        Optimization(
            "whole_collectives",
            "Gathers and scatters stay as planned, unless `collective_matmul` takes them.",
            compiler_options={
                **dict.fromkeys(_MATMUL_MODES.values(), "none"),
                **(_GATHER_ON_CUBES if topology.profile.extra.get("max_cubes") else {}),
            },
        ),
        Optimization(
            "collective_matmul",
            "A gather or a scatter that a large matmul waits for becomes permutes inside it.",
            compiler_options=dict.fromkeys(_MATMUL_MODES.values(), "post_spmd_conservative"),
            disabled_options=dict.fromkeys(_MATMUL_MODES.values(), "none"),
            kinds=tuple(_MATMUL_MODES),
        ),
    ]


def scatters_on_all_sides(topology: Topology) -> bool:
    """Whether a reduce-scatter drives every side of the torus at once, as only a SparseCore can."""
    several = flags.switch(topology.compiler_options, _OFFLOAD + "nd_reduce_scatter")
    return _is_offloaded(topology, "reduce_scatter") and several is not False
