"""The programs of `against_jit`, each with its obvious spec. They need the group `libraries`."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import planner
from benchmarks.against_jit import learning, plain, solvers  # noqa: F401
from benchmarks.against_jit.program import PROGRAMS, large
from benchmarks.estimates.case import Case, Step
from planner import compat


def cases() -> list[Case]:
    return [Case("cpu", name, "obvious", partial(_step, name)) for name in PROGRAMS]


@contextlib.contextmanager
def _step(name: str) -> Iterator[Step]:
    program = PROGRAMS[name](large)
    cluster = planner.Cluster("cpu", num_devices=8).with_mesh(x=8)
    options: dict[str, Any] = {"in_shardings": program.specs}
    # A compiled loop of unknown length counts as one trip, so the estimate's must too.
    if compat.contains(jax.make_jaxpr(program.fn)(*program.args), _is_while):
        options["constraints"] = [planner.Trips(1)]
    yield Step(program.fn, program.args, cluster, options)


def _is_while(eqn: Any) -> bool:
    return bool(eqn.primitive.name == "while")
