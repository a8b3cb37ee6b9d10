"""Guesses which values a compiler never writes, since their consumers compute them on the fly.

An elementwise value is fused when all of its consumers can take it in. If they end up in several
kernels, each computes it again, which a compiler does only where that reads fewer bytes. A
sum over a few elements, as in a distance between points, counts as elementwise. But a kernel that
broadcasts a value would compute it again for each copy, so a costly one is stored.
"""

from planner import tuning
from planner.analysis.program import Program
from planner.backend.fusion import Fusion
from planner.graph.ir import EdgeKind, Op, OpKind
from planner.rules.elementwise import COSTLY
from planner.rules.factors import OpShardingRule, Work

_IN_MEMORY = frozenset({-1})
_REDUCTIONS = ("reduce_max", "reduce_min", "reduce_prod", "reduce_sum")
ELEMENTWISE = (Work.VIEW, Work.CHEAP, Work.FUSED)


def fused_values(program: Program, fusion: Fusion) -> list[bool]:
    """By value. A slice of a scanned array counts as fused if it is read in place."""
    graph, rules = program.graph, program.rules
    reads = _least_reads(program)
    fused = [False] * len(graph.types)
    # By operation: the kernels in which its operands are read.
    kernels = [_IN_MEMORY] * len(graph.ops)
    # By operation: how many times its kernel computes each of its elements.
    copies = [1.0] * len(graph.ops)
    for index in range(len(graph.ops) - 1, -1, -1):
        op, rule = graph.ops[index], rules[index]
        users = [kernels[user] for value in op.results for user, _ in graph.uses[value]]
        readers = users[0] if len(users) == 1 else frozenset().union(*users)
        takers = bool(users) and -1 not in readers and graph.barred.isdisjoint(op.results)
        if op.edge >= 0:
            edge_kind, outer = graph.edges[op.edge].kind, graph.is_outer(op)
            if op.kind is OpKind.SOURCE:
                fused[op.results[0]] = edge_kind is EdgeKind.SLICED and takers
            elif edge_kind is (EdgeKind.CARRIED if outer else EdgeKind.STACKED):
                kernels[index] = frozenset({index})  # written straight into the loop's buffer
            continue
        is_short_sum = fusion.into_reductions and _is_short_sum(program, op, reads)
        if op.kind in (OpKind.MOVE, OpKind.REGION, OpKind.BARRIER) and not is_short_sum:
            continue
        times = _copies(program, op, copies) if users else 1.0
        if is_short_sum:
            fuses = takers and len(readers) == 1 and times == 1
        elif rule.work is Work.VIEW:
            fuses = bool(users) and len(op.results) == 1 and not _is_restacked(program, op, fusion)
        elif rule.work not in ELEMENTWISE or not takers:
            fuses = False
        elif len(readers) > tuning.MOST_KERNELS:
            fuses = op.primitive == "broadcast_in_dim" and not reads[index]
        elif 1 < times <= tuning.SHORT_DIMENSION and op.primitive in COSTLY:
            fuses = False  # one that is broadcast further is too small to matter
        elif len(readers) == 1:
            fuses = True
        else:
            count, written = len(readers), sum(graph.types[value].nbytes for value in op.results)
            repeats = fusion.repeats_costly or op.primitive not in COSTLY
            fuses = repeats and (count - 1) * reads[index] <= (count + 1) * written
        if fuses:
            kernels[index], copies[index] = readers, times
            for value in op.results:
                fused[value] = True
        elif takes_operands(rule, fusion) or op.primitive == "gather":
            kernels[index] = frozenset({index})
    return fused


def _is_restacked(program: Program, op: Op, fusion: Fusion) -> bool:
    """Whether it transposes an argument for a scan, as weights stacked along another axis are.

    An argument's order in memory is fixed, so the loop gets a copy.
    """
    if op.primitive != "transpose" or not (fusion.transposes_stacks or fusion.calls_libraries):
        return False
    graph, maker = program.graph, program.graph.maker(op.operands[0])
    while maker is not None and maker.kind is OpKind.PIN:
        maker = graph.maker(maker.operands[0])
    if maker is None or graph.edge_kind(maker) is not EdgeKind.ARGUMENT:
        return False
    readers = [graph.ops[user] for user, _ in graph.uses[op.results[0]]]
    for reader in readers:
        if reader.kind is OpKind.PIN:
            readers += [graph.ops[user] for user, _ in graph.uses[reader.results[0]]]
    return any(graph.edge_kind(reader) is EdgeKind.SLICED for reader in readers)


def _copies(program: Program, op: Op, copies: list[float]) -> float:
    """How many times its readers would compute each element, if they took the operation in."""
    graph, most = program.graph, 1.0
    for value in op.results:
        for user, _ in graph.uses[value]:
            if program.rules[user].work in ELEMENTWISE and graph.ops[user].results:
                growth = graph.types[graph.ops[user].results[0]].size / (
                    graph.types[value].size or 1
                )
                spreads = graph.ops[user].primitive not in ("concatenate", "pad") and growth > 1
                most = max(most, copies[user] * (growth if spreads else 1))
    return most


def _is_short_sum(program: Program, op: Op, reads: list[int]) -> bool:
    """Whether it reduces a few elements that are computed from next to nothing, or moves such."""
    graph = program.graph
    if op.kind is OpKind.MOVE:
        op = graph.maker(op.operands[0]) or op
    if op.primitive not in _REDUCTIONS or (maker := graph.producers[op.operands[0]]) < 0:
        return False
    operand, result = graph.types[op.operands[0]], graph.types[op.results[0]]
    is_computed = program.rules[maker].work is Work.FUSED and reads[maker] < result.nbytes
    return is_computed and result.size < operand.size <= tuning.SHORT_DIMENSION * result.size


def takes_operands(rule: OpShardingRule, fusion: Fusion) -> bool:
    """Whether an operation's kernel can compute its elementwise operands as it reads them."""
    if rule.work is Work.HEAVY:
        return rule.multiplies and fusion.into_matmuls
    return fusion.into_reductions if rule.work is Work.REDUCE else rule.work is not Work.VIEW


def _least_reads(program: Program) -> list[int]:
    """By operation: the bytes of its operands or, if less, of what they are computed from."""
    graph = program.graph
    sizes = [kind.nbytes for kind in graph.types]
    roots: dict[int, frozenset[int]] = {}
    reads = [0] * len(graph.ops)
    for index, (op, rule) in enumerate(zip(graph.ops, program.rules, strict=True)):
        if op.kind is not OpKind.PRIMITIVE or rule.work not in ELEMENTWISE or not op.results:
            continue
        least = sizes[op.results[0]] // 8
        direct = {value for value in op.operands if sizes[value] >= least}
        deep = frozenset(root for value in direct for root in roots.get(value, (value,)))
        reads[index] = min(sum([sizes[value] for value in each]) for each in (direct, deep))
        if len(deep) <= tuning.MOST_ROOTS:
            roots.update(dict.fromkeys(op.results, deep))
    return reads
