"""A schedule as a compiler's own scheduler sees it: kernels, and the arrays that they write.

An operation that is fused has no kernel, and its readers read what it would have read.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.analysis.fusion import ELEMENTWISE, takes_operands
from planner.analysis.liveness import SHUFFLES, Storage
from planner.backend.fusion import Fusion
from planner.estimating import libraries
from planner.graph.ir import EdgeKind, Op, OpKind
from planner.hardware.collectives import ALL_GATHER, PERMUTE
from planner.rules.factors import Work
from planner.schedule.instructions import Barrier, Compute, Region, Reshard, Schedule
from planner.schedule.simulator import Timeline
from planner.sharding.prices import Prices
from planner.sharding.steps import LOCAL


class Stored(NamedTuple):
    """An array in memory."""

    buffer: int
    nbytes: int


@dataclass(eq=False)
class Launch:
    """A kernel, a collective, a barrier, or a whole loop."""

    op: int
    after: list["Launch"]
    reads: frozenset[int]
    """Arrays, by their numbers."""
    writes: list[int] = field(default_factory=list)
    scratch: list[Stored] = field(default_factory=list)
    seconds: float = 0.0
    collective: str = ""
    """Its kind, if it is one."""
    overwrites: bool = False
    """Whether it can write over an array of the same size that it is the last to read."""
    scopes: tuple[int, ...] = ()


class _Source(NamedTuple):
    """Where a buffer's elements come from."""

    arrays: frozenset[int] = frozenset()
    makers: tuple[Launch, ...] = ()
    is_shuffled: bool = False
    """Whether some are read in another order than they lie in."""


class Launches:
    """Those of one schedule, by scope and in program order."""

    def __init__(
        self, schedule: Schedule, timeline: Timeline, prices: Prices, compiler: Fusion
    ) -> None:
        self.schedule, self.graph, self.prices = schedule, schedule.graph, prices
        self.compiler, self.liveness = compiler, schedule.workload.liveness
        self.rules = schedule.workload.program.rules
        self.blocks: list[list[Launch]] = [[] for _ in self.graph.scopes]
        self.arrays: list[Stored] = []
        self.lasting: set[int] = set()
        """The arrays that are held to the end: results, and arguments that no result takes over."""
        self._unclaimed = Counter(schedule.nbytes(schedule.at_edge(e)) for e in self.graph.results)
        """By size: how many results have yet to be given a donated argument's memory."""
        self._sources: dict[int, _Source] = defaultdict(_Source)
        self._entering: dict[int, _Source] = defaultdict(_Source)
        """By edge: what its region reads, and a carry or a stack writes too."""
        self._regions: dict[int, Launch] = {}
        self._seconds: dict[int, float] = defaultdict(float)
        for event in timeline.events:
            if isinstance(event.instruction, Compute):
                self._seconds[event.instruction.op] += event.seconds
        self._readers: dict[int, list[Compute | Reshard]] = defaultdict(list)
        for each in schedule.in_program_order:
            for buffer in each.operands if isinstance(each, Compute) else (each.source,):
                self._readers[buffer].append(each)
        self._fused, self._spread = libraries.fused_values(schedule.workload, compiler)
        others = [x for block in schedule.blocks for x in block if isinstance(x, Barrier | Region)]
        for one in sorted([*schedule.in_program_order, *others], key=lambda each: each.op):
            if isinstance(one, Reshard):
                self._reshard(one)
            elif isinstance(one, Barrier):
                self._barrier(one)
            elif isinstance(one, Region):
                self._region(one)
            elif (op := self.graph.ops[one.op]).edge >= 0:
                self._edge_end(one, op)
            else:
                self._compute(one, op)

    def _joined(self, buffers: Iterable[int]) -> _Source:
        return _merged([self._sources[buffer] for buffer in buffers])

    def _launch(self, index: int, source: _Source) -> Launch:
        launch = Launch(index, list(source.makers), source.arrays)
        self.blocks[self.graph.ops[index].scope].append(launch)
        return launch

    def _array(self, buffer: int, nbytes: int | None = None) -> int:
        kind = self.schedule.type(buffer)
        if nbytes is None:
            nbytes = 0 if kind.host or kind.opaque else self.schedule.nbytes(buffer)
        self.arrays.append(Stored(buffer, nbytes))
        return len(self.arrays) - 1

    def _write(self, launch: Launch, buffer: int, nbytes: int | None = None) -> _Source:
        launch.writes.append(array := self._array(buffer, nbytes))
        return _Source(frozenset([array]), (launch,))

    def _reshard(self, each: Reshard) -> None:
        source, step = self._sources[each.source], each.step
        if step.kind in LOCAL and (not source.arrays or self._is_taken_in(each.target)):
            self._sources[each.target] = source
            return
        launch = self._launch(each.op, source)
        is_narrowed = each.pricing.sent_as is not None and step.kind == ALL_GATHER
        nbytes = min(step.nbytes, self.schedule.nbytes(each.target)) if is_narrowed else None
        self._sources[each.target] = self._write(launch, each.target, nbytes)
        if step.kind not in LOCAL:
            launch.collective = step.collective
            launch.seconds = self.prices.cost(step.collective, step.axes, step.nbytes)
            sizes = [self.schedule.nbytes(buffer) for buffer in (each.source, each.target)]
            if (widening := step.nbytes // max(*sizes, 1)) > 1:  # it travels in a wider type
                launch.scratch.append(Stored(each.target, widening * sum(sizes) - sum(sizes)))
            else:
                launch.overwrites = True

    def _is_taken_in(self, buffer: int) -> bool:
        """Whether all that read a buffer could compute it as they go."""
        for each in self._readers[buffer]:
            if isinstance(each, Reshard):
                return False
            op, rule = self.graph.ops[each.op], self.rules[each.op]
            if rule.work is Work.VIEW and op.edge < 0:
                if not all(map(self._is_taken_in, each.results)):
                    return False
            elif op.edge >= 0:
                if self.graph.edge_kind(op) is not EdgeKind.STACKED:
                    return False
            elif not (rule.work is Work.REDUCE or takes_operands(rule, self.compiler)):
                return False
        return True

    def _barrier(self, each: Barrier) -> None:
        launch = self._launch(each.op, self._joined(each.buffers)._replace(arrays=frozenset()))
        for buffer in each.buffers:
            self._sources[buffer] = self._sources[buffer]._replace(makers=(launch,))

    def _region(self, each: Region) -> None:
        graph = self.graph
        edges = graph.scopes[each.scopes[0]].edges
        for edge in edges:
            if graph.edges[edge].kind is EdgeKind.STACKED and graph.edge_ops[edge]:
                (stack,) = self.schedule.computes[graph.edge_ops[edge][-1]].results
                self._entering[edge] = self._write(self._launch(each.op, _Source()), stack)
        launch = self._launch(each.op, _merged([self._entering[edge] for edge in edges]))
        launch.scopes = each.scopes
        self._regions.update(dict.fromkeys(edges, launch))

    def _edge_end(self, each: Compute, op: Op) -> None:
        graph, (buffer,) = self.graph, each.operands + each.results
        kind, is_outer = graph.edges[op.edge].kind, graph.is_outer(op)
        if kind is EdgeKind.ARGUMENT:
            array = self._array(buffer)
            self._sources[buffer] = _Source(frozenset([array]))
            is_donated = self.liveness.storage[op.results[0]] is not Storage.KEPT
            if is_donated and self._unclaimed[size := self.schedule.nbytes(buffer)]:
                self._unclaimed[size] -= 1
            else:
                self.lasting.add(array)
        elif kind is EdgeKind.RESULT:
            self._result(each, buffer)
        elif op.kind is OpKind.SINK and is_outer:
            self._entering[op.edge] = source = self._sources[buffer]
            if kind is EdgeKind.CARRIED:
                launch = self._launch(each.op, source)
                launch.overwrites, self._entering[op.edge] = True, self._write(launch, buffer)
        elif op.kind is OpKind.SINK:
            self._launch(each.op, self._sources[buffer]).seconds = self._seconds[each.op]
        elif is_outer and kind is EdgeKind.CHOSEN:
            self._sources[buffer] = self._write(self._regions[op.edge], buffer)
        elif is_outer:
            makers = (self._regions[op.edge],)
            self._sources[buffer] = self._entering[op.edge]._replace(makers=makers)
        elif self.liveness.storage[op.results[0]] is Storage.OWN:
            self._sources[buffer] = self._write(self._launch(each.op, _Source()), buffer)

    def _result(self, each: Compute, buffer: int) -> None:
        source, nbytes = self._sources[buffer], self.schedule.nbytes(buffer)
        own = [array for array in source.arrays if self.arrays[array].nbytes == nbytes]
        if len(own) == len(source.arrays) == 1 or self.schedule.type(buffer).host:
            self.lasting.update(own)
            self._launch(each.op, source)
        else:
            self.lasting.update(self._write(self._launch(each.op, source), buffer).arrays)

    def _compute(self, each: Compute, op: Op) -> None:
        rule, storage = self.rules[each.op], self.liveness.storage
        is_fused = all(self._fused[value] for value in op.results)
        sources = [self._sources[buffer] for buffer in each.operands]
        for position in self._spread.get(each.op, ()):
            sources[position] = self._write(
                self._launch(each.op, sources[position]), each.results[0]
            )
        arrays = [self.graph.types[value] for value in op.operands + op.results]
        stays = op.primitive == "device_put" and not any(kind.host for kind in arrays)
        if op.kind is OpKind.MOVE or stays or (op.results and is_fused and not each.collectives):
            source = _merged(sources)
            if op.primitive in SHUFFLES:
                source = source._replace(is_shuffled=True)
            self._sources.update(dict.fromkeys(each.results, source))
            return
        shuffled = [source.is_shuffled for source in sources]
        for position in libraries.transposed(self.graph, op, shuffled, self.compiler):
            copy = self._launch(each.op, sources[position])
            sources[position] = self._write(copy, each.operands[position])
        launch = self._launch(each.op, source := _merged(sources))
        launch.seconds = self._seconds[each.op]
        in_order = rule.work in ELEMENTWISE and not source.is_shuffled
        launch.overwrites = in_order or rule.work is Work.UPDATE or rule.overwrites
        launch.scratch += self._scratch(each)
        for value, buffer in zip(op.results, each.results, strict=True):
            nbytes = 0 if storage[value] is Storage.BORROWED else None
            if libraries.is_drawn_in_a_loop(op, self.compiler):
                nbytes = 2 * self.schedule.nbytes(buffer)  # its readers join the hash's two halves
            self._sources[buffer] = self._write(launch, buffer, nbytes)

    def _scratch(self, each: Compute) -> list[Stored]:
        schedule, found = self.schedule, []
        if held := self.liveness.scratch.get(each.op):
            buffer = (each.operands + each.results)[held.scratch.array]
            kind = schedule.type(buffer)
            block = schedule.buffers[buffer].sharding.block(kind.shape, schedule.sizes)
            found.append(Stored(buffer, held.scratch.nbytes(kind, block)))
        if interior := self.liveness.interiors.get(each.op):
            found.append(Stored(each.results[0], interior.nbytes(schedule.split(each))))
        if self.rules[each.op].sliding and each.collectives:
            halos = math.fsum(x.bytes for x in each.collectives if x.kind == PERMUTE)
            found.append(Stored(each.results[0], int(halos)))
        return found


def _merged(sources: list[_Source]) -> _Source:
    if len(sources) == 1:
        return sources[0]
    makers = dict.fromkeys(maker for each in sources for maker in each.makers)
    arrays = frozenset[int]().union(*(each.arrays for each in sources))
    return _Source(arrays, tuple(makers), any(each.is_shuffled for each in sources))
