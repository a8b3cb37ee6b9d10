"""A closed form for a pipeline's step, good enough to tell which pipelines to search."""

import math
from collections import Counter

from planner import tuning
from planner.analysis.workload import Workload
from planner.graph.ir import Phase
from planner.hardware.collectives import ALL_GATHER, PERMUTE
from planner.target.resolving import Target

_SLIGHT = 0.01
"""A product with a smaller share of the largest one's work says nothing about the layers."""


class Outlook:
    """Read off the forward products of weights, in a program that has no pipeline.

    `parts` are the microbatches that the planner has already cut its batch into.
    """

    def __init__(self, workload: Workload, parts: int = 1) -> None:
        graph, rules, early = workload.graph, workload.program.rules, workload.slack.early
        found, by_scope = [], Counter[int]()
        for op, rule in zip(graph.ops, rules, strict=True):
            weights = [value for value in op.operands[:2] if early[value]]
            if (
                rule.flops * graph.runs[op.scope] >= 1
                and len(weights) == 1
                and op.phase in (Phase.FORWARD, Phase.PLAIN)
            ):
                given = next((v for v in op.operands[:2] if not early[v]), weights[0])
                sizes = graph.types[given], graph.types[weights[0]].size * graph.runs[op.scope]
                found.append((rule.flops * graph.runs[op.scope], *sizes))
                by_scope[op.scope] += int(found[-1][0])
        most = max((flops for flops, _, _ in found), default=0)
        arrays = [kind for flops, kind, _ in found if flops > _SLIGHT * most and kind.shape]
        carry = min(arrays, key=lambda kind: kind.nbytes, default=None)
        self.batch, self.handed = (
            (carry.shape[0] * parts, carry.nbytes * parts) if carry else (1, 0)
        )
        """The examples, and the bytes that one layer hands the next for all of them."""
        self.weights = sum(size for _, _, size in found) / parts
        self.passes = 1 + any(op.phase is Phase.BACKWARD for op in graph.ops)
        scope = max(by_scope, key=by_scope.__getitem__, default=0)
        is_scanned = scope and not graph.scopes[scope].parts
        self.layers = graph.scopes[scope].trips if is_scanned else None
        looped = sum(n for s, n in by_scope.items() if s and not graph.scopes[s].parts)
        self.share = looped / by_scope.total() if is_scanned else 1.0
        """Of the work: what is in the layers."""

    def counts(self, target: Target, axis: str, work: float) -> list[int]:
        """The numbers of microbatches that divide the batch, the most promising first."""
        most = min(self.batch, tuning.MOST_MICROBATCHES)
        counts = [n for n in range(2, most + 1) if self.batch % n == 0]
        counts = [n for n in counts if self.batch // n % _replicas(target, axis) == 0] or counts
        return sorted(counts, key=lambda count: self.seconds(target, axis, count, work))

    def replica_bytes(self, target: Target, axis: str) -> float:
        """What a device holds beyond its even share: copies of weights, and sums of gradients."""
        return (
            (4 * self.passes - 2) * self.weights * (_replicas(target, axis) - 1) / target.mesh.size
        )

    def seconds(self, target: Target, axis: str, count: int, work: float) -> float:
        """For a step that takes `work` if nothing crosses the axis, and no device is idle."""
        stages, devices, costs = target.mesh.shape[axis], target.mesh.size, target.costs
        ticks, handed = count + stages - 1, self.handed * stages / devices
        filled = math.ceil(self.layers / stages) * stages / self.layers if self.layers else 1.0
        layers = work * self.share * filled * ticks / count
        traffic = tuning.TICK_TRAFFIC[self.passes - 1] * self.weights / devices
        tick = traffic / target.profile.memory_bandwidth
        tick += self.passes * costs.collective_seconds(PERMUTE, (axis,), handed / count)
        ends = 2 * self.passes * costs.collective_seconds(ALL_GATHER, (axis,), handed)
        return float(work * (1 - self.share) + layers + ticks * tick + ends)


def _replicas(target: Target, axis: str) -> int:
    """The pipelines that run side by side, where other axes cross the stages' slow link too.

    No tick can afford to send anything along those.
    """
    link = target.topology.spans((axis,))[0].link
    others = target.topology.spans([each for each in target.sizes if each != axis])
    is_slow = any(span.link.bandwidth > link.bandwidth for span in others)
    return math.prod(span.size for span in others if span.link == link) if is_slow else 1
