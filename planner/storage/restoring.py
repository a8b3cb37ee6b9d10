"""Makes a plan of a saved one, with no search, after checking that it is for this very call."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from planner import text
from planner.errors import DoesNotFit, PlannerError, PlannerWarning
from planner.estimating.estimate import estimated
from planner.frontend.boundary import Boundary
from planner.frontend.constraints import Forbid, IgnoreAnnotations, Microbatches
from planner.frontend.request import PlanRequest
from planner.frontend.signature import HOST
from planner.graph.digest import jaxpr_digest, op_name
from planner.graph.ir import spec_axes
from planner.schedule.finishing import finish
from planner.schedule.instructions import Guards, Reshard, Schedule
from planner.schedule.simulator import Simulator, Timeline, Totals
from planner.searching.plan_data import PlanData
from planner.searching.preparation import Prepared, prepare
from planner.storage import saving
from planner.storage.documents import Document
from planner.storage.script import ScriptReader, factor_counts, write_script
from planner.transforms.microbatches.cuts import TimeCut
from planner.transforms.pipelines.layers import Obstacle
from planner.transforms.pipelines.ticks import Staging
from planner.transforms.residuals.halving import Halving
from planner.transforms.residuals.keeping import Keeping
from planner.transforms.variant import Variant

_LISTED = 5
_SAME_WORK = 0.05


class Outdated(PlannerError):
    """The program is the saved one, but the saved steps will not do for it."""


class TooLarge(Outdated):
    """They compile to more memory than there is."""


def restore(request: PlanRequest, saved: Document, name: str, *, foreign: bool = False) -> PlanData:
    """The plan in a document, which errors call `name`. It keeps the figures that were saved.

    A `foreign` one was not searched for under this request's constraints and memory limit, so it is
    checked against them.
    """
    if saved["program"].get("as_jit"):
        return _estimate(request, saved, name)
    prepared, predicted = _prepared(request, saved, name), saved["predicted"]
    schedule, target = ScriptReader(prepared, saved["operations"]).build(), prepared.request.target
    guards = Guards(**saved["program"]["barriers"])
    schedule = finish(schedule, target, guards, _timeline(prepared, schedule, saved))
    timeline, boundary = _timeline(prepared, schedule, saved), _boundary(prepared, saved)
    plan = PlanData.of(prepared, schedule, timeline, boundary, predicted["gap"], saved["timed_out"])
    plan = replace(
        plan,
        memory_limit=min(predicted["memory_limit"], plan.memory_limit),
        profile=saved["hardware"]["profile"],
        mesh_notes=tuple(saved.get("mesh_choice", ())),
    )
    if foreign:
        _check_demands(prepared, plan, name)
    return plan


def _estimate(request: PlanRequest, saved: Document, name: str) -> PlanData:
    """An estimate is made again from the shardings that it was given. It need not fit, and it keeps
    its saved figures unless its steps have changed."""
    with contextlib.suppress(Outdated):  # another version traces or rules the function otherwise
        _prepared(request, saved, name)
    own = _as_saved(request.on(dict(saved["mesh"])), saved)
    ins, outs = (
        [None if row.get("propagated") else _sharding(own, row) for row in saved[side]]
        for side in ("arguments", "results")
    )
    options = replace(own.options, as_jit=True, constraints=())
    if options.usable_bytes:  # no limit was given
        options = replace(options, memory_limit=saved["predicted"]["memory_limit"], usable_bytes=0)
    given = replace(own, options=options, in_shardings=ins, out_shardings=outs, earlier={})
    plan = estimated(given, _variant(saved)._replace(factors=()))
    _check_layouts(prepare(replace(own, earlier={}), plan.variant), plan, name)
    if write_script(plan.schedule) != saved["operations"]:
        return plan
    timeline = _timeline(prepare(given, plan.variant), plan.schedule, saved)
    timeline = replace(timeline, memory=plan.timeline.memory)
    return replace(plan, timeline=timeline, profile=saved["hardware"]["profile"])


def _sharding(request: PlanRequest, row: Document) -> NamedSharding:
    kind = HOST if row["type"].endswith(" on the host") else None
    return NamedSharding(request.target.mesh, _spec(row), memory_kind=kind)


def _timeline(prepared: Prepared, schedule: Schedule, saved: Document) -> Timeline:
    exposed = saved.get("timeline", "")
    columns = (map(float, each.split()) for each in (exposed, saved.get("durations") or exposed))
    seconds = list(zip(next(columns), next(columns), strict=False))
    timeline = Simulator(prepared.prices).run(schedule, saved["predicted"]["peak_bytes"], seconds)
    return replace(timeline, totals=Totals(*(saved["predicted"][name] for name in Totals._fields)))


def _variant(saved: Document) -> Variant:
    flags = {field: saved["program"].get(field, False) for field in (*saving.FLAGS, "as_jit")}
    flags["narrow"] = saved["program"].get("narrow", True)
    trips = tuple(map(tuple, saved["program"].get("trips", ())))
    choices = (saved["program"].get(name, ()) for name in saving.CHOICES)
    cuts, halving, keeping, pipeline, parked = choices
    return Variant(
        **flags,
        trips=trips,
        factors=factor_counts(saved["operations"]),
        cuts=tuple(TimeCut(*each) for each in cuts),
        halving=Halving(*halving) if halving else None,
        keeping=Keeping(*map(tuple, keeping)) if keeping else None,
        pipeline=Staging(*pipeline) if pipeline else None,
        parked=tuple(map(tuple, parked)),
    )


def _prepared(request: PlanRequest, saved: Document, name: str) -> Prepared:
    """The program that the saved steps were written for. Raises if this call gives another."""
    request = request.on(dict(saved["mesh"]))
    check_mesh(request.target.mesh, saved, name)
    request = _as_saved(request, saved)
    variant, count = _variant(saved), len(request.places)
    parked, arrays = dict(variant.parked), enumerate(request.signature.arrays)
    given = [saving.array_name(x._replace(host=x.host or n in parked)) for n, x in arrays]
    _check_arrays(name, "arguments", request.paths[:count], given, saved["arguments"])
    try:
        prepared = prepare(request, variant)
    except Obstacle:  # it is another program, as the checks below will say
        prepared = prepare(request, variant._replace(pipeline=None))
    made = [saving.array_name(array._replace(host=False)) for array in prepared.results]
    rows = [row | {"type": row["type"].removesuffix(" on the host")} for row in saved["results"]]
    _check_arrays(name, "results", request.paths[count:], made, rows)
    _check_program(prepared, saved, name)
    return prepared


def _boundary(prepared: Prepared, saved: Document) -> Boundary:
    request, ins, outs = prepared.request, saved["arguments"], saved["results"]
    numbers = {row["path"]: number for number, row in enumerate(outs)}
    state = {n: numbers[row["replaced_by"]] for n, row in enumerate(ins) if "replaced_by" in row}
    arguments = list(zip(prepared.arguments, map(_spec, ins), strict=True))
    results = [
        (array._replace(host=row["type"].endswith(" on the host")), _spec(row))
        for array, row in zip(prepared.results, outs, strict=True)
    ]
    return Boundary(request.target.own_mesh, request.paths, arguments, results, state)


def _as_saved(request: PlanRequest, saved: Document) -> PlanRequest:
    """With the trace that was planned, if the function has several that compute the same. Which one
    comes first depends on the mesh's axis types and on the layouts that the arguments arrive in."""
    own, wanted = request.traced, saved["program"]["traced"]
    if not (own.twins or own.with_specs) or jaxpr_digest(own.jaxpr) == wanted:
        return request
    for other in own.equivalents([_spec(row) for row in saved["arguments"]]):
        if jaxpr_digest(other.jaxpr) == wanted:
            planned = replace(own, jaxpr=other.jaxpr, mesh=other.mesh, specs=other.specs)
            return replace(request, traced=planned)
    return request


def with_saved_layouts(request: PlanRequest, saved: Document, why: Outdated) -> PlanRequest:
    """The search that keeps a saved plan's arguments and results where they are."""
    warnings.warn(
        f"{why} Its arguments and results keep their layouts, and the rest is planned again. Save "
        "the new plan to skip that search.",
        PlannerWarning,
        stacklevel=2,
    )
    ins, outs = (
        [_spec(row) if own is None else own for own, row in zip(given, saved[side], strict=True)]
        for given, side in ((request.in_shardings, "arguments"), (request.out_shardings, "results"))
    )
    limit = saved["predicted"]["memory_limit"]
    options = replace(
        request.options if isinstance(why, TooLarge) else request.options.within(limit),
        constraints=request.options.constraints
        + (IgnoreAnnotations(),) * (not saved["program"]["annotations"]),
    )
    return replace(request, options=options, in_shardings=ins, out_shardings=outs)


def check_mesh(mesh: Any, saved: Document, name: str) -> None:
    if [list(axis) for axis in mesh.shape.items()] != saved["mesh"]:
        raise PlannerError(
            f"{name} is for the mesh {dict(saved['mesh'])}, and this one is {dict(mesh.shape)}. "
            "Give a mesh with those axes in that order, or search again."
        )


def _spec(row: Document) -> PartitionSpec:
    return PartitionSpec(*(tuple(e) if isinstance(e, list) else e for e in row["spec"]))


def _check_arrays(
    name: str, side: str, paths: Sequence[str], types: Sequence[str], rows: Sequence[Document]
) -> None:
    here = list(zip(paths, types, strict=True))
    there = [(row["path"], row["type"]) for row in rows]
    if here == there:
        return
    now, then = dict(here), dict(there)
    differences = [
        f"{path} is {now.get(path, 'missing')}, and was {then.get(path, 'missing')}"
        for path in {**then, **now}
        if now.get(path) != then.get(path)
    ] or ["they come in another order"]
    more = f"; and {len(differences) - _LISTED} more" * (len(differences) > _LISTED)
    raise PlannerError(
        f"{name} is for other {side}: {'; '.join(differences[:_LISTED])}{more}. Use the shapes "
        "that it was saved for, or search again."
    )


def _is_planned(prepared: Prepared, saved: Document) -> bool:
    """Whether the saved steps were written for these very operations and rules."""
    program = prepared.workload.program
    digests = (saving.planned_digest(program, bounds=bounds) for bounds in (False, True))
    return saved["program"]["planned"] in digests


def _check_program(prepared: Prepared, saved: Document, name: str) -> None:
    theirs, program = saved["program"], prepared.workload.program
    if _is_planned(prepared, saved):
        return
    if jaxpr_digest(prepared.request.traced.jaxpr) == theirs["traced"]:
        raise Outdated(f"{name} was saved with other rules, or by another version of the planner.")
    flops = saving.products(program, prepared.variant)
    if jax.__version__ != theirs["jax"] and math.isclose(
        flops, theirs["products"], rel_tol=_SAME_WORK
    ):
        raise Outdated(
            f"{name} was saved with jax {theirs['jax']}, and jax {jax.__version__} traces "
            f"{prepared.request.options.name} differently."
        )
    ops = program.graph.ops
    pairs = zip(ops, saved["operations"], strict=False)
    first = next(((op, entry[0]) for op, entry in pairs if op_name(op) != entry[0]), None)
    if first is not None:
        op, other = first
        what = f"it has {other} where this one has {op_name(op)}"
        what += f", at {op.source()}" * bool(op.source())
    else:
        what = "its operations are the same, but not all their operands, shapes or parameters"
    raise PlannerError(
        f"{name} is for another program, {saved['function']}: {what}. Load it with the function "
        "that it was saved for, or search again."
    )


def _check_layouts(prepared: Prepared, plan: PlanData, name: str) -> None:
    request, graph, boundary = prepared.request, plan.schedule.graph, plan.boundary
    arrays = (*boundary.arguments, *boundary.results)
    edges = graph.arguments + graph.results
    for path, edge, (_, spec) in zip(boundary.paths, edges, arrays, strict=True):
        wanted, who = prepared.demands.wanted.get(edge, ((), ""))
        for axes, entry in zip(wanted, (*spec, *[None] * len(wanted)), strict=False):
            has = tuple(axis for axis in spec_axes(entry) if axis in request.target.sizes)
            if axes is not None and axes != has:
                raise PlannerError(
                    f"{name} lays {path} out as {text.spec(spec)}, which goes against {who}. Drop "
                    "that, or search again."
                )


def _check_demands(prepared: Prepared, plan: PlanData, name: str) -> None:
    """With no search, constraints can only be checked."""
    _check_layouts(prepared, plan, name)
    request, rules = prepared.request, prepared.workload.program.rules
    options = request.options
    # Nothing forbids the collectives in the user's own shard_map.
    used = {
        each.kind
        for event, each in plan.timeline.sent()
        if isinstance(event.instruction, Reshard) or rules[event.instruction.op].fixed is None
    }
    for each in options.constraints:
        if isinstance(each, Forbid) and (both := sorted(used.intersection(each.collectives))):
            raise PlannerError(
                f"{name} uses {both[0]}, against {each!r}. Drop that, or search again."
            )
    if (count := options.microbatches) and count != plan.variant.microbatches:
        raise PlannerError(
            f"{name} runs its batch in {plan.variant.microbatches} parts, against "
            f"{Microbatches(count)!r}. Drop that, or search again."
        )
    axis, count = plan.variant.pipeline and plan.variant.pipeline.axis, plan.variant.microbatches
    wish = options.pipeline
    if wish and (wish.axis != axis or wish.microbatches not in (None, count)):
        has = f"a pipeline of {count} microbatches on {axis!r}" if axis else "no pipeline"
        raise PlannerError(f"{name} has {has}, against {wish!r}. Drop that, or search again.")
    # Under a default limit it opens, and the compiler has its say if there are devices.
    limit = request.target.profile.memory_bytes if options.usable_bytes else options.memory_limit
    if plan.peak_bytes > limit:
        raise DoesNotFit(
            f"{name} needs {text.size(plan.peak_bytes)} a device, and the limit here is "
            f"{text.size(limit)}. Raise memory_limit, or search again."
        )
