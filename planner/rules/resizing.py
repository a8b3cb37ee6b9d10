"""Operations that move rows along a dimension: slice, split, pad, concatenate and roll.

Splitting the dimension that changes costs the halos of `halos.py`. A piece that is short beside the
array, such as its last row, is not split at all: every device has it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from planner.graph.ir import Type
from planner.hardware.collectives import ALL_REDUCE
from planner.rules import dtypes
from planner.rules.factors import (
    WHOLE,
    Bind,
    Call,
    Dim,
    Dims,
    Exchange,
    Factors,
    OpShardingRule,
    Split,
    Work,
    joined,
)
from planner.rules.halos import Blocks, Reach, Slide, halo_exchanges, padded
from planner.rules.sums import add_terms

_SHORT = 8
"""A piece is short if the array is this many times as long."""
_NEAR = 4
"""Rows move only a little if the array is this many times as long as what is added or cut off."""
_MOST_PIECES = 16
"""Each piece of a split dimension takes code and collectives of its own."""


def _factor(factors: Factors, array: Type, axis: int, pieces: Sequence[int]) -> Dim:
    """The factor along which `array` is cut into `pieces` of these lengths, or made of them.

    Halves, and the like, move most of their rows to other devices. That is only offered on an
    array's longest dimension: otherwise an all-to-all to another one does as well.
    """
    length = array.shape[axis]
    if not dtypes.has_halos(array.dtype) or length >= 2**31 or len(pieces) > _MOST_PIECES:
        return WHOLE
    near = all(_is_short(n, length) or _NEAR * abs(length - n) <= length for n in pieces)
    return factors.new(length) if near or length == max(array.shape) else WHOLE


def _is_short(piece: int, length: int) -> bool:
    return piece <= 1 or _SHORT * piece <= length


def _rule(
    factors: Factors, operands: Sequence[Dims], results: Sequence[Dims], moved: Dims, **traits: Any
) -> OpShardingRule:
    """`moved` are the dimensions that change. Unless one of them is split, XLA needs no help."""
    if not (sliding := joined(moved)):
        traits.update(local=None, exchanges=None)
    every = factors.all()
    return factors.rule(
        operands,
        results,
        work=Work.CHEAP,
        sliding=sliding,
        local_for=sliding,
        paddable=every,
        **traits,
    )


def _cuts(call: Call, slides: Sequence[dict[int, Slide]]) -> OpShardingRule:
    """Each result is a slice of the operand, with a slide for each dimension that it shortens."""
    factors, array = Factors(call), call.operands[0]

    def span(slide: Slide) -> int:
        return (slide.outputs - 1) * slide.stride + 1

    dims, picks = list(factors.each(array.shape, slides[0])), dtypes.can_pick(array.dtype)
    for d in slides[0]:
        spans = [span(each[d]) for each in slides]
        if picks or not any(_is_short(n, array.shape[d]) for n in spans):
            dims[d] = _factor(factors, array, d, spans)
    picked = [[d for d, s in each.items() if _is_short(span(s), s.length)] for each in slides]
    outs = [tuple(WHOLE if d in own else dim for d, dim in enumerate(dims)) for own in picked]

    def reaches(n: int, split: Split) -> list[tuple[int, Dim, Reach]]:
        """Of a short piece, each device first takes the part that lies in its own block."""
        found: list[tuple[int, Dim, Reach]] = []
        for d, slide in slides[n].items():
            if (count := split.count(dims[d])) > 1 and d in picked[n]:
                size = -(-slide.length // count)
                own = Reach(size, -slide.low - size * np.arange(count), span(slide), whole=True)
                found.insert(0, (d, dims[d], own))
            elif count > 1:
                found.append((d, dims[d], slide.blocks(count).reach))
        return found

    def exchanges(split: Split) -> list[Exchange] | None:
        found = []
        for n, result in enumerate(call.results):
            shape = split.shape(result.shape, outs[n])
            before = [
                size if split.count(dims[d]) > 1 else shape[d]
                for d, size in enumerate(split.shape(array.shape, tuple(dims)))
            ]
            if (halos := halo_exchanges(array, before, reaches(n, split), split)) is None:
                return None
            axes = split.axes(*(dims[d] for d in picked[n]))
            found += [*halos, Exchange(ALL_REDUCE, axes, math.prod(shape), array.dtype)]
        return found

    def cut(n: int, split: Split, block: Any) -> Any:
        for d, slide in slides[n].items():
            if split.count(dims[d]) == 1:
                block = jax.lax.slice_in_dim(
                    block, -slide.low, span(slide) - slide.low, slide.stride, d
                )
        for d, dim, reach in reaches(n, split):
            fill = dtypes.neutral_zeros(jnp.zeros((), block.dtype)) if reach.whole else None
            block = reach.fetch(block, d, split, dim, fill)
        for d, _, reach in reaches(n, split):
            block = jax.lax.slice_in_dim(block, 0, reach.width, slides[n][d].stride, d)
        if axes := split.axes(*(dims[d] for d in picked[n])):
            total = functools.partial(jax.lax.psum, axis_name=axes)
            return add_terms(total, block, picked=jnp.issubdtype(block.dtype, jnp.inexact))
        return block

    def local(split: Split, bind: Bind, block: Any) -> list[Any]:
        return [cut(n, split, block) for n in range(len(slides))]

    moved = tuple(dims[d] for d in slides[0])
    untouched = (0,) * (call.name == "slice")
    return _rule(
        factors, [tuple(dims)], outs, moved, untouched=untouched, local=local, exchanges=exchanges
    )


def slice_(call: Call) -> OpShardingRule:
    shape, part, params = call.operands[0].shape, call.results[0].shape, call.params
    rows = zip(
        shape, part, params["start_indices"], params["strides"] or [1] * len(shape), strict=True
    )
    slides = (Slide(length, outputs, -start, stride) for length, outputs, start, stride in rows)
    return _cuts(call, [{d: each for d, each in enumerate(slides) if each.outputs != each.length}])


def split_(call: Call) -> OpShardingRule:
    axis, sizes = call.params["axis"], [int(size) for size in call.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    return _cuts(
        call, [{axis: Slide(sum(sizes), n, -at)} for n, at in zip(sizes, starts, strict=False)]
    )


def pad(call: Call) -> OpShardingRule:
    """Padding is a window of one row, which slides over the operand with its gaps."""
    factors, (array, _), (result,) = Factors(call), call.operands, call.results
    config, slides = call.params["padding_config"], dict[int, Slide]()
    dims = list(factors.each(array.shape, [d for d, widths in enumerate(config) if any(widths)]))
    for d, (low, high, gaps) in enumerate(config):
        if low or high or gaps:
            span = result.shape[d] - low - high
            short = _is_short(span, result.shape[d])
            slides[d] = Slide(array.shape[d], result.shape[d], low, dilation=gaps + 1, whole=short)
            dims[d] = _factor(factors, result, d, [span])
    own = tuple(WHOLE if d in slides and slides[d].whole else dim for d, dim in enumerate(dims))

    def parts(split: Split) -> dict[int, Blocks]:
        counts = {d: split.count(dims[d]) for d in slides}
        return {d: slides[d].blocks(count) for d, count in counts.items() if count > 1}

    def exchanges(split: Split) -> list[Exchange] | None:
        reaches = [(d, dims[d], each.reach) for d, each in parts(split).items()]
        return halo_exchanges(array, split.shape(array.shape, own), reaches, split)

    def local(split: Split, bind: Bind, block: Any, fill: Any) -> list[Any]:
        found, widths = parts(split), list(config)
        for d, each in found.items():
            block = each.reach.fetch(block, d, split, dims[d], fill)
            widths[d] = (*each.padding, config[d][2])
        (block,) = bind(block, fill, padding_config=tuple(widths))
        for d, each in found.items():
            block = each.trimmed(block, d, split.index(dims[d]))
        return [block]

    moved = tuple(dims[d] for d in slides)
    return _rule(factors, [own], [tuple(dims)], moved, local=local, exchanges=exchanges)


def concatenate(call: Call) -> OpShardingRule:
    """Each device takes the rows of its block from whichever operands have them."""
    factors, axis, (result,) = Factors(call), call.params["dimension"], call.results
    lengths, total = [each.shape[axis] for each in call.operands], result.shape[axis]
    dims = list(factors.each(result.shape, [axis]))
    whole, along = tuple(dims), _factor(factors, result, axis, lengths)
    dims[axis] = along
    starts = itertools.accumulate(lengths, initial=0)
    slides = {
        n: Slide(length, total, start, whole=_is_short(length, total))
        for n, (length, start) in enumerate(zip(lengths, starts, strict=False))
        if length
    }
    operands = [
        () if n not in slides else whole if slides[n].whole else tuple(dims)
        for n in range(len(lengths))
    ]

    def exchanges(split: Split) -> list[Exchange] | None:
        found: list[Exchange] = []
        for slide in slides.values() if split.count(along) > 1 else ():
            reaches = [(axis, along, slide.blocks(split.count(along)).reach)]
            halos = halo_exchanges(result, split.shape(result.shape, tuple(dims)), reaches, split)
            if halos is None:
                return None
            found += halos
        return found

    def local(split: Split, bind: Bind, *blocks: Any) -> list[Any]:
        rows = None
        for n in sorted(slides, key=lambda n: -lengths[n]):
            reach = slides[n].blocks(split.count(along)).reach
            rows = reach.fetch(blocks[n], axis, split, along, rows)
        return [rows]

    return _rule(factors, operands, [tuple(dims)], (along,), local=local, exchanges=exchanges)


def _rolled(array: Any, *, axis: int, rows: int, wraps: bool) -> Any:
    return jnp.roll(array, rows, axis) if wraps else padded(array, axis, (rows, -rows, 0))


roll_p = Primitive("roll")
"""Moves an array's last `rows` to its front. JAX has no such primitive: `transforms/rolls.py` puts
this in the place of two slices and a concatenation, which would each need a collective.

Unless it `wraps`, the rows that leave are lost and zeros come in, and `rows` may be negative."""
roll_p.def_impl(_rolled)
roll_p.def_abstract_eval(lambda array, **_: array)
mlir.register_lowering(roll_p, mlir.lower_fun(_rolled, multiple_results=False))
batching.primitive_batchers[roll_p] = lambda arrays, dims, *, axis, **params: (
    roll_p.bind(*arrays, axis=axis + (dims[0] <= axis), **params),
    dims[0],
)


def roll(call: Call) -> OpShardingRule:
    """Split evenly, the devices form a ring. Otherwise the two parts are fetched apart."""
    factors, (array,), axis = Factors(call), call.operands, call.params["axis"]
    length, rows, wraps = array.shape[axis], call.params["rows"], call.params["wraps"]
    slides = dtypes.has_halos(array.dtype) and length < 2**31
    dims = factors.each(array.shape, () if slides else [axis])

    def reaches(split: Split) -> list[Reach]:
        count = split.count(dims[axis])
        size, (near, far) = -(-length // count), sorted((rows, rows - length), key=abs)
        if not wraps:
            return [Reach(length, np.arange(count) * size - rows, size)] * (count > 1)
        if length % count == 0:
            return [Reach(length, np.arange(count) * size - near, size, cyclic=True)] * (count > 1)
        return [Reach(length, np.arange(count) * size - each, size) for each in (near, far)]

    def exchanges(split: Split) -> list[Exchange]:
        shape = split.shape(array.shape, dims)
        halos = (
            halo_exchanges(array, shape, [(axis, dims[axis], x)], split) for x in reaches(split)
        )
        return [each for found in halos for each in found or ()]

    def local(split: Split, bind: Bind, block: Any) -> list[Any]:
        found = None if wraps else 0
        for reach in reaches(split):
            found = reach.fetch(block, axis, split, dims[axis], found)
        return [found]

    moved = (dims[axis],)
    return _rule(factors, [dims], [dims], moved, untouched=(0,), local=local, exchanges=exchanges)


RULES = {"concatenate": concatenate, "pad": pad, "roll": roll, "slice": slice_, "split": split_}
