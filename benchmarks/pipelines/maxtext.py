"""MaxText's own pipeline as `jax.jit` would run it, beside ours of its model that has none.

Both have the same stages and microbatches, and no interleaving. Both are predicted. It needs the
dependency group `production`.
"""

import planner
from benchmarks.maxtext_plans.recipes import Recipe
from benchmarks.maxtext_plans.steps import step_of

RUNS = [("llama3.1-8b", 32, 4, 8), ("llama3.1-70b", 80, 8, 8)]
"""A model, its layers, the hosts of H100s, each of which is a stage, and the microbatches."""


def against_its_own() -> bool:
    """Prints both for each run, and says whether ours is never the slower."""
    heads = (
        "Model | Stages | Microbatches | MaxText's, s | Its peak, GiB | Ours, s | Our peak | Ratio"
    )
    print(f"| {heads} |\n" + "|---" * 8 + "|")
    ratios = []
    for model, layers, stages, count in RUNS:
        settings = {"model_name": model, "hardware": "gpu", "attention": "dot_product"}
        sizes = {"per_device_batch_size": count / stages, "max_target_length": 2048}
        own = {
            "ici_pipeline_parallelism": stages,
            "num_pipeline_microbatches": count,
            "num_layers_per_pipeline_stage": layers // stages,
            "scan_layers_per_stage": True,
        }
        with step_of(Recipe("h100-sxm", 8 * stages, {**settings, **sizes, **own})) as step:
            theirs = planner.estimate(step.fn, step.mesh, **step.options).plan(*step.args)
        own = {"ici_data_parallelism": stages}
        with step_of(Recipe("h100-sxm", 8 * stages, {**settings, **sizes, **own})) as step:
            constraints = [planner.IgnoreAnnotations(), planner.Pipeline("data", count)]
            options = {"donate_argnums": step.options["donate_argnums"], "constraints": constraints}
            ours = planner.search(step.fn, step.mesh, **options).plan(*step.args)
        ratios.append(theirs.seconds / ours.seconds)
        cells = " | ".join(f"{x.seconds:.2f} | {x.peak_bytes / 2**30:.1f}" for x in (theirs, ours))
        print(f"| {model} | {stages} | {count} | {cells} | {ratios[-1]:.2f} |", flush=True)
    return min(ratios) >= 1
