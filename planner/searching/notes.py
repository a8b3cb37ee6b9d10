"""What a plan must say about its program."""

import functools
import warnings

from planner.analysis.program import Program
from planner.errors import PlannerWarning
from planner.graph.ir import OpKind
from planner.rules.bodies import doubts
from planner.rules.registry import has_rule


def program_notes(program: Program) -> list[str]:
    return [*doubt_notes(program), *_rule_notes(program)]


def doubt_notes(program: Program) -> dict[str, str]:
    """A sentence on each operation whose price may be far off, with its source line."""
    return {
        f"{name} at {source} {reason}.": source
        for name, source, reason in doubts(program.graph, program.rules)
    }


def _rule_notes(program: Program) -> list[str]:
    """On each primitive that has no rule and could not be opened, which also warns."""
    graph, notes, is_known = program.graph, {}, functools.cache(has_rule)
    for op, rule in zip(graph.ops, program.rules, strict=True):
        if op.kind is not OpKind.PRIMITIVE or (primitive := op.eqn.primitive) in notes:
            continue
        values = op.operands + op.results
        if not is_known(primitive) and any(graph.types[value].size > 1 for value in values):
            fate = "how it splits is left to XLA" if rule.sizes else "it runs replicated"
            notes[primitive] = f"{primitive.name} at {op.source()} has no rule, so {fate}."
            warnings.warn(
                f"{notes[primitive]} To say how it splits, use planner.register_rule, or wrap the "
                "function that calls it in planner.shardable.",
                PlannerWarning,
                stacklevel=2,
            )
    return list(notes.values())
