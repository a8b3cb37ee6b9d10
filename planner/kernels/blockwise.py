"""Attention in plain JAX, one tile of scores at a time. It runs on any platform."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from planner.kernels.contract import AttentionCase, Positions
from planner.kernels.windows import Window


@dataclass(frozen=True)
class BlockwiseAttention:
    """Loops over tiles of `block` queries by `block` keys, and skips those outside the window.

    In the einsums, `b` is the batch, `t` a query, `s` a key, `k` a key head, `g` a query head
    within its group, and `h` the width.
    """

    block: int = 256

    def forward(
        self, case: AttentionCase, query: Any, key: Any, value: Any, positions: Positions
    ) -> tuple[Any, Any]:
        """Each block of queries keeps a running maximum and sum, and rescales as they grow."""
        tiles = _Tiles(case, positions, self.block)
        rows, columns, grouped = tiles.rows, tiles.columns, tiles.grouped(query)
        batch, _, key_heads, group, width = grouped.shape
        per_row = (batch, key_heads, group, rows.size)

        def row_block(i: Any, results: tuple[Any, Any]) -> tuple[Any, Any]:
            queries = rows.read(grouped, i)

            def tile(j: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
                largest, total, weighted = state
                scores = tiles.scores(queries, columns.read(key, j))
                scores = jnp.where(tiles.visible(i, j), scores, -jnp.inf)
                new_largest = jnp.maximum(largest, scores.max(-1))
                shift = jnp.where(new_largest == -jnp.inf, 0, new_largest)
                weights, decay = jnp.exp(scores - shift[..., None]), jnp.exp(largest - shift)
                update = tiles.product("bkgts,bskh->bkgth", weights, columns.read(value, j))
                total = total * decay + weights.sum(-1)
                return new_largest, total, weighted * decay[..., None] + update

            zeros = jnp.zeros(per_row, tiles.wide)
            state = zeros - jnp.inf, zeros, jnp.zeros((*per_row, width), tiles.wide)
            reach = columns.seen_from(tiles.offset + rows.start(i), rows.size, case.window)
            largest, total, weighted = lax.fori_loop(*reach, tile, state)
            output = weighted / jnp.where(total == 0, 1, total)[..., None]
            return (
                rows.write(results[0], output.transpose(0, 3, 1, 2, 4), i),
                rows.write(results[1], largest + jnp.log(total), i, axis=3),
            )

        empty = jnp.zeros_like(grouped), jnp.zeros((*per_row[:3], rows.length), tiles.wide)
        output, statistics = lax.fori_loop(*rows.all(), row_block, empty)
        return output.reshape(query.shape), statistics.reshape(batch, -1, rows.length)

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
        """Each block of keys visits the queries that see it. The statistics give the weights."""
        tiles = _Tiles(case, positions, self.block)
        rows, columns, wide = tiles.rows, tiles.columns, tiles.wide
        grouped, output, cotangent = map(tiles.grouped, (query, output, cotangent))
        # The mean of the weights' gradients over a row, which the softmax subtracts from each.
        means = (output.astype(wide) * cotangent.astype(wide)).sum(-1).transpose(0, 2, 3, 1)
        statistics = statistics.reshape(means.shape)

        def column_block(j: Any, results: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            keys, values = columns.read(key, j), columns.read(value, j)

            def tile(i: Any, sums: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
                queries, incoming = rows.read(grouped, i), rows.read(cotangent, i)
                shift, mean = (rows.read(each, i, 3)[..., None] for each in (statistics, means))
                visible = tiles.visible(i, j) & rows.is_new(i)[:, None]
                weights = jnp.where(visible, jnp.exp(tiles.scores(queries, keys) - shift), 0)
                d_weights = tiles.product("btkgh,bskh->bkgts", incoming, values)
                d_scores = weights * (d_weights - mean) * case.scale
                return (
                    rows.add(sums[0], tiles.product("bkgts,bskh->btkgh", d_scores, keys), i),
                    sums[1] + tiles.product("bkgts,btkgh->bskh", d_scores, queries),
                    sums[2] + tiles.product("bkgts,btkgh->bskh", weights, incoming),
                )

            first, zeros = columns.start(j) - tiles.offset, jnp.zeros(keys.shape, wide)
            reach = rows.seen_from(first, columns.size, case.window.mirrored())
            d_query, d_keys, d_values = lax.fori_loop(*reach, tile, (results[0], zeros, zeros))
            return d_query, columns.add(results[1], d_keys, j), columns.add(results[2], d_values, j)

        empty = jnp.zeros(grouped.shape, wide), jnp.zeros_like(key), jnp.zeros_like(value)
        d_query, d_key, d_value = lax.fori_loop(*columns.all(), column_block, empty)
        return d_query.astype(query.dtype).reshape(query.shape), d_key, d_value


class _Tiling:
    """A sequence cut into equal blocks. The last one steps back to fit, so nothing is padded."""

    def __init__(self, length: int, block: int) -> None:
        self.length, self.count = length, -(-length // block)
        self.size = -(-length // self.count) if length % block else block

    def all(self) -> tuple[Any, Any]:
        return jnp.int32(0), jnp.int32(self.count)

    def start(self, index: Any) -> Any:
        return jnp.minimum(index * self.size, self.length - self.size)

    def places(self, index: Any) -> Any:
        return self.start(index) + lax.iota(jnp.int32, self.size)

    def is_new(self, index: Any) -> Any:
        """For each element of a block: whether the block before lacks it."""
        return self.places(index) >= index * self.size

    def seen_from(self, first: Any, count: int, window: Window) -> tuple[Any, Any]:
        """The range of blocks that the `count` positions from `first` on see any of."""
        low, high = self.all()
        if window.left is not None:
            low = jnp.maximum(low, (first - window.left) // self.size)
        if window.right is not None:
            high = jnp.minimum(high, (first + count - 1 + window.right) // self.size + 1)
        return low, high

    def read(self, array: Any, index: Any, axis: int = 1) -> Any:
        return lax.dynamic_slice_in_dim(array, self.start(index), self.size, axis)

    def write(self, array: Any, block: Any, index: Any, axis: int = 1) -> Any:
        block = block.astype(array.dtype)
        return lax.dynamic_update_slice_in_dim(array, block, self.start(index), axis)

    def add(self, array: Any, block: Any, index: Any) -> Any:
        return self.write(array, self.read(array, index).astype(block.dtype) + block, index)


class _Tiles:
    """What both passes need for the tile of row block `i` and column block `j`."""

    def __init__(self, case: AttentionCase, positions: Positions, block: int) -> None:
        self.case, self.positions = case, positions
        self.rows, self.columns = (_Tiling(x.shape[1], block) for x in (case.query, case.key))
        self.offset = 0 if positions.offset is None else positions.offset
        self.wide = jnp.promote_types(case.query.dtype, jnp.float32)

    def grouped(self, array: Any) -> Any:
        batch, length, _, width = array.shape
        return array.reshape(batch, length, self.case.key.shape[2], -1, width)

    def product(self, equation: str, left: Any, right: Any) -> Any:
        """Multiplies in the inputs' type, and adds up in the wide one."""
        einsum = partial(jnp.einsum, precision=self.case.precision)
        return einsum(equation, left.astype(right.dtype), right, preferred_element_type=self.wide)

    def scores(self, queries: Any, keys: Any) -> Any:
        return self.product("btkgh,bskh->bkgts", queries, keys) * self.case.scale

    def visible(self, i: Any, j: Any) -> Any:
        rows, columns, (_, query_ids, key_ids) = self.rows, self.columns, self.positions
        near = self.case.window.allows(self.offset + rows.places(i)[:, None], columns.places(j))
        visible = near & columns.is_new(j)
        if query_ids is None:
            return visible
        same = rows.read(query_ids, i)[:, :, None] == columns.read(key_ids, j)[:, None, :]
        return visible & same[:, None, None]
