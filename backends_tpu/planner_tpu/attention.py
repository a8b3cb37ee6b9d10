"""`planner.attention` as Pallas kernels: one forward, and two backward.

A tile of scores has a row for each key and a column for each query. So whatever belongs to a query,
such as its statistic, is one row along the lanes, and is stored with no padding. Arrays are handed
in already transposed where a product needs that.

The last dimension of each grid walks only the tiles inside the window. The position of the first
query is prefetched, so that one kernel serves every device of a split sequence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from planner.backend import AttentionCase, Positions, Window
from planner_tpu.tiles import LANES

_WIDEST = 512
"""With wider heads, the blocks of a kernel might not fit in a core's vector memory."""
_ONE_PASS = (None, "default", "bfloat16", "fastest")


def can_run(case: AttentionCase) -> bool:
    """Matrix units take neither float16 nor float64."""
    return case.query.dtype in (jnp.bfloat16, jnp.float32) and case.query.shape[-1] <= _WIDEST


@dataclass(frozen=True)
class PallasAttention:
    """Tiles have at most `block` keys and queries. With `interpret`, it runs on any platform."""

    block: int = 512
    interpret: Any = False

    def forward(
        self, case: AttentionCase, query: Any, key: Any, value: Any, positions: Positions
    ) -> tuple[Any, Any]:
        grid = _Grid(case, positions, self, by_key=False)
        inputs = [grid.rows(query, "t"), grid.rows(key, "s"), grid.columns(value, "s")]
        outputs = [grid.columns(case.query, "t"), grid.per_query()]
        width, queries = query.shape[-1], grid.queries.size
        scratch = [(1, queries), (1, queries), (width, queries)]
        output, statistics = grid.call(_forward, "attention_forward", inputs, outputs, scratch)
        length = query.shape[1]
        return output[..., :length].transpose(0, 3, 1, 2), statistics[:, :, 0, :length]

    def backward(
        self,
        case: AttentionCase,
        query: Any,
        key: Any,
        value: Any,
        output: Any,
        statistics: Any,
        cotangent: Any,
        positions: Positions,
    ) -> tuple[Any, Any, Any]:
        """Each kernel adds up its gradients in vector memory, so both work out the scores."""
        # The mean of the weights' gradients over a row, which the softmax subtracts from each.
        means = (output.astype(jnp.float32) * cotangent.astype(jnp.float32)).sum(-1).mT
        width = query.shape[-1]

        def inputs(grid: _Grid) -> list[_Tiled]:
            arrays = zip((query, key, value, cotangent), "tsst", strict=True)
            per_query = map(grid.per_query, (statistics, means))
            return [*(grid.rows(array, along) for array, along in arrays), *per_query]

        grid = _Grid(case, positions, self, by_key=False)
        given, wanted = [*inputs(grid), grid.columns(key, "s")], [grid.columns(case.query, "t")]
        scratch = [(width, grid.queries.size)]
        (d_query,) = grid.call(_query_gradient, "attention_backward_query", given, wanted, scratch)

        grid = _Grid(case, positions, self, by_key=True)
        wanted, scratch = [grid.rows(case.key, "s")] * 2, [(grid.keys.size, width)] * 2
        both = grid.call(_key_gradients, "attention_backward_keys", inputs(grid), wanted, scratch)
        d_key, d_value = (each[:, :, : key.shape[1]].transpose(0, 2, 1, 3) for each in both)
        return d_query[..., : query.shape[1]].transpose(0, 3, 1, 2), d_key, d_value


def _forward(cell: "_Cell", *refs: Any) -> None:
    query, key, turned_value, output, statistics, largest, total, weighted = refs

    @pl.when(cell.is_first)
    def _() -> None:
        largest[...] = jnp.full(largest.shape, -jnp.inf, jnp.float32)
        _clear(total, weighted)

    @cell.on_tile
    def _(masked: Callable[[Any, float], Any]) -> None:
        scores, before = masked(cell.scores(key, query), -jnp.inf), largest[...]
        largest[...] = now = jnp.maximum(before, scores.max(0, keepdims=True))
        shift = jnp.where(now == -jnp.inf, 0.0, now)
        weights, decay = jnp.exp(scores - shift), jnp.exp(before - shift)
        total[...] = total[...] * decay + weights.sum(0, keepdims=True)
        weighted[...] = weighted[...] * decay + cell.product(turned_value[...], weights)

    @pl.when(cell.is_last)
    def _() -> None:
        divisor = jnp.where(total[...] == 0, 1.0, total[...])
        output[...] = (weighted[...] * (1 / divisor)).astype(output.dtype)
        statistics[...] = largest[...] + jnp.log(divisor)


def _tile_gradients(cell: "_Cell", masked: Any, refs: Sequence[Any]) -> tuple[Any, Any]:
    """A tile's weights, and the gradient of its scores before they are scaled."""
    query, key, value, cotangent, statistics, means = refs[:6]
    weights = masked(jnp.exp(cell.scores(key, query) - statistics[...]), 0.0)
    d_weights = cell.product(value[...], cotangent[...], turned=True)
    return weights, weights * (d_weights - means[...]) * cell.case.scale


def _query_gradient(cell: "_Cell", *refs: Any) -> None:
    turned_key, d_query, total = refs[6:]
    pl.when(cell.is_first)(partial(_clear, total))

    @cell.on_tile
    def _(masked: Any) -> None:
        total[...] += cell.product(turned_key[...], _tile_gradients(cell, masked, refs)[1])

    pl.when(cell.is_last)(partial(_store, [d_query], [total]))


def _key_gradients(cell: "_Cell", *refs: Any) -> None:
    query, cotangent, gradients, (key_total, value_total) = refs[0], refs[3], refs[6:8], refs[8:]
    pl.when(cell.is_first)(partial(_clear, key_total, value_total))

    @cell.on_tile
    def _(masked: Any) -> None:
        weights, d_scores = _tile_gradients(cell, masked, refs)
        key_total[...] += cell.product(d_scores, query[...])
        value_total[...] += cell.product(weights, cotangent[...])

    pl.when(cell.is_last)(partial(_store, gradients, [key_total, value_total]))


def _clear(*refs: Any) -> None:
    for ref in refs:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)


def _store(targets: Sequence[Any], totals: Sequence[Any]) -> None:
    for target, total in zip(targets, totals, strict=True):
        target[...] = total[...].astype(target.dtype)


class _Cut(NamedTuple):
    """A sequence, padded to `blocks` blocks of `size`."""

    size: int
    blocks: int

    @classmethod
    def of(cls, length: int, block: int) -> "_Cut":
        size = pl.cdiv(pl.cdiv(length, pl.cdiv(length, block)), LANES) * LANES
        return cls(size, pl.cdiv(length, size))

    def reach(self, first: Any, count: int, window: Window) -> tuple[Any, Any]:
        """The range of blocks that the `count` positions from `first` on see any of."""
        low, high, size = jnp.int32(0), jnp.int32(self.blocks), jnp.int32(self.size)
        if window.left is not None:
            low = lax.div(jnp.maximum(first - window.left, 0), size)
        if window.right is not None:
            end = jnp.maximum(first + count + window.right, 0)
            high = jnp.minimum(high, lax.div(end + size - 1, size))
        return low, high

    def longest_reach(self, count: int, window: Window) -> int:
        if window.left is None or window.right is None:
            return self.blocks
        return min(self.blocks, pl.cdiv(count + window.left + window.right - 1, self.size) + 1)


class _Coordinates(NamedTuple):
    """Which blocks a cell of the grid has. One that is past the window repeats the last tile's,
    which fetches nothing, and is not `live`."""

    batch: Any
    head: Any
    key_head: Any
    query_block: Any
    key_block: Any
    live: Any


class _Tiled(NamedTuple):
    """An operand of a kernel, or the type of a result, with the block that each cell has of it."""

    array: Any
    spec: pl.BlockSpec


class _Grid:
    """The cells of one kernel: `(batch, head, query block, step)`, where each step has other keys,
    or if `by_key`, `(batch, key head, key block, head in its group, step)` with other queries."""

    def __init__(
        self, case: AttentionCase, positions: Positions, kernel: PallasAttention, *, by_key: bool
    ) -> None:
        self.case, self.positions, self.by_key = case, positions, by_key
        self.interpret = kernel.interpret
        (batch, queries, heads, _), (_, keys, key_heads, _) = case.query.shape, case.key.shape
        self.queries, self.keys = _Cut.of(queries, kernel.block), _Cut.of(keys, kernel.block)
        self.group = heads // key_heads
        if by_key:
            steps = self.queries.longest_reach(self.keys.size, case.window)
            self.shape: tuple[int, ...] = (batch, key_heads, self.keys.blocks, self.group, steps)
        else:
            steps = self.keys.longest_reach(self.queries.size, case.window)
            self.shape = (batch, heads, self.queries.blocks, steps)

    def coordinates(self, cell: Sequence[Any], offset: Any) -> _Coordinates:
        batch, head, own, *_, step = cell
        queries, keys, window = self.queries, self.keys, self.case.window
        if self.by_key:
            low, high = queries.reach(own * keys.size - offset, keys.size, window.mirrored())
        else:
            low, high = keys.reach(own * queries.size + offset, queries.size, window)
        other, live = jnp.maximum(jnp.minimum(low + step, high - 1), 0), low + step < high
        if self.by_key:
            return _Coordinates(batch, head * self.group + cell[3], head, other, own, live)
        return _Coordinates(batch, head, lax.div(head, jnp.int32(self.group)), own, other, live)

    def rows(self, array: Any, along: str) -> _Tiled:
        """As `(batch, heads, length, width)`. It is `along` the queries, "t", or the keys, "s"."""
        return self._tiled(array, (0, 2, 1, 3), along, 2)

    def columns(self, array: Any, along: str) -> _Tiled:
        """As `(batch, heads, width, length)`."""
        return self._tiled(array, (0, 2, 3, 1), along, 3)

    def per_query(self, array: Any = None) -> _Tiled:
        """A float32 of shape `(batch, heads, queries)`, or such a result, as one row a head."""
        batch, length, heads, _ = self.case.query.shape
        kind = jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32)
        return self._tiled(kind if array is None else array[:, :, None], (0, 1, 2, 3), "t", 3)

    def _tiled(self, array: Any, order: tuple[int, ...], along: str, axis: int) -> _Tiled:
        cut = self.queries if along == "t" else self.keys
        shape = [array.shape[d] for d in order]
        padded = [cut.size * cut.blocks if d == axis else n for d, n in enumerate(shape)]
        if isinstance(array, jax.ShapeDtypeStruct):
            alike = jax.sharding.ManualAxisType()  # a `shard_map` demands that it is stated
            array = jax.ShapeDtypeStruct(tuple(padded), array.dtype, manual_axis_type=alike)
        else:
            widths = [(0, new - old) for new, old in zip(padded, shape, strict=True)]
            array = jnp.pad(array.transpose(order), widths)

        def index(*cell: Any) -> tuple[Any, ...]:
            at, zero = self.coordinates(cell[:-1], cell[-1][0]), jnp.int32(0)
            head, block = (at.head, at.query_block) if along == "t" else (at.key_head, at.key_block)
            where = (block, zero) if axis == 2 else (zero, block)
            return at.batch, head if shape[1] > 1 else zero, *where

        tile = (cut.size if d == axis else shape[d] for d in (2, 3))
        return _Tiled(array, pl.BlockSpec((None, None, *tile), index))

    def call(
        self,
        body: Callable[..., None],
        name: str,
        inputs: Sequence[_Tiled],
        outputs: Sequence[_Tiled],
        scratch: Sequence[tuple[int, int]],
    ) -> Any:
        """Runs `body(cell, *inputs, *outputs, *scratch)` in each cell. Scratch space is float32."""
        offset, query_ids, key_ids = self.positions
        ids = []
        if query_ids is not None:
            ids.append(self.columns(query_ids[:, :, None, None], "t"))
            ids.append(self.rows(key_ids[:, :, None, None], "s"))

        def kernel(start: Any, *refs: Any) -> None:
            body(_Cell(self, start[0], refs[: len(ids)]), *refs[len(ids) :])

        semantics: Any = ("parallel",) * 3 + ("arbitrary",) * (len(self.shape) - 3)
        return pl.pallas_call(
            kernel,
            [each.array for each in outputs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=self.shape,
                in_specs=[each.spec for each in (*ids, *inputs)],
                out_specs=[each.spec for each in outputs],
                scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            name=name,
            interpret=self.interpret,
        )(
            jnp.full(1, 0 if offset is None else offset, jnp.int32),
            *(x.array for x in (*ids, *inputs)),
        )


class _Cell:
    """What a kernel's body knows of the cell that it runs in."""

    def __init__(self, grid: _Grid, offset: Any, ids: Sequence[Any]) -> None:
        self.case, self.ids, self.shape = grid.case, ids, (grid.keys.size, grid.queries.size)
        cell = [pl.program_id(d) for d in range(len(grid.shape))]
        at = grid.coordinates(cell, offset)
        self.live, self.first_key = at.live, at.key_block * grid.keys.size
        self.first_query = offset + at.query_block * grid.queries.size
        # These are the first and the last of the cells that add to one block of the results.
        self.is_first = (cell[3] == 0) & (cell[-1] == 0)
        self.is_last = (cell[3] == grid.shape[3] - 1) & (cell[-1] == grid.shape[-1] - 1)

    def on_tile(self, work: Callable[[Callable[[Any, float], Any]], None]) -> None:
        """Runs `work(masked)` if the tile is in the window. `masked(tile, fill)` hides what its
        queries must not see, and costs nothing in a tile where they see everything."""
        if self.ids:
            pl.when(self.live)(lambda: work(self._masked))
            return
        window, (keys, queries) = self.case.window, self.shape
        last_key, last_query = self.first_key + keys - 1, self.first_query + queries - 1
        is_whole = last_key < self.case.key.shape[1]
        if window != Window():
            is_whole &= window.allows(self.first_query, last_key)
            is_whole &= window.allows(last_query, self.first_key)
        pl.when(self.live & is_whole)(lambda: work(lambda tile, _: tile))
        pl.when(self.live & jnp.logical_not(is_whole))(lambda: work(self._masked))

    def _masked(self, tile: Any, fill: float) -> Any:
        keys = self.first_key + lax.broadcasted_iota(jnp.int32, self.shape, 0)
        visible = keys < self.case.key.shape[1]
        if self.case.window != Window():
            queries = self.first_query + lax.broadcasted_iota(jnp.int32, self.shape, 1)
            visible &= self.case.window.allows(queries, keys)
        if self.ids:
            query_ids, key_ids = (jnp.broadcast_to(ref[...], self.shape) for ref in self.ids)
            visible &= query_ids == key_ids
        return jnp.where(visible, tile, fill)

    def product(self, left: Any, right: Any, *, turned: bool = False) -> Any:
        """`left @ right`, or if `turned`, `left @ right.T`: in the inputs' type, into float32."""
        dtype = self.case.query.dtype
        is_exact = dtype == jnp.float32 and self.case.precision not in _ONE_PASS
        return lax.dot_general(
            left.astype(dtype),
            right.astype(dtype),
            (((1,), (int(turned),)), ((), ())),
            precision=lax.Precision.HIGHEST if is_exact else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32,
        )

    def scores(self, key: Any, query: Any) -> Any:
        return self.product(key[...], query[...], turned=True) * self.case.scale
