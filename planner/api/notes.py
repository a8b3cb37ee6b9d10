"""What a plan must say about its program."""

import warnings
from typing import Any

from planner.errors import PlannerWarning
from planner.graph.ir import Graph, Op, Role
from planner.rules.registry import has_rule


def _has_arrays(graph: Graph, op: Op) -> bool:
    return any(graph.types[value].size > 1 for value in op.operands + op.results)


def graph_notes(graph: Graph) -> list[str]:
    """A primitive without a rule also warns."""
    notes: dict[Any, str] = {}
    for op in graph.ops:
        if op.role is Role.REGION and not graph.scopes[op.detail[0]].counted:
            where = op.source()
            notes[where] = (
                f"The while loop at {where} is counted as one trip: its count is unknown."
            )
        elif op.role is Role.PRIMITIVE:
            primitive = op.eqn.primitive
            if primitive not in notes and not has_rule(primitive) and _has_arrays(graph, op):
                notes[primitive] = (
                    f"{primitive.name} at {op.source()} has no rule, so it runs replicated."
                )
                warnings.warn(
                    f"{notes[primitive]} To have it split, use planner.register_rule, or wrap the "
                    "function that calls it in planner.shardable.",
                    PlannerWarning,
                    stacklevel=2,
                )
    return list(notes.values())
