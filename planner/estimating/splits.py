"""How XLA's partitioner splits one operation, given the shardings of its operands and results.

Most operations follow their result, and a reduction follows its operand. Products and look-ups
weigh all of their arrays.
"""

import itertools
from collections.abc import Sequence

from planner.estimating.lookups import split_lookup
from planner.estimating.products import split_product
from planner.estimating.projection import ByFactor, Layout, Splitting, merged, project
from planner.estimating.subaxes import CutMesh
from planner.graph.ir import Type
from planner.rules.factors import Assignment, OpShardingRule, Split, Work, joined
from planner.sharding.specs import Sizes, ways

_PRODUCTS = ("conv_general_dilated", "dot_general")
_ALONG_A_DIMENSION = ("concatenate", "cumsum", "sort", "top_k", "triangular_solve")
"""Our rules for these can do more than XLA's partitioner, or do it in another way."""


def split_operation(
    name: str,
    rule: OpShardingRule,
    types: Sequence[Type],
    layouts: Sequence[Layout | None],
    mesh: CutMesh,
) -> Splitting:
    """`types` and `layouts` are of the operands and then the results. An operand that is made
    from constants has no layout, since it is made in whichever is needed."""
    sizes, every = mesh.sizes, zip(rule.operands + rule.results, types, layouts, strict=True)
    arrays = [
        project(rule, dims, kind.shape, layout or ((),) * len(dims), sizes).axes
        for dims, kind, layout in every
    ]
    operands, results = arrays[: len(rule.operands)], arrays[len(rule.operands) :]
    if name in _PRODUCTS:
        suited = merged(rule, arrays[::-1])
        for side in (side for side in (0, 1) if layouts[side] is None):
            arrays[side] = {factor: suited[factor] for factor in arrays[side]}
        found = split_product(rule, arrays, [kind.nbytes for kind in types], sizes)
    elif name == "gather" or name.startswith("scatter"):
        found = Splitting(split_lookup(rule, arrays, types, layouts, sizes))
    elif rule.work is Work.REDUCE and name.startswith(("reduce", "arg")):
        found = Splitting(merged(rule, results if layouts[0] is None else operands[:1]))
    elif name in _ALONG_A_DIMENSION and layouts[0] is not None:
        found = Splitting(_along_a_dimension(name, rule, types, layouts[0], results[0], sizes))
    else:
        kept = set(joined(dim for dims in rule.results for dim in dims))
        summed = [{f: axes for f, axes in each.items() if f not in kept} for each in operands]
        fixed = enumerate(rule.fixed or () if name else ())  # a constraint's are in its result
        manual = {factor: mesh.parts(axes) for factor, axes in fixed if axes is not None}
        found = Splitting(merged(rule, [*results, *summed], manual))
    if rule.fixed is not None:
        return found
    return found._replace(assignment=_feasible(rule, found.assignment, sizes))


def _along_a_dimension(
    name: str,
    rule: OpShardingRule,
    types: Sequence[Type],
    operand: Layout,
    result: ByFactor,
    sizes: Sizes,
) -> Assignment:
    """XLA keeps the dimension that such an operation works along whole."""
    (first, *_), own = (
        rule.operands,
        project(rule, rule.operands[0], types[0].shape, operand, sizes),
    )
    if name == "top_k":  # it is a custom call, which gets all rows
        return merged(rule, [])
    if name == "triangular_solve":
        return merged(rule, [{f: axes for f, axes in result.items() if f in own.axes}])
    if name == "cumsum":
        summed = [f for f in result if _exchanges_along(rule, f)]
        return merged(rule, [{f: axes for f, axes in result.items() if f not in summed}])
    # The axes of a sorted or joined dimension move to another one, and back.
    found = {f: axes for f, axes in result.items() if f not in rule.sliding}
    along = (d for d, dim in enumerate(first) if not dim or dim[0] in rule.sliding)
    taken = {axis for axes in found.values() for axis in axes}
    moved = tuple(axis for d in along for axis in operand[d] if axis not in taken)
    fitting = (f for f in found if rule.sizes[f] % ways(found[f] + moved, sizes) == 0)
    if (factor := next(fitting, None)) is not None:
        return merged(rule, [found | {factor: found[factor] + moved}])
    return merged(rule, [result])


def _exchanges_along(rule: OpShardingRule, factor: int) -> bool:
    assignment = tuple(("probe",) * (f == factor) for f in range(len(rule.sizes)))
    sent = rule.exchanges and rule.exchanges(Split(assignment, {"probe": 2}))
    return any(each.axes for each in sent or ())


def _feasible(rule: OpShardingRule, assignment: Assignment, sizes: Sizes) -> Assignment:
    """Without the axes that the rule cannot give to a factor. Those with halos go first."""
    found = list(assignment)
    for dim in (dim for dims in rule.operands + rule.results for dim in dims if dim[1:]):
        for major, minor in itertools.pairwise(dim):
            if rule.chained and ways(found[major], sizes) != rule.sizes[major]:
                found[minor] = ()
    order = sorted(range(len(found)), key=lambda factor: factor in rule.sliding)
    while order and rule.exchanges and rule.exchanges(Split(tuple(found), sizes)) is None:
        found[order.pop()] = ()
    return tuple(found)
