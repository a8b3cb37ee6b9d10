"""Llama-70B with 32 sequences of 2,048 tokens on 8 hosts of H100s, as their network slows down.

The plan and the best one without a pipeline are compiled, and priced by the rule of
`benchmarks/experts`. Nothing is run.
"""

from collections import Counter
from pathlib import Path

import jax

import planner
from benchmarks.estimates.rows import QUICK
from benchmarks.experts.pricing import price
from benchmarks.experts.store import Store
from examples.llama_70b import setup
from planner.hardware import figures

FAST, SLOW, GAIN = 48e9, 6e9, 2.0
"""Bytes a second for each GPU, and what a pipeline must gain at the lower rate."""


def with_and_without(cache: Path) -> bool:
    """Prints both plans for each network, and says whether the targets are met."""
    fn, (state, _), options = setup()
    batch = dict.fromkeys(("inputs", "targets"), jax.ShapeDtypeStruct((32, 2048), "int32"))
    heads = "GB/s | Pipeline | Predicted, s | Priced, s | Predicted peak, GiB | Compiled"
    print(f"| {heads} | MiB between hosts |\n" + "|---" * 7 + "|")
    store, priced = Store(cache), {}
    for rate in SLOW, FAST:
        profile = figures.changed(
            planner.Profile.load("h100-sxm"), {"links.network.bandwidth": rate}
        )
        cluster = planner.Cluster(profile, num_hosts=8).with_mesh(x=8, y=8)
        for disable in (), ("pipelining",):
            own = {"disable": disable, "compiler_options": QUICK["cuda"], **options}
            plan = planner.search(fn, cluster, **own).plan(state, batch)
            target = plan._data.request.target
            facts = store.facts(store.compile(target, plan.lower(), plan.compile), target)
            priced[rate, plan.pipeline_axis] = seconds = price(facts, target.costs).total()
            sent = Counter[str]()
            for each in facts.collectives:
                sent[each.kind] += each.bytes * each.trips * ("x" in each.axes) >> 20
            stages = f"{plan.microbatches} microbatches" if plan.pipeline_axis else "none"
            peaks = " | ".join(f"{n / 2**30:.1f}" for n in (plan.peak_bytes, facts.peak or 0))
            between = ", ".join(f"{kind} {n:,}" for kind, n in sent.most_common() if n)
            cells = f"{stages} | {plan.seconds:.2f} | {seconds:.2f} | {peaks} | {between}"
            print(f"| {rate / 1e9:g} | {cells} |", flush=True)
            if plan.pipeline_axis is None:
                break
    gain = priced[SLOW, None] / priced.get((SLOW, "x"), priced[SLOW, None])
    print(f"\nOn the slow network the pipeline gains {gain:.2f}x.")
    return gain >= GAIN and (FAST, "x") not in priced
