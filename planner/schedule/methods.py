"""A pass that chooses how each operation is spelled for the compiler."""

from collections.abc import Container
from dataclasses import replace

from planner.graph.ir import EdgeKind, OpKind
from planner.graph.scalars import SCALINGS, scales_terms
from planner.hardware.collectives import ALL_REDUCE, REDUCE_SCATTER
from planner.schedule.instructions import Barrier, Compute, Instruction, Method, Reshard, Schedule


def choose_methods(schedule: Schedule, *, explicit_scatter: bool) -> Schedule:
    """With `explicit_scatter`, XLA cannot be left to make a reduce-scatter from annotations."""
    kinds = (ALL_REDUCE,) if explicit_scatter else (ALL_REDUCE, REDUCE_SCATTER)
    instructions = [each for block in schedule.blocks for each in block]
    # Into uneven blocks, XLA would all-reduce and then slice.
    alone = (
        x for x in instructions if isinstance(x, Reshard) and not _scatters_unevenly(schedule, x)
    )
    at_once = {x.source for x in alone if x.step.kind in kinds and not x.step.sharding.partial}
    at_once.difference_update(*(x.buffers for x in instructions if isinstance(x, Barrier)))

    def spelled(each: Instruction) -> Instruction:
        if isinstance(each, Compute) and (method := _method(schedule, each, at_once)):
            return each._replace(method=method)
        return each

    return replace(schedule, blocks=[list(map(spelled, block)) for block in schedule.blocks])


def _scatters_unevenly(schedule: Schedule, reshard: Reshard) -> bool:
    return reshard.step.kind == REDUCE_SCATTER and reshard.target in schedule.uneven


def _method(schedule: Schedule, compute: Compute, at_once: Container[int]) -> Method | None:
    """`at_once` has the partial sums that annotations alone can reduce, in their first step."""
    graph, buffers = schedule.graph, schedule.buffers
    op, rule = graph.ops[compute.op], schedule.workload.program.rules[compute.op]
    if op.kind is not OpKind.PRIMITIVE:
        guarded = schedule.guards.forward and schedule.workload.liveness.fusion.transposes_stacks
        is_slice = op.kind is OpKind.SOURCE and graph.edge_kind(op) is EdgeKind.SLICED
        return Method.ROW_MAJOR if guarded and is_slice else None
    if rule.local and rule.runs_locally(schedule.split(compute)):
        return Method.LOCAL
    if not any(buffers[each].sharding.partial for each in compute.operands + compute.results):
        return None
    operands = (buffers[each] for each in compute.operands)
    takes_terms = any(each.partial and value not in graph.constants for value, each in operands)
    split = sum(bool(compute.assignment[factor]) for factor in rule.reduction_factors)
    if split and any(buffers[each].sharding.partial for each in compute.results):
        # XLA would all-reduce a sum over two split dimensions once for each.
        by_hand = takes_terms or (split > 1 and not rule.flops) or compute.results[0] not in at_once
        return Method.ON_BLOCKS if by_hand else Method.UNSTACKED
    if takes_terms and op.primitive in SCALINGS and not scales_terms(graph, op, *rule.linear):
        return Method.ON_TOTAL
    return Method.EACH_TERM if takes_terms else None
