"""Says why `jax.jit` leaves an array or an operation whole along some mesh axes."""

from planner.graph import sources
from planner.graph.ir import Op, OpKind
from planner.rules.registry import UNSPLIT
from planner.searching.plan_data import PlanData
from planner.sharding.specs import Axes


class JitReasons:
    """Answers for an estimate what `Reasons` does for a search, which has prices to go by."""

    def __init__(self, plan: PlanData) -> None:
        self.schedule, self.graph = plan.schedule, plan.schedule.graph
        edges = self.graph.arguments + self.graph.results
        self.stated = {edge for n, edge in enumerate(edges) if plan.executable.is_stated(n)}

    def demand(self, buffer: int) -> str:
        """Who has asked for an array's sharding, if anyone has."""
        graph, value = self.graph, self.schedule.buffers[buffer].value
        ends = [graph.producers[value], *(user for user, _ in graph.uses[value])]
        return next(filter(None, (self._author(graph.ops[end]) for end in ends if end >= 0)), "")

    def of_buffer(self, buffer: int, axes: Axes) -> str:
        """Why an array in memory is the same on the devices along `axes`."""
        graph, computes = self.graph, self.schedule.computes
        value = self.schedule.buffers[buffer].value
        if (index := graph.producers[value]) < 0:
            return "it is closed over: pass it as an argument"
        readers = [
            graph.ops[n] for n, at in graph.uses[value] if computes[n].operands[at] == buffer
        ]
        if buffer not in computes[index].results:
            if not readers:
                return "it is a step on XLA's way between two layouts"
            name = readers[0].primitive or "the code"
            return f"XLA reshards it so for {name} at {sources.lines(readers[0])[0]}"
        if who := self.demand(buffer):
            return f"given so by {who}"
        return self.of_operation(index, axes)

    def of_operation(self, index: int, axes: Axes) -> str:
        """Why the devices along `axes` all compute the same."""
        op = self.graph.ops[index]
        if op.primitive in UNSPLIT:
            return f"{op.primitive} is never split: {UNSPLIT[op.primitive]}"
        if who := self._author(op):
            return f"given so by {who}"
        return f"XLA propagates no sharding over {' or '.join(axes)} to it"

    def _author(self, op: Op) -> str:
        if op.edge in self.stated:
            return "its own sharding"
        if op.kind is OpKind.PIN or op.primitive == "shard_map":
            return f"the {op.primitive or 'sharding constraint'} at {sources.lines(op)[0]}"
        return ""
