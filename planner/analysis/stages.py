"""Reads a pipeline off a program that has one."""

from collections.abc import Iterator

from planner.analysis.program import Program
from planner.graph.ir import Graph


def stage_factors(program: Program) -> Iterator[tuple[int, int, str]]:
    """Each operation that the stages run side by side, with their factor and their mesh axis."""
    graph = program.graph
    axis = next((scope.axis for scope in graph.scopes if scope.axis), "")
    for index, (op, rule) in enumerate(zip(graph.ops, program.rules, strict=True)) if axis else ():
        if op.results and (stage := graph.types[op.results[0]].stage) is not None:
            minors = {f for dims in rule.operands + rule.results for dim in dims for f in dim[1:]}
            if len(own := rule.results[0][stage]) == 1 and own[0] not in minors:
                yield index, own[0], axis


def busy_shares(graph: Graph) -> list[float]:
    """By scope: the share of its runs that is of use, which in a pipeline leaves out the bubble."""
    shares = [1.0]
    for scope in graph.scopes[1:]:
        shares.append(shares[scope.parent] * scope.busy)
    return shares
