"""The predicted step of `examples/llama_70b.py` on 256 v5p chips, as the memory limit falls."""

import itertools
import time
from pathlib import Path

import numpy as np

import planner
from benchmarks.models.case import AS_WRITTEN
from benchmarks.recipes.grid import described
from examples.llama_70b import setup

LIMITS = np.geomspace(85, 6, 36)
"""In GiB."""
CLIFF, SECONDS = 0.05, 10.0


def ladder(picture: Path | None) -> bool:
    """Prints it, and says whether it has no cliff and each search was quick."""
    fn, arguments, options = setup()
    cluster = planner.Cluster("tpu-v5p", num_devices=256).with_mesh(x=4, y=64)
    print("| Limit, GiB | Step, s | As written | Search, s | Our choices |\n" + "|---" * 5 + "|")
    ours, theirs, took = list[float](), list[float](), list[float]()
    for limit in LIMITS:
        plans, start = list[planner.Plan | None](), time.process_time()
        for disable in (), AS_WRITTEN:
            own = {"memory_limit": int(limit * 2**30), "disable": disable, **options}
            try:
                plans.append(planner.search(fn, cluster, **own).plan(*arguments))
            except planner.DoesNotFit:
                plans.append(None)
            took += [time.process_time() - start] * (not disable)
        for times, plan in zip((ours, theirs), plans, strict=True):
            times.append(plan.seconds if plan else np.nan)
        figures = f"{limit:.1f} | {ours[-1]:.2f} | {theirs[-1]:.2f} | {took[-1]:.1f}"
        print(f"| {figures} | {described(plans[0]) if plans[0] else ''} |", flush=True)
    steps = [after / before - 1 for before, after in itertools.pairwise(ours)]
    print(
        f"\nThe largest step is {np.nanmax(steps):.1%}. The longest search took {max(took):.1f} s."
    )
    if picture:
        _draw(picture, ours, theirs)
    return bool(np.nanmax(steps) <= CLIFF and max(took) <= SECONDS)


def _draw(picture: Path, ours: list[float], theirs: list[float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(LIMITS, theirs, ".--", color="0.5", label="a checkpoint on each layer, as written")
    axes.plot(LIMITS, ours, ".-", label="chosen by the search")
    axes.set(xscale="log", xlabel="memory_limit, GiB a device", ylabel="predicted step, s")
    axes.set_xticks(ticks := [6, 8, 12, 16, 24, 32, 48, 64, 85], map(str, ticks))
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=100)
