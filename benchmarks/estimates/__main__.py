"""Sets predicted collective bytes and peaks beside compiled ones, for estimates and for plans.

    python -m benchmarks.estimates --cache FOLDER [--suite models] [PATTERN ...]

Steps are compiled from shapes, and nothing is run. A ratio is the prediction over the compiler's
figure. The exit status is 1 if a case's bytes are off by over 10% or its peak by over 20%, or if a
group's peaks are off by over 5% in the median.
"""

import argparse
import importlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

import jax

from benchmarks.estimates.case import CPU_DEVICES
from benchmarks.estimates.rows import Row, measure

SUITES = {"models": "cases", "maxtext": "maxtext_cases", "libraries": "library_cases"}
MOST_SENT, MEDIAN_PEAK, WORST_PEAK = 0.1, 0.05, 0.2


def misses(row: Row) -> bool:
    return abs(row.sent_ratio - 1) > MOST_SENT or abs(row.peak_ratio - 1) > WORST_PEAK


def line(row: Row) -> str:
    sent = f"{row.compiled_sent / 2**30:10.2f}{row.sent_ratio:7.2f}"
    peak = f"{row.compiled_peak / 2**30:10.2f}{row.peak_ratio:7.2f}"
    return f"{row.case.name:44}{sent}{peak}{row.seconds:9.1f}" + "  MISS" * misses(row)


def groups(rows: Sequence[Row]) -> Iterator[tuple[str, bool]]:
    """A line on the errors of each target's estimates and plans, and whether they are too large."""
    found = defaultdict(list)
    for row in rows:
        found[row.case.target, "estimates" if row.case.layout else "plans"].append(row)
    for (target, kind), group in sorted(found.items()):
        sent = [abs(row.sent_ratio - 1) for row in group]
        peaks = [abs(row.peak_ratio - 1) for row in group]
        text = (
            f"{target}, {len(group)} {kind}: bytes are off by {statistics.median(sent):.1%} in the "
            f"median and {max(sent):.1%} at worst, and peaks by {statistics.median(peaks):.1%} and "
            f"{max(peaks):.1%}"
        )
        yield text, statistics.median(peaks) > MEDIAN_PEAK or any(map(misses, group))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="such as 'cuda/llama/*'")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the compiled figures")
    parser.add_argument("--suite", choices=SUITES, default="models")
    args = parser.parse_args(argv)
    every = importlib.import_module(f"benchmarks.estimates.{SUITES[args.suite]}").cases()
    cases = [x for x in every if any(fnmatch(x.name, each) for each in args.patterns or ["*"])]
    if not cases:
        parser.error(f"no case matches. They are: {'; '.join(each.name for each in every)}")
    print(f"{'case':44}{'GiB sent':>10}{'ratio':>7}{'GiB peak':>10}{'ratio':>7}{'seconds':>9}")
    rows = []
    for case in cases:
        rows.append(measure(case, args.cache))
        print(line(rows[-1]), flush=True)
    verdicts = dict(groups(rows))
    print(*(text + "  MISS" * missed for text, missed in verdicts.items()), sep="\n")
    return int(any(verdicts.values()))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    sys.exit(main())
