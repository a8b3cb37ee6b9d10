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

    table, indices, rows = arrays[:3]
    if len(rule.operands) == 3 and not any(table.values()):  # then only the indices can lead
        return merged(rule, [indices, {f: axes for f, axes in rows.items() if f in indices}])
    tried = dict.fromkeys(merged(rule, order) for order in itertools.permutations(arrays[:3]))
    return min(tried, key=cost)
