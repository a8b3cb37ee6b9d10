"""Checks the choices of recomputation, offload and microbatches. Nothing is run.

    python -m benchmarks.recipes grid [--cache FOLDER]
    python -m benchmarks.recipes vendors RUNS.csv [--every N]
    python -m benchmarks.recipes compiled --cache FOLDER [--targets cpu cuda]
    python -m benchmarks.recipes ladder [--picture FILE.png]

Each part's module says what it compares. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks.estimates.case import CPU_DEVICES
from benchmarks.recipes import compiled, grid, ladder, vendors
from benchmarks.runs import rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.recipes", description=__doc__.splitlines()[0]
    )
    add = parser.add_subparsers(required=True).add_parser

    part = add("grid", help="against hand layouts with the usual policies")
    part.add_argument("--cache", type=Path, metavar="FOLDER", help="keeps the rivals' figures")
    part.set_defaults(run=lambda given: grid.cells(given.cache))

    part = add("vendors", help="against the recipes of published runs")
    part.add_argument("table", type=Path, help="the published runs, as CSV")
    part.add_argument("--every", type=int, default=1, metavar="N", help="take one recipe in N")
    part.set_defaults(
        run=lambda given: vendors.against_recipes(rows.read(given.table), given.every)
    )

    part = add("compiled", help="peaks and FLOPs by the compilers")
    part.add_argument("--cache", type=Path, required=True, metavar="FOLDER", help="keeps modules")
    part.add_argument("--targets", nargs="+", choices=("cpu", "cuda"), default=["cpu", "cuda"])
    part.set_defaults(run=lambda given: compiled.against_the_compilers(given.cache, given.targets))

    part = add("ladder", help="the step as the limit falls")
    part.add_argument("--picture", type=Path, metavar="FILE", help="where to plot it")
    part.set_defaults(run=lambda given: ladder.ladder(given.picture))

    given = parser.parse_args(argv)
    return int(not given.run(given))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    sys.exit(main())
