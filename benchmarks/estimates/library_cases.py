"""The programs of `against_jit`, each with its obvious spec. They need the group `libraries`."""

import contextlib
from collections.abc import Iterator
from functools import partial

import jax

import planner
from benchmarks.against_jit import learning, plain, solvers  # noqa: F401
from benchmarks.against_jit.program import PROGRAMS, large, small
from benchmarks.estimates.case import Case, Step
from planner import compat

_OPEN_ENDED = ("while", "pure_callback", "linear_solve", "random_gamma", "random_poisson")


def cases() -> list[Case]:
    """Less those with a `while` loop or a callback, whose trips no compiled module states."""
    return [
        Case("cpu", name, "obvious", partial(_step, name)) for name in PROGRAMS if _is_fixed(name)
    ]


def _is_fixed(name: str) -> bool:
    program = PROGRAMS[name](small)
    jaxpr = jax.make_jaxpr(program.fn)(*program.args)
    return not compat.contains(jaxpr, lambda eqn: eqn.primitive.name in _OPEN_ENDED)


@contextlib.contextmanager
def _step(name: str) -> Iterator[Step]:
    program = PROGRAMS[name](large)
    cluster = planner.Cluster("cpu", num_devices=8).with_mesh(x=8)
    yield Step(program.fn, program.args, cluster, {"in_shardings": program.specs})
