"""Times a small Llama on two processes of one core each, with and without a pipeline.

They run in a network namespace of their own, whose loopback is slowed by `tc`. That needs Linux,
`unshare` and iproute2. They first measure a profile there, as a user would on new hardware.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import planner
from benchmarks.models import llama

RATE, STEPS, GAIN, ERROR = "400mbit", 3, 1.5, 0.3
MODEL = llama.Config(
    layers=24,
    width=480,
    hidden=1904,
    kv_heads=8,
    head_dim=60,
    batch=16,
    sequence=200,
    dtype="float32",
)
"""Its sizes are no powers of two, at which XLA's transposes on a CPU take as long as products."""
_ADDRESS = "127.0.0.1:7700"
_TBF = f"tc qdisc add dev lo root tbf rate {RATE} burst 256kb latency 50ms"
_SLOWED = f'ip link set lo up && {_TBF} && "$@"'


def over_a_slow_link() -> bool:
    """Prints both plans' times, and says whether the targets are met."""
    with tempfile.TemporaryDirectory() as folder:
        inside = ["unshare", "--map-root-user", "--net", "sh", "-c", _SLOWED, "sh"]
        subprocess.run([*inside, sys.executable, "-m", __name__, folder], check=True)
        rows = json.loads(Path(folder, "rows.json").read_text())
    print("| Pipeline | Predicted, s | Timed, s | Error |\n" + "|---" * 4 + "|")
    for name, predicted, timed in rows:
        print(f"| {name} | {predicted:.2f} | {timed:.2f} | {predicted / timed - 1:+.0%} |")
    (name, predicted, ours), (_, _, theirs) = rows
    print(f"\nThe chosen plan is {theirs / ours:.2f} times as quick.")
    return name != "none" and theirs / ours >= GAIN and abs(predicted / ours - 1) <= ERROR


def _on_both(*command: str) -> None:
    """Runs a Python command that takes the number of its process last."""
    cores = sorted(os.sched_getaffinity(0))
    team = [
        subprocess.Popen(["taskset", "-c", str(cores[rank]), sys.executable, *command, str(rank)])
        for rank in range(2)
    ]
    statuses = [process.wait() for process in team]
    if any(statuses):
        sys.exit("A process failed.")


def _lead(folder: str) -> None:
    measure = ["-c", "import planner.cli as c; raise SystemExit(c.main())", "profile", "measure"]
    options = f"--budget 30 --cpu-devices 1 --coordinator {_ADDRESS} --processes 2 --process-id"
    _on_both(*measure, "-o", f"{folder}/slow.toml", *options.split())
    _on_both("-m", __spec__.name, folder)


def _work(folder: str, rank: int) -> None:
    jax.distributed.initialize(_ADDRESS, 2, rank, cluster_detection_method="deactivate")
    mesh, case, rows = jax.make_mesh((2,), ("x",)), llama.build(MODEL, abstract=True), []
    for disable in (), ("pipelining",):
        options = {"profile": f"{folder}/slow.toml", "donate_argnums": 0, "disable": disable}
        plan = (step := planner.search(case.step, mesh, **options)).plan(*case.args)
        state, batch = jax.jit(lambda: llama.build(MODEL).args, out_shardings=plan.in_shardings)()
        seconds = []
        for _ in range(1 + STEPS):
            start = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, batch))
            seconds.append(time.perf_counter() - start)
        name = f"{plan.microbatches} microbatches" if plan.pipeline_axis else "none"
        rows.append((name, plan.seconds, statistics.median(seconds[1:])))
        if rank == 0:
            print(plan, file=sys.stderr)
    if rank == 0:
        Path(folder, "rows.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    if len(sys.argv) == 2:
        _lead(sys.argv[1])
    else:
        _work(sys.argv[1], int(sys.argv[2]))
