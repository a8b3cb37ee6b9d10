"""Says why there is no plan, and which of the user's demands are to blame."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from planner import text
from planner.backend.optimization import MICROBATCHING, OFFLOAD, RECOMPUTATION
from planner.errors import DoesNotFit, PlannerError
from planner.frontend.constraints import IgnoreAnnotations, Trips
from planner.frontend.request import EARLIER
from planner.graph.ir import OpKind
from planner.graph.names import Names
from planner.searching.draft import DraftPlan
from planner.searching.economy.guesses import Economy
from planner.searching.fit import MemoryFit
from planner.searching.preparation import prepare
from planner.searching.repeats import repeated_work
from planner.searching.scores import score_advice
from planner.transforms.variant import Variant

_ANNOTATIONS = "the sharding constraints in the function"
_ECONOMIES = (RECOMPUTATION, MICROBATCHING, OFFLOAD)
_LISTED = 5
_NO_LIMIT = 2**61
_NEARLY_ALL = 0.99
_NOTICEABLE = 0.05
"""Demands are to blame if the smallest limit would be lower by this share without them."""


def impossible(fit: MemoryFit) -> PlannerError:
    """For demands that no plan meets. It names a set of which each member is needed for that."""
    request = fit.request
    if fit.rounds.timed_out:
        return PlannerError(
            f"No plan for {request.options.name} was found in {request.options.time_limit:g} s. "
            "Raise time_limit."
        )
    needed = _demands(fit)
    for name in list(needed) if len(needed) > 1 else ():
        rest = [other for other in needed if other != name]
        if rest and fit.has_time_for_more() and not _is_possible(_relaxed(fit, rest)):
            needed = rest
    if len(needed) == 1:
        return PlannerError(
            f"No plan for {request.options.name} meets {needed[0]}. Drop or loosen it."
        )
    return PlannerError(
        f"No plan for {request.options.name} meets all of: "
        f"{', '.join(needed) or 'its shard_maps'}. Drop one of them."
    )


def does_not_fit(fit: MemoryFit, smallest: DraftPlan, peak: int) -> DoesNotFit:
    """The error that says what fills the memory. `peak` is the limit that `smallest` needs."""
    request, timed_out = fit.request, fit.rounds.timed_out
    step = 10 ** max(0, len(str(peak)) - 3)
    works = math.ceil(peak / step) * step
    remedies = ["raise time_limit"] * timed_out
    remedies += ["donate the state"] * any(
        not request.places[n].donated for n in fit.prepared.demands.state
    )
    remedies += [
        f"do not disable {name!r}" for name in _ECONOMIES if name in request.target.disabled
    ]
    remedies += ["add jax.checkpoint"] * (RECOMPUTATION not in request.target.optimizations)
    remedies += ["take a smaller batch"]
    room, capacity = (
        request.options.usable_bytes or request.options.memory_limit,
        request.target.profile.memory_bytes,
    )
    partly = 0 < request.options.usable_bytes < _NEARLY_ALL * capacity
    share = f", which is what the runtime hands out of {text.size(capacity)}" * partly
    lines = [
        *repeated_work(smallest.schedule, smallest.timeline),
        f"{request.options.name} does not fit in {text.size(room)} a device{share}. The "
        f"smallest limit found to work{' before time_limit' * timed_out} is memory_limit={works} "
        f"({text.size(works)}). The largest tensors at its peak, on one device, are:",
        *text.table(_largest(fit, smallest)),
        *score_advice(smallest.schedule, smallest.timeline.memory),
        *_blame(fit, smallest),
        f"To need less, {', '.join(remedies)}, or use more devices.",
    ]
    return DoesNotFit("\n".join(lines))


def _largest(fit: MemoryFit, found: DraftPlan) -> list[tuple[str, str, str]]:
    """Tensors with one name, such as each layer's activations from one line, count together."""
    schedule, names = found.schedule, Names(found.schedule.graph, fit.request.paths)
    copies = {each.target for each in schedule.reshards}
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    for held in found.timeline.memory.at_peak():
        (value, sharding), kind = schedule.buffers[held.buffer], schedule.type(held.buffer)
        name = "a copy of " * (held.buffer in copies) + names.of(value)
        key = name, f"{kind.dtype}{list(kind.shape)} as {text.spec(sharding.spec())}"
        key = (names.inside(held.start), "") if held.inside else key
        sizes[key] += held.nbytes
        counts[key] += 1
    if constants := found.schedule.workload.constant_bytes:
        sizes["closed-over arrays", "whole: pass them as arguments"] = constants
    return [
        (text.size(size), name, f"{counts[name, kind]} x " * (counts[name, kind] > 1) + kind)
        for (name, kind), size in sizes.most_common(_LISTED)
    ]


def _blame(fit: MemoryFit, smallest: DraftPlan) -> list[str]:
    """Searches once more, with no demands, to see how much they cost."""
    demands, peak = _demands(fit), smallest.peak_bytes
    if not demands:
        return []
    free = _relaxed(fit, ()).smallest() if fit.has_time_for_more() else None
    if free is None:
        return [f"These may be to blame: {', '.join(demands)}."]
    saved = peak - free.peak_bytes
    if saved < _NOTICEABLE * peak:
        return []
    wasted = _wasted(fit, smallest)
    blamed = [name for name, size in wasted.most_common() if size >= 0.1 * saved]
    if sum(wasted[name] for name in blamed) < 0.5 * saved:
        blamed += [name for name in demands if name not in blamed]
    return [
        f"To blame: {', '.join(blamed)}. With nothing pinned or forbidden, the predicted peak "
        f"could be {text.size(free.peak_bytes)}."
    ]


def _wasted(fit: MemoryFit, found: DraftPlan) -> Counter[str]:
    """By demand: the bytes of the arrays that it fixes, beyond an even share."""
    schedule, wasted = found.schedule, Counter[str]()
    for edge, (_, who) in fit.prepared.demands.wanted.items():
        even = schedule.graph.edges[edge].type.nbytes // fit.request.target.mesh.size
        wasted[who] += schedule.nbytes(schedule.at_edge(edge)) - even
    return wasted


def _demands(fit: MemoryFit) -> list[str]:
    request = fit.request
    names: list[str] = []
    for name, given in (
        ("in_shardings", request.in_shardings),
        ("out_shardings", request.out_shardings),
    ):
        names += [name] * any(entry is not None for entry in given)
    names += [
        repr(c) for c in request.options.constraints if not isinstance(c, IgnoreAnnotations | Trips)
    ]
    names += [EARLIER] * bool(request.earlier)
    names += [_ANNOTATIONS] * any(op.kind is OpKind.PIN for op in fit.prepared.workload.graph.ops)
    return list(dict.fromkeys(names))


def _relaxed(fit: MemoryFit, kept: Collection[str]) -> MemoryFit:
    """The same search with only some of its demands."""
    request = fit.request
    constraints = [each for each in request.options.constraints if repr(each) in kept]
    relaxed = replace(
        request.constrained(constraints + [IgnoreAnnotations()] * (_ANNOTATIONS not in kept)),
        in_shardings=[each if "in_shardings" in kept else None for each in request.in_shardings],
        out_shardings=[each if "out_shardings" in kept else None for each in request.out_shardings],
        earlier=request.earlier if EARLIER in kept else {},
    )
    variant = Variant.quickest(relaxed)._replace(hoisted=False)
    own = fit.prepared.variant
    if own.cuts or own.keeping or own.parked:
        is_same = own.annotations == variant.annotations  # its numbers are those of one graph
        variant = own if is_same else Economy(prepare(relaxed)).leanest.variant
    return MemoryFit(prepare(relaxed, variant), fit.rounds.deadline)


def _is_possible(fit: MemoryFit) -> bool:
    """False only if it is proven that no plan meets the demands, whatever its memory."""
    return fit.within(_NO_LIMIT) is not None or fit.rounds.timed_out
