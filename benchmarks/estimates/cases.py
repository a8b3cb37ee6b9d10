"""The steps that are estimated: models at realistic sizes, each under its hand layouts."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import planner
from benchmarks.estimates.case import Case, Step
from benchmarks.experts import by_hand, grid
from benchmarks.models import MODELS, llama

TARGETS: dict[str, tuple[str, dict[str, int], dict[str, int]]] = {
    "cpu": ("cpu", {"num_devices": 8}, {"x": 2, "y": 4}),
    "cuda": ("h100-sxm", {"num_hosts": 2}, {"x": 2, "y": 8}),
}

_LLAMA = grid.config_for("llama", "small")
_UNROLLED = replace(llama.LLAMA_8B, layers=3, batch=16, vocab=32_000)
BARE = ", bare"
"""After a layout's name: only the arguments have shardings, and XLA works out the rest."""


def _grid(model: str, batch: str, *names: str) -> tuple[str, Any, tuple[str, ...]]:
    return model, grid.config_for(model, batch), names


CONFIGS: dict[str, tuple[str, Any, tuple[str, ...]]] = {
    "llama": _grid("llama", "small", "FSDP", "FSDP x TP", "DP x TP", "FSDP x TP" + BARE, ""),
    "llama-kept": (
        "llama",
        replace(_LLAMA, checkpoint=False, layers=8, vocab=32_000),
        ("FSDP", ""),
    ),
    "llama-unrolled": ("llama", _UNROLLED, ("HSDP", "FSDP" + BARE, "")),
    "llama-rematted": ("llama", replace(_UNROLLED, batch=32, checkpoint=True), ("FSDP",)),
    "llama-accumulated": (
        "llama",
        replace(_LLAMA, batch=64, microbatches=4, vocab=32_000),
        ("DP", "FSDP"),
    ),
    "nnx_transformer": _grid("nnx_transformer", "large", "DP", "FSDP x TP", "DP x TP" + BARE, ""),
    "moe": _grid("moe", "small", "EP", "EP x TP", "EP" + BARE, ""),
    "resnet": _grid("resnet", "large", "DP", "DP x TP", ""),
    "unet": _grid("unet", "large", "FSDP", ""),
    "decode": _grid("decode", "large", "DP x TP", "2-D TP", ""),
    "recommender": _grid("recommender", "large", "rows", "columns x rows", ""),
}
"""By name: the model, its sizes, and its layouts, of which the empty one stands for a search."""


def cases() -> list[Case]:
    return [
        Case(target, name, layout, partial(_step, target, name, layout))
        for target in TARGETS
        for name, (_, _, names) in CONFIGS.items()
        for layout in names
    ]


@contextlib.contextmanager
def _step(target: str, name: str, layout: str) -> Iterator[Step]:
    (profile, sizes, axes), (model, config, _) = TARGETS[target], CONFIGS[name]
    cluster = planner.Cluster(profile, **sizes).with_mesh(**axes)
    case = MODELS[model].build(config, abstract=True)
    options: dict[str, Any] = {"donate_argnums": case.donate_argnums}
    if not layout:
        yield Step(case.step, case.args, cluster, options)
        return
    mesh = cluster.jax_mesh()
    found = by_hand.hand_layouts(model, config, mesh, case)
    hand = {re.sub(r"\d+$", "", key): each for key, each in found.items()}[
        layout.removesuffix(BARE)
    ]
    options |= {"in_shardings": hand.in_shardings, "out_shardings": (hand.in_shardings[0], None)}
    yield Step(
        case.step if layout.endswith(BARE) else hand.step.__wrapped__, case.args, mesh, options
    )
