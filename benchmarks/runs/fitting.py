"""Fits each chip's few constants to its runs, and predicts each model by a fit that left it out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.runs.pricing import Priced


class Prior(NamedTuple):
    """What a constant is taken to be where the runs say little, and its doubt, as a log."""

    value: float
    doubt: float


_BOTH = {"extra.memory_slowdown": Prior(1.15, 0.1), "extra.hidden_share": Prior(0.2, 0.3)}
# The GPUs' matmul rates were fitted to timed kernels, and most TPUs' are guesses.
PRIORS = {
    "cuda": {
        "extra.matmul_slowdown": Prior(1.1, 0.05),
        "extra.narrow_slowdown": Prior(1.1, 0.05),
        "extra.attention_share": Prior(0.7, 0.1),
        **_BOTH,
    },
    "tpu": {
        "extra.matmul_slowdown": Prior(1.1, 0.15),
        "extra.narrow_slowdown": Prior(1.1, 0.15),
        "extra.attention_share": Prior(0.45, 0.25),
        "extra.grouped_share": Prior(0.65, 0.25),
        **_BOTH,
    },
}
_NOISE = 0.06
"""How far a run is taken to lie from any model of this kind. Larger errors count for less."""
_NUDGE = 0.05


class Fit(NamedTuple):
    constants: dict[str, float]
    held_out: dict[Priced, float]
    """Each run's seconds, by the constants that were fitted to the chip's other models."""


def fit(runs: Sequence[Priced]) -> Fit:
    """Every run is predicted, whether or not it is fitted to.

    The runs of one set and family count as much together as the root of their number would.
    """
    priors = PRIORS[runs[0].run.profile.backend or ""]
    centre, doubts = np.log([p.value for p in priors.values()]), [p.doubt for p in priors.values()]
    known = [each for each in runs if each.run.is_fitted_to]
    kinds = [(each.run["set"], each.run.family) for each in known]
    weights = np.array([Counter(kinds)[kind] ** -0.5 for kind in kinds])

    def named(logs: np.ndarray) -> dict[str, float]:
        return {name: float(f"{x:.3g}") for name, x in zip(priors, np.exp(logs), strict=True)}

    def errors(logs: np.ndarray) -> np.ndarray:
        constants = dict(zip(priors, np.exp(logs).tolist(), strict=True))
        return np.log([each.seconds(constants) / each.run.seconds for each in known])

    def solved(around: np.ndarray, line: Mapping[str, np.ndarray], used: np.ndarray) -> np.ndarray:
        """The simulator is slow, so it is taken as linear in the constants' logarithms."""

        def residuals(logs: np.ndarray) -> np.ndarray:
            misses = (line["at"] + (logs - around) @ line["slopes"]) / _NOISE
            robust = np.sign(misses) * np.sqrt(2 * np.log1p(misses**2) * weights * used)
            return np.concatenate([robust, (logs - centre) / doubts])

        return least_squares(residuals, around).x

    logs, everyone = centre, np.ones(len(known))
    for _ in range(2):
        around, at = logs, errors(logs)
        slopes = [(errors(around + _NUDGE * step) - at) / _NUDGE for step in np.eye(len(priors))]
        line = {"at": at, "slopes": np.array(slopes)}
        logs = solved(around, line, everyone)
    without = {
        model: named(solved(around, line, np.array([each.run["model"] != model for each in known])))
        for model in {each.run["model"] for each in runs}
    }
    return Fit(named(logs), {each: each.seconds(without[each.run["model"]]) for each in runs})
