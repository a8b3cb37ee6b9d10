"""Vendors' recipes from the published runs, beside our plan for the bare model and the cluster.

The bare model has no sharding, no checkpoint, no accumulation and no tiles in its loss, and the
cluster has no mesh. The simulator prices both sides.
"""

import statistics
from collections.abc import Sequence

import jax

import planner
from benchmarks.recipes.grid import described
from benchmarks.runs.pricing import USABLE, price
from benchmarks.runs.rows import Run
from benchmarks.runs.training import bare_step

MEAN = 1.08
_PROBLEM = (
    "model",
    "hardware",
    "devices",
    "slices",
    "network",
    "global_batch_seqs",
    "seq_len_tokens",
)


def recipes_in(runs: Sequence[Run]) -> list[Run]:
    """The dense JAX runs, and of several for one problem the one that was timed as quickest."""
    found: dict[tuple[str, ...], Run] = {}
    ours = (run for run in runs if run["jax"] == "1" and run["framework"] != "alpa")
    for run in sorted(ours, key=lambda each: each.seconds):
        if run.is_fitted_to and run.is_rebuilt and run.family == "dense":
            found.setdefault(tuple(run[column] for column in _PROBLEM), run)
    return [run for run in runs if run in found.values()]


def planned(run: Run) -> planner.Plan:
    step = bare_step(run)
    limit = int(USABLE * run.profile.memory_bytes)
    options = {"donate_argnums": 0, "memory_limit": limit, "disable": run.disabled}
    return planner.search(step.function, run.hardware(), **options).plan(*step.arguments)


def against_recipes(runs: Sequence[Run], every: int) -> bool:
    """Prints one row for each recipe in `every`, and says whether the targets are met."""
    print("| Run | Model | Devices | Recipe, s | Ours, s | Ratio | Our mesh | Our choices |")
    print("|---" * 8 + "|")
    ratios = []
    for run in recipes_in(runs)[::every]:
        theirs, ours = price(run).plan.seconds, planned(run)
        ratios.append(theirs / ours.seconds)
        times = f"{theirs:.4g} | {ours.seconds:.4g} | {ratios[-1]:.3f}"
        mesh = "x".join(map(str, ours.mesh.axis_sizes))
        what = f"{run['id']} | {run['model']} | {run['devices']} {run.chip}"
        print(f"| {what} | {times} | {mesh} | {described(ours)} |", flush=True)
        jax.clear_caches()
    mean, slower = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
    print(f"\nOf {len(ratios)}: mean {mean:.3f}, worst {min(ratios):.3f}, {slower} slower.")
    return mean >= MEAN and not slower
