"""Prices a run with `planner.estimate`, and again under other constants for its chip."""

import dataclasses
from collections.abc import Mapping

import planner
from benchmarks.runs.decoding import decoding_step
from benchmarks.runs.rows import Run
from benchmarks.runs.training import training_step
from planner.analysis.tasks import find_tasks
from planner.hardware import calibration, figures
from planner.schedule.simulator import Simulator
from planner.searching.preparation import prices_of

_UNSTATED_POLICIES = ("none", "minimal", "full")
"""A JAX row that names no checkpoint policy gets the first of these that fits."""
USABLE = 0.95
"""The share of a GPU's memory that tuned runs give to JAX."""


@dataclasses.dataclass(frozen=True, eq=False)
class Priced:
    run: Run
    plan: planner.Plan
    remat: str

    @property
    def fits(self) -> bool:
        return self.plan.peak_bytes <= self.plan._data.memory_limit

    def seconds(self, constants: Mapping[str, float]) -> float:
        """The step under a profile that has these figures."""
        data = self.plan._data
        target = data.request.target
        profile = figures.changed(target.profile, constants)
        topology = dataclasses.replace(target.costs.topology, profile=profile)
        costs = calibration.in_step(target.backend.cost_model, topology)
        workload = data.schedule.workload
        tasks = find_tasks(workload.program, workload.liveness, costs)
        workload = dataclasses.replace(workload, tasks=tasks, costs=costs)
        schedule = dataclasses.replace(data.schedule, workload=workload)
        simulator = Simulator(prices_of(data.request, workload, costs))
        return simulator.run(schedule, data.memory_limit).seconds


def _policies(run: Run) -> tuple[str, ...]:
    if run["remat"] or run["offload"] or run["kind"] == "decode":
        return (run["remat"] or "custom",)
    return _UNSTATED_POLICIES if run["jax"] == "1" else ("none",)


def price(run: Run) -> Priced:
    mesh = run.cluster().jax_mesh()
    limit = None if run.chip.startswith("tpu") else int(USABLE * run.profile.memory_bytes)
    for remat in _policies(run):
        step = (
            decoding_step(run, mesh) if run["kind"] == "decode" else training_step(run, mesh, remat)
        )
        planned = planner.estimate(
            step.function, mesh, donate_argnums=0, memory_limit=limit, disable=run.disabled
        )
        if (found := Priced(run, planned.plan(*step.arguments), remat)).fits:
            break
    return found
