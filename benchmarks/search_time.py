"""How long `plan()` takes on large models, and how good its plans are by its own cost model.

    python -m benchmarks.search_time [WORK ...]

Every search runs in a new process, from abstract shapes, for a whole AdamW step on H100s. Seconds
are wall-clock and leave out JAX's tracing of the model. Memory is the peak resident size of that
process, tracing included, plus that of its largest child. Step times are predicted.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax

import planner
from benchmarks.alpa_formulation import solve_with_alpa
from benchmarks.models import llama, mlp, moe
from planner import solver
from planner.api import planning
from planner.hardware.figures import changed
from planner.searching import rounds

GIB = 2**30
PRESETS = {
    "8b": (llama, llama.LLAMA_8B),
    "70b": (llama, llama.LLAMA_70B),
    "405b": (llama, llama.LLAMA_405B),
    "deepseek": (moe, moe.DEEPSEEK_V3),
    "mlp": (mlp, mlp.Config(layers=6, width=4096, batch=8192, optimizer="adamw")),
}
_WHAT_IFS = {
    "a pin on the embeddings": planner.Pin("*/embed", jax.P(None, "y")),
    "no all-to-all": planner.Forbid("all_to_all"),
    "ZeRO-3": planner.DataParallel("batch", zero=3),
    "the batch on one axis": planner.BatchOn("batch", "x"),
    "pins for tensor parallelism": planner.Pin("*/mlp/up", jax.P(None, None, "y")),
}


def measure(
    preset: str,
    mesh: list[int],
    *,
    limit: float | None = None,
    time_limit: float = 600,
    network: float | None = None,
    tie: bool = True,
    alpa: bool = False,
    write: str | None = None,
    what_if: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """One search, in this process. A `mesh` of one negative number leaves so many GPUs open."""
    module, config = PRESETS[preset]
    case = module.build(dataclasses.replace(config, **changes), abstract=True)
    profile = planner.Profile.load("h100-sxm")
    profile = changed(profile, {"links.network.bandwidth": network}) if network else profile
    cluster = planner.Cluster(profile, num_hosts=abs(math.prod(mesh)) // 8)
    axes = cluster.with_mesh(**dict(zip("xyzw", mesh, strict=False))) if mesh[0] > 0 else cluster
    step = planner.search(
        case.step, axes, donate_argnums=0, memory_limit=limit, time_limit=time_limit
    )
    spent = {"tracing": 0.0, "solving": 0.0}
    calls = []

    def timed(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            found = fn(*args, **kwargs)
            spent[name] += time.perf_counter() - start
            if name == "solving" and kwargs["rival"] == math.inf:  # no other is run to its end
                calls.append((args[0], found))
            return found

        return run

    solve = (
        solver.solve if tie else lambda p, **k: solver.solve(p, **k | {"tolerance": 0}, tie=False)
    )
    with (
        mock.patch.object(planning, "trace", timed("tracing", planning.trace)),
        mock.patch.object(rounds, "solve", timed("solving", solve)),
    ):
        start = time.perf_counter()
        plan = step.plan(*case.args)
        seconds = time.perf_counter() - start - spent["tracing"]
    usage = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    figures = {
        "seconds": seconds,
        "solving": spent["solving"],
        "resident": 1024 * sum(each.ru_maxrss for each in usage),
        "step": plan.seconds,
        "peak": plan.peak_bytes,
        "gap": plan.gap,
        "mesh": plan.mesh.axis_sizes,
        "microbatches": plan.microbatches,
        "pipeline": plan.pipeline_axis,
    }
    for name, constraint in _WHAT_IFS.items() if what_if else ():
        start = time.perf_counter()
        other = plan.what_if(constraint)
        figures[name] = time.perf_counter() - start, other.seconds / plan.seconds - 1
    if write:
        solver.write_iopddl(calls[-1][0], write)
    if alpa:
        problem, solution = calls[-1]
        rival = solve_with_alpa(problem)
        figures |= {"cost": solution.cost, "alpa": [rival.seconds, rival.cost, rival.solver]}
        if solution.cost > rival.cost * (1 + 1e-6):  # the search stopped at its tolerance
            start = time.perf_counter()
            cost = solver.solve(problem, time_limit=time_limit).cost
            figures["exact"] = [time.perf_counter() - start, cost]
    return figures


def run(title: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """One search, in a new process."""
    command = [sys.executable, "-m", __spec__.name, "--one", json.dumps([args, kwargs])]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    found = json.loads(output.splitlines()[-1])
    print(
        f"{title:44} {found['seconds']:6.1f} s {found['resident'] / 1e9:5.2f} GB   "
        f"step {found['step']:.5g} s, peak {found['peak'] / GIB:.1f} GiB, gap {found['gap']:.2%}",
        flush=True,
    )
    return found


def llama_8b() -> None:
    free = run("Llama-8B, 8x8, no limit", "8b", [8, 8], limit=1e15)
    for share in 0.95, 0.85, 0.8, 0.5, 0.25:
        bound = run(
            f"Llama-8B, 8x8, {share:.0%} of that peak", "8b", [8, 8], limit=share * free["peak"]
        )
        print(f"  the limit costs {bound['step'] / free['step'] - 1:.1%} of step time")


def llama_70b() -> None:
    found = run("Llama-70B, 32x8", "70b", [32, 8], batch=256, what_if=True)
    for name in _WHAT_IFS:
        seconds, loss = found[name]
        share = seconds / found["seconds"]
        print(f"  what_if {name}: {seconds:.2f} s, {share:.0%} of that; the step {loss:+.1%}")


def llama_405b() -> None:
    run("Llama-405B, 8x16x8", "405b", [8, 16, 8])


def open_mesh() -> None:
    for network, name in (None, "its own network"), (6e9, "6 GB/s"):
        found = run(f"Llama-405B, 1,024 GPUs, {name}", "405b", [-1024], network=network)
        print("  mesh {mesh}, {microbatches} microbatches, pipeline {pipeline}".format(**found))


def deepseek() -> None:
    four = run("DeepSeek-V3, 4x4x8x8", "deepseek", [4, 4, 8, 8])
    meshes = [16, 8, 8], [4, 32, 8], [4, 4, 64]
    threes = [run(f"DeepSeek-V3, {'x'.join(map(str, m))}", "deepseek", m) for m in meshes]
    print(f"  four axes / best of three: {four['step'] / min(each['step'] for each in threes):.4f}")


def layers() -> None:
    def bound(count: int) -> dict[str, Any]:
        search = functools.partial(run, preset="8b", mesh=[8, 8], layers=count)
        peak = search(f"Llama-8B's layer {count} times, 8x8", limit=1e15)["peak"]
        return search("  in 90% of that peak", limit=0.9 * peak)

    few, many = bound(16), bound(160)
    ratios = (many[key] / few[key] for key in ("seconds", "resident"))
    print("  ten times the layers: {:.1f}x the time, {:.1f}x the memory".format(*ratios))


def devices() -> None:
    for hosts in (8, 128, 2048):
        run(f"Llama-8B, {hosts}x8", "8b", [hosts, 8], batch=8 * hosts)


def tying() -> None:
    for count in 4, 8:
        search = functools.partial(run, preset="8b", mesh=[64], layers=count)
        search = functools.partial(search, limit=0.9 * search(f"{count} layers, no limit")["peak"])
        tied, untied = search(f"{count} layers, tied"), search(f"{count} layers, untied", tie=False)
        print(f"  tying costs {tied['step'] / untied['step'] - 1:.3%}")


def deadline() -> None:
    for preset, mesh, limits in (
        ("8b", [8, 8], [1]),
        ("405b", [8, 16, 8], [0.1, 2]),
        ("deepseek", [4, 4, 8, 8], [0.1, 5]),
    ):
        memory = 46 * GIB if preset == "8b" else None
        for limit in limits:
            run(f"{preset}, time_limit={limit}", preset, mesh, limit=memory, time_limit=limit)


def interrupt() -> None:
    """Sends SIGINT at several moments of a long search, in this process."""
    case = moe.build(moe.DEEPSEEK_V3, abstract=True)
    cluster = planner.Cluster("h100-sxm", num_hosts=128).with_mesh(x=4, y=4, z=8, w=8)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for after in 3.0, 4.5, 6.0:
        step, sent = planner.search(case.step, cluster, donate_argnums=0), time.monotonic() + after
        threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()
        with contextlib.suppress(KeyboardInterrupt):
            step.plan(*case.args)
        print(f"Ctrl-C after {after} s: stopped {time.monotonic() - sent:.2f} s later", flush=True)


def alpa() -> None:
    for title, preset, mesh, options in (
        ("MLP, 6 layers, 2x8", "mlp", [2, 8], {}),
        ("Llama-8B's layer twice, 64", "8b", [64], {"layers": 2}),
        ("Llama-8B's layer 8 times, 64, 14 GiB", "8b", [64], {"layers": 8, "limit": 14 * GIB}),
        ("Llama-405B, scanned, 1024", "405b", [1024], {}),
        ("Llama-8B's layer twice, 8x8", "8b", [8, 8], {"layers": 2}),
    ):
        found = run(title, preset, mesh, alpa=True, **options)
        seconds, cost, name = found["alpa"]
        print(
            f"  our solver {found['solving']:.2f} s; Alpa's form through {name} {seconds:.1f} s, "
            f"{seconds / found['solving']:.0f}x; our cost / its cost {found['cost'] / cost:.5f}"
        )
        if "exact" in found:
            ours, least = found["exact"]
            print(f"  with no tolerance {ours:.2f} s, {seconds / ours:.0f}x; {least / cost:.5f}")


WORK = {
    fn.__name__: fn
    for fn in (
        llama_8b,
        llama_70b,
        llama_405b,
        open_mesh,
        deepseek,
        layers,
        devices,
        tying,
        deadline,
        interrupt,
        alpa,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; by default all")
    parser.add_argument("--write", metavar="FILE", help="only write a 4-layer Llama's problem")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.work) - WORK.keys():
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(WORK)}")
    if arguments.one:
        args, kwargs = json.loads(arguments.one)
        print(json.dumps(measure(*args, **kwargs)))
        return
    if arguments.write:
        measure("8b", [8, 8], limit=8 * GIB, layers=4, write=arguments.write)
        return
    for name in arguments.work or WORK:
        WORK[name]()


if __name__ == "__main__":
    main()
