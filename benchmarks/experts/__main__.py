"""Sets the planner's plan against the best hand layout that fits, in every cell of a grid.

Nothing is run: both sides are compiled, and priced from their modules by one rule. A ratio is the
hand layout's time over ours. The exit status is 1 if we lose a cell by more than 2%, or do not fit.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks.experts import grid, report
from benchmarks.experts.cells import Cell, Contest
from benchmarks.experts.store import Store
from benchmarks.models.case import AS_WRITTEN


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.experts", description=__doc__)
    add = parser.add_argument
    add("--cache", type=Path, required=True, metavar="FOLDER", help="keeps what was compiled")
    add("--models", nargs="+", choices=grid.SIZES, default=list(grid.SIZES))
    add("--hardware", nargs="+", choices=grid.HARDWARE, default=list(grid.HARDWARE))
    add("--batches", nargs="+", choices=grid.BATCHES, default=grid.BATCHES)
    add("--limits", nargs="+", choices=grid.LIMITS, default=grid.LIMITS)
    add("--full", action="store_true", help="both batches on each TPU cluster, not one")
    add("--hand-only", action="store_true", help="leave the planner out")
    add("--shardings-only", action="store_true", help="keep checkpoints and batches as written")
    add("--details", action="store_true", help="print compute and each kind of collective")
    add("--no-traffic", action="store_true", help="price FLOPs and collectives alone")
    add("--slow-compile", action="store_true", help="omit the options that shorten compiles")
    add("--dump", type=Path, metavar="FOLDER", help="write each compiled module's text there")
    return parser.parse_args(argv)


def dump(folder: Path, store: Store, cell: Cell) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    keys = {each.name: each.key for each in cell.rivals}
    if cell.ours:
        keys[f"ours {cell.labels[-1]}"] = cell.ours.priced.key
    for name, key in keys.items():
        stem = re.sub(r"\W+", "-", " ".join([*cell.labels[:-1], name]))
        (folder / f"{stem}.txt").write_text(store.text(key))


def main(argv: Sequence[str] | None = None) -> int:
    given = parse(argv)
    chosen = {*given.models, *given.hardware, *given.batches}
    programs = [each for each in grid.programs(full=given.full) if chosen.issuperset(each)]
    if not programs:
        sys.exit("The grid has no such cell. Add --full for both batches on all hardware.")
    store = Store(given.cache)
    print(f"Priced from modules that jax {jax.__version__} compiled. Nothing was run.\n")
    print(report.header(report.COLUMNS))
    cells, details = [], []
    for model, hardware, batch in programs:
        contest = Contest(
            (model, hardware, batch),
            grid.config_for(model, batch),
            grid.cluster_for(hardware),
            {} if given.slow_compile else grid.quick_options(model, hardware),
            store,
            traffic=not given.no_traffic,
            disable=AS_WRITTEN * given.shardings_only,
        )
        for rule in given.limits:
            cells.append(contest.cell(rule, search=not given.hand_only))
            print(report.row(cells[-1]), flush=True)
            if given.dump:
                dump(given.dump, store, cells[-1])
        details.append(report.details(cells[-len(given.limits) :]))
        jax.clear_caches()
    print("", *(details if given.details else ()), report.summary(cells), sep="\n\n")
    return int(any(cell.ratio is not None and cell.ratio * 1.02 < 1 for cell in cells))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
