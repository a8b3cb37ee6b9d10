"""Attention on a device that has a part of the queries' sequence, and all of the keys.

Under a causal mask the last device would do nearly twice the mean of the work. So each device
trades the second half of its queries with its mirror image: the first with the last, and so on.
Each then has an early half and a late one, and all do the same work. The results are traded back.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from planner import tuning
from planner.kernels.primitives import dimensions
from planner.kernels.windows import Window


@dataclass(frozen=True)
class SequenceSplit:
    """One pass of attention, with its `queries` cut into `count` blocks, the last ones padded."""

    queries: int
    keys: int
    count: int
    window: Window

    @property
    def block(self) -> int:
        return -(-self.queries // self.count)

    @property
    def traded(self) -> int:
        """How many of its queries each device trades. It is none if they are balanced without."""
        return _traded(self)

    def busiest(self, traded: int) -> int:
        """The most scores that one head has on any device, if each trades so many queries."""
        block, kept = self.block, self.block - traded
        starts = range(0, self.count * block, block)
        return max(
            self.window.scores(own, own + kept, self.keys)
            + self.window.scores(other + kept, other + block, self.keys)
            for own, other in zip(starts, reversed(starts), strict=True)
        )

    def run(
        self,
        bind: Callable[..., Sequence[Any]],
        axes: tuple[str, ...],
        blocks: Sequence[Any],
        *,
        mesh_axes: Iterable[str],
        backward: bool,
        segmented: bool,
    ) -> list[Any]:
        """This device's results. The gradients of the keys and values are its terms of a sum.

        `axes` are the mesh axes that cut the queries, and `bind` binds the pass's primitive.
        """
        if self.count == 1 or self.window == Window():
            return list(bind(*blocks))
        ins, outs = dimensions(backward, segmented)
        end, index = self.count * self.block, lax.axis_index(axes)
        if self.window.right == 0 and self.queries <= self.keys < end:
            # Kernels may need a key at each query's position. Only padding sees the new ones.
            blocks = [_resized(x, dims, end) for x, dims in zip(blocks, ins, strict=True)]
        if self.traded:
            # `ppermute` wants its axes in the mesh's order. A mirror image is the same in any.
            ordered, shifted = [x for x in mesh_axes if x in axes], functools.partial(bind, end=end)
            results = self._balanced(shifted, index, tuple(ordered), blocks, ins, outs)
        else:
            results = list(bind(*blocks, index * self.block, end=end))
        return [_resized(x, dims, self.keys) for x, dims in zip(results, outs, strict=True)]

    def _balanced(
        self,
        bind: Callable[..., Sequence[Any]],
        index: Any,
        axes: tuple[str, ...],
        blocks: Sequence[Any],
        ins: Sequence[str],
        outs: Sequence[str],
    ) -> list[Any]:
        last, kept = self.count - 1, self.block - self.traded

        def trade(array: Any) -> Any:
            return lax.ppermute(array, axes, [(n, last - n) for n in range(self.count)])

        own, others = list(blocks), list(blocks)
        for n, dims in enumerate(ins):
            if "t" in dims:
                axis = _axis(blocks[n], dims, "t")
                own[n], others[n] = lax.split(blocks[n], (kept, self.traded), axis)
        for together in traded_together(ins):
            received = trade(jnp.stack([others[n] for n in together]))
            for n, array in zip(together, received, strict=True):
                others[n] = array
        firsts = bind(*own, index * self.block)
        seconds = bind(*others, (last - index) * self.block + kept)
        return [
            jnp.concatenate([a, trade(b)], _axis(a, dims, "t")) if "t" in dims else a + b
            for a, b, dims in zip(firsts, seconds, outs, strict=True)
        ]


def traded_together(arrays: Sequence[str]) -> list[list[int]]:
    """Given each array's dimensions: those that are traded, in groups that share one permute."""
    kinds = dict.fromkeys(dims for dims in arrays if "t" in dims)
    return [[n for n, dims in enumerate(arrays) if dims == kind] for kind in kinds]


@functools.lru_cache(maxsize=256)  # a search asks for each candidate
def _traded(split: SequenceSplit) -> int:
    half = split.block // 2
    return half if split.busiest(0) > tuning.WORTH_BALANCING * split.busiest(half) else 0


def _axis(array: Any, dims: str, name: str) -> int:
    return int(array.ndim) - len(dims) + dims.index(name)


def _resized(array: Any, dims: str, keys: int) -> Any:
    """`array` cut off, or padded with zeros, to so many keys, if it has that dimension."""
    if "s" not in dims or array.shape[axis := _axis(array, dims, "s")] == keys:
        return array
    widths = [(0, (keys - size) * (d == axis), 0) for d, size in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths)
