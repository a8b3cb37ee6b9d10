"""Adds to a schedule all that the compiler needs in order to run it as it was priced."""

import functools
from dataclasses import replace

from planner import tuning
from planner.backend import optimization
from planner.schedule.barriers import finish_forward_first, guard_reshards
from planner.schedule.buckets import fill_buckets
from planner.schedule.implied import implied_buffers
from planner.schedule.instructions import Guards, Schedule
from planner.schedule.methods import choose_methods
from planner.schedule.simulator import Timeline
from planner.target.resolving import Target


def finish(schedule: Schedule, target: Target, guards: Guards, timeline: Timeline) -> Schedule:
    """With its barriers, buckets and methods. `timeline` is its own without them."""
    scatter = target.optimizations.get(optimization.REDUCE_SCATTER)
    explicit = scatter is not None and scatter.explicit
    implied = functools.cache(functools.partial(implied_buffers, schedule))
    schedule = replace(schedule, guards=guards, implied=implied)
    saved = sum((e.duration - e.seconds) * e.runs for e in timeline.events if e.in_matmul)
    schedule = replace(schedule, collective_matmuls=saved > tuning.BUDGETS.gain * timeline.seconds)
    if guards.forward:
        schedule = finish_forward_first(schedule)
    if combining := target.optimizations.get(optimization.COLLECTIVE_COMBINING):
        most_bytes = min(
            combining.threshold_bytes, int(tuning.BUCKET_SHARE * timeline.memory.peak_bytes)
        )
        schedule = fill_buckets(schedule, target.costs, most_bytes)
    schedule = choose_methods(schedule, explicit_scatter=explicit)
    return guard_reshards(schedule, timeline.fetched_at, explicit_scatter=explicit)
