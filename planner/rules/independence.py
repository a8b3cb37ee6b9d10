"""Finds the operations of a body beside which a compiler has other work to run."""

from collections import defaultdict

from planner.graph.ir import OpKind
from planner.rules.factors import Body

_LEAST_SHARE = 0.25


def has_work_beside(body: Body) -> list[bool]:
    """By operation: whether a fair share of its scope's FLOPs neither leads to it nor follows it.

    That holds for the gather of one of several weights, and for the permute of a ring. It does not
    for the all-to-all that brings all the products their tokens.
    """
    graph, rules = body.graph, body.rules
    products = defaultdict[int, list[int]](list)
    for index, op in enumerate(graph.ops):
        if rules[index].flops:
            products[op.scope].append(index)
    # Sets of products, as bits. A loop's results and operands are tied to every product.
    tied = [-1 if op.edge >= 0 and graph.is_outer(op) else 0 for op in graph.ops]
    own = [bool(rule.flops) << index for index, rule in enumerate(rules)]
    before, after = list(own), list(own)
    for index, op in enumerate(graph.ops):
        before[index] |= tied[index] if op.kind is OpKind.SOURCE else 0
        for maker in (graph.producers[value] for value in op.operands):
            before[index] |= before[maker] if maker >= 0 else 0
    for index, op in reversed(list(enumerate(graph.ops))):
        after[index] |= tied[index] if op.kind is OpKind.SINK else 0
        for user, _ in (use for value in op.results for use in graph.uses[value]):
            after[index] |= after[user]

    def is_free(index: int) -> bool:
        alike, bound = products[graph.ops[index].scope], before[index] | after[index]
        free = sum(rules[each].flops for each in alike if not bound >> each & 1)
        return free > 0 and free >= _LEAST_SHARE * sum(rules[each].flops for each in alike)

    return [bool(rule.exchanges) and is_free(index) for index, rule in enumerate(rules)]
