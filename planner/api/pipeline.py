"""From a traced function to a `Plan`, one stage after another."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from planner.api import shardings
from planner.api.executable import Executable
from planner.api.options import Options
from planner.api.plan import Plan
from planner.api.signature import (
    HOST,
    Abstract,
    Place,
    Signature,
    dynamic_positions,
)
from planner.api.state import state_pairs
from planner.api.target import Target
from planner.api.tracing import Traced
from planner.backend import optimization
from planner.backend.compiled import read_peak
from planner.errors import DoesNotFit, PlannerError, PlannerWarning
from planner.formulation.constraints import Forbid, IgnoreAnnotations
from planner.formulation.lifetimes import lifetimes
from planner.formulation.nodes import group_nodes
from planner.formulation.pins import Leaf, Pins
from planner.formulation.program import Program, build_program
from planner.formulation.rounds import Outcome, Search
from planner.formulation.structure import build_structure
from planner.formulation.tables import Tables
from planner.graph.build import build_graph
from planner.graph.ir import Graph, Op, Role
from planner.hardware.collectives import REDUCE_SCATTER
from planner.layouts.prices import Prices
from planner.layouts.routes import Router
from planner.lowering.annotate import Annotated
from planner.report import text
from planner.report.progress import Progress
from planner.rules.registry import has_rule

_CHECKED_ABOVE = 0.65
"""A plan that is predicted to use this share of the limit is compiled, to read its real peak."""
_ROOMY = ("ragged_dot_general", "random_bits", "select_and_scatter_add")
_ROOMY_ABOVE = 0.05
"""The same for programs with primitives that a compiler may give many times their size to."""
_CHECKS = 4

Given = NamedSharding | PartitionSpec | None


@dataclass(frozen=True, eq=False)
class Job:
    """Everything that one search starts from."""

    options: Options
    target: Target
    signature: Signature
    traced: Traced
    places: Sequence[Place]
    in_shardings: Sequence[Given]
    out_shardings: Sequence[Given]
    earlier: Mapping[int, PartitionSpec]
    """By argument: the layouts that an earlier signature's plan left the arrays in."""


class Pipeline:
    """Builds the stages that do not depend on a choice. `plan` then runs the search."""

    def __init__(self, job: Job, progress: Progress | None = None) -> None:
        self.job = job
        options, target = job.options, job.target
        deadline = time.monotonic() + options.time_limit
        used = target.optimizations
        annotations = not any(isinstance(each, IgnoreAnnotations) for each in options.constraints)
        graph = build_graph(job.traced.jaxpr, annotations=annotations)
        self.notes = _inspect(graph, target)
        self.results = job.traced.places
        self.state = dict(state_pairs(graph, job.places, self.results))
        program = build_program(graph, through_loops=optimization.DEFERRED_REDUCTION in used)
        self.graph = program.graph

        self.pins = self._pins(program)
        fixed, pairs = self.pins.resolve()
        linked = {argument for argument, _ in pairs}
        self.state = {a: b for a, b in self.state.items() if graph.arguments[a] in linked}
        donated = [p for p, place in zip(graph.arguments, job.places, strict=True) if place.donated]
        structure = build_structure(
            program,
            group_nodes(program, fixed, pairs),
            lifetimes(program, frozenset(donated)),
            target.costs,
            devices=target.mesh.size,
            limit=options.memory_limit,
            overlap=optimization.OVERLAP in used,
        )
        self.sizes = {name: size for name, size in target.mesh.shape.items() if size > 1}
        tables = Tables(Router(self.sizes, _prices(options, target)))
        self.search = Search(
            structure, tables, deadline=deadline, solver=options.solver, progress=progress
        )

    def _pins(self, program: Program) -> Pins:
        job, graph = self.job, self.graph
        arguments, results = (
            [Leaf(p.path, graph.ports[n].type, n) for p, n in zip(places, ports, strict=True)]
            for places, ports in ((job.places, graph.arguments), (self.results, graph.results))
        )
        pairs = [(graph.arguments[a], graph.results[b]) for a, b in self.state.items()]
        pins = Pins(program, job.target.mesh.shape, arguments, results, pairs)
        sides = (
            ("in_shardings", arguments, job.in_shardings),
            ("out_shardings", results, job.out_shardings),
        )
        for who, leaves, given in sides:
            for leaf, entry in zip(leaves, given, strict=True):
                if entry is not None:
                    pins.pin(leaf, shardings.spec_of(entry), who)
        pins.apply(job.options.constraints)
        for number, spec in job.earlier.items():
            pins.pin(
                arguments[number], spec, "the layouts of this function's first plan", yields=True
            )
        return pins

    def plan(self) -> Plan:
        """The quickest plan that fits. Near the limit, the compiler has the last word on that."""
        limit = allowed = self.job.options.memory_limit
        for _ in range(_CHECKS):
            outcome = self.search.within(allowed)
            if outcome is None:
                break
            plan = self._plan(outcome)
            peak = self._peak(plan, limit, suspect=allowed < limit)
            if peak <= limit:
                return plan
            allowed = int(plan.peak_bytes * min(limit / peak, 0.97))

        outcome = self.search.smallest()
        if outcome is None:
            raise self._impossible()
        plan = self._plan(outcome)
        peak = max(plan.peak_bytes, self._peak(plan, plan.peak_bytes, suspect=allowed < limit))
        if peak <= limit:
            return plan
        raise self._does_not_fit(peak)

    def _peak(self, plan: Plan, limit: int, *, suspect: bool) -> int:
        roomy = any(op.eqn.primitive.name in _ROOMY for op in self.graph.ops if op.eqn)
        near = suspect or plan.peak_bytes > (_ROOMY_ABOVE if roomy else _CHECKED_ABOVE) * limit
        if near and isinstance(plan.mesh, Mesh):
            return read_peak(plan.compile())
        return plan.peak_bytes

    def _demands(self) -> str:
        demands = [who for _, who in self.pins.wanted.values()]
        demands += [repr(each) for each in self.job.options.constraints if isinstance(each, Forbid)]
        return ", ".join(dict.fromkeys(demands))

    def _impossible(self) -> PlannerError:
        options = self.job.options
        if self.search.timed_out:
            return PlannerError(
                f"No plan for {options.name} was found in {options.time_limit:g} s. "
                "Raise time_limit."
            )
        return PlannerError(
            f"No plan for {options.name} meets all of: {self._demands() or 'its own annotations'}. "
            "Drop one of them."
        )

    def _does_not_fit(self, peak: int) -> DoesNotFit:
        options, demands = self.job.options, self._demands()
        step = 10 ** max(0, len(str(peak)) - 3)
        works = math.ceil(peak / step) * step
        hurried = " before time_limit" if self.search.timed_out else ""
        remedies = ["raise time_limit"] * self.search.timed_out
        remedies += ["drop what fixes a large array"] * bool(demands)
        remedies += ["donate the state"] * any(not self.job.places[n].donated for n in self.state)
        return DoesNotFit(
            f"{options.name} does not fit in {text.size(options.memory_limit)} a device"
            f"{f' with {demands}' if demands else ''}. The smallest limit that works{hurried} is "
            f"memory_limit={works} ({text.size(works)}). To need less, "
            f"{', '.join([*remedies, 'add jax.checkpoint'])}, or use more devices."
        )

    def _plan(self, outcome: Outcome) -> Plan:
        job, schedule, prediction = self.job, outcome.schedule, outcome.prediction
        graph, limit = self.graph, job.options.memory_limit

        def spec(port: int, given: Given) -> PartitionSpec:
            if given is not None and PartitionSpec.UNCONSTRAINED not in shardings.spec_of(given):
                return shardings.spec_of(given)
            action = schedule.actions[graph.port_ops[port][0]]
            return schedule.slots[(action.results + action.operands)[0]].layout.spec()

        ins = [spec(*pair) for pair in zip(graph.arguments, job.in_shardings, strict=True)]
        outs = [spec(*pair) for pair in zip(graph.results, job.out_shardings, strict=True)]
        for argument, result in self.state.items():
            if job.out_shardings[result] is None:
                outs[result] = ins[argument]
        results = []
        for port, given in zip(graph.results, job.out_shardings, strict=True):
            kind = graph.ports[port].type
            host = kind.host or getattr(given, "memory_kind", None) == HOST
            results.append(Abstract(kind.shape, kind.dtype, False, host))

        scatter = job.target.optimizations.get(optimization.REDUCE_SCATTER)
        crowded = schedule.repeats or prediction.peak_bytes + prediction.hoisted_bytes > limit
        positions = dynamic_positions(job.signature.tree, job.signature.statics)
        count = len(positions) + len(job.signature.statics.positional)
        donated = job.options.donated
        executable = Executable(
            job.options.name,
            job.target,
            job.signature,
            job.traced,
            Annotated(
                schedule,
                self.sizes,
                scatter is not None and scatter.explicit,
                crowded,
                job.target.costs,
            ),
            list(zip(job.signature.arrays, ins, strict=True)),
            list(zip(results, outs, strict=True)),
            tuple(n for n, position in enumerate(positions) if donated.has(position, count)),
            tuple(sorted(donated.names)),
            tuple(n for n, place in enumerate(job.places) if place.donated),
        )
        notes = list(self.notes)
        if outcome.timed_out:
            notes.append("The search stopped at time_limit, so another run may find another plan.")
        paths = tuple(place.path for place in (*job.places, *self.results))
        return Plan(executable, outcome, paths, self.state, limit, tuple(notes))


def _prices(options: Options, target: Target) -> Prices:
    used = target.optimizations
    forbidden = {k for c in options.constraints if isinstance(c, Forbid) for k in c.collectives}
    if optimization.REDUCE_SCATTER not in used:
        forbidden.add(REDUCE_SCATTER)
    combining, overlap = used.get(optimization.COLLECTIVE_COMBINING), used.get(optimization.OVERLAP)
    combined = dict.fromkeys(combining.kinds, combining.threshold_bytes) if combining else {}
    return Prices(target.costs, forbidden, combined, overlap.kinds if overlap else ())


def _has_arrays(graph: Graph, op: Op) -> bool:
    return any(graph.types[value].size > 1 for value in op.operands + op.results)


def _inspect(graph: Graph, target: Target) -> list[str]:
    """Checks the user's annotations, warns of primitives without a rule, and returns notes."""
    if any(isinstance(constant, jax.Ref) for constant in graph.constants.values()):
        raise PlannerError(
            "The function closes over a mutable jax.Ref, whose layout a plan cannot set. Pass its "
            "value as an argument and return the new one, or make the Ref inside the function."
        )
    notes: dict[Any, str] = {}
    for op in graph.ops:
        if op.role is Role.PIN:
            if op.detail.mesh.shape != target.mesh.shape:
                shardings.check_mesh(f"The sharding at {op.source()}", op.detail.mesh, target.mesh)
        elif op.role is Role.REGION and op.eqn.primitive.name == "while":
            where = op.source()
            notes[where] = (
                f"The while loop at {where} is counted as one trip: its count is unknown."
            )
        elif op.role is Role.PRIMITIVE:
            primitive = op.eqn.primitive
            if primitive.name == "shard_map":
                shardings.check_mesh(
                    f"The shard_map at {op.source()}", op.eqn.params["mesh"], target.mesh
                )
            elif primitive not in notes and not has_rule(primitive) and _has_arrays(graph, op):
                notes[primitive] = (
                    f"{primitive.name} at {op.source()} has no rule, so it runs replicated."
                )
                warnings.warn(
                    f"{notes[primitive]} To have it split, use planner.register_rule, or wrap the "
                    "function that calls it in planner.shardable.",
                    PlannerWarning,
                    stacklevel=2,
                )
    return list(notes.values())
