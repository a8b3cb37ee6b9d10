"""How XLA's partitioner splits a gather or a scatter.

It can follow the table, the indices or the rows. It tries each, and takes the one whose largest
buffer is the smallest, and of those the one that sends least.
"""

import itertools
import math
from collections.abc import Sequence

from planner.estimating.projection import ByFactor, Layout, merged
from planner.estimating.reshards import hops
from planner.graph.ir import Type
from planner.rules.factors import Assignment, OpShardingRule
from planner.sharding.specs import Sizes, TensorSharding, factor_views
from planner.sharding.steps import LOCAL


def split_lookup(
    rule: OpShardingRule,
    arrays: Sequence[ByFactor],
    types: Sequence[Type],
    layouts: Sequence[Layout | None],
    sizes: Sizes,
) -> Assignment:
    """`arrays`, `types` and `layouts` are of the operands and then the result."""
    ins, outs = factor_views(rule, range(len(rule.sizes)), False)

    def cost(assignment: Assignment) -> tuple[int, int]:
        largest = sent = 0
        for number, (view, kind, layout) in enumerate(zip(ins + outs, types, layouts, strict=True)):
            own = view.sharding(assignment, sizes)
            other = own if layout is None else TensorSharding(layout)
            source, target = (other, own) if number < len(ins) else (own, other)
            route = hops(source, target, sizes, lambda axes: False)
            carried = [kind.nbytes // math.prod(h.carried) for h in route if h.kind not in LOCAL]
            largest, sent = (
                max(largest, own.local_bytes(kind, sizes), *carried),
                sent + sum(carried),
            )
        return largest, sent

    # A scatter's result is laid out like its table, which may be made in whatever layout suits.
    leaders = arrays if len(arrays) == 3 else [arrays[3], arrays[1], arrays[2]]
    tried = dict.fromkeys(merged(rule, order) for order in itertools.permutations(leaders))
    return min(tried, key=cost)
