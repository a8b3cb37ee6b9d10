"""Runs a plan on a call's arrays."""

import itertools
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from planner import compat
from planner.distributed.feeding import spread
from planner.errors import PlannerWarning
from planner.frontend.signature import abstract
from planner.frontend.tracing import sharding_on, under
from planner.runtime.moving import moved
from planner.searching.plan_data import PlanData
from planner.target.processes import ProcessGroup

_describe = operator.attrgetter("shape", "dtype", "weak_type", "sharding")


class Dispatch(NamedTuple):
    """How to make a call whose arrays have certain types and layouts."""

    plan: PlanData
    compiled: jax.stages.Compiled
    moves: tuple[int, ...]
    """The arrays that are in another layout than the plan's."""
    body: Callable[..., Any]
    """The unplanned function of the dynamic `(args, kwargs)`."""


def described(leaves: list[Any]) -> Hashable:
    """Enough to tell the `Dispatch` for these leaves, and quick to make."""
    found: list[Any] = []
    for leaf in leaves:
        try:
            found.append(_describe(leaf))
        except AttributeError:
            array = abstract(leaf)
            found.append((type(leaf), array, array and getattr(leaf, "sharding", None)))
    return tuple(found)


def misplaced(leaves: Sequence[Any], plan: PlanData) -> tuple[int, ...]:
    pairs = zip(leaves, plan.boundary.in_shardings, strict=True)
    return tuple(
        number
        for number, (leaf, wanted) in enumerate(pairs)
        if plan.executable.is_stated(number)
        if not isinstance(leaf, jax.Array) or not wanted.is_equivalent_to(leaf.sharding, leaf.ndim)
    )


class Runner:
    """Makes the calls of one planned function."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self._calls = itertools.count(1)
        self._moved: set[str] | None = set()
        """The paths of arrays that have been moved, until that has been warned of."""

    def run(self, dispatch: Dispatch, leaves: list[Any], dynamic: Any) -> Any:
        plan, compiled, moves, _ = dispatch
        if moves:
            leaves, dynamic = self._move(leaves, plan, moves), None
        if compat.config.jax_debug_nans or compat.config.jax_debug_infs:
            return _run_checked(dispatch, leaves)
        result = plan.executable.run(leaves, dynamic, compiled)
        depth = plan.executable.target.compiler.queue_depth
        if depth and next(self._calls) % depth == 0:
            jax.block_until_ready(jax.tree.leaves(result)[:1])
        return result

    def _move(self, leaves: list[Any], plan: PlanData, moves: Sequence[int]) -> list[Any]:
        wanted, names = plan.boundary.in_shardings, plan.boundary.paths
        if self._moved is not None:
            paths = [names[n] for n in moves if getattr(leaves[n], "committed", False)]
            if again := [path for path in paths if path in self._moved]:
                self._moved = None
                warnings.warn(
                    f"{again[0]} keeps arriving in another layout than the plan's, and is moved on "
                    "every call. Place it once with jax.device_put and the plan's in_shardings, or "
                    "give its layout in search's in_shardings.",
                    PlannerWarning,
                    stacklevel=4,
                )
            else:
                self._moved.update(paths)
        if not self.group.alone:
            leaves = spread(self.group, leaves, wanted, names)
        placed = moved([leaves[n] for n in moves], [wanted[n] for n in moves])
        for number, array in zip(moves, placed, strict=True):
            leaves[number] = array
        return leaves


def _run_checked(dispatch: Dispatch, leaves: list[Any]) -> Any:
    """As `jax.jit` under `jax.debug_nans`: nothing is donated, and if a result is invalid, the
    function runs again one operation at a time, so that JAX raises at the line that is to blame."""
    executable = dispatch.plan.executable
    tests = {"nan": jnp.isnan} if compat.config.jax_debug_nans else {}
    tests |= {"inf": jnp.isinf} if compat.config.jax_debug_infs else {}
    with jax.debug_nans(False), jax.debug_infs(False), jax.set_mesh(None):
        spare = list(leaves)
        for number in executable.donated:
            spare[number] = jax.device_put(leaves[number], may_alias=False)
        result = executable.run(spare, None, dispatch.compiled)
        floats = [x for x in jax.tree.leaves(result) if jnp.issubdtype(x.dtype, jnp.inexact)]
        invalid = [name for name, test in tests.items() if any(test(x).any() for x in floats)]
        if not invalid:
            return result
        traced = executable.traced
        specs = traced.specs if traced.mesh.explicit_axes else [s for _, s in executable.arguments]
        pairs = zip(executable.signature.arrays, specs, strict=True)
        leaves = moved(leaves, [sharding_on(traced.mesh, spec, array) for array, spec in pairs])
    with under(traced.mesh):
        dispatch.body(*executable.signature.tree.unflatten(leaves))
    raise FloatingPointError(
        f"invalid value ({invalid[0]}) encountered in {executable.name}, but in none of its "
        "operations when they run one at a time. It may have come in with an argument."
    )
