"""Sets a plan's predictions beside what the compiler made of it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh

from planner.api.executable import Executable
from planner.api.job import Job
from planner.api.signature import abstract, split_statics
from planner.api.tracing import sharding_on, under
from planner.backend.compiled import read_peak
from planner.errors import PlannerError
from planner.hardware.collectives import Collective
from planner.report import comparison

if TYPE_CHECKING:
    from planner.api.plan import Plan


@dataclass(frozen=True)
class Figures:
    """For one step on one device."""

    collectives: tuple[Collective, ...]
    peak_bytes: int

    @property
    def communication_bytes(self) -> int:
        return sum(each.bytes * each.trips for each in self.collectives)


@dataclass(frozen=True)
class Verification:
    """What `Plan.verify` found. `print` it for a table."""

    predicted: Figures
    compiled: Figures
    surprises: tuple[str, ...]
    """Each way in which the plan is not what it said, with the source line where one is known."""

    @property
    def ok(self) -> bool:
        return not self.surprises

    def __str__(self) -> str:
        return comparison.render(self.predicted, self.compiled, self.surprises)


def verify(plan: "Plan", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verification:
    executable, differences = plan._executable, []
    if args or kwargs:
        differences = _differences(executable, plan._paths, _arrays(plan._job, args, kwargs))
    module = executable.compiled
    legs = executable.target.costs.legs
    sent = tuple(leg for each in plan.collectives for leg in legs(each))
    predicted = Figures(sent, plan.peak_bytes)
    compiled = Figures(executable.target.read_collectives(module), read_peak(module))
    surprises = comparison.surprises(predicted, compiled, plan._memory_limit)
    return Verification(predicted, compiled, (*surprises, *differences))


def _arrays(job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those of a call, which has either the planned static arguments or none."""
    with contextlib.suppress(PlannerError):  # an array stands where a static argument did
        dynamic, named, statics = split_statics(job.options, args, kwargs)
        if statics == job.signature.statics:
            args, kwargs = dynamic, named
    return jax.tree.leaves(job.take_apart(args, kwargs)[0])


def _differences(executable: Executable, paths: Sequence[str], leaves: list[Any]) -> list[str]:
    mesh, traced = executable.target.mesh, executable.traced
    if not isinstance(mesh, Mesh):
        raise PlannerError(
            "This plan's mesh has no devices to run on. Call verify() without arguments, or "
            "search on a jax.sharding.Mesh."
        )
    found = [(array := abstract(leaf)) and array[:2] for leaf in leaves]
    concrete = not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
    if not concrete or found != [array[:2] for array, _ in executable.arguments]:
        raise PlannerError(
            "verify takes real arrays of the shapes and dtypes that were planned, passed as they "
            "were to the step."
        )

    def copies(on: Any, specs: Sequence[Any]) -> list[Any]:
        pairs = zip(executable.arguments, specs, strict=True)
        shardings = [sharding_on(on, spec, array) for (array, _), spec in pairs]
        # Replicating an array reuses its buffer despite may_alias, and donation would delete that.
        return jax.device_put(jax.device_put(leaves, shardings), shardings, may_alias=False)

    with under(traced.mesh):
        expected = jax.jit(jaxpr_as_fun(traced.jaxpr))(*copies(traced.mesh, traced.specs))
    placed = copies(mesh, [spec for _, spec in executable.arguments])
    results = jax.tree.leaves(executable.run(placed))
    # Rounding in the coarsest type that the program computes in reaches every result.
    dtypes = {kind.dtype for kind in executable.annotated.schedule.structure.program.graph.types}
    inexact = [
        dtype for dtype in dtypes if dtype is not None and jnp.issubdtype(dtype, jnp.inexact)
    ]
    tolerance = max((float(jnp.finfo(dtype).eps) for dtype in inexact), default=0.0) ** 0.5
    errors = [_difference(*pair, tolerance) for pair in zip(results, expected, strict=True)]
    named = zip(paths[len(leaves) :], errors, strict=True)
    return [
        f"{path} differs from the unplanned function's: {error}." for path, error in named if error
    ]


def _whole(array: jax.Array) -> Any:
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def _difference(result: Any, expected: Any, tolerance: float) -> str:
    """Sums in another order may differ by rounding, relative to the whole array."""
    if jnp.issubdtype(result.dtype, jax.dtypes.prng_key):
        result, expected = jax.random.key_data(result), jax.random.key_data(expected)
    got, wanted = _whole(result), _whole(expected)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        wrong = np.count_nonzero(got != wanted)
        return f"{wrong} of {got.size} elements" if wrong else ""
    got, wanted = got.astype(np.complex128), wanted.astype(np.complex128)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return "in where it is not finite"
    error, scale = np.linalg.norm(got[finite] - wanted[finite]), np.linalg.norm(wanted[finite])
    return "" if error <= tolerance * scale + 1e-6 else f"by {error / (scale or 1):.2g} of its norm"
