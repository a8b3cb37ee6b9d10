"""Sets the overlap that a plan was priced with beside that of the schedule which XLA compiled.

    python -m benchmarks.overlap [CASE ...]

It needs the GPU compiler, and runs nothing. Both sides are priced by the profile: the plan by its
timeline, and the module by playing its instructions in their order (`experts/overlap.py`).
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

import planner
from benchmarks.experts import grid
from benchmarks.experts.pricing import Facts, price
from benchmarks.models import llama
from benchmarks.models.case import AS_WRITTEN
from planner.backend.compiled import read_peak

_8B = dataclasses.replace(llama.LLAMA_8B, vocab=32_768, sequence=1024, batch=128, checkpoint=True)
CASES = {
    "scanned": (dataclasses.replace(_8B, scan=True), "24GiB"),
    "scanned-tight": (dataclasses.replace(_8B, scan=True), "15GiB"),
    "scanned-small-batch": (dataclasses.replace(_8B, scan=True, batch=32), "14GiB"),
    "unrolled": (dataclasses.replace(_8B, layers=4), "16GiB"),
    "unrolled-tight": (dataclasses.replace(_8B, layers=4), "6GiB"),
}
"""Llama's steps on 16 H100s, each with its memory limit."""


class Row(NamedTuple):
    sent: float
    """The seconds of the plan's collectives, if none were hidden."""
    predicted: float
    """What the timeline leaves exposed of them."""
    compiled: float
    """What the module's schedule leaves exposed of its own."""
    step: float
    peak_ratio: float
    """Predicted over compiled."""


def compare(plan: planner.Plan) -> Row:
    data, module = plan._data, plan.compile()
    target = data.request.target
    parts = price(Facts.read(module.as_text() or "", target.device_mesh(), 0), target.costs)
    sent = sum(event.duration * event.runs for event, _ in data.timeline.sent())
    exposed, peak = sum(parts.values()) - parts["compute"], plan.peak_bytes / read_peak(module)
    return Row(sent, plan.communication_seconds, exposed, plan.seconds, peak)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    cluster = planner.Cluster("h100-sxm", num_hosts=2).with_mesh(x=16)
    print("| Case | Step, ms | Collectives | Exposed: priced | Compiled | Peak over compiled |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in parser.parse_args(argv).cases or CASES:
        config, limit = CASES[name]
        case = llama.build(config, abstract=True)
        options = {"memory_limit": limit, "compiler_options": grid.quick_options("llama", "gpu")}
        row = compare(
            planner.search(
                case.step, cluster, donate_argnums=0, disable=AS_WRITTEN, **options
            ).plan(*case.args)
        )
        times = " | ".join(f"{1e3 * each:.0f}" for each in (row.step, *row[:3]))
        print(f"| {name} | {times} | {row.peak_ratio:.2f} |", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
