"""Ends a search early if a sweep has no use for its plan."""

import math

from planner import text
from planner.backend.optimization import PIPELINING
from planner.errors import DoesNotFit, PlannerError
from planner.frontend.request import PlanRequest
from planner.graph.ir import Phase
from planner.searching.fit import MemoryFit
from planner.sharding.specs import ways


class Beaten(PlannerError):
    """No plan can be as quick as the cutoff."""


def check_bounds(fit: MemoryFit, cutoff: float) -> None:
    """Raises if the given layouts alone are too large, or if every plan takes over `cutoff`.

    The second is proven for this variant, less all that it recomputes. Another might gain without
    bound by a pipeline or by other microbatches, so where those are in play nothing is ruled out.
    """
    prepared, request = fit.prepared, fit.request
    graph, options = prepared.workload.graph, request.options
    held = 0.0
    for edge in graph.arguments:
        kind, (wanted, _) = graph.edges[edge].type, prepared.demands.wanted.get(edge, ((None,), ""))
        if None not in wanted and not kind.host:
            held += kind.nbytes / math.prod(
                ways(axes or (), request.target.sizes) for axes in wanted
            )
    if held > (limit := max(options.memory_limit, options.usable_bytes)):
        raise DoesNotFit(f"Its arguments alone take {text.size(held)} of {text.size(limit)}.")
    if cutoff == math.inf or prepared.variant.cuts or _might_pipeline(request):
        return
    pairs = zip(graph.ops, prepared.workload.least_seconds, strict=True)
    again = sum(x * graph.runs[op.scope] for op, x in pairs if op.phase is Phase.RECOMPUTE)
    if fit.within(fit.limit, cutoff + again) is None and fit.rounds.beaten:
        raise Beaten(f"No plan takes less than {text.seconds(fit.rounds.beaten - again)}.")


def _might_pipeline(request: PlanRequest) -> bool:
    """Whether it has a scan, a slow link, and a say in where its arguments lie."""
    target = request.target
    links = {span.link for span in target.topology.spans(list(target.sizes))}
    scans = any(scope.kind == "scan" for scope in request.graph(request.options.annotations).scopes)
    is_free = any(each is None for each in request.in_shardings)
    return PIPELINING in target.optimizations and scans and len(links) > 1 and is_free
