"""How XLA's partitioner splits one operation, given the shardings of its operands and results."""

import itertools
from collections.abc import Iterable, Sequence

from planner.estimating.products import ByFactor, Splitting, split_product
from planner.estimating.projection import Layout, project
from planner.graph.ir import Type
from planner.rules.factors import Assignment, OpShardingRule, Split, Work, joined
from planner.sharding.specs import Sizes, ways

_PRODUCTS = ("conv_general_dilated", "dot_general")


def split_operation(
    name: str,
    rule: OpShardingRule,
    types: Sequence[Type],
    layouts: Sequence[Layout | None],
    sizes: Sizes,
) -> Splitting:
    """`types` and `layouts` are of the operands and then the results. An operand that is made
    from constants has no layout, since it is made in whichever is needed."""
    every = zip(rule.operands + rule.results, types, layouts, strict=True)
    arrays = [
        project(rule, dims, kind.shape, layout or ((),) * len(dims), sizes).axes
        for dims, kind, layout in every
    ]
    operands, results = arrays[: len(rule.operands)], arrays[len(rule.operands) :]
    if name in _PRODUCTS:
        for side in (0, 1):
            if layouts[side] is None:
                shared = ({f: each[f] for f in each if f in arrays[side]} for each in arrays[::-1])
                suited = _merged(rule, list(shared))
                arrays[side] = {factor: suited[factor] for factor in arrays[side]}
        found = split_product(rule, arrays, [kind.nbytes for kind in types], sizes)
    elif name == "gather":
        found = Splitting(_merged(rule, _of_gather(rule, *arrays)))
    elif name.startswith("scatter"):
        found = Splitting(_merged(rule, [results[0], operands[2], operands[1]]))
    elif rule.work is Work.REDUCE and name.startswith(("reduce", "arg")):
        found = Splitting(_merged(rule, operands[:1] if layouts[0] is not None else results))
    else:
        kept = set(joined(dim for dims in rule.results for dim in dims))
        summed = ({f: axes for f, axes in each.items() if f not in kept} for each in operands)
        found = Splitting(_merged(rule, [*results, *summed]))
    return found._replace(assignment=_feasible(rule, found.assignment, sizes))


def _of_gather(
    rule: OpShardingRule, table: ByFactor, indices: ByFactor, rows: ByFactor
) -> list[ByFactor]:
    """In order of precedence."""
    return [indices, table, rows]


def _merged(rule: OpShardingRule, arrays: Iterable[ByFactor]) -> Assignment:
    """Each factor gets the axes of the first array that splits it, unless they are taken."""
    chosen = {f: axes for f, axes in enumerate(rule.fixed or ()) if axes is not None}
    if rule.work is Work.VIEW:  # a constraint's own axes are in its result
        chosen = {}
    for array in arrays:
        for factor, axes in array.items():
            taken = {axis for each in chosen.values() for axis in each}
            if factor not in chosen and (free := tuple(a for a in axes if a not in taken)):
                chosen[factor] = free
    return tuple(chosen.get(factor, ()) for factor in range(len(rule.sizes)))


def _feasible(rule: OpShardingRule, assignment: Assignment, sizes: Sizes) -> Assignment:
    """Without the axes that the rule cannot give to a factor, the last factors' first."""
    found = list(assignment)
    for dim in (dim for dims in rule.operands + rule.results for dim in dims if dim[1:]):
        for major, minor in itertools.pairwise(dim):
            if rule.chained and ways(found[major], sizes) != rule.sizes[major]:
                found[minor] = ()
    order = sorted(range(len(found)), key=lambda factor: factor in rule.sliding)
    while order and rule.exchanges and rule.exchanges(Split(tuple(found), sizes)) is None:
        found[order.pop()] = ()
    return tuple(found)
