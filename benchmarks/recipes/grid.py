"""Our plan for a model with no checkpoint, beside the best of `rivals.py`. Both are predicted."""

import itertools
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

import planner
from benchmarks.experts import grid
from benchmarks.models import MODELS
from benchmarks.recipes.rivals import EACH_LAYER, Rival, rivals_of

PROGRAMS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "llama, unrolled": ("llama", {"scan": False, "layers": 6, "vocab": 32_000}),
    "moe": ("moe", {}),
}
"""By name: a model of the hand layouts' grid, and the changes to its sizes there."""
HARDWARE = ("gpu", "slice")
SLOWER, AGAINST_THE_BEST, AGAINST_EACH_LAYER = 1.02, 1.1, 1.2


def cells(cache: Path | None) -> bool:
    """Prints them, and says whether the targets are met. `cache` keeps the rivals' figures."""
    heads = "Model | Hardware | Batch | Limit, GiB | Best rival | Its ms | Our ms | Ratio"
    print(f"| {heads} | Against each layer | Our choices |\n" + "|---" * 10 + "|")
    ratios: dict[str, list[tuple[float, float]]] = {batch: [] for batch in grid.BATCHES}
    for name, hardware, batch in itertools.product(PROGRAMS, HARDWARE, grid.BATCHES):
        (model, changes), cluster = PROGRAMS[name], grid.cluster_for(hardware)
        config = replace(grid.config_for(model, batch), **changes)
        file = cache and cache / f"{name} {hardware} {batch}.json"
        if file and file.exists():
            rivals = [Rival(*each) for each in json.loads(file.read_text())]
        else:
            rivals = rivals_of(model, config, cluster)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(rivals))
        case = MODELS[model].build(replace(config, checkpoint=False), abstract=True)
        usual = planner.search(case.step, cluster)._options
        layered = [x for x in rivals if (x.policy, x.microbatches) == (EACH_LAYER, 1)]
        tight = int(grid.HEADROOM * min(each.peak_bytes for each in layered))
        for limit in dict.fromkeys((usual.memory_limit, min(tight, usual.memory_limit))):
            fit = [
                x
                for x in rivals
                if x.peak_bytes <= limit and x.host_bytes <= usual.host_memory_limit
            ]
            step = planner.search(case.step, cluster, donate_argnums=0, memory_limit=limit)
            plan, best = step.plan(*case.args), min(fit, key=lambda each: each.seconds)
            each_layer = min((x.seconds for x in layered if x in fit), default=best.seconds)
            ratios[batch].append(pair := (best.seconds / plan.seconds, each_layer / plan.seconds))
            times = f"{best.seconds * 1e3:.1f} | {plan.seconds * 1e3:.1f}"
            times += f" | {pair[0]:.3f} | {pair[1]:.3f}"
            cell = f"{name} | {hardware} | {batch} | {limit / 2**30:.1f}"
            print(f"| {cell} | {best} | {times} | {described(plan)} |", flush=True)
        jax.clear_caches()
    worst = min(ratio for each in ratios.values() for ratio, _ in each)
    means = {
        batch: [*map(statistics.geometric_mean, zip(*x, strict=True))]
        for batch, x in ratios.items()
    }
    print(f"\nThe worst ratio is {worst:.3f}.")
    for batch, (best, layer) in means.items():
        print(
            f"With the {batch} batch: {best:.3f} against the best, {layer:.3f} against each layer."
        )
    best, layer = means["large"]
    return worst * SLOWER >= 1 and best >= AGAINST_THE_BEST and layer >= AGAINST_EACH_LAYER


def described(plan: planner.Plan) -> str:
    """Its choices, in a few words."""
    summary = plan._reader.summary
    parts = [each.what for each in summary.choices if each.fate == "in parts"]
    again = summary.compute.get("recomputed forward", 0) / plan.seconds
    hosted = [f"{plan.host_bytes / 2**30:.1f} GiB on the host"] * bool(plan.host_bytes)
    return ", ".join([f"{again:.0%} recomputing", *parts, *hosted])
