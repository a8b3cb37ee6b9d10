"""The arrays that a compiler stores for the sake of its libraries' kernels.

In program order they live only for a moment, so `Liveness` leaves them out. But a scheduler that
runs each kernel as soon as it can makes the backward pass's during the forward pass.
"""

from collections.abc import Iterable

from planner.analysis.fusion import ELEMENTWISE, takes_operands
from planner.analysis.liveness import Storage
from planner.analysis.workload import Workload
from planner.backend.fusion import Fusion
from planner.graph.ir import Graph, Op
from planner.rules.elementwise import COSTLY
from planner.rules.factors import Work

_IN_SUMS = ("mul", "neg", "sub", "add", "add_any", "square")
"""What a library's sum computes as it goes."""


def fused_values(workload: Workload, compiler: Fusion) -> tuple[list[bool], dict[int, list[int]]]:
    """Whether each value is fused; and by operation, the operands that are broadcast in memory."""
    graph, rules = workload.graph, workload.program.rules
    fused = [each is Storage.FUSED for each in workload.liveness.storage]
    spread: dict[int, list[int]] = {}
    drawn: set[int] = set()
    for op, rule in zip(graph.ops, rules, strict=True):
        if is_drawn_in_a_loop(op, compiler):
            drawn.update(op.results)
        elif drawn and op.primitive and rule.work in ELEMENTWISE and op.primitive not in COSTLY:
            arrays = [value for value in op.operands if not workload.slack.constant[value]]
            if arrays and drawn.issuperset(arrays):  # a mask is worked out again from its bits
                drawn.update(op.results)
                readers = (rules[user] for user, _ in graph.uses[op.results[0]])
                fused[op.results[0]] |= all(takes_operands(each, compiler) for each in readers)
        if compiler.calls_libraries and op.primitive == "reduce_sum" and rule.work is Work.REDUCE:
            _take_in(workload, op.operands[0], fused, spread)
    return fused, spread


def _take_in(
    workload: Workload, summed: int, fused: list[bool], spread: dict[int, list[int]]
) -> None:
    """Fuses the arithmetic that only leads to a sum, and stores all that it reads."""
    graph, pending = workload.graph, [summed]
    inside, read = list[Op](), list[int]()
    while pending:
        op = graph.maker(value := pending.pop())
        if op is None or workload.slack.constant[value]:
            continue
        if _is_mask(graph, op):
            return  # a product with one becomes a select, which is the compiler's own kernel
        if op.primitive in _IN_SUMS and len({user for user, _ in graph.uses[value]}) == 1:
            inside.append(op)
            pending += [v for v in op.operands if graph.types[v].size == graph.types[value].size]
        else:
            read.append(value)
    for op in inside:
        (value,), sizes = op.results, [graph.types[each].size for each in op.operands]
        fused[value], size = True, graph.types[value].size
        spread[graph.producers[value]] = [n for n, own in enumerate(sizes) if 1 < own < size]
    for value in read:
        fused[_viewed(workload, value)] = False


def _is_mask(graph: Graph, op: Op) -> bool:
    """Whether it makes numbers of booleans, as `one_hot` does."""
    return op.primitive == "convert_element_type" and graph.types[op.operands[0]].dtype == bool


def _viewed(workload: Workload, value: int) -> int:
    """The value of which this one is only a view, or else itself."""
    graph, rules = workload.graph, workload.program.rules
    while (op := graph.maker(value)) and op.operands:
        if rules[graph.producers[value]].work is not Work.VIEW:
            break
        value = op.operands[0]
    return value


def is_drawn_in_a_loop(op: Op, compiler: Fusion) -> bool:
    """Whether it hashes in a loop, whose two halves stay in memory for its readers to join."""
    return op.primitive == "random_bits" and op.primitive in compiler.scratch


def transposed(graph: Graph, op: Op, shuffled: list[bool], compiler: Fusion) -> list[int]:
    """The operands that a library's product first needs copied into another order.

    `shuffled` says which lie in another order than that of their dimensions.
    """
    if not compiler.calls_libraries:
        return []
    shapes = [graph.types[value].shape for value in op.operands]
    if op.primitive == "conv_general_dilated":
        lhs, rhs, _ = op.eqn.params["dimension_numbers"]
        wanted = (lhs[0], *lhs[2:], lhs[1]), (*rhs[2:], rhs[1], rhs[0])
        return [side for side in (0, 1) if not _is_in_order(wanted[side], shapes[side])]
    if op.primitive != "dot_general":
        return []
    found = []
    for side, (summed, batch) in enumerate(zip(*op.eqn.params["dimension_numbers"], strict=True)):
        free = [d for d in range(len(shapes[side])) if d not in (*summed, *batch)]
        orders = [(*batch, *free, *summed), *[(*batch, *summed, *free)] * side]
        is_permuted = shuffled[side] and len(shapes[side]) > 2  # a matrix is read either way
        if is_permuted or not any(_is_in_order(order, shapes[side]) for order in orders):
            found.append(side)
    return found


def _is_in_order(dims: Iterable[int], shape: tuple[int, ...]) -> bool:
    long = [d for d in dims if shape[d] > 1]
    return long == sorted(long)
