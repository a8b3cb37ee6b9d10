"""MaxText's own steps, with its shardings. They need the dependency group `production`."""

import contextlib
from collections.abc import Iterator
from functools import partial

from benchmarks.estimates.case import Case, Step
from benchmarks.maxtext_plans.recipes import Recipe
from benchmarks.maxtext_plans.steps import step_of

SEARCHED = ", searched"
_HARDWARE = {"cpu": ("cpu", "cpu"), "cuda": ("h100-sxm", "gpu")}
_DROPPING = {"capacity_factor": 1.25, "sparse_matmul": False, "megablox": False}
_TENSOR = {"ici_tensor_parallelism": 4}

RUNS: list[tuple[str, int, str, str, dict[str, object]]] = [
    ("cuda", 64, "llama3.1-70b", "FSDP", {}),
    ("cuda", 64, "llama3.1-70b", "FSDP" + SEARCHED, {}),
    ("cuda", 16, "llama3.1-8b", "FSDP x TP", _TENSOR | {"remat_policy": "minimal"}),
    ("cuda", 32, "mixtral-8x7b", "FSDP x EP", _DROPPING | {"ici_expert_parallelism": 8}),
    ("cuda", 16, "gemma2-9b", "FSDP x CP", {"ici_context_parallelism": 2}),
    ("cpu", 8, "llama3.1-8b", "FSDP", {}),
    ("cpu", 8, "llama3.1-8b", "FSDP" + SEARCHED, {}),
    ("cpu", 8, "gemma2-2b", "FSDP x TP", _TENSOR),
    ("cpu", 8, "mixtral-8x7b", "FSDP x EP", _DROPPING | {"ici_expert_parallelism": 4}),
]
"""The target, its devices, MaxText's model, the layout's name, and the settings that give it."""


def cases() -> list[Case]:
    """Attention is spelled as products, since cuDNN's cannot be traced without a GPU."""
    found = []
    for target, devices, model, layout, own in RUNS:
        profile, hardware = _HARDWARE[target]
        settings = {"model_name": model, "hardware": hardware, "attention": "dot_product"}
        sizes = {"per_device_batch_size": 1, "max_target_length": 2048}
        step = partial(_step, Recipe(profile, devices, {**settings, **sizes, **own}))
        found.append(Case(target, f"maxtext-{model}", "" if SEARCHED in layout else layout, step))
    return found


@contextlib.contextmanager
def _step(recipe: Recipe) -> Iterator[Step]:
    with step_of(recipe) as step:
        yield Step(step.fn, step.args, step.mesh, step.options)
