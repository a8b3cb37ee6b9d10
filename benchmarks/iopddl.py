"""Runs `planner solve` on the IOPDDL contest's instances, and scores it against the contest.

    python -m benchmarks.iopddl FOLDER [--only A B] [--time-scale 0.5]

FOLDER holds `NAME.json.gz` for each instance, from github.com/google/iopddl, and `results.csv`
with the columns `instance`, `seconds_allowed` and `contest_best`. Each instance runs in a process
of its own, and its answer is checked by `benchmarks.iopddl_check`.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

_PLANNER = "import sys; from planner.cli import main; sys.exit(main())"


class Run(NamedTuple):
    cost: int
    bound: int
    seconds: float
    megabytes: float


def run_instance(path: Path, seconds: float) -> Run:
    """Times the whole command. Its memory is the peak of its largest process."""
    command = [sys.executable, "-c", _PLANNER, "solve", str(path), "--time-limit", str(seconds)]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    elapsed = time.monotonic() - began
    if status:
        sys.exit(f"{path.name}: planner solve failed.")
    fields = dict(line.split(": ") for line in output.splitlines()[:-1])
    checker = [sys.executable, str(Path(__file__).with_name("iopddl_check.py")), str(path)]
    checked = subprocess.run(checker, input=output, stdout=subprocess.PIPE, text=True, check=True)
    if int(checked.stdout) != int(fields["cost"]):
        sys.exit(f"{path.name}: printed cost {fields['cost']}, but it is {checked.stdout}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Run(int(checked.stdout), int(fields["bound"]), elapsed, megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the instances to run")
    parser.add_argument("--time-scale", type=float, default=1.0, help="scales the contest's limits")
    arguments = parser.parse_args()
    with open(arguments.folder / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    rows = [row for row in rows if not arguments.only or row["instance"] in arguments.only]
    if not rows:
        parser.error("results.csv lists no such instance")

    print("| Instance | Cost | Cost / contest's best | Proven gap | Seconds | Limit | MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for row in rows:
        limit = float(row["seconds_allowed"]) * arguments.time_scale
        run = run_instance(arguments.folder / f"{row['instance']}.json.gz", limit)
        ratios.append(run.cost / int(row["contest_best"]))
        print(
            f"| {row['instance']} | {run.cost:,} | {ratios[-1]:.5f} | "
            f"{1 - run.bound / run.cost:.3%} | {run.seconds:.1f} | {limit:g} | "
            f"{run.megabytes:.0f} |",
            flush=True,
        )
    score = sum(min(1, 1 / ratio) for ratio in ratios) / len(ratios)
    matched = sum(ratio <= 1 for ratio in ratios)
    print(f"\nMean score {score:.5f}, each capped at 1. Worst ratio {max(ratios):.5f}.")
    print(f"{matched} of {len(ratios)} match or beat the contest's best.")


if __name__ == "__main__":
    main()
