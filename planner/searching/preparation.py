"""Runs the stages that come before any choice: transforms, analyses and constraints."""

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax

from planner import tuning
from planner.analysis.liveness import Liveness, find_liveness, stored_peak
from planner.analysis.program import Program
from planner.analysis.workload import Workload
from planner.backend import optimization
from planner.constraints.demands import Demands
from planner.constraints.pins import find_demands
from planner.errors import PlannerError
from planner.frontend import shardings
from planner.frontend.constraints import Forbid
from planner.frontend.request import PlanRequest
from planner.frontend.signature import Abstract
from planner.frontend.state import state_pairs
from planner.graph.ir import Graph, OpKind
from planner.hardware.collectives import REDUCE_SCATTER
from planner.hardware.costs import CostModel
from planner.searching.notes import program_notes
from planner.searching.recent import remembered
from planner.sharding.prices import Combining, Overlap, Prices
from planner.transforms.variant import Variant


@dataclass(frozen=True, eq=False)
class Prepared:
    """One variant of a request, ready to be searched, or to be given a saved plan's steps."""

    request: PlanRequest
    variant: Variant
    workload: Workload
    pairs: Mapping[int, int]
    """The number of the result that replaces each argument that is state, whatever is demanded."""
    demands: Demands
    could_hoist: bool
    """Whether casts stay in their loops although there might be room for them outside."""
    seconds: float
    """How long it took to make."""

    def on(self, request: PlanRequest) -> "Prepared":
        """For the same trace and options, on another mesh of as many devices."""
        demands = find_demands(request, self.workload.program, self.pairs)
        return replace(self, request=request, demands=demands)

    @cached_property
    def prices(self) -> Prices:
        return prices_of(self.request, self.workload, self.request.target.costs)

    @cached_property
    def notes(self) -> list[str]:
        return program_notes(self.workload.program)

    @property
    def arguments(self) -> list[Abstract]:
        parked, arrays = dict(self.variant.parked), enumerate(self.request.signature.arrays)
        return [array._replace(host=True) if n in parked else array for n, array in arrays]

    @property
    def results(self) -> list[Abstract]:
        graph = self.workload.graph
        kinds = (graph.edges[edge].type for edge in graph.results)
        return [
            Abstract(kind.shape, kind.dtype, False, kind.host or is_hosted)
            for kind, is_hosted in zip(kinds, self.request.results_to_host, strict=True)
        ]


def prices_of(request: PlanRequest, workload: Workload, costs: CostModel) -> Prices:
    """What collectives cost under `costs`, with the optimizations that the request may use."""
    constraints, target = request.options.constraints, request.target
    used = target.optimizations
    forbidden = {k for c in constraints if isinstance(c, Forbid) for k in c.collectives}
    if optimization.REDUCE_SCATTER not in used:
        forbidden.add(REDUCE_SCATTER)
    combining, overlap = Combining(), used.get(optimization.OVERLAP)
    if how := used.get(optimization.COLLECTIVE_COMBINING):
        sums = workload.slack.sums
        combining = Combining(how.kinds, how.threshold_bytes, how.packed, sums)
    overlaps = Overlap(overlap.kinds, overlap.across_trips) if overlap else Overlap()
    if joined := used.get(optimization.COLLECTIVE_MATMUL):
        overlaps = overlaps._replace(in_matmuls=joined.kinds)
    return Prices(costs, forbidden, combining, overlaps)


class Analysed(NamedTuple):
    """The fields of a `Prepared` that no demand on shardings changes."""

    variant: Variant
    workload: Workload
    pairs: Mapping[int, int]
    could_hoist: bool
    seconds: float


def prepare(
    request: PlanRequest, variant: Variant | None = None, *, may_hoist: bool = False
) -> Prepared:
    """By default the quickest variant as the user wrote it.

    With `may_hoist`, as by default, casts leave their loops unless memory is short.
    """
    asked, hoists = variant or Variant.quickest(request), may_hoist or variant is None
    chosen, workload, pairs, could_hoist, seconds = remembered(
        request, (Analysed, asked, hoists), lambda: analyse(request, asked, may_hoist=hoists)
    )
    demands = find_demands(request, workload.program, pairs)
    return Prepared(request, chosen, workload, pairs, demands, could_hoist, seconds)


def analyse(
    request: PlanRequest, variant: Variant, graph: Graph | None = None, *, may_hoist: bool = False
) -> Analysed:
    """As for `prepare`, but nothing is kept. `graph` is the variant's own, if that is at hand."""
    start, could_hoist = time.monotonic(), False
    target, limit = request.target, request.options.memory_limit
    chosen = variant._replace(hoisted=target.mesh.size > 1) if may_hoist else variant
    graph = graph or chosen.rewritten(request)
    _check(graph, request)
    pairs = dict(state_pairs(graph, request.places, request.traced.places))
    program, chosen = chosen.program(graph)
    liveness = _liveness(request, program)
    if may_hoist and chosen.hoisted:
        least = stored_peak(program.graph, liveness) / target.mesh.size
        if least > tuning.ROOM_TO_HOIST * limit:
            program, chosen = chosen._replace(hoisted=False).program(graph)
            liveness, could_hoist = _liveness(request, program), least < limit
    workload = Workload.of(program, liveness, target, _hosted(request, program.graph))
    return Analysed(chosen, workload, pairs, could_hoist, time.monotonic() - start)


def _hosted(request: PlanRequest, graph: Graph) -> frozenset[int]:
    """The edges of the results that go to the host's memory."""
    return frozenset(itertools.compress(graph.results, request.results_to_host))


def _liveness(request: PlanRequest, program: Program) -> Liveness:
    graph, target = program.graph, request.target
    arguments = zip(graph.arguments, request.places, strict=True)
    donated = frozenset(edge for edge, place in arguments if place.donated)
    return find_liveness(program, donated, target.fusion, target.mesh.size, _hosted(request, graph))


def _check(graph: Graph, request: PlanRequest) -> None:
    """Refuses what no plan could run."""
    if any(isinstance(constant, jax.Ref) for constant in graph.constants.values()):
        raise PlannerError(
            "The function closes over a mutable jax.Ref, whose layout a plan cannot set. Pass its "
            "value as an argument and return the new one, or make the Ref inside the function."
        )
    mesh = request.target.mesh
    for op in graph.ops:
        if op.kind is OpKind.PIN and op.detail.mesh.shape != mesh.shape:
            shardings.check_mesh(f"The sharding at {op.source()}", op.detail.mesh, mesh)
        elif op.primitive == "shard_map":
            shardings.check_mesh(f"The shard_map at {op.source()}", op.eqn.params["mesh"], mesh)
