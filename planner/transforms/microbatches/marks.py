"""Follows one dimension through a graph, and finds the operations that can run on a part of it.

Part `t` of `count` has every `count`-th example, from the `t`-th on. So a batch that is split over
devices in blocks gives each device its share of every part, and nothing has to move.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from planner import compat
from planner.graph.ir import EdgeKind, Graph, Op, OpKind
from planner.graph.numbering import is_repeatable
from planner.rules.elementwise import ARITHMETIC
from planner.rules.factors import OpShardingRule, Split

_SUMS = ("conv_general_dilated", "dot_general", "reduce_sum", "scatter-add")
_POOLS = ("reduce_window_", "select_and_scatter_add")
_ANY_LENGTH = """
    argmax argmin attention attention_backward bitcast_convert_type broadcast_in_dim cholesky
    concatenate conv_general_dilated convert_element_type copy cumlogsumexp cummax cummin cumprod
    cumsum dot_general dynamic_slice dynamic_update_slice fft gather iota name pad random_bits
    random_clone random_fold_in random_seed random_split random_unwrap random_wrap reduce reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window_max reduce_window_min
    reduce_window_sum reduce_xor rev roll scatter scatter-add scatter-max scatter-min
    select_and_scatter_add shardable slice sort split squeeze stack stage stop_gradient threefry2x32
    tile top_k transpose triangular_solve unstack
    dot_product_attention_bwd_wrapper dot_product_attention_fwd_wrapper
"""
_RESIZABLE = ARITHMETIC | frozenset(_ANY_LENGTH.split())
"""`resizing.py` can run these on a part. A kernel's grid, for one, is fixed when it is traced."""


class Mark(NamedTuple):
    """Where an array has the examples: along `dim`, each `stride` elements long."""

    dim: int
    stride: int = 1


class OpMarks(NamedTuple):
    """`None` stands for a whole operand, and for a result that is a sum over the examples."""

    operands: tuple[Mark | None, ...]
    results: tuple[Mark | None, ...]


class Marks(NamedTuple):
    values: dict[int, Mark]
    ops: dict[int, OpMarks]
    """Sinks and sources too."""


def follow(
    graph: Graph,
    rules: Sequence[OpShardingRule],
    seed: tuple[int, Mark],
    count: int,
    goes_through: Callable[[int], bool] = lambda value: True,
) -> Marks:
    """Spreads a value's mark both ways, within its scope and the regions in that scope."""
    found, pending = Marks(dict([seed]), {}), deque([seed[0]])
    maker = graph.maker(seed[0])
    bounds = {*graph.arguments, *graph.results, *graph.scopes[maker.scope if maker else 0].edges}
    while pending:
        value = pending.popleft()
        sites = [(user, position, False) for user, position in graph.uses[value]]
        if (index := graph.producers[value]) >= 0:
            sites.insert(0, (index, graph.ops[index].results.index(value), True))
        for index, position, is_result in sites:
            op, mark = graph.ops[index], found.values[value]
            if index in found.ops or op.edge in bounds:
                continue
            if op.edge >= 0:
                new = _of_edge(graph, op, mark)
            else:
                at = position + len(op.operands) * is_result
                marks = _of_operation(graph, op, rules[index], at, mark, count)
                new = {index: marks} if marks else {}
            arrays = [pair for n, each in new.items() for pair in _arrays(graph.ops[n], each)]
            arrays = [(v, each) for v, each in arrays if each and v not in graph.constants]
            if all(found.values.get(v, each) == each for v, each in arrays):
                found.ops.update(new)
                for v, each in arrays:
                    if v not in found.values and each:
                        found.values[v] = each
                        pending += [v] * goes_through(v)
    return found


def _arrays(op: Op, marks: OpMarks) -> list[tuple[int, Mark | None]]:
    return list(zip(op.operands + op.results, marks.operands + marks.results, strict=True))


def _of_edge(graph: Graph, op: Op, mark: Mark) -> dict[int, OpMarks]:
    """All the ends of an edge. A scan's own dimension cannot be cut."""
    edge, found = graph.edges[op.edge], {}

    def extra(end: Op) -> int:
        return len(graph.types[(end.operands + end.results)[0]].shape) - len(edge.type.shape)

    if (dim := mark.dim - extra(op)) < edge.by_trip or edge.kind is EdgeKind.CONTROL:
        return {}
    for index in graph.edge_ops[op.edge]:
        own = Mark(dim + extra(end := graph.ops[index]), mark.stride)
        found[index] = OpMarks((own,) * len(end.operands), (own,) * len(end.results))
    return found


def _of_operation(
    graph: Graph, op: Op, rule: OpShardingRule, array: int, mark: Mark, count: int
) -> OpMarks | None:
    """Its marks if the operand or result at `array` has this one. `None` if it mixes examples."""
    shapes = [graph.types[value].shape for value in op.operands + op.results]
    if not is_repeatable(graph, op):
        return None
    if op.primitive == "reshape":
        other = _reshaped(shapes[array], mark, shapes[1 - array], count)
        if other is None or op.eqn.params["dimensions"] is not None:
            return None
        return OpMarks((other,), (mark,)) if array else OpMarks((mark,), (other,))
    if op.kind is not OpKind.PIN and op.primitive not in _RESIZABLE:
        return None
    if op.primitive.startswith(_POOLS):
        own = (mark,) * len(op.operands), (mark,) * len(op.results)
        return OpMarks(*own) if _has_no_window(op, mark.dim) else None
    sides = rule.operands + rule.results
    if len(sides) != len(shapes) or len(dim := sides[array][mark.dim]) != 1:
        return None
    if dim[0] in rule.sliding:
        return None
    marks: list[Mark | None] = []
    for dims, shape in zip(sides, shapes, strict=True):
        places = [d for d, each in enumerate(dims) if dim[0] in each]
        if any(dims[d] != dim or shape[d] != shapes[array][mark.dim] for d in places):
            return None
        marks.append(Mark(places[0], mark.stride) if places else None)
    found = OpMarks(tuple(marks[: len(op.operands)]), tuple(marks[len(op.operands) :]))
    if not all(found.results) and not (op.primitive in _SUMS and dim[0] in rule.reduction_factors):
        return None
    if op.kind is OpKind.PIN:
        return found
    split = Split(tuple(("t",) * (f == dim[0]) for f in range(len(rule.sizes))), {"t": count})
    sent = rule.exchanges(split) if rule.exchanges else ()
    is_alone = sent is not None and not any(each.axes for each in sent)
    return found if is_alone and _needs_no_offset(graph, op, found) else None


def _has_no_window(op: Op, dim: int) -> bool:
    params = op.eqn.params
    steps = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    return not any(params["padding"][dim]) and all(
        params[n][dim] == 1 for n in steps if n in params
    )


def _reshaped(shape: Sequence[int], mark: Mark, other: Sequence[int], count: int) -> Mark | None:
    stride = mark.stride * math.prod(shape[mark.dim + 1 :])
    for d, length in enumerate(other):
        inner = math.prod(other[d + 1 :])
        if stride % inner == 0 and length * inner % (stride * count) == 0:
            return Mark(d, stride // inner)
    return None


def _needs_no_offset(graph: Graph, op: Op, marks: OpMarks) -> bool:
    """Devices that split these know which block they have, and adjust. A part does not."""
    name, params, (ins, outs) = op.primitive, op.eqn.params, marks
    if name.startswith("scatter"):
        return ins[2] is not None
    if name in ("dynamic_update_slice", "tile"):
        return ins[name != "tile"] is not None
    if name.startswith("dot_product_attention"):  # cuDNN's, whose own dropout goes by position
        return ins[0] is not None and ins[0].dim == 0 and not params["dropout_rate"]
    if name.startswith("attention"):
        return ins[0] is not None and ins[0].dim < len(graph.types[op.operands[0]].shape) - 3
    if name == "conv_general_dilated":
        batch, features = params["dimension_numbers"].lhs_spec[:2]
        groups = {batch: params["batch_group_count"], features: params["feature_group_count"]}
        if ins[0] is not None:
            return groups.get(ins[0].dim) == 1
        return set(groups.values()) == {1}
    if name == "random_bits" and ins[0] is None:
        keys, shape = graph.types[op.operands[0]], params["shape"]
        assert outs[0] is not None
        lead = outs[0].dim - len(keys.shape) + 1
        fits = max(math.prod(shape[:lead]), math.prod(shape[lead:])) < 2**32
        return fits and str(keys.dtype) == "key<fry>" and compat.config.jax_threefry_partitionable
    return name != "random_split" or ins[0] is not None
