"""Each operation's work before it is split: what it reads, writes and computes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from planner import tuning
from planner.analysis.liveness import Liveness, Storage
from planner.analysis.program import Program
from planner.graph.ir import EdgeKind, Graph, Op, Phase, Type
from planner.hardware import matmuls
from planner.hardware.costs import CostModel
from planner.hardware.profile import Profile
from planner.rules.factors import Dim, OpShardingRule, Work, joined

_Positions = tuple[int, ...]
TO_HOST, FROM_HOST = "to the host", "from the host"
_GROUPED = ("pallas_call", "ragged_dot_general")
_WINDOWS = ("roll", "slice")


class TaskPart(NamedTuple):
    """A kernel's work, or that of one operation in a body. A split divides all of it alike."""

    factors: Dim
    """Those of the outer rule that split it."""
    dtype: str
    flops: float
    nbytes: float
    element_seconds: float


_Parts = tuple[tuple[TaskPart, float], ...]


@dataclass(frozen=True, eq=False)
class Task:
    """An operation's work. Operations that are alike share one."""

    rule: OpShardingRule
    operands: tuple[Type, ...]
    results: tuple[Type, ...]
    reads: _Positions
    """The operands that it reads from memory."""
    writes: _Positions
    element_seconds: float
    """What it takes for each element of its largest array, beyond its FLOPs and its traffic."""
    parts: _Parts | None
    """If it is priced by these instead, each with how often it runs."""
    dtype: str
    """The name of the rate that it computes at."""
    flops: float
    """Those that would take as long as its own, at the rate of a large matmul."""
    is_dot: bool = False
    host_way: str = ""
    """`TO_HOST` or `FROM_HOST`, if all that it does is to copy its operand."""

    def unsplit(self) -> tuple[int, int]:
        """The bytes that it reads and writes, and the elements of its largest array."""
        moved = [self.operands[n] for n in self.reads] + [self.results[n] for n in self.writes]
        elements = max((kind.size for kind in self.operands + self.results), default=0)
        return sum(kind.nbytes for kind in moved), elements

    def seconds(self, cuts: NDArray[np.int64], costs: CostModel) -> NDArray[np.float64]:
        """One device's time under each of several splits.

        `cuts[split, factor]` is the number of blocks into which a split cuts a factor of the rule.
        """
        sizes = np.array(self.rule.sizes, np.int64)
        shares = sizes / -(-sizes // cuts)  # a device works on its padding too

        def blocks(*dims: Dim) -> NDArray[np.float64]:
            return shares[:, joined(dims)].prod(axis=1)

        rule, seconds = self.rule, np.zeros(len(cuts))
        arrays = list(zip(self.operands + self.results, rule.operands + rule.results, strict=True))
        if self.host_way:
            return seconds + self._host_seconds(costs) / blocks(*rule.operands[0])
        if self.parts is not None:
            seconds += _parts_seconds(self.parts, blocks, costs)
        elif self.reads or self.writes or rule.flops:
            moved = [
                arrays[n] for n in (*self.reads, *(len(self.operands) + n for n in self.writes))
            ]
            traffic = seconds + sum(kind.nbytes // blocks(*dims) for kind, dims in moved)
            flops = self.flops / shares.prod(axis=1)
            if self.is_dot:
                flops = flops / costs.matmul_share(self._shape(blocks))
            seconds = costs.compute_seconds(flops, traffic, self.dtype)
        if rule.sliding and rule.work is Work.CHEAP:
            # A compiler does not narrow these to the part that a device goes on to use. So what a
            # block has beyond an even share is written, even where the operation is fused.
            topology, (kind, dims) = costs.topology, arrays[-1]
            spare = kind.nbytes * np.maximum(1 / blocks(*dims) - 1 / topology.num_devices, 0)
            seconds = seconds + spare / topology.profile.memory_bandwidth
        if self.element_seconds:
            elements = [kind.size / blocks(*dims) for kind, dims in arrays]
            seconds = seconds + self.element_seconds * np.max(elements, axis=0)
        return seconds + rule.seconds

    def _shape(self, blocks: Callable[..., NDArray[np.float64]]) -> matmuls.MatmulShape:
        """A dot's sizes on one device, from those of its arrays: b m k, b k n and b m n."""
        rule, kinds = self.rule, (*self.operands, *self.results)
        pairs = zip(kinds, rule.operands + rule.results, strict=True)
        left, right, result = (kind.size / blocks(*dims) for kind, dims in pairs)
        depth = rule.flops / 2 / self.results[0].size / blocks(rule.reduction_factors)
        batch = left * right / result / depth**2
        return matmuls.MatmulShape(batch, left / batch / depth, right / batch / depth, depth)

    def _host_seconds(self, costs: CostModel) -> float:
        return self.operands[0].nbytes / host_bandwidth(costs.topology.profile)

    def least_seconds(self, costs: CostModel, devices: int) -> float:
        """A bound on its time: as if it could be split evenly over all devices."""

        def blocks(factors: Sequence[int]) -> NDArray[np.int64]:
            return np.array([min(devices, math.prod(self.rule.sizes[f] for f in factors))])

        if self.host_way:
            return self._host_seconds(costs) / int(blocks(range(len(self.rule.sizes)))[0])
        if self.parts is not None:
            return float(np.sum(_parts_seconds(self.parts, blocks, costs)))
        nbytes, elements = self.unsplit()
        if not (nbytes or self.rule.flops or self.element_seconds):
            return self.rule.seconds
        count = blocks(range(len(self.rule.sizes)))
        seconds = costs.compute_seconds(self.flops / count, nbytes / count, self.dtype)
        return float((seconds + self.element_seconds * (elements / count))[0]) + self.rule.seconds


def host_bandwidth(profile: Profile) -> float:
    """Bytes a second between a device and its host, whether or not the profile says."""
    return profile.host_bandwidth or tuning.HOST_BANDWIDTH


def find_tasks(
    program: Program, liveness: Liveness, costs: CostModel, hosted: frozenset[int] = frozenset()
) -> list[Task]:
    """The task of each operation. `hosted` holds the edges of the results that go to the host."""
    graph, known, tasks = program.graph, dict[object, Task](), []
    narrow = _widened_in_products(program, liveness)
    for index, (reads, writes) in enumerate(_accesses(graph, program.rules, liveness)):
        op, rule = graph.ops[index], program.rules[index]
        operands = tuple(graph.types[narrow.get(v, v)] for v in op.operands[: len(rule.operands)])
        if op.results and op.results[0] in narrow:
            reads = ()
        elif rule.multiplies:
            reads = tuple(n for n, v in enumerate(op.operands) if n in reads or v in narrow)
        dtype, way = _dtype(rule, graph, op, costs), _host_way(graph, op, hosted)
        each = costs.element_seconds(op.primitive)
        if (key := (rule, operands, reads, writes, each, dtype, way)) not in known:
            flops = _at_full_rate(op, rule, costs)
            parts = _parts(rule, flops, dtype, liveness.inner.get(index), costs)
            results = tuple(graph.types[value] for value in op.results)
            is_dot = op.primitive == "dot_general" and rule.multiplies
            known[key] = Task(
                rule, operands, results, reads, writes, each, parts, dtype, flops, is_dot, way
            )
        tasks.append(known[key])
    return tasks


def _host_way(graph: Graph, op: Op, hosted: frozenset[int]) -> str:
    if not op.operands or (op.primitive != "device_put" and op.edge not in hosted):
        return ""
    before = graph.types[op.operands[0]].host
    after = op.edge in hosted or graph.types[op.results[0]].host
    return "" if before == after else TO_HOST if after else FROM_HOST


def _widened_in_products(program: Program, liveness: Liveness) -> dict[int, int]:
    """The casts that only products read, and widen as they do: each with what it is a cast of.

    Reading such an operand, as an int8 weight is, goes on beside the product's arithmetic.
    """
    graph, found = program.graph, {}
    for op in graph.ops if liveness.fusion.into_matmuls else ():
        if op.primitive == "convert_element_type":
            (source,), (value,) = op.operands, op.results
            widens = graph.types[source].itemsize < graph.types[value].itemsize
            fused = [liveness.storage[each] is Storage.FUSED for each in (source, value)]
            readers = (program.rules[user].multiplies for user, _ in graph.uses[value])
            if widens and fused == [False, True] and all(readers):
                found[value] = source
    return found


def _at_full_rate(op: Op, rule: OpShardingRule, costs: CostModel) -> float:
    if attention := rule.kernel and rule.kernel.attention:
        return rule.flops / costs.attention_share(attention)
    return rule.flops / costs.grouped_share if op.primitive in _GROUPED else rule.flops


def _parts_seconds(
    parts: _Parts, blocks: Callable[[Dim], Any], costs: CostModel
) -> NDArray[np.float64] | float:
    """By split. `blocks` says into how many blocks each split cuts some factors."""
    groups = defaultdict(list)
    for part, runs in parts:
        groups[part.factors, part.dtype].append((*part[2:], runs))
    total: NDArray[np.float64] | float = 0.0
    for (factors, dtype), rows in groups.items():
        *whole, counts = np.array(rows).T
        flops, nbytes, elements = (np.outer(each, 1 / blocks(factors)) for each in whole)
        seconds = costs.compute_seconds(flops.ravel(), nbytes.ravel(), dtype)
        total = total + counts @ (seconds.reshape(flops.shape) + elements)
    return total


def _dtype(rule: OpShardingRule, graph: Graph, op: Op, costs: CostModel) -> str:
    """The name of the rate that it computes at: a type, with its precision where that matters."""
    if not (rule.flops and rule.operands):
        return "default"
    if rule.kernel and rule.kernel.dtype is not None:
        return str(rule.kernel.dtype)
    if op.primitive not in matmuls.PRIMITIVES:
        # Its first operand may be indices or keys, which say nothing of what it multiplies.
        dtype = graph.types[op.operands[0]].dtype
        return str(dtype) if jnp.issubdtype(dtype, jnp.inexact) or dtype == jnp.int8 else "default"
    *dtypes, result = [graph.types[value].dtype for value in (*op.operands[:2], op.results[0])]
    found = matmuls.arithmetic_of(op.primitive, dtypes, result, op.eqn.params["precision"])
    matters = costs.rate_of(found) != costs.rate_of(matmuls.Arithmetic(found.dtype))
    return found.name if matters else found.dtype


def _parts(
    rule: OpShardingRule, flops: float, dtype: str, inner: Liveness | None, costs: CostModel
) -> _Parts | None:
    if rule.kernel and rule.kernel.traffic is not None:
        part = TaskPart(tuple(range(len(rule.sizes))), dtype, flops, rule.kernel.traffic, 0.0)
        return ((part, 1.0),) if rule.flops or rule.kernel.traffic else ()
    if rule.kernel or not (rule.body and inner):
        return None
    graph, rates = rule.body.graph, costs.topology.profile
    tasks = find_tasks(Program(graph, rule.body.rules), inner, costs)
    by_op = [_as_parts(task) for task in tasks]

    def roughly(part: TaskPart) -> float:
        return part.flops / rates.flops["default"] + part.nbytes / rates.memory_bandwidth

    runs = graph.runs_given([sum(n * roughly(part) for part, n in found) for found in by_op])
    parts = Counter[TaskPart]()
    for op, factors, found in zip(graph.ops, rule.body.op_factors, by_op, strict=True):
        parts.update({p._replace(factors=factors): n * runs[op.scope] for p, n in found})
    return tuple(parts.items())


def _as_parts(task: Task) -> _Parts:
    if task.parts is not None:
        return task.parts
    nbytes, elements = task.unsplit()
    work = task.flops, nbytes, elements * task.element_seconds
    return ((TaskPart((), task.dtype, *work), 1.0),) if any(work) else ()


def _accesses(
    graph: Graph, rules: Sequence[OpShardingRule], liveness: Liveness
) -> Iterator[tuple[_Positions, _Positions]]:
    """By operation: the operands that it reads from memory, and the results that it writes."""
    stored = [storage is not Storage.FUSED for storage in liveness.storage]
    sliced = Counter[tuple[int, Phase]]()
    for op, rule in zip(graph.ops, rules, strict=True):
        reads: _Positions = ()
        writes: _Positions = ()
        edge_kind = graph.edge_kind(op)
        if edge_kind is EdgeKind.SLICED and op.results:
            # A trip's slice is copied out, unless its consumers read it where it lies.
            writes = (0, 0) * (liveness.storage[op.results[0]] is Storage.OWN)
        elif edge_kind is EdgeKind.STACKED and op.operands:
            reads = (0,) * (1 + stored[op.operands[0]])
        elif rule.work is Work.VIEW:
            if op.operands and op.results and stored[op.operands[0]]:
                stored[op.results[0]] = True
        else:
            reads = tuple(
                [n for n, v in enumerate(op.operands) if stored[v] and n not in rule.untouched]
            )
            if rule.work is not Work.UPDATE:
                writes = tuple([n for n, value in enumerate(op.results) if stored[value]])
            elif not stored[op.operands[window := 1 + op.primitive.startswith("scatter")]]:
                reads += (window,)  # stands for writing it
            if op.primitive in _WINDOWS and stored[op.operands[0]]:
                # It reads as much as it gives, but windows that overlap find their rows in a cache.
                key = op.operands[0], op.phase
                writes += (0,) * (sliced[key] < graph.types[op.operands[0]].size)
                sliced[key] += graph.types[op.results[0]].size
        yield reads, writes
