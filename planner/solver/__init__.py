"""Picks one choice for each node of a graph at the least cost, within a memory limit.

Numbers only: nothing here imports JAX. docs/architecture.md explains the method. These names are
for the planner's other packages: users reach the solver through `planner solve`.
"""

from planner.solver.api import solve
from planner.solver.engine import check_solver
from planner.solver.iopddl import read_iopddl, write_iopddl
from planner.solver.peak import least_peak
from planner.solver.problem import Edge, Infeasible, NoAnswer, Problem, Solution, Usage, evaluate
from planner.solver.sketch import Sketch, sketch

__all__ = [
    "Edge",
    "Infeasible",
    "NoAnswer",
    "Problem",
    "Sketch",
    "Solution",
    "Usage",
    "check_solver",
    "evaluate",
    "least_peak",
    "read_iopddl",
    "sketch",
    "solve",
    "write_iopddl",
]
