"""Prices published runs that had a pipeline with no interleaving, beside their timings.

They are PyTorch's, with a schedule of one forward and one backward pass in turn. That has the same
bubble as ours, but holds fewer activations, so memory is not limited here. The layout, the count of
microbatches and the checkpoints are the row's. No constant was fitted to any of these runs.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import planner
from benchmarks.models.case import AS_WRITTEN, PyTree
from benchmarks.models.hints import Rules, following
from benchmarks.runs import training
from benchmarks.runs.architecture import Architecture
from benchmarks.runs.layers import Layers
from benchmarks.runs.rows import PROFILES, Run

MEDIAN = 0.15
NOISY = "ultrascale"


def priced(run: Run) -> planner.Plan:
    sizes = {"stage": run.count("pp"), "data": run.count("dp"), "tensor": run.count("tp")}
    axes = {axis: size for axis, size in sizes.items() if size > 1}
    mesh = run.hardware().with_mesh(**axes).jax_mesh()
    rules = Rules(
        mesh, {**training.rules_of(run, mesh).axes, "batch": ("data",) * ("data" in axes)}
    )
    architecture = Architecture(run)
    weights = training.abstract_weights(architecture, rules, "float32")
    if run.count("layers") % sizes["stage"] == 0:
        weights["stacks"] = jax.tree.map(_by_stage, weights["stacks"])
    remat = run["remat"] or "none"
    loss = functools.partial(training.loss_of, Layers(architecture, rules), remat, 1)

    def step(state: PyTree, tokens: jax.Array) -> PyTree:
        with following(rules):
            grads = jax.grad(loss)(jax.tree.map(lambda x: x.astype(jnp.bfloat16), state[0]), tokens)
        return training.updated(state, grads)

    shape = run.count("global_batch_seqs"), run.count("seq_len_tokens")
    state = weights, weights, weights
    return planner.search(
        step,
        mesh,
        in_shardings=(jax.tree.map(lambda x: x.sharding, state), rules.sharding(shape, "batch _")),
        donate_argnums=0,
        constraints=[planner.Pipeline("stage", run.count("accumulation_steps"))],
        disable=set(AS_WRITTEN) - {"pipelining"},
        memory_limit=2**50,
    ).plan(state, jax.ShapeDtypeStruct(shape, "int32"))


def _by_stage(stack: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    own = stack.sharding
    return stack.update(sharding=NamedSharding(own.mesh, PartitionSpec("stage", *own.spec[1:])))


def errors(runs: Sequence[Run], every: int) -> bool:
    """Prints the errors of one run in `every`, and says whether the target is met."""
    sets = defaultdict[str, list[Run]](list)
    for run in runs:
        is_like_ours = run["pp_schedule"] == "1f1b" and 1 < run.count("pp") <= run.count("layers")
        if is_like_ours and run["hardware"] in PROFILES:
            sets[run["set"]].append(run)
    print("| Set | Runs | Median error | Median signed error | Over 25% |\n" + "|---" * 5 + "|")
    found: dict[str, list[float]] = {}
    for name, members in sets.items():
        found[name] = []
        for run in members[:: every if len(members) > 10 * every else max(every // 4, 1)]:
            found[name].append(priced(run).seconds / run.seconds - 1)
            jax.clear_caches()
        _row(name, found[name])
    _row("All", [error for each in found.values() for error in each])
    steady = [error for name, each in found.items() if name != NOISY for error in each]
    return _row(f"All but {NOISY}", steady) < MEDIAN


def _row(name: str, errors: Sequence[float]) -> float:
    median, far = float(np.median(np.abs(errors))), np.mean(np.abs(errors) > 0.25)
    print(
        f"| {name} | {len(errors)} | {median:.1%} | {np.median(errors):+.1%} | {far:.0%} |",
        flush=True,
    )
    return median
