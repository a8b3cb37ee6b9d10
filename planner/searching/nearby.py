"""A quick answer to a `what_if` whose constraints cost next to nothing.

More constraints make no plan quicker. So one that meets them, and is as quick as the plan that had
none, needs no further search. It is looked for among that plan's own splits.
"""

from dataclasses import replace

from planner.constraints.pins import find_demands
from planner.errors import PlannerError
from planner.formulation.guides import Guide
from planner.formulation.space import SearchSpace
from planner.frontend.request import PlanRequest
from planner.frontend.state import state_pairs
from planner.searching.deadline import Deadline
from planner.searching.fit import MemoryFit
from planner.searching.plan_data import Measure, PlanData
from planner.searching.preparation import Prepared
from planner.tuning import BUDGETS


def nearby(request: PlanRequest, plan: PlanData, measure: Measure) -> PlanData | None:
    """`request` is that of `plan` with more demands on its shardings, and no others."""
    if plan.gap is None or plan.timed_out or plan.request.options.saved:
        return None  # it may not be the best that a search would find here
    if plan.variant.pipeline:
        return None  # some demands rule a pipeline out
    workload = plan.schedule.workload
    pairs = dict(state_pairs(workload.graph, request.places, request.traced.places))
    try:
        demands = find_demands(request, workload.program, pairs)
    except PlannerError:  # another variant may meet them
        return None
    prepared = Prepared(request, plan.variant, workload, pairs, demands, False, 0.0)
    fit = MemoryFit(prepared, Deadline(request.options.time_limit))
    fit.rounds.optional = True
    if not fit.widening.follow(_guide(fit.rounds.space, plan)):
        return None
    found = fit.within(fit.limit, (1 + BUDGETS.gain) * plan.objective)
    if found is None or found.seconds > (1 + BUDGETS.tolerance) * plan.seconds:
        return None
    if fit.needed(found, measure) > fit.limit:
        return None
    gap = 1 - (1 - plan.gap) * min(plan.seconds / (found.plan.seconds or 1), 1)
    return replace(found.plan, gap=gap)


def _guide(space: SearchSpace, plan: PlanData) -> Guide:
    """Nodes whose splits are no longer allowed have all candidates, as do their neighbours."""
    domains, sizes = space.nodes.domains, plan.schedule.sizes
    computes = reversed(plan.schedule.computes.values())  # a node has its first one's factors
    splits = {space.nodes.of[each.op]: each.assignment for each in computes}
    moved = {
        node
        for node, split in splits.items()
        if domains[node].spread
        or any(a not in (None, b) for a, b in zip(domains[node].fixed, split, strict=False))
    }
    joined = [{link.source.node, link.target.node} for link in space.links]
    joined += [
        {share.source.node, *(end.node for group in share.groups for end in group.targets)}
        for share in space.shares
    ]
    near = moved.union(*(nodes for nodes in joined if nodes & moved))
    free = {domains[node] for node in near}
    kept = [node for node in splits if domains[node] not in free]
    guide = Guide(sizes, tuple((axis,) for axis in sizes))
    return guide.narrowed([domains[node] for node in kept], [splits[node] for node in kept])
