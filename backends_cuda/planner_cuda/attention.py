"""`planner.attention` on cuDNN's fused kernels, through `jax.nn.dot_product_attention`.

That function rounds the statistics that it returns, and has no backward pass of its own to call.
But its `jax.vjp` is a pytree, whose leaves include the output and the exact statistics. The forward
pass reads them from there. The backward pass puts the saved ones in their place, which leaves the
forward kernel with no reader, so that it is never compiled.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from planner.backend import AttentionCase, Positions, Window


def can_run(case: AttentionCase, device: Any) -> bool:
    """Whether cuDNN has a kernel for this case on this attached GPU."""
    generation = int(str(device.compute_capability).split(".")[0])
    (_, queries, _, width), keys = case.query.shape, case.key.shape[1]
    if generation < 8 or case.query.dtype not in (jnp.bfloat16, jnp.float16):
        return False
    # JAX could pass segments on only as a mask, which is as large as a head's scores.
    if case.segmented or case.scale <= 0 or width % 8 or width > (256 if generation == 9 else 128):
        return False
    is_masked = case.window != Window()
    if is_masked and (case.window.right != 0 or (case.end or queries) > keys):
        return False
    try:
        jax.eval_shape(_CudnnCall(case.scale).forward, case.query, case.key, case.key)
    except (NotImplementedError, RuntimeError):  # cuDNN is missing, or too old for this GPU
        return False
    return True


class CudnnAttention:
    """cuDNN's causal mask starts at the first query and the first key. So queries that start
    later are run as one or two `_KeyRange`s, each against some of the keys."""

    def forward(
        self, case: AttentionCase, query: Any, key: Any, value: Any, positions: Positions
    ) -> tuple[Any, Any]:
        own, earlier = _parts(case, positions.offset)
        output, statistics = own.forward(query, key, value)
        if earlier is None:
            return output, statistics
        more, more_statistics = earlier.forward(query, key, value)
        more_statistics = jnp.where(positions.offset > 0, more_statistics, -jnp.inf)
        total = jnp.logaddexp(statistics, more_statistics)
        first, second = (jnp.exp(x - total).mT[..., None] for x in (statistics, more_statistics))
        return (first * output + second * more).astype(query.dtype), total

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
        """Given the whole row's output and statistic, each part's gradients are terms of a sum."""
        own, earlier = _parts(case, positions.offset)
        arrays = query, key, value, output, statistics, cotangent
        d_query, d_key, d_value = own.backward(*arrays)
        if earlier is None:
            return d_query, d_key, d_value
        more = earlier.backward(*arrays)
        # cuDNN need not write the gradients of the keys that it skips.
        seen = (lax.iota(jnp.int32, key.shape[1]) < positions.offset)[:, None, None]
        return (
            d_query + jnp.where(positions.offset > 0, more[0], 0),
            jnp.where(seen, more[1], d_key),
            jnp.where(seen, more[2], d_value),
        )


@dataclass(frozen=True)
class _CudnnCall:
    """One use of cuDNN. If `keys` is given, it reads only so many of them.

    JAX takes only even lengths here, so an odd one gets a row of zeros, which no real query sees.
    """

    scale: float
    window: Window = Window()  # noqa: RUF009
    keys: Any = None

    def forward(self, query: Any, key: Any, value: Any) -> tuple[Any, Any]:
        leaves, _, output_at, statistics_at = self._saved(query, key, value)
        return leaves[output_at][:, : query.shape[1]], leaves[statistics_at][..., : query.shape[1]]

    def backward(
        self, query: Any, key: Any, value: Any, output: Any, statistics: Any, cotangent: Any
    ) -> tuple[Any, Any, Any]:
        leaves, tree, output_at, statistics_at = self._saved(query, key, value)
        leaves[output_at], leaves[statistics_at] = _even(output), _even(statistics, 2)
        d_query, d_key, d_value = jax.tree.unflatten(tree, leaves)(_even(cotangent))
        return d_query[:, : query.shape[1]], d_key[:, : key.shape[1]], d_value[:, : key.shape[1]]

    def _saved(self, query: Any, key: Any, value: Any) -> tuple[list[Any], Any, int, int]:
        """The leaves and the tree of the pullback, and where the output and statistics are."""
        keys = self.keys
        if keys is None and key.shape[1] % 2 and self.window == Window():
            keys = key.shape[1]
        function = partial(
            jax.nn.dot_product_attention,
            scale=self.scale,
            is_causal=self.window.right == 0,
            local_window_size=None if self.window.left is None else (self.window.left, 0),
            key_value_seq_lengths=None if keys is None else jnp.full(len(query), keys, jnp.int32),
            implementation="cudnn",
        )
        inputs = [_even(each) for each in (query, key, value)]
        leaves, tree = jax.tree.flatten(jax.vjp(function, *inputs)[1])
        new = [n for n, leaf in enumerate(leaves) if not any(leaf is each for each in inputs)]
        outputs = [n for n in new if leaves[n].shape == inputs[0].shape]
        statistics = [n for n in new if leaves[n].dtype == jnp.float32 and leaves[n].ndim == 3]
        if len(outputs) != 1 or len(statistics) != 1:
            raise NotImplementedError("This JAX saves other arrays for cuDNN's backward pass.")
        return leaves, tree, outputs[0], statistics[0]


class _KeyRange(NamedTuple):
    """A call on the `length` keys from `first` on. If `lead` is given, the queries are put after
    so many rows of zeros, in `length` rows, to line them up with their keys."""

    call: _CudnnCall
    first: Any
    length: int
    lead: Any = None

    def forward(self, query: Any, key: Any, value: Any) -> tuple[Any, Any]:
        output, statistics = self.call.forward(self._lined_up(query), *self._in_range(key, value))
        return self._own(output, query.shape[1]), self._own(statistics, query.shape[1], 2)

    def backward(
        self, query: Any, key: Any, value: Any, output: Any, statistics: Any, cotangent: Any
    ) -> tuple[Any, Any, Any]:
        saved = self._lined_up(output), self._lined_up(statistics, 2), self._lined_up(cotangent)
        gradients = self.call.backward(self._lined_up(query), *self._in_range(key, value), *saved)
        d_key, d_value = (_placed(each, self.first, key.shape[1], 1) for each in gradients[1:])
        return self._own(gradients[0], query.shape[1]), d_key, d_value

    def _in_range(self, key: Any, value: Any) -> tuple[Any, Any]:
        key, value = (lax.dynamic_slice_in_dim(x, self.first, self.length, 1) for x in (key, value))
        return key, value

    def _lined_up(self, array: Any, axis: int = 1) -> Any:
        return array if self.lead is None else _placed(array, self.lead, self.length, axis)

    def _own(self, array: Any, rows: int, axis: int = 1) -> Any:
        if self.lead is None:
            return array
        return lax.dynamic_slice_in_dim(array, self.lead, rows, axis)


def _even(array: Any, axis: int = 1) -> Any:
    return _placed(array, 0, array.shape[axis] + array.shape[axis] % 2, axis)


def _placed(array: Any, start: Any, length: int, axis: int) -> Any:
    """`array` from `start` on, among zeros of this `length`."""
    if array.shape[axis] == length:
        return array
    zeros = jnp.zeros((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    return lax.dynamic_update_slice_in_dim(zeros, array, start, axis)


def _parts(case: AttentionCase, offset: Any) -> tuple[_KeyRange, _KeyRange | None]:
    """The part with the keys at the queries' own positions, and any with the keys before those."""
    queries, keys, window = case.query.shape[1], case.key.shape[1], case.window
    call = _CudnnCall(case.scale, window)
    if window == Window():
        return _KeyRange(call, 0, keys), None
    if offset is None:
        return _KeyRange(call, 0, queries), None
    if window.left is None:
        # The first queries have no earlier keys. They are given one, and the result is dropped.
        earlier = _CudnnCall(case.scale, keys=jnp.maximum(offset, 1))
        return _KeyRange(call, offset, queries), _KeyRange(earlier, 0, keys)
    count = min(queries + window.left, keys)
    first = jnp.clip(offset - window.left, 0, keys - count)
    return _KeyRange(call, first, count, offset - first), None
