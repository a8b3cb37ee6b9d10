"""`Plan`: the layouts that a search chose for one signature, and their predicted cost."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from planner import files
from planner.frontend.constraints import Constraint
from planner.hardware import fields
from planner.hardware.collectives import Collective
from planner.report import codegen, difference, explanation, page, policy, summary, words
from planner.report.reader import PlanReader
from planner.runtime.alternatives import what_if
from planner.runtime.verification import Verification, verify
from planner.searching.plan_data import PlanData
from planner.storage import documents, saving
from planner.text import Text


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Immutable. Its figures are predictions, for one step on one device. `print` shows them."""

    _data: PlanData

    @property
    def mesh(self) -> Mesh | AbstractMesh:
        return self._data.boundary.mesh

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """A pytree of `NamedSharding` for each dynamic positional argument."""
        return self._data.request.signature.tree.unflatten(self._data.boundary.in_shardings)[0]

    @property
    def kwarg_shardings(self) -> dict[str, Any]:
        """The same for each dynamic keyword argument."""
        return self._data.request.signature.tree.unflatten(self._data.boundary.in_shardings)[1]

    @property
    def out_shardings(self) -> Any:
        """A pytree of `NamedSharding` like the result."""
        shardings = self._data.executable.out_shardings(self.mesh)
        return self._data.request.traced.results.unflatten(shardings)

    @property
    def seconds(self) -> float:
        """`compute_seconds + communication_seconds`."""
        return self._data.seconds

    @property
    def compute_seconds(self) -> float:
        return self._data.timeline.totals.compute_seconds

    @property
    def communication_seconds(self) -> float:
        """The time in collectives that no compute hides."""
        return self._data.timeline.totals.communication_seconds

    @property
    def peak_bytes(self) -> int:
        return self._data.peak_bytes

    @property
    def host_bytes(self) -> int:
        """The most that one device has in its host's memory: offloaded values and arguments."""
        return self._data.host_bytes

    @property
    def microbatches(self) -> int:
        """In how many parts the plan runs the batch. The user's own accumulation is not counted."""
        return self._data.variant.microbatches

    @property
    def pipeline_axis(self) -> str | None:
        """The mesh axis that a pipeline's stages lie along, or `None` if the plan has none."""
        pipeline = self._data.variant.pipeline
        return pipeline.axis if pipeline else None

    @property
    def gap(self) -> float | None:
        """By what share of its time another plan could be quicker, at most; or `None`."""
        return self._data.gap

    @property
    def collectives(self) -> tuple[Collective, ...]:
        """In program order, each with its `kind`, `axes`, `bytes`, `trips` and `source`."""
        return self._data.collectives

    def lower(self) -> jax.stages.Lowered:
        """The module, annotated with shardings and not yet partitioned."""
        return self._data.executable.lowered

    def compile(self) -> jax.stages.Compiled:
        """The module compiled by the backend, for compile-only devices if the mesh has none."""
        return self._data.executable.compiled

    def export(self) -> jax.export.Exported:
        """The module for `jax.export`. Calling an export does not donate."""
        return self._data.executable.export()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON, for `planner.load`. The file is replaced whole or not at all."""
        documents.write(files.as_path(path), saving.document_of(self._data))

    def verify(self, *args: Any, **kwargs: Any) -> Verification:
        """Compiles for the target, and sets what was predicted beside what was compiled.

        Given a call's arguments, it also runs both the plan and the unplanned function on copies
        of them, and compares the results. Static arguments may be left out.
        """
        return verify(self._data, args, kwargs)

    def explain(self) -> str:
        """The costliest collectives with their source lines, and what is replicated and why."""
        return Text(explanation.render(self._reader.summary, self._reader.details))

    def what_if(self, *constraints: Constraint) -> "Plan":
        """The best plan for the same call that also meets these constraints.

        Whatever this plan was asked for still holds, unless they contradict it.
        """
        return Plan(what_if(self._data, constraints))

    def diff(self, other: "Plan") -> str:
        """This plan beside another: figures, parallelism, and the layouts that differ."""
        if not isinstance(other, Plan):
            raise fields.wrong(
                "diff's argument", other, "a Plan, such as `plan.what_if(...)` gives"
            )
        return Text(difference.render(self._reader.summary, other._reader.summary))

    def as_python(self) -> str:
        """Code that gives `jax.jit` the layouts of the arguments and results, with no planner.

        It also defines the checkpoint `policy` that is nearest to the plan's own choices.
        """
        lines = policy.policy_lines(self._data, self._reader.summary.choices)
        return Text(codegen.as_python(self._data, self._reader.arrays, lines))

    def report(self, path: str | os.PathLike[str]) -> object:
        """Writes one self-contained HTML page. A notebook shows what this returns."""
        file, made = files.as_path(path), self._page()
        files.replace(file, made._html.encode(), f"The report {file}")
        return made

    def __repr__(self) -> str:
        figures = f"{self.seconds:.3g} s and {self.peak_bytes} bytes predicted"
        doubt = f", but {words.unpriced(self._data.unpriced)}" if self._data.unpriced else ""
        noun = "Estimate" if self._data.variant.as_jit else "Plan"
        if noun == "Estimate" and self.peak_bytes > self._data.memory_limit:
            figures += ", which does not fit"
        return f"<{noun} for {self._data.name}: {figures}{doubt}>"

    def __str__(self) -> str:
        return summary.render(self._reader.summary)

    def _repr_html_(self) -> str:
        return self._page()._repr_html_()

    @cached_property
    def _reader(self) -> PlanReader:
        return PlanReader(self._data)

    def _page(self) -> page.Page:
        reader = self._reader
        return page.render(reader.summary, reader.details, reader.lanes.stretches())
