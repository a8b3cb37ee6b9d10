"""The user's own layouts: sharding constraints, and `shard_map`s, whose bodies are only priced."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec

from planner import compat
from planner.graph.build import type_of
from planner.graph.ir import Type
from planner.hardware import collectives
from planner.rules import dots, windows
from planner.rules.einsum import WHOLE, Call, Dims, Einsum, Exchange, Factors, Work

_KINDS = {
    **dict.fromkeys(("pmax", "pmin", "psum", "psum_invariant"), collectives.ALL_REDUCE),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), collectives.ALL_GATHER),
    **dict.fromkeys(("all_to_all", "ragged_all_to_all"), collectives.ALL_TO_ALL),
    "ppermute": collectives.PERMUTE,
    "reduce_scatter": collectives.REDUCE_SCATTER,
}
_ARITHMETIC = {**dots.RULES, "conv_general_dilated": windows.convolution}


def spec_axes(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)


def constraint(kind: Type, sharding: NamedSharding) -> Einsum:
    """Axes that do not divide their dimension hold at the constraint, and are gathered after."""
    factors, sizes = Factors(), sharding.mesh.shape
    dims = factors.each(kind.shape)
    fixed: list[tuple[str, ...] | None] = []
    block, uneven = list(kind.shape), list[str]()
    for d, size in enumerate(kind.shape):
        entry = sharding.spec[d] if d < len(sharding.spec) else None
        free = entry is PartitionSpec.UNCONSTRAINED
        axes = () if free else tuple(axis for axis in spec_axes(entry) if sizes[axis] > 1)
        block[d] = -(-size // math.prod(sizes[axis] for axis in axes))
        while size % math.prod(sizes[axis] for axis in axes):
            axes, uneven = axes[:-1], [*uneven, axes[-1]]
        fixed += [None if free else axes] * len(dims[d])
    gathered = math.prod(block) * math.prod(sizes[axis] for axis in uneven)
    exchanges = [Exchange(collectives.ALL_GATHER, tuple(uneven), gathered, kind.dtype)]
    return factors.rule(
        [dims],
        [dims],
        work=Work.VIEW,
        fixed=tuple(fixed),
        exchanges=(lambda split: exchanges) if uneven else None,
    )


def shard_map(call: Call) -> Einsum:
    """Axes that it leaves to the compiler are replicated at its boundary."""
    sizes: Mapping[str, int] = call.params["mesh"].shape
    fixed: list[tuple[str, ...]] = []

    def dims(shape: tuple[int, ...], spec: Any) -> Dims:
        found = []
        for entry in (*spec, *[None] * (len(shape) - len(spec))):
            axes = tuple(axis for axis in spec_axes(entry) if sizes[axis] > 1)
            if axes and axes not in fixed:
                fixed.append(axes)
            found.append((fixed.index(axes),) if axes else WHOLE)
        return tuple(found)

    operands, results = (
        tuple(dims(each.shape, spec) for each, spec in zip(side, call.params[key], strict=True))
        for side, key in ((call.operands, "in_specs"), (call.results, "out_specs"))
    )
    flops, exchanges = 0.0, []
    for inner, trips in _calls(call.params["jaxpr"], 1):
        if inner.name in _ARITHMETIC and not inner.results[0].opaque:
            flops += trips * _ARITHMETIC[inner.name](inner).flops
        elif kind := _KINDS.get(inner.name):
            named = spec_axes(inner.params.get("axis_name", inner.params.get("axes")))
            axes = tuple(axis for axis in named if sizes.get(axis, 1) > 1)
            sized = inner.results if kind == collectives.ALL_GATHER else inner.operands
            sized = sized[:1] if inner.name == "ragged_all_to_all" else sized
            exchanges += [Exchange(kind, axes, each.size, each.dtype, trips) for each in sized]
    counts = tuple(math.prod(sizes[axis] for axis in axes) for axes in fixed)
    return Einsum(
        operands,
        results,
        counts,
        flops=flops * math.prod(counts),
        exchanges=lambda split: exchanges,
        fixed=tuple(fixed),
    )


def _calls(jaxpr: Any, trips: int) -> Iterator[tuple[Call, int]]:
    """Every primitive under `jaxpr`, with how often it runs."""
    for eqn in compat.opened(jaxpr)[0].eqns:
        sides = (tuple(type_of(var.aval) for var in side) for side in (eqn.invars, eqn.outvars))
        yield Call(eqn.primitive.name, next(sides), next(sides), eqn.params), trips
        times = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(eqn.params):
            yield from _calls(inner, trips * times)


RULES = {"shard_map": shard_map}
