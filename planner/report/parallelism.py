"""Measures what each mesh axis does in a plan."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from planner.analysis.roles import Role, Roles
from planner.analysis.usage import DimensionUse, Parallelism
from planner.graph.ir import Phase
from planner.report.facts import AxisUse, Tensor
from planner.schedule.instructions import Schedule
from planner.searching.plan_data import PlanData
from planner.sharding.specs import whole_axis


def measure(
    plan: PlanData, roles: Roles, arguments: Sequence[Tensor], compute: Sequence[float]
) -> list[AxisUse]:
    """What each axis splits of the work and of the arguments. `compute` is by operation."""
    mesh, schedule, usage = plan.boundary.mesh.shape, plan.schedule, roles.usage
    sizes = [roles.graph.types[value].nbytes for value in roles.values[: len(arguments)]]
    totals: Counter[Role] = Counter()
    for tensor, size in zip(arguments, sizes, strict=True):
        totals[tensor.role] += size
    work, (whole, tables) = _work(mesh, schedule, usage, compute), _uses(mesh, schedule, usage)

    def axis(name: str, size: int) -> AxisUse:
        split = [n for n, tensor in enumerate(arguments) if any(name in d for d in tensor.dims)]
        stored: Counter[Role] = Counter()
        for n in split:
            stored[arguments[n].role] += sizes[n]
        weights = totals[Role.WEIGHTS] or 1
        total = sum(work[name].values())
        return AxisUse(
            name,
            size,
            {kind: part / total for kind, part in work[name].items() if part},
            {role: stored[role] / total for role, total in totals.items() if total},
            sum(sizes[n] for n in split if n in whole[name]) / weights,
            sum(sizes[n] for n in split if n in tables[name] - whole[name]) / weights,
        )

    return [axis(name, size) for name, size in mesh.items()]


def _work(
    mesh: Mapping[str, int], schedule: Schedule, usage: DimensionUse, compute: Sequence[float]
) -> dict[str, dict[Parallelism, float]]:
    graph, rules = usage.graph, usage.program.rules
    work: dict[str, dict[Parallelism, float]] = {name: defaultdict(float) for name in mesh}
    for index in usage.products or range(len(graph.ops)):
        op, rule = graph.ops[index], rules[index]
        if not compute[index]:
            continue
        splits = usage.splits(index) if rule.flops else {}
        # An optimizer's own products say nothing about how the model is split.
        optimizer = usage.differentiated and op.phase is Phase.PLAIN
        if optimizer and set(splits.values()) == {Parallelism.TENSOR}:
            continue
        found = dict.fromkeys(mesh, Parallelism.NONE if rule.flops else Parallelism.IDLE)
        for factor, axes in enumerate(schedule.split(schedule.computes[index]).assignment):
            split = splits.get(factor, Parallelism.WORK)
            if not usage.weights and split not in (Parallelism.MANUAL, Parallelism.PIPELINE):
                split = Parallelism.WORK
            found.update(dict.fromkeys(map(whole_axis, axes), split))
        for name, split in found.items():
            work[name][split] += rule.flops * graph.runs[op.scope] or compute[index]
    return work


def _uses(
    mesh: Mapping[str, int], schedule: Schedule, usage: DimensionUse
) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
    """By axis: the weights that are used whole along it, and the tables that are looked up in."""
    whole: dict[str, set[int]] = defaultdict(set)
    tables: dict[str, set[int]] = defaultdict(set)
    for index, positions in usage.weights.items():
        for position in positions:
            value, sharding = schedule.buffers[schedule.computes[index].operands[position]]
            for name in mesh:
                if not any(name in map(whole_axis, axes) for axes in sharding.dims):
                    whole[name].add(usage.roots[value])
                elif not usage.program.rules[index].flops:
                    tables[name].add(usage.roots[value])
    return whole, tables
