"""Where a plan comes from: a saved file, the cache, a search, or another process."""

import contextlib
import functools
import gc
from collections.abc import Iterator

from planner import text
from planner.distributed.together import plan_together
from planner.estimating.estimate import estimated
from planner.frontend.request import PlanRequest
from planner.searching import plan_data
from planner.searching.nearby import nearby
from planner.searching.plan_data import Measure, PlanData
from planner.searching.recent import forget_others
from planner.searching.search import searched
from planner.storage.cache import cached
from planner.storage.documents import Document
from planner.storage.restoring import Outdated, TooLarge, restore, with_saved_layouts
from planner.target.processes import ProcessGroup


def plan_for(request: PlanRequest, looser: PlanData | None = None) -> PlanData:
    """If the request's mesh spans several processes, all of them must call this.

    `looser` is the plan for the same request with fewer demands on its shardings, if there is one.
    """
    group, found = ProcessGroup.of(request.target.mesh), functools.partial(_found, looser)
    forget_others(request)
    with no_collection():
        if request.options.as_jit:  # every process works the same out
            return estimated(request)
        if group.alone:
            return found(request, plan_data.compiled_peak)
        return plan_together(group, request, found)


def _found(looser: PlanData | None, request: PlanRequest, measure: Measure) -> PlanData:
    def restored(saved: Document, name: str, foreign: bool = False) -> PlanData:
        plan, limit = restore(request, saved, name, foreign=foreign), request.options.memory_limit
        if not plan.variant.as_jit and (peak := measure(plan) or 0) > limit:
            raise TooLarge(
                f"{name} compiles to {text.size(peak)} a device, and the limit here is "
                f"{text.size(limit)}."
            )
        return plan

    if request.options.saved:
        try:
            return restored(*request.options.saved, foreign=True)
        except Outdated as why:
            request = with_saved_layouts(request, request.options.saved[0], why)

    def search() -> PlanData:
        return (looser and nearby(request, looser, measure)) or searched(request, measure)

    folder = request.options.cache_dir
    return search() if folder is None else cached(request, folder, restored, search)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """A search makes millions of small objects and next to no cycles. Python would scan them all,
    and the traced program too, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
