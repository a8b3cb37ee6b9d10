"""Whether XLA does as it was told: a model with no checkpoint, planned in the memory that the same
model takes with one on each layer, and in 40% of that. Peaks and FLOPs are the compiler's."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import planner
from benchmarks.estimates.cases import TARGETS
from benchmarks.estimates.rows import QUICK
from benchmarks.experts.pricing import Facts
from benchmarks.experts.store import Store
from benchmarks.models import llama
from benchmarks.models.case import AS_WRITTEN
from benchmarks.recipes.grid import described
from planner.searching import plan_data

_SIZES: dict[str, Any] = {"width": 1024, "hidden": 4096, "heads": 16, "kv_heads": 8, "head_dim": 64}
_BASE = llama.Config(**_SIZES, vocab=32_000, sequence=1024, batch=128)
CONFIGS = {"scanned": replace(_BASE, layers=16), "unrolled": replace(_BASE, layers=4, scan=False)}
SHARES, FLOPS = (1.0, 0.4), 0.05


def predicted_flops(plan: planner.Plan) -> float:
    """Of one device's products, with what it recomputes."""
    schedule = plan._data.schedule
    rules, runs = schedule.workload.program.rules, schedule.graph.runs
    return sum(
        rules[index].flops * runs[schedule.graph.ops[index].scope] / split.count(factors)
        for index, compute in schedule.computes.items()
        if rules[index].flops
        for split, factors in [(schedule.split(compute), tuple(range(len(rules[index].sizes))))]
    )


def against_the_compilers(cache: Path, targets: list[str]) -> bool:
    """Prints a row for each, and says whether all fit, with the FLOPs that were predicted."""
    heads = (
        "Target | Layers | Limit, GiB | Share | Predicted peak | Compiled | FLOPs, compiled over"
    )
    print(f"| {heads} predicted | Our choices |\n" + "|---" * 8 + "|")
    store, met = Store(cache), True
    for name, (layers, config) in itertools.product(targets, CONFIGS.items()):
        profile, sizes, axes = TARGETS[name]
        cluster = planner.Cluster(profile, **sizes).with_mesh(**axes)
        options = {"donate_argnums": 0, "compiler_options": QUICK[name], "time_limit": 600}

        def facts(plan: planner.Plan) -> Facts:
            target = plan._data.request.target
            return store.facts(store.compile(target, plan.lower(), plan.compile), target)

        by_hand, bare = (
            llama.build(replace(config, checkpoint=each), abstract=True) for each in (True, False)
        )
        fsdp = {"constraints": [planner.DataParallel("batch", zero=3)], "disable": AS_WRITTEN}
        # The search checks its memory with the compiler, as it does when devices are attached.
        with mock.patch.object(plan_data, "compiled_peak", lambda x: facts(planner.Plan(x)).peak):
            step = planner.search(by_hand.step, cluster, memory_limit="60GiB", **options, **fsdp)
            theirs = facts(step.plan(*by_hand.args)).peak or 0
            for share in SHARES:
                limit = int(share * theirs)
                plan = planner.search(bare.step, cluster, memory_limit=limit, **options).plan(
                    *bare.args
                )
                found = facts(plan)
                ratio = found.flops / predicted_flops(plan)
                met &= found.fits(limit) and abs(ratio - 1) <= FLOPS
                peaks = " | ".join(f"{n / 2**30:.2f}" for n in (plan.peak_bytes, found.peak or 0))
                cell = f"{name} | {layers} | {limit / 2**30:.2f} | {share:.0%} | {peaks}"
                print(f"| {cell} | {ratio:.3f} | {described(plan)} |", flush=True)
        jax.clear_caches()
    return met
