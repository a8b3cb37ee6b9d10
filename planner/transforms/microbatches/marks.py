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
    """Spreads a value's mark both ways, within its scope and the regions in that scope.

    It does not pass through what is made of constants, since one `arange` or one array of zeros may
    serve for unrelated dimensions. That is marked last, if all its readers agree.
    """
    found, pending = Marks(dict([seed]), {}), deque([seed[0]])
    maker, filled = graph.maker(seed[0]), _from_constants(graph)
    bounds = {*graph.arguments, *graph.results, *graph.scopes[maker.scope if maker else 0].edges}

    def spread(index: int, position: int, mark: Mark) -> None:
        """From the array at `position` among an operation's operands and results."""
        op = graph.ops[index]
        if index in found.ops or op.edge in bounds:
            return
        if op.edge >= 0:
            new = _of_edge(graph, op, mark)
        else:
            marks = _of_operation(graph, op, rules[index], position, mark, count)
            new = {index: marks} if marks else {}
        arrays = [pair for n, each in new.items() for pair in _arrays(graph.ops[n], each)]
        own = {v: each for v, each in arrays if each and not (v in graph.constants or v in filled)}
        if all(
            found.values.get(v, each) == each == own[v] for v, each in arrays if each and v in own
        ):
            found.ops.update(new)
            pending.extend(v for v in own if v not in found.values and goes_through(v))
            found.values.update(own)

    while pending:
        mark = found.values[value := pending.popleft()]
        if maker := graph.maker(value):
            position = len(maker.operands) + maker.results.index(value)
            spread(graph.producers[value], position, mark)
        for user, position in graph.uses[value]:
            spread(user, position, mark)
    for value in sorted(filled, key=graph.producers.__getitem__, reverse=True):
        readers = (
            found.ops.get(user) and found.ops[user].operands[n] for user, n in graph.uses[value]
        )
        op = graph.ops[index := graph.producers[value]]
        if len(wanted := set(readers)) == len(op.results) == 1 and (agreed := wanted.pop()):
            spread(index, len(op.operands), agreed)
    return found


def _from_constants(graph: Graph) -> set[int]:
    """The values that are computed from scalar constants alone, in whichever scope."""
    scalars = {value for value in graph.constants if not graph.types[value].shape}
    found, edges = set[int](), set[int]()
    for op in graph.ops:
        is_fixed = all(value in found or value in scalars for value in op.operands)
        if op.kind is OpKind.SINK and is_fixed and graph.edge_kind(op) is EdgeKind.SHARED:
            edges.add(op.edge)
        elif op.edge in edges or (op.edge < 0 and is_fixed and len(op.results) == 1):
            found.update(op.results)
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
