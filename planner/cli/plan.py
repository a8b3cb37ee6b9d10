"""`planner search`: plans a step from the shell."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax

from planner import files
from planner.api import setups
from planner.api.estimating import estimate
from planner.api.plan import Plan
from planner.api.planned import Planned
from planner.cli import outputs, user_code
from planner.cli.options import SURPRISED
from planner.errors import PlannerError
from planner.frontend.tracing import auto_view
from planner.report import words
from planner.runtime.verification import Verification
from planner.target.cluster import Cluster

_CLUSTER_KEYWORDS = ("num_hosts", "num_devices", "topology", "num_slices")
_SEARCH_KEYWORDS = ("profile", "memory_limit", "host_memory_limit", "time_limit", "donate_argnums")
_MOST_CPU_DEVICES = 4096  # A CPU cluster's devices are really made, and each costs threads.


def run(arguments: argparse.Namespace) -> int:
    """Plan the user's step, then print, save and verify the plan as the options ask."""
    given = {"--output": arguments.output, "--report": arguments.report}
    # Absolute, since the user's code may change the folder.
    paths = {flag: files.as_path(x, flag).absolute() for flag, x in given.items() if x is not None}
    with (
        outputs.guarded(paths, user_code.files_named(arguments.target)) as check_outputs,
        contextlib.redirect_stdout(sys.stderr),  # What that code prints must not get into the JSON.
        warnings.catch_warnings(),
    ):
        warnings.showwarning = _show_warning
        step, args = _step(arguments, check_outputs)
        with user_code.reported("Planning the step"):
            plan, today = _plans(step, args, estimating=arguments.estimate)
    try:
        if not arguments.json:
            parts = [plan, plan.explain()] if arguments.explain else [plan]
            print(*[today, *parts, today.diff(plan)] if today else parts, sep="\n", flush=True)
    finally:  # also when the output goes to `head`, which stops reading
        if arguments.output:
            plan.save(paths["--output"])
        if arguments.report:
            plan.report(paths["--report"])
    found = None
    if arguments.verify:
        with user_code.reported("Compiling the plan"):
            found = plan.verify()
    if arguments.json:
        document = _document(plan, found, explain=arguments.explain)
        if today:
            document["estimate"] = _document(today, None, explain=arguments.explain)
            document["gain"] = today.seconds / plan.seconds if plan.seconds else 1.0
        print(json.dumps(document, indent=1))
    elif found:
        print("Predicted against compiled", found, sep="\n")
    return SURPRISED if found and not found.ok else 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"planner search: warning: {message}", file=sys.stderr)


def _plans(step: Planned, args: Any, *, estimating: bool) -> tuple[Plan, Plan | None]:
    """The search's plan, and if asked for, the estimate on the same mesh."""
    plan = step.plan(*args)
    return plan, estimate(step).plan(*args) if estimating else None


def _step(arguments: argparse.Namespace, check_outputs: Callable[[], None]) -> tuple[Planned, Any]:
    cluster = _cluster(arguments)
    held: list[Any] = []  # the mesh that the user's function was given, if it takes one

    def hold() -> Any:
        held.append(cluster.jax_mesh() if cluster else auto_view(_attached(arguments.mesh)))
        return held[0]

    try:
        step, args, options = user_code.load(arguments.target, hold)
    except PlannerError as error:
        if arguments.mesh or not held:
            raise
        raise PlannerError(
            f"{error}\nIts mesh was {dict(held[0].shape)}. If it needs axes of its own names, give "
            "them with --mesh, or let `planner sweep --axes` find their sizes."
        ) from None
    check_outputs()
    options.update(_given(arguments, _SEARCH_KEYWORDS))
    held = [setups.own_mesh(each, options) for each in held]
    if held and cluster:
        cluster = cluster.with_mesh(**held[0].shape)
    mesh = cluster or (held[0] if held else _attached(arguments.mesh))
    with user_code.reported("Planning the step"):
        return setups.search_for(args)(step, mesh, **options), args


def _given(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _cluster(arguments: argparse.Namespace) -> Cluster | None:
    sizes = _given(arguments, _CLUSTER_KEYWORDS)
    if arguments.cluster is None:
        if sizes:
            flag = next(iter(sizes)).removeprefix("num_")
            raise PlannerError(f"--{flag} sizes a cluster. Say which, as in --cluster tpu-v5e.")
        return None
    if arguments.profile is not None:
        raise PlannerError("--cluster names a profile already. Leave --profile out.")
    if arguments.mesh and not sizes:
        sizes["num_devices"] = math.prod(arguments.mesh.values())
    cluster = Cluster(arguments.cluster, **sizes)
    if cluster._profile.platform == "cpu" and cluster.num_devices <= _MOST_CPU_DEVICES:
        with contextlib.suppress(RuntimeError):  # JAX has made its devices already
            jax.config.update("jax_num_cpu_devices", cluster.num_devices)
    return cluster.with_mesh(**arguments.mesh) if arguments.mesh else cluster


def _attached(axes: dict[str, int] | None) -> Any:
    count = jax.device_count()
    if axes is None and count == 1:
        raise PlannerError(
            "JAX has one device here, so there is nothing to split. Name the hardware to plan for, "
            "as in --cluster tpu-v5e --topology 4x4. `planner backends` lists the profiles."
        )
    axes = axes or {"x": count}
    if math.prod(axes.values()) != count:
        raise PlannerError(
            f"--mesh has {math.prod(axes.values())} devices, and JAX has {count} here. Change it, "
            "or add --cluster to plan for hardware that is not attached."
        )
    return jax.make_mesh(tuple(axes.values()), tuple(axes))


def _document(plan: Plan, found: Verification | None, *, explain: bool) -> dict[str, Any]:
    summary, count = plan._reader.summary, len(plan._reader.summary.arguments)
    arrays = [
        {"path": x.name, "dtype": x.dtype, "shape": x.shape, "spec": x.dims, "bytes": x.nbytes}
        for x in plan._reader.arrays
    ]
    figures: tuple[str, ...] = (
        "seconds",
        "compute_seconds",
        "communication_seconds",
        "peak_bytes",
        "memory_limit",
    )
    figures += ("share_of_peak", "step_error", "host_bytes", "microbatches")
    document = {
        "function": summary.name,
        "profile": plan._data.profile,
        "mesh": dict(plan.mesh.shape),
        "parallelism": {axis.name: words.sentence(axis) for axis in summary.axes},
        **{name: getattr(summary, name) for name in (*figures, "gap", "mesh_choice", "notes")},
        "pipeline": summary.stages._asdict() if summary.stages else None,
        "choices": [each._asdict() for each in summary.choices],
        "collectives": [dataclasses.asdict(each) for each in plan.collectives],
        "arguments": arrays[:count],
        "results": arrays[count:],
    }
    if explain:
        document["explanation"] = plan.explain()
    if found:
        document["verification"] = {"ok": found.ok, **dataclasses.asdict(found)}
    return document
