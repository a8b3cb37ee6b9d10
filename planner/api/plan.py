"""`Plan`: the layouts that a search chose for one signature, and their predicted cost."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from planner.api import documents, saving
from planner.api.executable import Executable, sharding_on
from planner.api.job import Job
from planner.api.stages import Form
from planner.api.verification import Verification, verify
from planner.formulation.rounds import Outcome
from planner.graph.ir import Role
from planner.hardware.collectives import Collective
from planner.report import text
from planner.report.summary import Array, Summary, render


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Immutable. Its figures are predictions, for one step on one device. `print` shows them."""

    _executable: Executable
    _outcome: Outcome
    _paths: tuple[str, ...]
    """Of the arguments, then of the results."""
    _state: Mapping[int, int]
    """The number of the result that replaces each argument that is state."""
    _memory_limit: int
    _notes: tuple[str, ...]
    _job: Job
    _form: Form
    _profile: str
    """The name of the profile that priced it."""

    @property
    def mesh(self) -> Mesh | AbstractMesh:
        return self._executable.target.mesh

    @property
    def in_shardings(self) -> tuple[Any, ...]:
        """A pytree of `NamedSharding` for each dynamic positional argument."""
        return self._executable.signature.tree.unflatten(self._argument_shardings)[0]

    @property
    def kwarg_shardings(self) -> dict[str, Any]:
        """The same for each dynamic keyword argument."""
        return self._executable.signature.tree.unflatten(self._argument_shardings)[1]

    @property
    def out_shardings(self) -> Any:
        """A pytree of `NamedSharding` like the result."""
        return self._executable.traced.results.unflatten(self._executable.out_shardings(self.mesh))

    @property
    def seconds(self) -> float:
        """`compute_seconds + communication_seconds`."""
        return self._outcome.prediction.seconds

    @property
    def compute_seconds(self) -> float:
        return self._outcome.prediction.compute_seconds

    @property
    def communication_seconds(self) -> float:
        """The time in collectives that no compute hides."""
        return self._outcome.prediction.communication_seconds

    @property
    def peak_bytes(self) -> int:
        return self._outcome.prediction.peak_bytes

    @property
    def gap(self) -> float | None:
        """By what share of its time another plan could be quicker, at most."""
        return self._outcome.gap

    @cached_property
    def collectives(self) -> tuple[Collective, ...]:
        """In program order, each with its `kind`, `axes`, `bytes`, `trips` and `source`."""
        graph = self._outcome.schedule.structure.program.graph
        found = []
        for step, index, trips in self._outcome.prediction.sent:
            op = graph.ops[index]
            if op.role is Role.SINK and not op.scope and graph.producers[op.operands[0]] >= 0:
                op = graph.ops[graph.producers[op.operands[0]]]
            found.append(Collective(step.collective, step.axes, step.nbytes, trips, op.source()))
        return tuple(found)

    def lower(self) -> jax.stages.Lowered:
        """The module, annotated with shardings and not yet partitioned."""
        return self._executable.lowered

    def compile(self) -> jax.stages.Compiled:
        """The module compiled by the backend, for compile-only devices if the mesh has none."""
        return self._executable.compiled

    def export(self) -> jax.export.Exported:
        """The module for `jax.export`. Calling an export does not donate."""
        return self._executable.export()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON, for `planner.load`. The file is replaced whole or not at all."""
        documents.write(documents.as_path(path), saving.document_of(self))

    def verify(self, *args: Any, **kwargs: Any) -> Verification:
        """Compiles for the target, and sets what was predicted beside what was compiled.

        Given the dynamic arguments, it also runs both the plan and the unplanned function on
        copies of them, and compares the results.
        """
        call = (args, kwargs) if args or kwargs else None
        return verify(
            self._executable,
            self.collectives,
            self.peak_bytes,
            self._memory_limit,
            self._paths,
            call,
        )

    @cached_property
    def _argument_shardings(self) -> list[NamedSharding]:
        return [sharding_on(self.mesh, spec, array) for array, spec in self._executable.arguments]

    @cached_property
    def _leaves(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Every argument and result by path."""
        leaves = zip(
            self._paths, (*self._executable.arguments, *self._executable.results), strict=True
        )
        return {
            path: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding_on(self.mesh, spec, a))
            for path, (a, spec) in leaves
        }

    def __repr__(self) -> str:
        return (
            f"<Plan for {self._executable.name}: {self.seconds:.3g} s and {self.peak_bytes} bytes "
            "predicted>"
        )

    def __str__(self) -> str:
        executable, count = self._executable, len(self._executable.arguments)
        leaves = zip(self._paths, (*executable.arguments, *executable.results), strict=True)
        arrays = [
            Array(path, f"{a.dtype}{list(a.shape)}", text.spec(spec)) for path, (a, spec) in leaves
        ]
        replacing = set(self._state.values())
        target = executable.target
        summary = Summary(
            name=executable.name,
            mesh=self.mesh.shape,
            hardware=f"profile {self._profile}, backend {target.backend.name}",
            compute_seconds=self.compute_seconds,
            communication_seconds=self.communication_seconds,
            peak_bytes=self.peak_bytes,
            memory_limit=self._memory_limit,
            gap=self.gap,
            collectives=self.collectives,
            arguments=arrays[:count],
            results=[array for n, array in enumerate(arrays[count:]) if n not in replacing],
            state=list(dict.fromkeys(self._paths[n].split("/")[0] for n in self._state)),
            notes=self._notes,
        )
        return render(summary)
