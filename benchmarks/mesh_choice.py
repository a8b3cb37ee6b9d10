"""How long it takes to choose a mesh for Llama-70B on four v5p slices, and how good that mesh is.

    python -m benchmarks.mesh_choice [--batch N ...] [--unrolled] [--by-hand]

Seconds are for `plan()` from abstract shapes, JAX's tracing included. Step times are predicted.
"""

import argparse
import dataclasses
import os
import resource
import time

import jax

import planner
from benchmarks.models import llama


def processor_seconds() -> float:
    return sum(os.times()[:4])


def by_hand(cluster: planner.Cluster, case: llama.Case) -> dict[tuple[int, ...], float]:
    count, times = cluster.num_devices, {}
    for shape in [(count,), *((x, count // x) for x in range(2, count) if count % x == 0)]:
        laid = cluster.with_mesh(**dict(zip("xy", shape, strict=False)))
        try:
            times[shape] = (
                planner.search(case.step, laid, donate_argnums=0).plan(*case.args).seconds
            )
        except planner.DoesNotFit:
            continue
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[32, 256], help="of 4,096 tokens")
    parser.add_argument("--topology", default="4x4x4", help="of each slice")
    parser.add_argument("--unrolled", action="store_true", help="do not scan over the layers")
    parser.add_argument("--by-hand", action="store_true", help="also try each 1-D and 2-D shape")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    cluster = planner.Cluster("tpu-v5p", topology=arguments.topology, num_slices=4)
    for batch in arguments.batch:
        config = dataclasses.replace(llama.LLAMA_70B, batch=batch, scan=not arguments.unrolled)
        case = llama.build(config, abstract=True)
        start, used = time.perf_counter(), processor_seconds()
        plan = planner.search(case.step, cluster, donate_argnums=0).plan(*case.args)
        seconds, used = time.perf_counter() - start, processor_seconds() - used
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(
            f"Batch {batch}: {seconds:.1f} s, {used:.1f} s of processor time, {resident:.2f} GB; "
            f"{plan.seconds:.4g} s a step",
            *plan._data.mesh_notes,
            *plan._data.notes,
            sep="\n  ",
            flush=True,
        )
        if arguments.by_hand:
            times = by_hand(cluster, case)
            best = min(times, key=times.__getitem__)
            print(f"  Best of {len(times)} by hand: {best}, {times[best]:.4g} s a step", flush=True)


if __name__ == "__main__":
    main()
