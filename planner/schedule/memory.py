"""The simulator's count of what one device holds. Time here is an operation's index."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from planner.analysis.liveness import Storage
from planner.graph.ir import EdgeKind, OpKind
from planner.hardware.collectives import ALL_GATHER, PERMUTE
from planner.schedule.instructions import Reshard, Schedule
from planner.sharding.steps import LOCAL


class Allocation(NamedTuple):
    """A buffer in memory, from the operation `start` up to the operation `end`."""

    buffer: int
    start: int
    end: int
    nbytes: int
    inside: bool = False
    """It is what the operation `start` holds within itself, and the buffer is only a result's."""


@dataclass(frozen=True)
class LiveBytes:
    """What one device holds over a step."""

    allocations: tuple[Allocation, ...]
    constant_bytes: int
    hoistable: tuple[Allocation, ...]
    """What gathers would add if each were done as its scope starts, as a compiler might."""
    ops: tuple[int, ...] = ()
    """The operation that runs at each moment, if they do not run in program order."""

    @cached_property
    def held(self) -> list[int]:
        """The bytes at each operation."""
        return self._total(self.allocations)

    @cached_property
    def peak_bytes(self) -> int:
        return max(self.held)

    @property
    def peak_if_hoisted(self) -> int:
        return max(self._total(self.allocations + self.hoistable))

    def op_at(self, moment: int) -> int:
        return self.ops[moment] if self.ops else moment

    def at_peak(self) -> list[Allocation]:
        moment = self.held.index(self.peak_bytes)
        return [each for each in self.allocations if each.start <= moment < each.end]

    def _total(self, allocations: tuple[Allocation, ...]) -> list[int]:
        changes = [0] * (max((each.end for each in allocations), default=0) + 1)
        changes[0] = self.constant_bytes
        for _, start, end, nbytes, _ in allocations:
            changes[start] += nbytes
            changes[end] -= nbytes
        return list(itertools.accumulate(changes))


def live_bytes(schedule: Schedule) -> LiveBytes:
    """Each buffer lives from where `Liveness` or a reshard fills it to its last reader."""
    graph, liveness, buffers = schedule.graph, schedule.workload.liveness, schedule.buffers
    local_bytes = functools.cache(lambda kind, each: each.local_bytes(kind, schedule.sizes))
    nbytes = [local_bytes(graph.types[value], sharding) for value, sharding in buffers]
    starts: dict[int, int] = {}
    ends = [0] * len(buffers)
    made: set[int] = set()
    for each in schedule.in_program_order:
        index = each.op
        if isinstance(each, Reshard):
            source, target, sent_as = each.source, each.target, each.pricing.sent_as
            if sent_as and each.step.kind == ALL_GATHER:
                nbytes[target] = local_bytes(sent_as, each.step.sharding)
            ends[source] = max(ends[source], index)
            # A slice of something that is not in memory is fused as well.
            if each.step.kind not in LOCAL or source in starts:
                starts[target] = index
            if nbytes[target] > nbytes[source]:
                ends[target] = index + 1
            continue
        for buffer in each.operands:
            ends[buffer] = max(ends[buffer], liveness.reads_until[index] + 1)
        made.update(each.results)
        for buffer in each.results:
            value, op = buffers[buffer].value, graph.ops[index]
            if liveness.storage[value] in (Storage.OWN, Storage.KEPT):
                starts[buffer] = liveness.live_start[value]
            if liveness.storage[value] is Storage.KEPT:
                ends[buffer] = liveness.live_end(value)
            elif op.kind is OpKind.SOURCE and graph.is_outer(op):
                ends[buffer] = index  # a loop needs its carries even if nothing reads them after

    own = made.union(map(schedule.at_edge, graph.results))
    found = []
    for buffer, start in starts.items():
        value = buffers[buffer].value
        end = (
            liveness.live_end(value) if value in liveness.brief and buffer in made else ends[buffer]
        )
        packing = liveness.packings[value] if buffer in own else liveness.fusion.packing
        found.append(Allocation(buffer, start, end, int(packing * nbytes[buffer])))
    for index, (scratch, end) in liveness.scratch.items():
        compute = schedule.computes[index]
        buffer = (compute.operands + compute.results)[scratch.array]
        kind = schedule.type(buffer)
        size = scratch.nbytes(kind, buffers[buffer].sharding.block(kind.shape, schedule.sizes))
        found.append(Allocation(buffer, index, end, size))
    for index, interior in liveness.interiors.items():
        compute = schedule.computes[index]
        size = interior.nbytes(schedule.split(compute))
        found.append(Allocation(compute.results[0], index, index + 1, size, inside=True))
    for index, compute in schedule.computes.items():
        if compute.collectives and schedule.workload.program.rules[index].sliding:
            halos = sum(each.bytes for each in compute.collectives if each.kind == PERMUTE)
            end = liveness.reads_until[index] + 1
            found.append(Allocation(compute.results[0], index, end, halos, inside=True))

    hoistable = []
    for index, group in itertools.groupby(schedule.reshards, lambda each: each.op):
        reshards = list(group)
        if any(each.hoistable for each in reshards):
            largest = max((each.target for each in reshards), key=nbytes.__getitem__)
            first = liveness.spans[graph.ops[index].scope][0]
            hoistable.append(Allocation(largest, first, index, nbytes[largest]))
    allocations = tuple(each for each in found if each.start < each.end)
    return LiveBytes(allocations, schedule.workload.constant_bytes, tuple(hoistable))


def host_peak(schedule: Schedule, state: Mapping[int, int]) -> int:
    """The most bytes that one device has in its host's memory.

    `state` has the number of the result that takes each argument's place there.
    """
    graph, changes = schedule.graph, Counter[int]()
    reused = {
        graph.at_edge(graph.results[result])
        for argument, result in state.items()
        if graph.edges[graph.arguments[argument]].type.host
    }
    for index, compute in schedule.computes.items():
        op, kind = graph.ops[index], graph.edge_kind(graph.ops[index])
        is_stack = kind is EdgeKind.STACKED and graph.is_outer(op)
        for value, buffer in zip(op.results, compute.results, strict=True):
            readers = [graph.edge_kind(graph.ops[user]) for user, _ in graph.uses[value]]
            is_copy = op.primitive == "device_put" and EdgeKind.STACKED not in readers
            if graph.types[value].host and (is_copy or is_stack or kind is EdgeKind.ARGUMENT):
                stays = kind is EdgeKind.ARGUMENT
                end = len(graph.ops) if stays else schedule.workload.liveness.last_read[value]
                changes[index] += schedule.nbytes(buffer) * (value not in reused)
                changes[end + 1] -= schedule.nbytes(buffer) * (value not in reused)
    return max(itertools.accumulate(changes[moment] for moment in sorted(changes)), default=0)
