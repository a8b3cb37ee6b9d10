"""Times whole steps on one attached device, and reads their peaks, beside the predictions.

    python -m benchmarks.one_device [--shrunk] [--models NAME ...] [--keep FOLDER]

It measures a profile first. Each model is then priced by that profile and by the shipped one,
and runs in a process of its own, since an allocator's peak cannot be reset. The sizes suit a GPU
with 40 GB or more, and the whole run takes under eight minutes there. `--shrunk` suits a CPU.
"""

import argparse
import dataclasses
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

import planner
from benchmarks.models import MODELS, decode, llama, mlp, moe, recommender, resnet, unet
from benchmarks.models import nnx_transformer as transformer
from planner.backend.compiled import read_peak

STEPS = 9
_1B: dict[str, Any] = {"width": 2048, "hidden": 8192, "heads": 32, "kv_heads": 8, "head_dim": 64}
_1B |= {"vocab": 32_768}
_LONG = llama.Config(**_1B, layers=8, batch=32, sequence=512)
CONFIGS: dict[str, tuple[str, Any]] = {
    "llama, with room": ("llama", _LONG),
    "llama, recomputed": ("llama", _LONG),
    "llama, offloaded": ("llama", _LONG),
    "llama, in parts": ("llama", _LONG),
    "mlp": ("mlp", mlp.Config(layers=4, width=4096, batch=16_384)),
    "llama, scanned": ("llama", llama.Config(**_1B, layers=16, batch=4, sequence=2048)),
    "llama, unrolled": (
        "llama",
        dataclasses.replace(llama.LLAMA_8B, layers=2, vocab=32_768, batch=4),
    ),
    "moe": (
        "moe",
        moe.Config(**_1B, layers=2, expert_hidden=4096, batch=8, sequence=1024, dtype="bfloat16"),
    ),
    "nnx_transformer": (
        "nnx_transformer",
        transformer.Config(layers=4, width=1024, hidden=4096, heads=16, vocab=32_768, sequence=512),
    ),
    "resnet": ("resnet", resnet.Config((2, 2, 2), 64, 1000, image_size=224, batch=256)),
    "unet": ("unet", unet.Config(levels=3, channels=64, groups=8, image_size=128, batch=32)),
    "decode": (
        "decode",
        decode.Config(
            llama.Config(**_1B, layers=16), batch=32, prompt=256, new_tokens=64, stop_token=None
        ),
    ),
    "recommender": (
        "recommender",
        recommender.Config((2**22, 2**20, 2**16, 2**10), 128, 13, (512,), (1024, 512), 65_536),
    ),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "llama, recomputed": {"memory_limit": "15GiB", "disable": ["offload", "microbatching"]},
    "llama, offloaded": {"memory_limit": "15GiB", "disable": ["microbatching"]},
    "llama, in parts": {"constraints": [planner.Microbatches(4)]},
}


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    device: str
    timed: float
    """The median step, in seconds."""
    shipped: float
    """The step as the shipped profile predicts it."""
    measured: float
    """The step as the profile that was just measured predicts it."""
    predicted_peak: int
    compiled_peak: int
    allocated_peak: int | None
    """The most that the allocator handed out, where it keeps count."""


def run_model(name: str, shrunk: bool, folder: Path, *, keep: bool) -> Row:
    """Plans, compiles and times one model on the first device."""
    model, config = CONFIGS[name]
    build = MODELS[model].build
    config = type(config)() if shrunk else config
    device = jax.devices()[0]
    mesh = jax.sharding.Mesh([device], ("x",))
    case = build(config, abstract=True)
    options = OPTIONS.get(name, {}) | {"donate_argnums": case.donate_argnums}
    step, repriced = (
        planner.search(case.step, mesh, profile=profile, **options)
        for profile in (None, folder / "measured.toml")
    )
    plan = step.plan(*case.args)
    compiled = plan.compile()
    state, *others = jax.jit(lambda: build(config).args, out_shardings=plan.in_shardings)()
    seconds = []
    for _ in range(1 + STEPS):
        start = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, *others))
        seconds.append(time.perf_counter() - start)
    allocated = (device.memory_stats() or {}).get("peak_bytes_in_use")
    if keep:
        (folder / f"{name}.txt").write_text(plan.explain())
        (folder / f"{name}.hlo").write_text(compiled.as_text() or "")
        with jax.profiler.trace(folder / name):
            jax.block_until_ready(step(state, *others))
    return Row(
        name,
        device.device_kind,
        statistics.median(seconds[1:]),
        plan.seconds,
        repriced.plan(*case.args).seconds,
        plan.peak_bytes,
        read_peak(compiled),
        allocated,
    )


def report(rows: Sequence[Row]) -> str:
    lines = [
        f"On one {rows[0].device}, with jax {jax.__version__}:\n",
        "| Model | Timed, ms | Predicted, shipped profile | Predicted, measured profile "
        "| Compiled peak, MiB | Predicted | Allocator's |",
        "|---" * 7 + "|",
    ]
    errors = []
    for row in rows:
        times = [each / row.timed - 1 for each in (row.shipped, row.measured)]
        errors.append([*times, row.predicted_peak / row.compiled_peak - 1])
        allocated = (
            f"{row.allocated_peak / row.compiled_peak - 1:+.0%}" if row.allocated_peak else ""
        )
        cells = [f"{error:+.0%}" for error in errors[-1]]
        lines.append(
            f"| {row.name} | {row.timed * 1e3:.1f} | {cells[0]} | {cells[1]} "
            f"| {row.compiled_peak / 2**20:,.0f} | {cells[2]} | {allocated} |"
        )
    medians = [f"{statistics.median(map(abs, column)):.0%}" for column in zip(*errors, strict=True)]
    return "\n".join([*lines, "| **Median error** | | {} | {} | | {} | |".format(*medians)])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shrunk", action="store_true", help="tiny models and a short profile")
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--keep", type=Path, help="for the profile, figures, modules and traces")
    arguments = parser.parse_args(argv)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-c", "import planner.cli as c; raise SystemExit(c.main())"]
        command += ["profile", "measure", "-o", str(folder / "measured.toml")]
        subprocess.run([*command, "--budget", "15" if arguments.shrunk else "45"], check=True)
        rows, keep = [], arguments.keep is not None
        for name in arguments.models:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                run = process.submit(run_model, name, arguments.shrunk, folder, keep=keep)
            outcome = run.exception() or run.result()  # time on a GPU is dear, so the rest go on
            rows += [outcome] if isinstance(outcome, Row) else []
            print(f"[{time.monotonic() - started:.0f} s] {name}: {outcome!r}", file=sys.stderr)
        (folder / "rows.json").write_text(json.dumps([dataclasses.asdict(row) for row in rows]))
    if rows:
        print(f"{report(rows)}\n\nThis took {time.monotonic() - started:.0f} s.")
    if failed := len(arguments.models) - len(rows):
        sys.exit(f"{failed} of the models failed.")


if __name__ == "__main__":
    main()
