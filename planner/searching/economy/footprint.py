"""What a program would take if all its values and all its work were split evenly."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.analysis.liveness import Storage
from planner.analysis.workload import Workload


class Footprint(NamedTuple):
    """On one device. No plan is quicker, and few are smaller."""

    seconds: float
    held: NDArray[np.float64]
    """The bytes at each operation."""

    @property
    def peak(self) -> float:
        return float(self.held.max())

    @classmethod
    def of(cls, workload: Workload, devices: int) -> "Footprint":
        graph, liveness = workload.graph, workload.liveness
        changes = np.zeros(len(graph.ops) + 3)

        def hold(start: int, end: int, nbytes: float) -> None:
            changes[min(start, end)] += nbytes
            changes[end] -= nbytes

        for value, storage in enumerate(liveness.storage):
            if storage in (Storage.OWN, Storage.KEPT) and graph.producers[value] >= 0:
                nbytes = graph.types[value].nbytes * liveness.packings[value] / devices
                hold(liveness.live_start[value], liveness.live_end(value), nbytes)
        for index, (scratch, end) in liveness.scratch.items():
            op = graph.ops[index]
            kind = graph.types[(op.operands + op.results)[scratch.array]]
            hold(index, end, scratch.nbytes(kind, kind.shape) / devices)
        for index, interior in liveness.interiors.items():
            is_local = graph.ops[index].primitive == "shard_map"
            hold(index, index + 1, interior.unsplit / (1 if is_local else devices))
        runs = graph.runs_given(workload.least_seconds)
        pairs = zip(graph.ops, workload.least_seconds, strict=True)
        seconds = math.fsum(runs[op.scope] * each for op, each in pairs)
        return cls(seconds, np.cumsum(changes) + workload.constant_bytes)


def gathered_bytes(workload: Workload) -> float:
    """About what the whole copies of split weights take at once: those in use and the next."""
    graph, by_scope = workload.graph, dict[int, dict[int, int]]()
    for op, rule in zip(graph.ops, workload.program.rules, strict=True):
        weights = [value for value in op.operands if workload.slack.early[value]]
        if rule.flops and weights:
            smallest = min(weights, key=lambda value: graph.types[value].nbytes)
            by_scope.setdefault(op.scope, {})[smallest] = graph.types[smallest].nbytes
    sizes = ([*each.values()] for each in by_scope.values())
    return max((min(2 * sum(each), 4 * max(each)) for each in sizes), default=0)
