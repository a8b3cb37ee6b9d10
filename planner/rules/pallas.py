"""The price of a Pallas kernel: its own estimate, or else its body times its grid.

Some kernels skip work by their prefetched scalars: splash attention by its mask, and megablox by
its groups. Their estimate is the worst case, so if those scalars are known, the grid is counted.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from planner import compat
from planner.graph.ir import Type
from planner.hardware.matmuls import Attention
from planner.rules import ragged
from planner.rules.factors import Call, Kernel, OpShardingRule, replicated
from planner.rules.grids import GridCounter

_MEND = "Give it a cost_estimate"
_ATTENTION = re.compile(r"(?:splash_m[hq]a|_flash_attention)_(fwd|kernel|dq|dkv)")
"""The names of JAX's attention kernels, and of MaxText's and tokamax's forms of them."""


class _Price(NamedTuple):
    flops: float
    traffic: float | None
    doubt: str = ""


def pallas_call(call: Call) -> OpShardingRule:
    price = _price(call)
    if compat.contains(call.params["jaxpr"], _sends) and not price.doubt:
        price = price._replace(doubt="sends to other devices, and that time is left out")
    return _rule(call, price)


def without_grid(call: Call) -> OpShardingRule:
    """A kernel that runs once on each core, and moves its own blocks."""
    return _rule(call, _estimate(call) or _Price(0.0, None, f"has no price. {_MEND}"))


def _rule(call: Call, price: _Price) -> OpShardingRule:
    inexact = [each for each in call.operands if each.size and not each.opaque]
    inexact = [each for each in inexact if jnp.issubdtype(each.dtype, jnp.inexact)] or inexact
    # Operands of several types are multiplied in the type of the largest.
    dtype = max(inexact, key=lambda each: (each.size, -each.itemsize)).dtype if inexact else None
    kernel = Kernel(price.traffic, dtype=dtype, attention=_attention(call, inexact, price.flops))
    aliased = call.params.get("input_output_aliases")
    traits = {"flops": price.flops, "kernel": kernel, "doubt": price.doubt}
    return replicated(call, overwrites=bool(aliased), **traits)


def _attention(call: Call, arrays: Sequence[Type], flops: float) -> Attention | None:
    """Describes splash or flash attention, whose first arrays are the query, key and value."""
    kernel = compat.opened(call.params["jaxpr"])[0] if "jaxpr" in call.params else None
    name = call.params.get("name") or (kernel and kernel.debug_info.func_name) or ""
    match, arrays = _ATTENTION.match(name), [each for each in arrays if len(each.shape) > 1]
    if not match or len(arrays) < 3 or not flops:
        return None
    # Either of an array's last two dimensions may be the sequence.
    (width, _), (_, keys), (value_width, _) = (sorted(each.shape[-2:]) for each in arrays[:3])
    least = min(each.size for each in arrays[:3])
    gradients = sum(each.size >= least for each in call.results)
    # How many products of each width a score takes. A fused kernel gives the query's gradient too.
    products = {"dq": (2, 1), "dkv": (2 + (gradients > 2), 2)}.get(match[1], (1, 1))
    scores = flops / 2 / (products[0] * width + products[1] * value_width)
    return Attention(match[1] in ("dq", "dkv"), width, min(keys, scores * width / arrays[0].size))


def _sends(eqn: Any) -> bool:
    """A copy to another device has a semaphore at each end."""
    semaphores = ["sem" in str(getattr(var.aval, "dtype", "")) for var in eqn.invars]
    return eqn.primitive.name == "dma_start" and sum(semaphores) > 1


def _estimate(call: Call, share: float = 1.0) -> _Price | None:
    given = call.params.get("cost_estimate")
    return given and _Price(share * given.flops, share * given.bytes_accessed or None)


def _price(call: Call) -> _Price:
    mapping, estimate = call.params["grid_mapping"], _estimate(call)
    bounds, steering = mapping.num_dynamic_grid_bounds, mapping.num_index_operands
    known = [ragged.samples(call, position) for position in range(bounds + steering)]
    if any(each is None for each in known[:bounds]):
        if found := _estimate(call, _grouped_share(call, call.operands[bounds:][:steering])):
            return found
        doubt = f"has a grid whose size is not known, and is priced as if it were 1. {_MEND}"
        return _counted(call, [1] * bounds, [None] * steering)[0]._replace(doubt=doubt)
    counts = []
    for device in range(max((len(each) for each in known if each), default=1)):
        values = [each and each[device] for each in known]
        counts.append(_counted(call, values[:bounds], values[bounds:]))
    price, skips = max(counts, key=lambda each: each[0][:2])
    exact = (bounds or skips) and not price.doubt
    return price if exact or estimate is None else estimate


def _counted(call: Call, bounds: Sequence[Any], prefetched: Sequence[Any]) -> tuple[_Price, bool]:
    """The price by counting the grid, and whether the prefetched scalars affected its FLOPs."""
    mapping, dynamic = call.params["grid_mapping"], iter(bounds)
    grid = [size if isinstance(size, int) else int(next(dynamic)) for size in mapping.grid]
    counter = GridCounter(mapping, grid, prefetched)
    flops = counter.flops(compat.opened(call.params["jaxpr"])[0])
    skips = counter.steered
    return _Price(flops, counter.traffic(), counter.doubt and f"{counter.doubt}. {_MEND}"), skips


def _grouped_share(call: Call, prefetched: Sequence[Type]) -> float:
    """The share of its estimate that a grouped product runs under even routing.

    It is given the offsets of all groups, but only this device's groups have a matrix.
    """
    arrays = call.operands + call.results
    matrices = [each.shape[0] for each in arrays if len(each.shape) == 3]
    rows = max((size for each in arrays if len(each.shape) == 2 for size in each.shape), default=0)
    groups = math.prod(prefetched[0].shape) - 1 if prefetched else 0
    if not matrices or groups < 1 or groups % matrices[0]:
        return 1.0
    return matrices[0] / groups * ragged.filled_share(call, rows)


RULES = {"pallas_call": pallas_call, "core_map": without_grid, "mpmd_map": without_grid}
