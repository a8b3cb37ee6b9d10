"""What a mesh axis does, in plain words."""

import math
from collections.abc import Sequence

from planner import text
from planner.analysis.roles import Role
from planner.report.facts import AxisUse, Summary

_SOME = 0.05
"""Smaller shares go unmentioned, and what lacks less than this counts as all."""
_MUCH = 0.25


def title(axes: Sequence[AxisUse]) -> str:
    mixed = any("%" in _parallelism(axis) for axis in axes)
    return "Mesh axes" + ", with shares of the work" * mixed


def _parallelism(axis: AxisUse) -> str:
    """How the axis divides the work."""
    if axis.size == 1 or not axis.work:
        return "unused" if axis.size == 1 else "has no work to split"
    ranked = sorted(axis.work.items(), key=lambda pair: -pair[1])
    if ranked[0][1] >= 1 - _SOME:
        return str(ranked[0][0])
    return ", ".join(f"{split} ({share:.0%})" for split, share in ranked if share >= _SOME)


def _storage(axis: AxisUse) -> list[str]:
    """What it does with the weights and the state, where that does not follow from the work."""
    if axis.size == 1:
        return []
    found = []
    weights, optimizer = axis.stored.get(Role.WEIGHTS), axis.stored.get(Role.OPTIMIZER, 0.0)
    if axis.tables >= _MUCH:
        found.append("embedding tables split")
    if axis.gathered >= 2 * _SOME:
        found.append(f"{_some(axis.gathered)}weights split and gathered for use (FSDP)")
    if weights is not None and weights <= 1 - 2 * _MUCH:
        found.append(f"{_some(1 - weights)}weights replicated")
    if weights is not None and optimizer >= weights + 2 * _SOME:
        found.append(f"{_some(optimizer)}optimizer state split (ZeRO)")
    if (state := axis.stored.get(Role.STATE, 0.0)) >= _SOME:
        found.append(f"{_some(state)}state split")
    return found


def sentence(axis: AxisUse) -> str:
    return "; ".join([_parallelism(axis), *_storage(axis)])


def _some(share: float) -> str:
    return "" if share >= 1 - _SOME else f"{share:.0%} of "


def pipeline(plan: Summary) -> str:
    """Its stages and its bubble."""
    if (stages := plan.stages) is None:
        return "none"
    layers = f"{stages.layers} layer{'s' * (stages.layers > 1)}"
    parts = f"{stages.microbatches} microbatch{'es' * (stages.microbatches > 1)}"
    return (
        f"{stages.number} stages of {layers} along {stages.axis}, {parts}; the bubble is "
        f"{text.seconds(stages.bubble)}, {text.share(stages.bubble, plan.seconds)} of the step"
    )


def noun(plan: Summary) -> str:
    return "Estimate of jax.jit" if plan.is_estimate else "Plan"


def overflow(plan: Summary) -> str:
    """For an estimate that does not fit."""
    return f"does not fit, by {text.size(plan.peak_bytes - plan.memory_limit)}"


def likely_range(plan: Summary) -> str:
    """How far a real step may be from the prediction."""
    if (bounds := plan.likely_seconds) is None:
        return "unknown: this profile has not been checked against timed steps"
    low, high = bounds
    upper = f"to {text.seconds(high)}" if math.isfinite(high) else "or more"
    return (
        f"{text.seconds(low)} {upper}: 4 in 5 timed steps were predicted within "
        f"{plan.step_error:.0%}"
    )


def share_of_peak(plan: Summary) -> str:
    """The model FLOPs utilization, or the bare rate if the profile states no peak."""
    if not (plan.flops and plan.seconds):
        return "none: the step has no matrix products"
    if plan.share_of_peak is None or plan.peak_flops is None:
        rate = plan.flops / plan.seconds / 1e12
        return f"unknown: {rate:.3g} TFLOP/s a device, and the profile states no peak"
    return (
        f"{text.share(plan.share_of_peak, 1)} of {plan.peak_flops / 1e12:.0f} TFLOP/s in "
        "bfloat16, not counting recomputation"
    )


def gain(estimate: Summary, plan: Summary) -> str:
    """What a plan is predicted to gain over `jax.jit`."""
    ratio = estimate.seconds / plan.seconds if plan.seconds else 1.0
    times = f"{text.seconds(plan.seconds)} against {text.seconds(estimate.seconds)}"
    peaks = f"{text.size(plan.peak_bytes)} against {text.size(estimate.peak_bytes)}"
    sentence = f"the plan is predicted to be {ratio:.2f} times as quick as jax.jit ({times}), "
    return f"{sentence}with a peak of {peaks}" + ", which does not fit" * (not estimate.fits)


def unpriced(sources: Sequence[str]) -> str:
    """Goes beside any total that these source lines leave in doubt."""
    more = f" and {len(sources) - 1} more" * (len(sources) > 1)
    return f"the time is uncertain: there is no sure price for {sources[0]}{more}"


CHOICES = "Memory traded for time"
"""The title of what is kept, offloaded, recomputed or run in parts."""
