"""Times a sweep of MaxText's 70B, and sets its winner beside that of trying every mesh by hand.

    python -m benchmarks.maxtext_sweep [--search]

It needs the dependency group `production`, and no TPU. The sweep has its default time limit, and
its seconds include MaxText's setup and tracing, but not its import. Steps are predicted.
"""

import argparse
import contextlib
import os
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import planner
from planner.target.lattice import Lattice, checked_axes

AXES, POD = ["data", "fsdp", "tensor"], planner.Cluster("tpu-v5p", num_devices=256)
MOST_LOSS = 0.01


def by_hand(setup: Callable[..., Any], using: Callable[..., Any]) -> dict[tuple[int, ...], float]:
    """The step on each mesh that MaxText allows and that fits, with no bound and no time limit."""
    found = {}
    for shape in Lattice(checked_axes(AXES), POD.num_devices).untried:
        with contextlib.suppress(ValueError, planner.DoesNotFit):
            mesh = POD.with_mesh(**dict(zip(AXES, shape, strict=True))).jax_mesh()
            step, args, options = setup(mesh)
            plan = using(step, time_limit=None, **options).plan(*args)
            if "does not fit" not in repr(plan):
                found[shape] = plan.seconds
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--search", action="store_true", help="search each mesh, not estimate it")
    using = planner.search if parser.parse_args().search else planner.estimate
    os.environ["MAXTEXT"] = "model_name=llama3.1-70b"
    setup = runpy.run_path(str(Path(__file__).parents[1] / "examples/maxtext_llama.py"))["setup"]
    start = time.perf_counter()
    plans = planner.sweep(setup, POD, axes=AXES, using=using)
    skipped = Counter(str(each.why) for each in plans.skipped)
    print(f"{time.perf_counter() - start:.0f} s: {len(plans)} plans, and {dict(skipped)}")
    sizes = tuple(plans[0].mesh.shape[axis] for axis in AXES)
    print(f"The sweep's winner is {sizes}, at {plans[0].seconds:.4g} s a step.", flush=True)
    shape, best = min(by_hand(setup, using).items(), key=lambda each: each[1])
    print(f"By hand it is {shape}, at {best:.4g} s.")
    sys.exit(plans[0].seconds > (1 + MOST_LOSS) * best)


if __name__ == "__main__":
    main()
