"""The choice of ILP solver, the child process, the deadline and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
from functools import partial

import pulp
import pytest

from planner.errors import PlannerError
from planner.solver import check_solver, engine, search, solve, tree
from planner.solver.clock import Clock
from tests.solver.problems import assert_valid, frustrated_problem, milp_optimum


@pytest.fixture
def children(monkeypatch):
    """Sends every program to the child process, and lists the processes started."""
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    monkeypatch.setattr(engine, "_IN_PROCESS_COLUMNS", 0)
    return started


@pytest.fixture
def one_big_ilp(monkeypatch):
    monkeypatch.setattr(search, "LEAF_COLUMNS", 10**9)
    monkeypatch.setattr(tree, "LEAF_COLUMNS", 10**9)
    return frustrated_problem(400, choices=8, degree=8)


@pytest.mark.parametrize("solver", ["gurobi", None, 3, pulp.HiGHS])
def test_an_unknown_solver_lists_the_known_ones(solver):
    with pytest.raises(PlannerError, match='Pass "highs", "pulp", or a PuLP solver object'):
        check_solver(solver)


def test_missing_pulp_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pulp", None)
    check_solver("highs")
    with pytest.raises(PlannerError, match="pip install pulp"):
        check_solver("pulp")


def test_an_unavailable_solver_is_named():
    with pytest.raises(PlannerError, match="GLPK_CMD is not available"):
        check_solver(pulp.GLPK_CMD(path="/no/such/glpsol"))


def test_a_solver_object_runs_the_ilps_and_is_left_as_it_was():
    class Counting(pulp.HiGHS):
        calls = 0

        def actualSolve(self, lp, **kwargs):
            self.calls += 1
            return super().actualSolve(lp, **kwargs)

    problem, solver = (
        frustrated_problem(10, choices=4, degree=8, limited=False),
        Counting(msg=False),
    )
    solution = solve(problem, solver=solver)
    assert solution.cost == pytest.approx(milp_optimum(problem))
    assert not solution.timed_out
    assert solver.calls > 0
    assert solver.timeLimit is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", ["highs", pytest.param(pulp.HiGHS(msg=False, gapRel=0), marks=pytest.mark.slow)]
)
def test_the_child_process_gives_the_optimum_and_ends(children, solver):
    problem = frustrated_problem(10, choices=4, degree=8, limited=False)
    assert solve(problem, solver=solver).cost == pytest.approx(milp_optimum(problem))
    assert [child.poll() is not None for child in children] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "message"),
    [
        (partial(check_solver, "gurobi"), "Unknown solver 'gurobi'"),
        (partial(os._exit, 3), "process ended with status 3"),
    ],
)
def test_a_failure_in_the_child_reaches_the_caller(task, message):
    with engine.Engine("highs", Clock(60)) as running, pytest.raises(PlannerError, match=message):
        running._in_child(task)


def test_the_deadline_ends_a_long_ilp(children, one_big_ilp):
    solution = solve(one_big_ilp, time_limit=0.7)
    assert_valid(one_big_ilp, solution)
    assert solution.timed_out
    assert all(child.poll() is not None for child in children)


def test_no_time_at_all_still_gives_an_answer():
    problem = frustrated_problem(1500, degree=6)
    solution = solve(problem, time_limit=0)
    assert_valid(problem, solution)
    assert solution.timed_out


def test_ctrl_c_leaves_no_child(children, one_big_ilp):
    done = threading.Event()

    def interrupt():
        while not done.wait(0.3):
            if children:
                return os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            solve(one_big_ilp, time_limit=60)
    finally:
        done.set()
        signal.signal(signal.SIGINT, previous)
    assert [child.poll() for child in children] == [-signal.SIGKILL]
