"""The cells: model x batch x hardware x memory limit. None of it depends on the planner."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import planner
from benchmarks.models import decode, llama, moe, nnx_transformer, recommender, resnet, unet

BATCHES = ("small", "large")
LIMITS = ("whole", "tight")
HEADROOM = 1.1

HARDWARE: dict[str, tuple[str, dict[str, Any], dict[str, int]]] = {
    "gpu": ("h100-sxm", {"num_hosts": 2}, {"x": 2, "y": 8}),
    "slice": ("tpu-v5e", {"topology": "4x4"}, {"x": 4, "y": 4}),
    "slices": ("tpu-v5e", {"topology": "2x4", "num_slices": 2}, {"x": 2, "y": 2, "z": 4}),
}

# Each model's sizes, with its small and its large batch. Compile time grows with unrolled layers,
# so models that cannot scan have their real widths and few layers.
SIZES: dict[str, tuple[Any, int, int]] = {
    # Two layers of GPT-3 6.7B.
    "nnx_transformer": (
        nnx_transformer.Config(
            layers=2, width=4096, hidden=16_384, heads=32, vocab=50_304, sequence=512
        ),
        16,
        128,
    ),
    # Llama 3.2 3B, with its embeddings untied.
    "llama": (
        llama.Config(
            layers=28,
            width=3072,
            hidden=8192,
            heads=24,
            kv_heads=8,
            head_dim=128,
            vocab=128_256,
            sequence=1024,
        ),
        16,
        128,
    ),
    "moe": (
        moe.Config(
            layers=12,
            width=2048,
            heads=16,
            kv_heads=8,
            head_dim=128,
            vocab=32_000,
            sequence=1024,
            experts=16,
            expert_hidden=2816,
            capacity_factor=1.25,
            dtype="bfloat16",
            scan=True,
            checkpoint=True,
            optimizer="adamw",
            learning_rate=2e-4,
            clip_norm=1.0,
        ),
        16,
        128,
    ),
    # ResNet-10 at twice the width, on ImageNet.
    "resnet": (
        resnet.Config(stages=(1, 1, 1, 1), channels=128, classes=1000, image_size=224),
        128,
        2048,
    ),
    # The widths of Stable Diffusion's U-Net, on its latents.
    "unet": (
        unet.Config(levels=3, channels=320, groups=32, image_channels=4, image_size=64),
        16,
        256,
    ),
    "decode": (
        decode.Config(
            replace(llama.LLAMA_8B, scan=True), prompt=128, new_tokens=128, stop_token=None
        ),
        16,
        256,
    ),
    # The MLPs and the embedding width of MLPerf's DLRM.
    "recommender": (
        recommender.Config(
            tables=(2**23, 2**22, 2**21, 2**20, 2**19, 2**18, 2**10, 2**7),
            width=128,
            bottom=(512, 256),
            top=(1024, 1024, 512, 256),
        ),
        4096,
        65_536,
    ),
}


def programs(*, full: bool) -> list[tuple[str, str, str]]:
    """Each model, hardware and batch. TPU compiles are slow, so unless `full`, a model has one
    batch on one slice and the other on two, and the models take turns at which."""
    return [
        (model, hardware, batch)
        for (m, model), (h, hardware), (b, batch) in itertools.product(
            *map(enumerate, (SIZES, HARDWARE, BATCHES))
        )
        if full or hardware == "gpu" or (m + h + b) % 2
    ]


def quick_options(model: str, hardware: str) -> dict[str, Any]:
    """Options that shorten compiles, mostly by sparing the tuning of machine code."""
    if hardware == "gpu":
        return {
            "xla_backend_optimization_level": 0,
            "xla_gpu_disable_gpuasm_optimizations": True,
            "xla_llvm_disable_expensive_passes": True,
        }
    options: dict[str, Any] = {
        "xla_jf_convolution_performance_target": 0.01,
        "xla_jf_critical_path_scheduler": False,
        "xla_jf_naive_bundle_packer": True,
        "xla_jf_vliw_scheduler": False,
        "xla_tpu_llo_flatten_loops_with_small_tails": False,
    }
    # With so little, the compiler aborts on a cumulative sum, and on the U-Net's large batch.
    if model != "recommender" and (model, hardware) != ("unet", "slices"):
        options["xla_tpu_scoped_vmem_limit_kib"] = 5120
    return options


def config_for(model: str, batch: str) -> Any:
    config, *batches = SIZES[model]
    return replace(config, batch=batches[BATCHES.index(batch)])


def cluster_for(hardware: str) -> planner.Cluster:
    profile, sizes, mesh = HARDWARE[hardware]
    return planner.Cluster(profile, **sizes).with_mesh(**mesh)


def limit_for(limit: str, memory: int, peaks: Iterable[int]) -> int:
    """The device's memory, or a tenth more than the leanest of the hand layouts' `peaks`."""
    if limit == "whole":
        return memory
    return min(memory, math.ceil(HEADROOM * min(peaks, default=memory)))
