"""What is saved of a plan."""

from typing import Any

import jax

from planner.analysis.program import Program
from planner.frontend.request import PlanRequest
from planner.frontend.signature import Abstract
from planner.graph.digest import digest, graph_digest, jaxpr_digest
from planner.graph.ir import Phase
from planner.searching.economy.choices import choices_of
from planner.searching.plan_data import PlanData
from planner.storage import documents
from planner.storage.script import write_script
from planner.transforms.variant import Variant

FLAGS = ("annotations", "hoisted", "deferred", "interleaved", "narrow", "sunk")
"""Those of a `Variant` that a document states. One that it lacks is false, but for `narrow`."""
CHOICES = ("cuts", "halving", "keeping", "pipeline", "parked")
"""A variant's fields that a document states as lists, unless they are empty."""


def document_of(plan: PlanData) -> documents.Document:
    """The content of a plan's file. docs/plans.md describes it."""
    request, schedule, boundary = plan.request, plan.schedule, plan.boundary
    totals, choices = plan.timeline.totals, [each.row for each in choices_of(plan)]
    exposed = " ".join(f"{event.seconds:.12g}" for event in plan.timeline.events)
    durations = " ".join(f"{event.duration:.12g}" for event in plan.timeline.events)
    arrays = zip(boundary.paths, (*boundary.arguments, *boundary.results), strict=True)
    rows: list[dict[str, Any]] = [
        {"path": path, "type": array_name(array), "spec": list(spec)}
        for path, (array, spec) in arrays
    ]
    arguments, results = rows[: len(boundary.arguments)], rows[len(boundary.arguments) :]
    for number, row in enumerate(rows):
        row |= {} if plan.executable.is_stated(number) else {"propagated": True}
    for argument, result in boundary.state.items():
        arguments[argument]["replaced_by"] = results[result]["path"]
    return documents.sealed(
        {
            "function": request.options.name,
            "mesh": [list(axis) for axis in boundary.mesh.shape.items()],
            **({"mesh_choice": list(plan.mesh_notes)} if plan.mesh_notes else {}),
            "hardware": {"profile": plan.profile, "compiler": request.target.compiler.name},
            "predicted": {
                "compute_seconds": _rounded(totals.compute_seconds),
                "communication_seconds": _rounded(totals.communication_seconds),
                "peak_bytes": plan.peak_bytes,
                **({"host_bytes": plan.host_bytes} if plan.host_bytes else {}),
                "memory_limit": plan.memory_limit,
                "gap": None if plan.gap is None else round(plan.gap, 9),
            },
            **({"choices": [list(row) for row in choices]} if choices else {}),
            "timed_out": plan.timed_out,
            "options": _options(request),
            "program": {
                "jax": jax.__version__,
                "traced": jaxpr_digest(request.traced.jaxpr),
                "planned": planned_digest(schedule.workload.program),
                "products": products(schedule.workload.program, plan.variant),
                **{field: getattr(plan.variant, field) for field in FLAGS},
                **({"trips": [list(x) for x in plan.variant.trips]} if plan.variant.trips else {}),
                **({"as_jit": True} if plan.variant.as_jit else {}),
                **{name: _listed(own) for name in CHOICES if (own := getattr(plan.variant, name))},
                "barriers": schedule.guards._asdict(),
            },
            "arguments": arguments,
            "results": results,
            "operations": write_script(schedule),
            "timeline": exposed,
            **({"durations": durations} if durations != exposed else {}),
        }
    )


def array_name(array: Abstract) -> str:
    return f"{array.dtype}{list(array.shape)}" + " on the host" * array.host


def planned_digest(program: Program, *, bounds: bool = False) -> str:
    """Of all that gives a script its meaning. Some files' digests cover loops' `bounds` too."""
    rules = {rule: (rule.operands, rule.results, rule.sizes) for rule in set(program.rules)}
    parts = [graph_digest(program.graph, bounds=bounds), sorted(program.unreduced)]
    return digest([*parts, [rules[rule] for rule in program.rules]])


def products(program: Program, variant: Variant) -> int:
    """The FLOPs of its matrix products and convolutions, which no version of JAX changes much.

    Recomputation counts only if it is the user's own.
    """
    graph = program.graph
    names = ("conv_general_dilated", "dot_general", "ragged_dot_general")
    return sum(
        int(rule.flops) * graph.runs[op.scope]
        for op, rule in zip(graph.ops, program.rules, strict=True)
        if op.primitive in names and not (variant.keeping and op.phase is Phase.RECOMPUTE)
    )


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, tuple) else value


def _rounded(seconds: float) -> float:
    """The last digits depend on the machine's arithmetic."""
    return float(f"{seconds:.12g}")


def _options(request: PlanRequest) -> dict[str, Any]:
    """Those that `load` needs to make the same call. The rest have had their effect."""
    statics, options = request.signature.statics, request.options
    keywords = {place.keys[0] for place in request.places} & options.donated.names
    donated = list(request.donated_positions)
    return {
        "adapter": options.adapter,
        "static_argnums": [position for position, _, _ in statics.positional],
        "static_argnames": [name for name, _, _ in statics.named],
        "donate_argnums": donated,
        "donate_argnames": sorted(keywords - {options.parameter(n) for n in donated}),
        "disable": sorted(request.target.disabled),
        "compiler_options": {
            name: value if isinstance(value, bool | int) else str(value)
            for name, value in sorted(request.target.compiler_options.items())
        },
    }
