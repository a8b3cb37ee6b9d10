"""Which values a compiler keeps in memory, and from when to when. Time is an operation's index."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from planner import compat
from planner.analysis.fusion import fused_values
from planner.analysis.interiors import Interior, Span, recomputed_results
from planner.analysis.program import Program
from planner.analysis.scratch import HeldScratch, image_shapes, scratch_space
from planner.analysis.updates import streamed, used_at_once
from planner.backend.fusion import Fusion
from planner.graph.ir import EdgeKind, Graph, Op, OpKind, Phase
from planner.rules.factors import Body, Work

_IN_PLACE = (Work.VIEW, Work.CHEAP, Work.FUSED, Work.UPDATE)
_SHIFTS = ("pad", "rev", "roll", "slice")
SHUFFLES = ("pad", "rev", "roll", "transpose")


class Storage(Enum):
    """Where a value is held."""

    FUSED = auto()
    """Never written: its consumers compute it from its operands."""
    OWN = auto()
    """A buffer that is freed after its last use."""
    KEPT = auto()
    """A buffer that the caller still has: an argument that is not donated."""
    BORROWED = auto()
    """In a buffer that another value accounts for."""


@dataclass(frozen=True, eq=False)
class Liveness:
    """What a compiler would keep in memory. The ILP and the simulator both count from this."""

    storage: list[Storage]
    """By value."""
    live_start: list[int]
    """`live_start[value]` is the index of the operation that allocates the value's buffer."""
    reads_until: list[int]
    """By operation: when it last reads its operands, which for a fused one is in a consumer."""
    phases: list[int]
    """By operation: a number that grows whenever its scope enters another phase."""
    spans: dict[int, tuple[int, int]]
    """By scope: the first and last operation of its region."""
    last_read: list[int]
    """By value: the last operation that needs its buffer."""
    scratch: dict[int, HeldScratch]
    """By operation."""
    fusion: Fusion
    brief: set[int]
    """The values that are freed at `last_read`, although later operations read them."""
    packings: list[float]
    """By value: the memory that it takes, as a multiple of its size."""
    inner: "dict[int, Liveness]" = field(default_factory=dict)
    """That of each `shard_map`'s body, by operation."""
    interiors: dict[int, Interior] = field(default_factory=dict)
    """By operation."""

    def live_end(self, value: int) -> int:
        """The index of the operation by which a value's buffer has been freed."""
        kept = self.storage[value] is Storage.KEPT
        return 1 + (len(self.phases) if kept else self.last_read[value])


def find_liveness(
    program: Program,
    donated: frozenset[int],
    fusion: Fusion,
    devices: int,
    hosted: frozenset[int] = frozenset(),
) -> Liveness:
    """Works out each value's storage and live range, for a compiler that `fusion` describes.

    `donated` holds the edges of the donated arguments, and `hosted` those of the results that go to
    the host's memory.
    """
    graph, rules = program.graph, program.rules
    ops, end = graph.ops, len(graph.ops)
    spans = _spans(graph)
    region_of = {edge: spans[n] for n, scope in enumerate(graph.scopes) for edge in scope.edges}
    phases = _phases(graph)
    storage = [Storage.BORROWED] * len(graph.types)
    live_start = [0] * len(graph.types)
    reads_until = list(range(end))
    fused = fused_values(program, fusion)

    for index in range(end - 1, -1, -1):
        op, work = ops[index], rules[index].work
        if op.kind is OpKind.SINK:
            edge_kind = graph.edges[op.edge].kind
            if edge_kind is EdgeKind.RESULT:
                reads_until[index] = end
            elif edge_kind in (EdgeKind.SHARED, EdgeKind.SLICED):
                reads_until[index] = region_of[op.edge][1]
        elif op.kind is OpKind.SOURCE:
            (value,) = op.results
            storage[value], live_start[value] = _source(graph, op, donated, region_of, index)
            carried = graph.edges[op.edge].kind is EdgeKind.CARRIED
            if fused[value] or (carried and _written_back(graph, value)):
                storage[value] = Storage.BORROWED
        else:
            for value in op.results:
                live_start[value] = index
                if fused[value]:
                    storage[value] = Storage.FUSED
                    reads_until[index] = max(
                        [reads_until[index], *[reads_until[u] for u, _ in graph.uses[value]]]
                    )
                elif (
                    work not in _IN_PLACE
                    or not _written_back(graph, value)
                    or (work is not Work.UPDATE and _reads_neighbours(graph, value, fused))
                ):
                    storage[value] = Storage.OWN

    # An elementwise kernel writes over a buffer of the same size that it is the last to read,
    # unless it reads that in another order.
    shuffled = {value for op in ops if op.primitive in SHUFFLES for value in op.operands}
    last = [max([reads_until[user] for user, _ in uses], default=0) for uses in graph.uses]
    brief = used_at_once(program, donated) | streamed(program, hosted)
    for value in brief:
        last[value] = graph.producers[value]
    freed = Counter(
        (last[value], graph.types[value].nbytes)
        for value, uses in enumerate(graph.uses)
        if uses and storage[value] is Storage.OWN and value not in shuffled
    )
    for index, (op, rule) in enumerate(zip(ops, rules, strict=True)):
        if op.edge < 0 and (rule.work in _IN_PLACE or rule.overwrites):
            for value in op.results:
                key = index, graph.types[value].nbytes
                if freed[key] > 0:
                    freed[key] -= 1
                    live_start[value] += 1

    for value, kind in enumerate(graph.types):
        if (kind.host or kind.opaque) and storage[value] is not Storage.FUSED:
            storage[value] = Storage.BORROWED
    images = {s: fusion.image_padding(*each) for s, each in image_shapes(graph, devices).items()}
    packings = [fusion.packing * images.get(kind.shape, 1.0) for kind in graph.types]
    for edge in graph.arguments + graph.results:  # they have buffers of their own size
        packings[graph.at_edge(edge)] = 1.0
    for op in ops if fusion.packs_stacks else ():
        if op.results and graph.edge_kind(op) is EdgeKind.STACKED:
            packings[op.results[0]] = 1.0
    scratch = scratch_space(graph, fusion, last, donated, region_of)
    liveness = Liveness(
        storage, live_start, reads_until, phases, spans, last, scratch, fusion, brief, packings
    )
    _look_inside(program, liveness)
    return liveness


def _look_inside(program: Program, liveness: Liveness) -> None:
    """Adds what is held inside operations, and takes out what one body fuses into the next."""
    known: dict[object, tuple[Liveness, Interior]] = {}
    for index, (op, rule) in enumerate(zip(program.graph.ops, program.rules, strict=True)):
        if body := rule.body:
            dying = frozenset(
                edge
                for edge, value in zip(body.graph.arguments, op.operands, strict=True)
                if liveness.storage[value] is Storage.OWN and liveness.last_read[value] == index
                if op.operands.count(value) == 1
            )
            unstored = recomputed_results(program, op, body, liveness.fusion)
            for position in unstored:
                liveness.storage[op.results[position]] = Storage.BORROWED
            if (key := (body, dying, unstored)) not in known:
                alone = Program(body.graph, body.rules)
                inner = find_liveness(alone, dying, liveness.fusion, 1)
                spans = _spans_inside(body, inner, dying, unstored)
                known[key] = inner, Interior.of(spans, len(body.graph.ops) + 1)
            liveness.inner[index], interior = known[key]
        elif rule.kernel and rule.kernel.workspace:
            factors = tuple(range(len(rule.sizes)))
            interior = Interior.of([(factors, 0, 1, rule.kernel.workspace)], 1)
        else:
            continue
        if op.results and interior.unsplit:
            liveness.interiors[index] = interior


def _spans_inside(
    body: Body, liveness: Liveness, dying: frozenset[int], unstored: frozenset[int]
) -> Iterator[Span]:
    graph, factors = body.graph, body.value_factors
    results = [graph.at_edge(edge) for edge in graph.results]
    written = {value for position, value in enumerate(results) if position not in unstored}
    for value, storage in enumerate(liveness.storage):
        if storage is Storage.OWN and graph.producers[value] >= 0:
            last = liveness.last_read[value]
            if value not in written and value in results:
                users = (user for user, _ in graph.uses[value] if graph.ops[user].edge < 0)
                last = max((liveness.reads_until[user] for user in users), default=-1)
            nbytes = graph.types[value].nbytes * liveness.packings[value]
            yield factors[value], liveness.live_start[value], last + 1, nbytes
    for index, interior in liveness.interiors.items():
        yield body.op_factors[index], index, index + 1, interior.unsplit
    for index, (scratch, end) in liveness.scratch.items():
        value = (graph.ops[index].operands + graph.ops[index].results)[scratch.array]
        nbytes = scratch.times * graph.types[value].nbytes
        yield factors[value], index, end, nbytes
    for value in (*map(graph.at_edge, dying), *written):  # these count outside, all the while
        yield factors[value], 0, len(graph.ops) + 1, -graph.types[value].nbytes


def stored_peak(graph: Graph, liveness: Liveness, *, unfused: bool = False) -> int:
    """The most bytes at once if nothing were split, as a scale. If `unfused`, all values count."""
    changes = [0] * (len(graph.ops) + 3)
    for value, storage in enumerate(liveness.storage):
        if graph.producers[value] >= 0 and (unfused or storage in (Storage.OWN, Storage.KEPT)):
            end = liveness.live_end(value)
            changes[min(liveness.live_start[value], end - 1)] += graph.types[value].nbytes
            changes[end] -= graph.types[value].nbytes
    for index, interior in liveness.interiors.items():
        nbytes = interior.unsplit * _copies(graph.ops[index])
        changes[index] += nbytes
        changes[index + 1] -= nbytes
    return max(itertools.accumulate(changes))


def _copies(op: Op) -> int:
    """How many devices hold a body's values at the sizes that it states."""
    mesh = op.eqn.params["mesh"].shape if op.primitive == "shard_map" else {}
    return math.prod(mesh[axis] for axis in compat.manual_axes(op.eqn))


def _source(
    graph: Graph, op: Op, donated: frozenset[int], region_of: dict[int, tuple[int, int]], index: int
) -> tuple[Storage, int]:
    edge_kind = graph.edges[op.edge].kind
    if edge_kind is EdgeKind.ARGUMENT:
        return Storage.OWN if op.edge in donated else Storage.KEPT, 0
    if not graph.is_outer(op):
        return Storage.OWN if edge_kind is EdgeKind.SLICED else Storage.BORROWED, index
    first, last = region_of[op.edge]
    return Storage.OWN, last + 1 if edge_kind is EdgeKind.CHOSEN else first


def _written_back(graph: Graph, value: int) -> bool:
    """Whether a value is what a loop's body returns for a carry."""
    users = (graph.ops[user] for user, _ in graph.uses[value])
    return any(graph.edge_kind(op) is EdgeKind.CARRIED and not graph.is_outer(op) for op in users)


def _reads_neighbours(graph: Graph, value: int, fused: list[bool]) -> bool:
    """Whether the kernel that makes a value reads other rows of a carry, as a stencil's does.

    It then cannot write over that carry.
    """
    pending, seen = [(value, False)], set[tuple[int, bool]]()
    while pending:
        if (found := pending.pop()) in seen or (op := graph.maker(found[0])) is None:
            continue
        seen.add(found)
        each, shifted = found
        if op.kind is OpKind.SOURCE:
            if shifted and graph.edge_kind(op) is EdgeKind.CARRIED:
                return True
        elif each == value or fused[each]:
            pending += [(operand, shifted or op.primitive in _SHIFTS) for operand in op.operands]
    return False


def _spans(graph: Graph) -> dict[int, tuple[int, int]]:
    spans = dict.fromkeys(range(len(graph.scopes)), (0, len(graph.ops)))
    last: dict[int, int] = {}
    # Backwards, so that a region's scopes are complete by the time it is reached.
    for index, op in reversed(list(enumerate(graph.ops))):
        end = index
        if op.kind is OpKind.REGION:
            end = max(last.get(scope, index) for scope in op.detail)
            spans.update(dict.fromkeys(op.detail, (index, end)))
        last.setdefault(op.scope, end)
    return spans


def _phases(graph: Graph) -> list[int]:
    current: dict[int, tuple[Phase, int]] = {}
    phases, numbers = [], itertools.count(1)
    for op in graph.ops:
        before = current.get(op.scope)
        if before is None or (op.phase is not before[0] and op.kind is not OpKind.BARRIER):
            current[op.scope] = op.phase, next(numbers)
        phases.append(current[op.scope][1])
    return phases
