"""Spares a sweep the trace or the search of a mesh whose plan it has no use for."""

import math
from collections.abc import Sequence

from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from planner import text, tuning
from planner.backend.optimization import PIPELINING
from planner.errors import DoesNotFit, PlannerError
from planner.frontend.options import Options
from planner.frontend.request import Given, PlanRequest
from planner.frontend.shardings import spec_of
from planner.frontend.signature import Abstract
from planner.graph.ir import Phase, spec_axes
from planner.searching.fit import MemoryFit


class Beaten(PlannerError):
    """No plan can be as quick as the cutoff."""


def check_arguments(
    arrays: Sequence[Abstract], given: Sequence[Given], mesh: Mesh | AbstractMesh, options: Options
) -> None:
    """Raises if the arguments are too large in their given layouts. That needs no trace."""
    held = 0.0
    for array, entry in zip(arrays, given, strict=True):
        if entry is not None and not array.host and P.UNCONSTRAINED not in (spec := spec_of(entry)):
            blocks = math.prod(mesh.shape[axis] for each in spec for axis in spec_axes(each))
            held += math.prod(array.shape) * array.dtype.itemsize / blocks
    if held > (limit := max(options.memory_limit, options.usable_bytes)):
        raise DoesNotFit(f"Its arguments alone take {text.size(held)} of {text.size(limit)}.")


def check_bounds(fit: MemoryFit, cutoff: float) -> None:
    """Raises if every plan takes well over `cutoff`.

    That is proven for this variant, less all that it recomputes. Another might gain without bound
    by a pipeline or by other microbatches, so where those are in play nothing is ruled out.
    """
    prepared, request, graph = fit.prepared, fit.request, fit.prepared.workload.graph
    if cutoff == math.inf or prepared.variant.cuts or _might_pipeline(request):
        return
    pairs = zip(graph.ops, prepared.workload.least_seconds, strict=True)
    again = sum(x * graph.runs[op.scope] for op, x in pairs if op.phase is Phase.RECOMPUTE)
    if fit.within(fit.limit, tuning.ILP_EXCESS * cutoff + again) is None and fit.rounds.beaten:
        raise Beaten(f"No plan takes less than {text.seconds(fit.rounds.beaten - again)}.")


def _might_pipeline(request: PlanRequest) -> bool:
    """Whether it has a scan, a slow link, and a say in where its arguments lie."""
    target = request.target
    links = {span.link for span in target.topology.spans(list(target.sizes))}
    scans = any(scope.kind == "scan" for scope in request.graph(request.options.annotations).scopes)
    is_free = any(each is None for each in request.in_shardings)
    return PIPELINING in target.optimizations and scans and len(links) > 1 and is_free
