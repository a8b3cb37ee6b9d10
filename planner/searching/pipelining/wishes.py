"""What the user's constraints say about a pipeline, and which pipelines a program allows."""

from collections.abc import Iterable, Iterator

from planner import text
from planner.backend.optimization import PIPELINING
from planner.errors import PlannerError
from planner.frontend.constraints import BatchOn, DataParallel, Microbatches, Pipeline
from planner.frontend.request import PlanRequest
from planner.graph.ir import Graph, OpKind, spec_axes
from planner.hardware import fields
from planner.transforms.pipelines.layers import Obstacle, find_layers
from planner.transforms.pipelines.ticks import Staging

_TRIES = 8
"""Counts of microbatches that may fail, before the program is taken to allow none."""


def wish_of(request: PlanRequest) -> Pipeline | None:
    """The user's last `Pipeline`, with the count of any `Microbatches`. Raises on a conflict."""
    if (wish := request.options.pipeline) is None:
        return None
    mesh, count = request.target.mesh.shape, request.options.microbatches
    if PIPELINING not in request.target.optimizations:
        raise PlannerError(
            f"{wish!r} needs the optimization 'pipelining', which is disabled or which the backend "
            f"{request.target.backend.name!r} does not list. Drop one or the other."
        )
    if wish.axis not in mesh:
        raise PlannerError(
            f"{wish!r} names an axis that the mesh does not have. {fields.choices(wish.axis, mesh)}"
        )
    if mesh[wish.axis] == 1:
        raise PlannerError(f"{wish!r} would have one stage. Name an axis of several devices.")
    if other := batch_on(request, wish.axis):
        raise PlannerError(
            f"{wish!r} and {other!r} conflict: the one splits the layers over {wish.axis!r}, and "
            "the other the batch. Drop one of them, or use BatchOn with the other axes."
        )
    if count and wish.microbatches not in (None, count):
        raise PlannerError(f"{wish!r} and {Microbatches(count)!r} conflict. Give one count.")
    return Pipeline(wish.axis, wish.microbatches or count)


def batch_on(request: PlanRequest, axis: str) -> BatchOn | DataParallel | None:
    """A constraint that splits the batch over this axis."""
    for each in request.options.constraints:
        if isinstance(each, DataParallel) or (isinstance(each, BatchOn) and axis in each.axes):
            return each
    return None


def allowed(graph: Graph, axis: str, stages: int, counts: Iterable[int]) -> Iterator[Staging]:
    """The pipelines with those counts that the program allows. Raises an `Obstacle` if none."""
    failed: dict[int, Obstacle] = {}
    counts, is_possible = list(counts) or [2], False
    for count in dict.fromkeys([*counts[:_TRIES], min(counts)]):
        try:
            find_layers(graph, stages, count)
        except Obstacle as obstacle:
            failed[count] = obstacle
        else:
            is_possible = True
            yield Staging(axis, stages, count)
    if not is_possible:
        raise failed[min(failed)]


def check_constraints(graph: Graph, staging: Staging) -> None:
    """A search that was not asked for a pipeline takes no axis out of the user's constraints."""
    layers = find_layers(graph, staging.stages, staging.count)
    for op in (layers.graph.ops[n] for forms in layers.scans.values() for n in forms.wants):
        entries = op.detail.spec if op.kind is OpKind.PIN else ()
        if any(staging.axis in spec_axes(x) for x in entries if isinstance(x, str | tuple)):
            fix = f"Give {Pipeline(staging.axis)!r} to overrule it"
            raise Obstacle(op, "the sharding constraint", f"uses that axis in the layers. {fix}")


def refusal(wish: Pipeline, request: PlanRequest, obstacle: Obstacle) -> PlannerError:
    name = text.printable(request.options.name)
    return PlannerError(f"{wish!r} cannot be met for {name}: {obstacle}. Or drop that constraint.")
