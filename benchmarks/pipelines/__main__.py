"""Checks pipelines. Each part's module says what it compares.

    python -m benchmarks.pipelines compiled --cache FOLDER
    python -m benchmarks.pipelines timed
    python -m benchmarks.pipelines published RUNS.csv [--every N]
    python -m benchmarks.pipelines maxtext

The exit status is 1 if a target is missed.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.runs import rows


def _part(name: str) -> Any:
    """Imported only when it is run, since the parts need different packages."""
    return importlib.import_module(f"{__package__}.{name}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.pipelines", description=__doc__.splitlines()[0]
    )
    add = parser.add_subparsers(required=True).add_parser

    part = add("compiled", help="Llama-70B with and without, priced from CUDA modules")
    part.add_argument("--cache", type=Path, required=True, metavar="FOLDER", help="keeps modules")
    part.set_defaults(run=lambda given: _part("compiled").with_and_without(given.cache))

    part = add("timed", help="two processes, whose link is slowed in a network namespace")
    part.set_defaults(run=lambda given: _part("timed").over_a_slow_link())

    part = add("published", help="the simulator against others' timings")
    part.add_argument("table", type=Path, help="the published runs, as CSV")
    part.add_argument("--every", type=int, default=1, metavar="N", help="take one run in N")
    part.set_defaults(
        run=lambda given: _part("published").errors(rows.read(given.table), given.every)
    )

    part = add("maxtext", help="against MaxText's own pipeline")
    part.set_defaults(run=lambda given: _part("maxtext").against_its_own())

    given = parser.parse_args(argv)
    return int(not given.run(given))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
