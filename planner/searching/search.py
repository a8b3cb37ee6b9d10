"""One whole search: the mesh if it is open, the variant and its shardings, and then a pipeline."""

from planner.frontend.request import PlanRequest
from planner.progress import Progress
from planner.searching.bounds import check_bounds
from planner.searching.deadline import Deadline
from planner.searching.economy.bargaining import Bargain
from planner.searching.fit import MemoryFit
from planner.searching.meshes.choice import chosen
from planner.searching.pipelining import choice, wishes
from planner.searching.plan_data import Measure, PlanData
from planner.searching.variants import best_plan
from planner.transforms.pipelines.layers import Obstacle


def searched(request: PlanRequest, measure: Measure) -> PlanData:
    """The quickest plan that is found within the request's limits, or else an error."""
    deadline = Deadline(request.options.time_limit)
    with Progress(request.options.name) as progress:
        if wish := request.options.pipeline:
            try:
                if request.meshes is None:
                    return choice.forced(request, deadline, progress, measure)
                return chosen(request, deadline, progress, measure, lambda draft: None)
            except Obstacle as obstacle:
                raise wishes.refusal(wish, request, obstacle) from None
        rival = choice.Rival(request, deadline, progress, measure)
        if request.meshes is not None:
            plan = chosen(request, deadline, progress, measure, rival.early)
        else:
            bargain = Bargain(request)
            fit = MemoryFit(bargain.prepared(request), deadline, progress)
            if request.options.cutoff is not None:
                check_bounds(fit, request.options.cutoff)
            draft = fit.within(fit.limit)
            plan = (draft and rival.early(draft)) or best_plan(bargain, fit, measure)
        return plan if plan.variant.pipeline else rival.final(plan)
