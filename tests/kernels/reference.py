"""What `planner.attention` must equal, and inputs to compare them on."""

import jax
import jax.numpy as jnp
import numpy as np

from planner.backend import AttentionCase, Positions
from tests.helpers import array, assert_same

TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def reference(query, key, value, *, segment_ids=None, **options):
    """JAX's own attention, in float32, with the segments as a mask."""
    mask = None
    if segment_ids is not None:
        rows, columns = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        mask = (rows[..., :, None] == columns[..., None, :])[..., None, :, :]
    wide = (jnp.asarray(each, jnp.float32) for each in (query, key, value))
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*wide, mask=mask, **options).astype(query.dtype)


def inputs(batch=2, queries=24, keys=None, heads=4, key_heads=2, width=8, dtype="float32"):
    shapes = [(queries, heads), (keys or queries, key_heads), (keys or queries, key_heads)]
    arrays = (array(batch, *shape, width, seed=n) for n, shape in enumerate(shapes))
    return tuple(each.astype(jnp.dtype(dtype)) for each in arrays)


def segments(batch, length, count=3, seed=0):
    """Ids of packed sequences, which end at other places in each row."""
    return np.sort(np.random.default_rng(seed).integers(count, size=(batch, length))).astype("i4")


def with_gradients(attend, **options):
    """A function that gives the output, and the gradients of a sum that weighs it unevenly."""

    def both(query, key, value):
        output, pull_back = jax.vjp(lambda *arrays: attend(*arrays, **options), query, key, value)
        return output, *pull_back(jnp.cos(query * 3))

    return both


def assert_kernel_is_right(kernel, arrays, window, *, rows=None, ids=None, scale=0.3):
    """Runs both passes of a kernel, against the whole score matrix in NumPy.

    With `rows`, a range, the kernel is given only those queries, and their offset.
    """
    end, offset = (None, None) if rows is None else (arrays[0].shape[1], np.int32(rows.start))
    rows = np.array(range(arrays[0].shape[1]) if rows is None else rows)
    query, key, value = arrays[0][:, rows], *arrays[1:]
    cotangent = array(*query.shape, seed=9).astype(query.dtype)
    mask = np.ones((len(query), 1, len(rows), key.shape[1]), bool)
    mask &= window.allows(rows[:, None], np.arange(key.shape[1]))
    ids = () if ids is None else (ids[0][:, rows], ids[1])
    if ids:
        mask &= ids[0][:, None, :, None] == ids[1][:, None, None, :]
    shapes = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (query, key))
    case = AttentionCase(*shapes, scale, window, segmented=bool(ids), end=end, precision="highest")

    def both(inputs, cotangent, positions):
        saved = kernel.forward(case, *inputs, positions)
        backward = case._replace(backward=True)
        return *saved, *kernel.backward(backward, *inputs, *saved, cotangent, positions)

    found = jax.jit(both)((query, key, value), cotangent, Positions(offset, *ids))
    expected = _dense(*(x.astype(np.float32) for x in (query, key, value, cotangent)), mask, scale)
    assert_same(found[1], expected[1].astype(np.float32), 1e-4)
    others = [np.asarray(each, query.dtype) for each in (expected[0], *expected[2:])]
    assert_same([found[0], *found[2:]], others, TOLERANCE[query.dtype.name])


def _dense(query, key, value, cotangent, mask, scale):
    """The output, the statistics and the three gradients."""
    batch, keys, key_heads, width = key.shape
    q, k, v, d = (
        np.repeat(x, query.shape[2] // x.shape[2], 2).transpose(0, 2, 1, 3)
        for x in (query, key, value, cotangent)
    )
    weights = np.exp(q @ k.mT * scale) * mask
    totals = weights.sum(-1, keepdims=True)
    weights /= np.where(totals == 0, 1, totals)
    d_weights = d @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) * scale
    output, d_query, *others = (
        x.transpose(0, 2, 1, 3)
        for x in (weights @ v, d_scores @ k, d_scores.mT @ q, weights.mT @ d)
    )
    with np.errstate(divide="ignore"):
        statistics = np.log(totals[..., 0])
    summed = (x.reshape(batch, keys, key_heads, -1, width).sum(3) for x in others)
    return output, statistics, d_query, *summed
