"""Whether we order the layouts of one model, cluster and batch as their timings do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scipy.stats import spearmanr

from benchmarks.runs.rows import Run

LEAST_LAYOUTS = 5
_LAYOUT = ("dp", "fsdp", "zero_stage", "tp", "cp", "ep", "microbatch_seqs", "remat")


class Ranked(NamedTuple):
    correlation: float
    regret: float
    """How much slower than the quickest our first choice was timed."""


def groups_of(runs: Iterable[Run]) -> list[list[Run]]:
    """Those with enough layouts. A layout that was timed again has its quickest run."""
    groups: dict[str, dict[tuple[str, ...], Run]] = defaultdict(dict)
    for run in sorted((each for each in runs if each.is_rebuilt), key=lambda each: -each.seconds):
        groups[run["group"]][tuple(run[column] for column in _LAYOUT)] = run
    return [
        list(groups[name].values()) for name in sorted(groups) if len(groups[name]) >= LEAST_LAYOUTS
    ]


def ranked(timed: Sequence[float], predicted: Sequence[float]) -> Ranked:
    chosen = min(zip(predicted, timed, strict=True), key=lambda pair: (pair[0], -pair[1]))[1]
    return Ranked(float(spearmanr(timed, predicted).statistic), chosen / min(timed) - 1)
