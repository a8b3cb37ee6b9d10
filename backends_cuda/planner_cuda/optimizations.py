"""What XLA does on GPUs, under the options that the user has set, and the options that it needs."""

from collections.abc import Mapping
from typing import Any

from planner.backend import KINDS, REWRITES, Optimization, flags
from planner_cuda import memory

_THRESHOLDS = {
    kind: f"xla_gpu_{kind}_combine_threshold_bytes"
    for kind in ("all_reduce", "all_gather", "reduce_scatter")
}
_THRESHOLD = 32 * 2**20
_SCHEDULER = "xla_gpu_enable_latency_hiding_scheduler"
_PIPELINE = {f"xla_gpu_pipeline_{kind}": f"xla_gpu_enable_pipelined_{kind}" for kind in _THRESHOLDS}
"""The options that move collectives into a loop's neighbouring trip, with their former names."""
_ASYNC_COPIES = "dynamic-slice-copy-fusion-async-wrapper"
"""The scheduler would spend a trip's matmuls on hiding these, and wait for its reduce-scatter."""
_ON = "COLLECTIVE_PIPELINING_MODE_ON"


def under(options: Mapping[str, Any], gpus_in_a_host: int) -> list[Optimization]:
    """The optimizations on offer, given the compiler options that the user has set."""
    return [
        Optimization(
            "reduce_scatter",
            "Partial sums are reduced straight into shards.",
            # XLA makes most of them unasked, but all-reduces and gathers some batched products.
            explicit=True,
            disabled_options={flags.DISABLED_PASSES: "reduce-scatter-creator"},
        ),
        _combining(options),
        _overlap(options),
        *REWRITES,
        Optimization(
            "offload",
            "Activations and an optimizer's state may wait in the host's pinned memory.",
            threshold_bytes=memory.pinned_bytes() // gpus_in_a_host,
        ),
    ]


def threshold(options: Mapping[str, Any], kind: str) -> int | None:
    """The user's own for combining this kind of collective, if there is one."""
    name = _THRESHOLDS.get(kind, "")
    return flags.size(options, name, _THRESHOLD) if name in options else None


def _combining(options: Mapping[str, Any]) -> Optimization:
    passes = [each.removeprefix("gpu-") for each in flags.listed(options, flags.DISABLED_PASSES)]
    sizes = {
        kind: size
        for kind, name in _THRESHOLDS.items()
        if (size := flags.size(options, name, _THRESHOLD)) > 0
        and f"{kind.replace('_', '-')}-combiner" not in passes
    }
    # The plan cache tells the user's thresholds apart by this description.
    own = "".join(f", {kind} to {n} bytes" for kind, n in sizes.items() if n != _THRESHOLD)
    return Optimization(
        "collective_combining",
        f"Independent collectives of one kind are sent together, up to 32 MiB{own}.",
        compiler_options={name: _THRESHOLD for name in _THRESHOLDS.values() if name not in options},
        disabled_options=dict.fromkeys(_THRESHOLDS.values(), 0),
        threshold_bytes=_THRESHOLD,
        kinds=tuple(sizes),
        packed=("all_reduce",),
    )


def _overlap(options: Mapping[str, Any]) -> Optimization:
    blocking = {each.lower() for each in flags.listed(options, "xla_gpu_disable_async_collectives")}
    if "latency-hiding-scheduler" in flags.listed(options, flags.DISABLED_PASSES):
        blocking.add("allcollectives")
    spelled = {kind: kind.replace("_", "") for kind in KINDS} | {"permute": "collectivepermute"}
    unset = {new: old for new, old in _PIPELINE.items() if not options.keys() & {new, old}}
    across_trips = all(
        new in unset or str(options.get(new, "")).upper() == _ON or flags.switch(options, old)
        for new, old in _PIPELINE.items()
    )
    gathers = _THRESHOLDS["all_gather"]
    combines = "all_gather" in _combining(options).kinds
    across = ", across a loop's trips too" * across_trips
    return Optimization(
        "overlap",
        f"The latency-hiding scheduler runs collectives beside independent compute{across}.",
        compiler_options={
            _SCHEDULER: True,
            flags.DISABLED_PASSES: _ASYNC_COPIES,
            **dict.fromkeys(unset, _ON),
        },
        trip_option=gathers * (across_trips and gathers not in options and combines),
        former_options={new: {old: True} for new, old in unset.items()},
        across_trips=across_trips,
        # From Hopper on, the estimator turns the scheduler on whatever its own option says.
        disabled_options={
            _SCHEDULER: False,
            "xla_gpu_enable_analytical_sol_latency_estimator": False,
        },
        kinds=tuple(kind for kind in KINDS if not blocking & {spelled[kind], "allcollectives"}),
    )
