"""Predicts and compiles one case. A module is compiled once, and its figures kept in a folder."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax

import planner
from benchmarks.estimates.case import MEMORY_LIMIT, Case
from benchmarks.experts.store import compiler_of, digest
from planner import files
from planner.backend.compiled import read_peak

_QUICK: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
QUICK = {"cpu": _QUICK, "cuda": _QUICK | {"xla_gpu_disable_gpuasm_optimizations": True}}
"""By target: options that spare the tuning of machine code, and leave memory as it is."""
NEGLIGIBLE = 2**10
"""Added to the bytes on both sides, since compilers merge and pad scalars."""


class Row(NamedTuple):
    """For one step on one device."""

    case: Case
    sent: int
    peak: int
    compiled_sent: int
    compiled_peak: int
    seconds: float
    """Of processor time, to trace the step and to estimate or search it."""

    @property
    def sent_ratio(self) -> float:
        return (self.sent + NEGLIGIBLE) / (self.compiled_sent + NEGLIGIBLE)

    @property
    def peak_ratio(self) -> float:
        return self.peak / self.compiled_peak


def predicted(case: Case) -> planner.Plan:
    with case.step() as step:
        if case.layout:
            return planner.estimate(step.fn, step.mesh, **step.options).plan(*step.args)
        options = {"memory_limit": MEMORY_LIMIT, "time_limit": 600, **step.options}
        return planner.search(step.fn, step.mesh, **options).plan(*step.args)


def record_of(case: Case, plan: planner.Plan, folder: Path) -> Path:
    """Where the figures of a plan's compiled module are kept."""
    target = plan._data.request.target
    own = compiler_of(target) if plan.gap is not None else (case.target, jax.__version__)
    return folder / f"{digest(own, plan.lower().as_text())}.json"


def measure(case: Case, folder: Path) -> Row:
    """An estimate's module is the step under plain `jax.jit`, and a plan's is its own."""
    start = time.process_time()
    plan = predicted(case)
    seconds, record = time.process_time() - start, record_of(case, plan, folder)
    if not record.exists():
        module = plan._data.executable.compiled_with(QUICK[case.target])
        sent = _total(plan._data.request.target.read_collectives(module))
        folder.mkdir(parents=True, exist_ok=True)
        files.replace(record, json.dumps([sent, read_peak(module)]).encode())
    sent, peak = json.loads(record.read_text())
    return Row(case, _total(plan.collectives), plan.peak_bytes, sent, peak, seconds)


def _total(collectives: Any) -> int:
    return sum(each.bytes * each.trips for each in collectives)
