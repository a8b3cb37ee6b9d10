"""Solves a problem with Alpa's ILP through PuLP, as the baseline for the solver's speed.

Each node has a one-hot binary vector `s`, and each edge a one-hot binary matrix `e`. A row of `e`
sums to at most its entry of the first node's `s`, and a column to at most the second's. Each step
at which a usage starts has a memory row. Forbidden entries are left out, which favours Alpa.

    python -m benchmarks.alpa_formulation FILE [--time-limit SECONDS]

compares it with `planner.solver.solve` on a problem in the IOPDDL contest's format.
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from planner.solver import Problem, evaluate, read_iopddl, solve, write_iopddl


class AlpaResult(NamedTuple):
    """`choices` is `None` and `cost` infinite if no valid answer came back in time."""

    choices: tuple[int, ...] | None
    cost: float
    seconds: float
    solver: str


def solve_with_alpa(problem: Problem, time_limit: float = 600.0) -> AlpaResult:
    """Builds and solves Alpa's ILP in a process that is killed at `time_limit`.

    The seconds cover building and solving, but not starting Python or passing the problem.
    """
    with tempfile.TemporaryDirectory() as folder:
        path, reply = Path(folder, "problem.json"), Path(folder, "reply.json")
        write_iopddl(Problem(problem.costs, problem.edges), path)
        usages = [[*map(int, usage[:3]), usage.sizes.tolist()] for usage in problem.usages]
        Path(folder, "memory.json").write_text(json.dumps([problem.limit, usages]))
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve", folder],
            env={**os.environ, "TMPDIR": folder},
            start_new_session=True,
        )
        try:
            if process.wait(time_limit):
                raise RuntimeError(f"Alpa's ILP failed with status {process.returncode}.")
        except subprocess.TimeoutExpired:
            return AlpaResult(None, math.inf, time_limit, _pulp_solver().name)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        choices, seconds, solver = json.loads(reply.read_text())
    cost, peak = evaluate(problem, choices) if choices is not None else (math.inf, 0)
    if cost == math.inf or (problem.limit is not None and peak > problem.limit):
        return AlpaResult(None, math.inf, seconds, solver)
    return AlpaResult(tuple(choices), cost, seconds, solver)


def _pulp_solver() -> Any:
    """CBC, which Alpa uses, if PuLP has it, and otherwise HiGHS."""
    import pulp

    available = pulp.listSolvers(onlyAvailable=True)
    name = next(name for name in ("PULP_CBC_CMD", "COIN_CMD", "HiGHS") if name in available)
    return pulp.getSolver(name, msg=False)


def _solve_ilp(problem: Problem, limit: int | None, usages: list[Any], solver: Any) -> Any:
    import pulp

    ilp, objective = pulp.LpProblem("alpa", pulp.LpMinimize), []
    arrays = (*problem.costs, *(edge.costs for edge in problem.edges))
    scale = 1e6 / (max(array[np.isfinite(array)].max(initial=0) for array in arrays) or 1)

    def one_hot(name: str, costs: Any) -> dict[tuple[int, ...], Any]:
        variables = {}
        for index in map(tuple, np.argwhere(np.isfinite(costs)).tolist()):
            variables[index] = ilp.add_variable(f"{name}_{len(variables)}", 0, 1, "Integer")
            objective.append(float(costs[index]) * scale * variables[index])
        ilp.addConstraint(pulp.lpSum(variables.values()) == 1)
        return variables

    nodes = [one_hot(f"s{node}", costs) for node, costs in enumerate(problem.costs)]
    for number, (first, second, costs) in enumerate(problem.edges):
        entries = one_hot(f"e{number}", costs)
        for axis, node in enumerate((first, second)):
            lines: dict[int, list[Any]] = {}
            for index, variable in entries.items():
                lines.setdefault(index[axis], []).append(variable)
            for choice, line in lines.items():
                ilp.addConstraint(pulp.lpSum(line) <= nodes[node].get((choice,), 0))
    for step in sorted({start for _, start, _, _ in usages}) if limit is not None else ():
        held = [
            sizes[choice] * variable
            for node, start, end, sizes in usages
            if start <= step < end
            for (choice,), variable in nodes[node].items()
        ]
        if held:
            ilp.addConstraint(pulp.lpSum(held) <= limit)
    ilp.setObjective(pulp.lpSum(objective))
    ilp.solve(solver)
    taken = [[i for (i,), s in node.items() if (s.varValue or 0) > 0.5] for node in nodes]
    return [choices[0] for choices in taken] if all(taken) else None


def _serve(folder: Path) -> None:
    problem, solver = read_iopddl(folder / "problem.json"), _pulp_solver()
    limit, usages = json.loads((folder / "memory.json").read_text())
    began = time.perf_counter()
    choices = _solve_ilp(problem, limit, usages, solver)
    seconds = time.perf_counter() - began
    (folder / "reply.json").write_text(json.dumps([choices, seconds, solver.name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--time-limit", type=float, default=600.0, metavar="SECONDS")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return _serve(arguments.file)
    problem = read_iopddl(arguments.file)
    began = time.perf_counter()
    ours = solve(problem, time_limit=arguments.time_limit)
    print(f"planner: cost {ours.cost:.9g} in {time.perf_counter() - began:.2f} s", flush=True)
    theirs = solve_with_alpa(problem, arguments.time_limit)
    print(f"Alpa's ILP with {theirs.solver}: cost {theirs.cost:.9g} in {theirs.seconds:.2f} s")


if __name__ == "__main__":
    main()
