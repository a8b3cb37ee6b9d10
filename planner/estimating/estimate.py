"""From a request to the plan that `jax.jit` would run: propagate, partition and simulate."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from jax.sharding import PartitionSpec

from planner import text
from planner.backend.fusion import LATENCY_HIDING
from planner.constraints.demands import Wanted
from planner.errors import PlannerError
from planner.estimating.footprint import footprint
from planner.estimating.kernels import Launches
from planner.estimating.network import wanted_by
from planner.estimating.partitioner import Partitioner
from planner.estimating.propagation import propagated
from planner.estimating.schedulers import SCHEDULERS
from planner.estimating.subaxes import CutMesh
from planner.frontend import shardings
from planner.frontend.boundary import Boundary
from planner.frontend.constraints import (
    Constraint,
    DataParallel,
    Forbid,
    IgnoreAnnotations,
    Microbatches,
    Pipeline,
)
from planner.frontend.request import Given, PlanRequest
from planner.graph import sources
from planner.lowering.as_jit import JitExecutable
from planner.schedule.instructions import Schedule
from planner.schedule.simulator import Simulator, Timeline
from planner.searching.plan_data import PlanData
from planner.searching.preparation import Prepared, prepare
from planner.sharding.specs import TensorSharding
from planner.transforms.variant import Variant

_LISTED, _WORTH_A_NOTE = 3, 2**20
NEEDS_A_SEARCH = (DataParallel, Forbid, IgnoreAnnotations, Microbatches, Pipeline)
"""The constraints that are no shardings of arguments or results."""


def check_constraints(constraints: Iterable[Constraint]) -> None:
    for each in constraints:
        if isinstance(each, NEEDS_A_SEARCH):
            raise PlannerError(
                f"An estimate was given {each!r}, which only a search can meet: jax.jit has "
                "nothing like it. Give shardings, Pin or BatchOn instead, or use planner.search."
            )


def estimated(request: PlanRequest, variant: Variant | None = None) -> PlanData:
    """The plan has none of the planner's rewrites, barriers or buckets, and need not fit."""
    check_constraints(request.options.constraints)
    prepared = prepare(request, variant or Variant.of_jit(request))
    target, graph = request.target, prepared.workload.graph
    given = _given(prepared)
    network = propagated(prepared.workload.program, given, target.sizes)
    partitioner = Partitioner(prepared.workload, network, prepared.prices, target.backend.fusion)
    schedule = partitioner.build()
    limit = request.options.usable_bytes or request.options.memory_limit
    timeline = _timeline(prepared, schedule, limit)
    boundary = _boundary(prepared, schedule, network.mesh)
    stated = [edge in given for edge in graph.arguments + graph.results]
    return PlanData(
        request,
        prepared.variant,
        schedule,
        timeline,
        boundary,
        JitExecutable(request, schedule, boundary, stated),
        memory_limit=limit,
        profile=target.profile.name,
        gap=None,
        timed_out=False,
        notes=(*_unsplit(schedule), *_rematerialized(partitioner), *prepared.notes),
    )


def _timeline(prepared: Prepared, schedule: Schedule, limit: int) -> Timeline:
    """Its memory is counted in the compiler's own order of kernels, where that is known."""
    timeline, request = Simulator(prepared.prices).run(schedule, limit), prepared.request
    compiler = request.target.backend.fusion
    is_streamed = any(array.host for array in request.signature.arrays)  # as `Liveness` has it
    if not compiler.scheduler or is_streamed:
        return timeline
    launches = Launches(schedule, timeline, prepared.prices, compiler)
    memory = footprint(launches, SCHEDULERS[compiler.scheduler])
    if memory.peak_bytes > limit and compiler.scheduler == LATENCY_HIDING:
        # That scheduler gives up overlap before it runs out of memory.
        memory = min(memory, footprint(launches, list), key=lambda each: each.peak_bytes)
    totals = timeline.totals._replace(peak_bytes=memory.peak_bytes)
    return replace(timeline, memory=memory, totals=totals)


def _unsplit(schedule: Schedule) -> list[str]:
    """A note for a step that was given nothing to propagate."""
    if not schedule.sizes or any(any(each.sharding.dims) for each in schedule.buffers):
        return []
    return ["No sharding splits anything, so each device runs the whole step. Give in_shardings."]


def _rematerialized(partitioner: Partitioner) -> list[str]:
    """A note on the largest arrays that XLA would warn of."""
    graph, sizes = partitioner.graph, dict[str, int]()
    for index, value in partitioner.rematerialized:
        line = sources.lines(graph.ops[index])[0]
        sizes[line] = max(sizes.get(line, 0), graph.types[value].nbytes)
    return [
        f"XLA gathers all {text.size(nbytes)} of an array to reshard it, at {line}: an involuntary "
        "full rematerialization."
        for line, nbytes in Counter(sizes).most_common(_LISTED)
        if nbytes >= _WORTH_A_NOTE
    ]


def _given(prepared: Prepared) -> dict[int, Wanted]:
    """By edge. As in a search, a constraint on an array of the state holds on its way out too."""
    graph, request, wanted = prepared.workload.graph, prepared.request, prepared.demands.wanted
    given = {edge: layout for edge, (layout, _) in wanted.items()}
    for argument, result in prepared.demands.state.items():
        ours, theirs = graph.arguments[argument], graph.results[result]
        if ours in given and request.in_shardings[argument] is None:
            given.setdefault(theirs, given[ours])
    if request.traced.mesh.explicit_axes:  # an argument then lies as its type says
        mesh = CutMesh.whole(request.target.sizes)
        for edge, spec in zip(graph.arguments, request.traced.specs, strict=True):
            given.setdefault(edge, wanted_by(spec, len(graph.edges[edge].type.shape), mesh))
    return given


def _boundary(prepared: Prepared, schedule: Schedule, mesh: CutMesh) -> Boundary:
    request, graph = prepared.request, schedule.graph

    def spec(edge: int, given: Given) -> PartitionSpec:
        if given is not None and PartitionSpec.UNCONSTRAINED not in shardings.spec_of(given):
            return shardings.spec_of(given)
        return TensorSharding(tuple(map(mesh.leading, layout(edge).dims))).spec()

    def layout(edge: int) -> TensorSharding:
        return schedule.buffers[schedule.at_edge(edge)].sharding

    ins = map(spec, graph.arguments, request.in_shardings)
    outs = map(spec, graph.results, request.out_shardings)
    state = {
        argument: result
        for argument, result in prepared.pairs.items()
        if layout(graph.arguments[argument]) == layout(graph.results[result])
    }
    arguments = list(zip(request.signature.arrays, ins, strict=True))
    results = list(zip(prepared.results, outs, strict=True))
    return Boundary(request.target.own_mesh, request.paths, arguments, results, state)
