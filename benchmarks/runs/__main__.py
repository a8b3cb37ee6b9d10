"""Prices published runs with `planner.estimate`, and sets the prices beside their timings.

    python -m benchmarks.runs RUNS.csv steps [--rows]
    python -m benchmarks.runs RUNS.csv ranks [--every N]

`steps` takes the JAX runs. It gives the error under the shipped profiles, fits each chip's
constants anew, and gives the error with each model left out of that fit. `ranks` takes the groups
of layouts, of any framework. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.runs import ranking, rows
from benchmarks.runs.fitting import fit
from benchmarks.runs.pricing import Priced, price

MEDIANS = {"dense": 0.08, "mixtures": 0.15, "8-bit": 0.15, "decoding": 0.15}
WORST, CORRELATION, REGRET, GROUPS = 0.25, 0.85, 0.05, 0.8


def steps(runs: Sequence[rows.Run], *, show_rows: bool) -> bool:
    chips: dict[str, list[Priced]] = defaultdict(list)
    for run in runs:
        is_doubtful = run.family == "dense" and run["config_basis"] == "inferred"
        if run["jax"] == "1" and run.is_rebuilt and not is_doubtful:
            chips[run.chip].append(price(run))
    errors: dict[Priced, tuple[float, float]] = {}
    fits = {chip: fit(priced) for chip, priced in chips.items()}
    for _, held_out in fits.values():
        for each, seconds in held_out.items():
            errors[each] = each.plan.seconds / each.run.seconds - 1, seconds / each.run.seconds - 1
    # A chip that has run one or two models is not known better than all chips together are.
    least = np.quantile([abs(e) for p, (_, e) in errors.items() if p.run.family == "dense"], 0.8)
    for chip, (constants, held_out) in fits.items():
        own = np.abs([errors[each][1] for each in held_out])
        figures = ", ".join(f"{name} = {value}" for name, value in constants.items())
        spread = f"median {np.median(own):.3f}, p90 {np.quantile(own, 0.9):.3f} of {len(own)}"
        print(f"{chip}: {figures}, step_error = {max(least, np.quantile(own, 0.8)):.2f} ({spread})")

    print("\n| Runs | Count | Median error: shipped | Model left out | Over 25% | Said to fit |")
    print("|---|--:|--:|--:|--:|--:|")
    met = True
    for family, target in MEDIANS.items():
        members = [each for each in errors if each.run.family == family]
        shipped, left_out = np.abs([errors[each] for each in members]).T
        fitting = sum(each.fits for each in members)
        cells = f"{np.median(shipped):.1%} | {np.median(left_out):.1%} | {sum(shipped > WORST)}"
        print(f"| {family} | {len(members)} | {cells} | {fitting} |")
        met &= bool(np.median(left_out) <= target) and fitting == len(members)
    print(
        "\n| Run | Model | Chip | Timed, s | Error: shipped | Model left out | Peak, of the limit |"
    )
    print("|---|---|---|--:|--:|--:|--:|")
    for each, (shipped, left_out) in errors.items():
        run, share = each.run, each.plan.peak_bytes / each.plan._data.memory_limit
        if show_rows or share > 1 or (run.family == "dense" and abs(shipped) > WORST):
            cells = f"{run.seconds:.4g} | {shipped:+.0%} | {left_out:+.0%} | {share:.0%}"
            print(f"| {run['id']} | {run['model']} | {run.chip} | {cells} |")
    return met


def ranks(runs: Sequence[rows.Run], every: int) -> bool:
    """Of each set with more groups than that, it takes one in `every`."""
    sets: dict[str, list[list[rows.Run]]] = defaultdict(list)
    for group in ranking.groups_of(runs):
        sets[group[0]["set"]].append(group)
    print("| Set | Groups | Median rank correlation | First choice within 5% | Median error |")
    print("|---|--:|--:|--:|--:|")
    pooled = []
    for name, groups in sets.items():
        found, errors = [], []
        for group in groups[:: every if len(groups) > every else 1]:
            timed, predicted = (
                [each.seconds for each in group],
                [price(r).plan.seconds for r in group],
            )
            found.append(ranking.ranked(timed, predicted))
            errors += list(np.divide(predicted, timed) - 1)
            jax.clear_caches()
        correlation, close = _summary(found)
        cells = f"{correlation:.2f} | {close:.0%} | {np.median(np.abs(errors)):.0%}"
        print(f"| {name} | {len(found)} | {cells} |", flush=True)
        pooled += found * (name != "ultrascale")
    correlation, close = _summary(pooled)
    print(f"| All but ultrascale | {len(pooled)} | {correlation:.2f} | {close:.0%} | |")
    return correlation >= CORRELATION and close >= GROUPS


def _summary(found: Sequence[ranking.Ranked]) -> tuple[float, float]:
    correlations, regrets = np.array(found).T
    return float(np.median(correlations)), float(np.mean(regrets <= REGRET))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.runs", description=__doc__.splitlines()[0]
    )
    parser.add_argument("table", type=Path, help="the published runs, as CSV")
    parser.add_argument("part", choices=("steps", "ranks"))
    parser.add_argument("--rows", action="store_true", help="list every run, not only the misses")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one group in N")
    given = parser.parse_args(argv)
    runs = rows.read(given.table)
    met = steps(runs, show_rows=given.rows) if given.part == "steps" else ranks(runs, given.every)
    return int(not met)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    sys.exit(main())
