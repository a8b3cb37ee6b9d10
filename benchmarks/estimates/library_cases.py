"""The programs of `against_jit`, each with its obvious spec. They need the group `libraries`."""

import contextlib
from collections.abc import Iterator
from functools import partial

import planner
from benchmarks.against_jit import learning, plain, solvers  # noqa: F401
from benchmarks.against_jit.program import PROGRAMS, large
from benchmarks.estimates.case import Case, Step


def cases() -> list[Case]:
    return [Case("cpu", name, "obvious", partial(_step, name)) for name in PROGRAMS]


@contextlib.contextmanager
def _step(name: str) -> Iterator[Step]:
    program = PROGRAMS[name](large)
    cluster = planner.Cluster("cpu", num_devices=8).with_mesh(x=8)
    yield Step(program.fn, program.args, cluster, {"in_shardings": program.specs})
