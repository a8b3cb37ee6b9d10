"""All that pricing needs to know of a program, whatever its shardings are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from planner.analysis.liveness import Liveness, Storage
from planner.analysis.padding import Padding
from planner.analysis.program import Program
from planner.analysis.slack import Slack, find_slack
from planner.analysis.tasks import Task, find_tasks
from planner.backend import optimization
from planner.graph.ir import Graph, Op, OpKind, Type
from planner.hardware.costs import CostModel
from planner.rules.factors import Work
from planner.target.resolving import Target


class TransferPricing(NamedTuple):
    """What makes one reshard cheaper than its collectives would be alone."""

    window: float = 0.0
    """The seconds of compute that it may hide behind."""
    combined: bool = False
    """Whether nothing waits for it, so that the compiler may send it together with others."""
    sent_as: Type | None = None
    """The type that the value travels in, if the compiler narrows it first."""
    share: float = 1.0
    """Its part of a collective that carries other values too."""
    in_matmul: bool = False
    """Whether its window is the time of the very product that reads or makes the value."""

    @property
    def onward(self) -> "TransferPricing":
        """For the way from a shared copy to one of its uses, which waits for it."""
        return TransferPricing(sent_as=self.sent_as)


@dataclass(frozen=True, eq=False)
class Workload:
    """A program with its analyses. The ILP and the simulator both price from these."""

    program: Program
    liveness: Liveness
    tasks: list[Task]
    """By operation."""
    least_seconds: list[float]
    """By operation: its exposed time if it is split as far as it can be."""
    slack: Slack
    padding: Padding
    costs: CostModel

    @classmethod
    def of(
        cls,
        program: Program,
        liveness: Liveness,
        target: Target,
        hosted: frozenset[int] = frozenset(),
    ) -> "Workload":
        """It holds for any mesh of the target's devices. `hosted` is as for `find_tasks`."""
        tasks, costs = find_tasks(program, liveness, target.costs, hosted), target.costs
        times = {task: task.least_seconds(costs, target.mesh.size) for task in set(tasks)}
        least = [times[task] for task in tasks]
        overlap = target.optimizations.get(optimization.OVERLAP)
        across = bool(overlap and overlap.across_trips)
        slack = find_slack(program, liveness, tasks, least, across_trips=across)
        if optimization.COLLECTIVE_COMBINING not in target.optimizations:
            slack = replace(slack, together={})
        if optimization.COLLECTIVE_MATMUL not in target.optimizations:
            slack = replace(slack, products={})
        if not overlap:
            slack = replace(slack, windows=dict.fromkeys(slack.windows, 0.0), exposed_copies={})
        for index, share in slack.exposed_copies.items():
            least[index] *= share
        return cls(
            program, liveness, tasks, least, slack, Padding(program, target.mesh.size), costs
        )

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @cached_property
    def constant_bytes(self) -> int:
        """Of the closed-over arrays, which every device holds whole."""
        graph = self.graph
        # JAX makes one that repeats a single number by a broadcast.
        held = (v for v, array in graph.constants.items() if any(getattr(array, "strides", [1])))
        kinds = {id(graph.constants[v]): graph.types[v] for v in held if graph.uses[v]}
        return sum(kind.nbytes for kind in kinds.values() if kind.shape)

    @cached_property
    def is_light(self) -> list[bool]:
        """By operation: whether it is ready as soon as its operands are, and can wait as long as
        its results, unless it has collectives inside."""
        stored = {v for v, each in enumerate(self.liveness.storage) if each is not Storage.FUSED}
        arrays = {value for value, kind in enumerate(self.graph.types) if kind.shape}

        def is_light(op: Op, task: Task) -> bool:
            if op.kind is not OpKind.PRIMITIVE or task.host_way:
                return True
            moves = task.rule.work in (Work.VIEW, Work.CHEAP)
            is_free = stored.isdisjoint(op.results) or arrays.isdisjoint(op.operands + op.results)
            return bool(op.results) and (moves or is_free)

        return list(map(is_light, self.graph.ops, self.tasks))

    def pricing(self, value: int, users: Sequence[int]) -> TransferPricing:
        """For a reshard of `value` that serves these operations, and runs before the first."""
        if self.slack.constant[value]:
            return TransferPricing()
        kind, sent_as = self.graph.types[value], None
        if self.is_narrowed(value, users):
            sent_as = kind.cast(self.costs.matmul_dtype(kind.dtype))
        windows = self.slack.windows
        window = windows.get((value, users[0]))
        product = self.slack.products.get((value, users[0]), 0.0)
        is_operand = bool(self.program.rules[users[0]].flops)
        if product and (window is None or (is_operand and product > 2 * window)):
            return TransferPricing(product, sent_as=sent_as, in_matmul=True)
        if window is None:
            return TransferPricing(sent_as=sent_as, share=1 / self.slack.together.get(value, 1))
        if window and self.graph.ops[users[0]].scope:  # the products of a trip all lend their time
            window = sum(windows.get((value, user), 0.0) for user in set(users))
        return TransferPricing(window, True, sent_as)

    def is_narrowed(self, value: int, users: Sequence[int]) -> bool:
        """Whether the compiler rounds a value to its matmuls' type before it sends it to these."""
        dtype = self.graph.types[value].dtype
        narrower = self.costs.matmul_dtype(dtype)
        if narrower == dtype or self.program.may_be_partial(value):
            return False
        return bool(users) and all(self._rounds(user, narrower) for user in users)

    def _rounds(self, index: int, dtype: Any) -> bool:
        """Whether an operation is a default-precision product or a cast, or only feeds such."""
        op, rule = self.graph.ops[index], self.program.rules[index]
        if op.primitive == "convert_element_type":
            return bool(self.graph.types[op.results[0]].dtype == dtype)
        if op.results and (op.primitive in ("gather", "rev") or rule.work is Work.VIEW):
            uses = self.graph.uses[op.results[0]]
            return bool(uses) and all(self._rounds(user, dtype) for user, _ in uses)
        return rule.multiplies and op.eqn.params.get("precision", "none given") is None
