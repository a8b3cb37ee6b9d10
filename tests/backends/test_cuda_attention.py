"""How the CUDA backend drives cuDNN. No GPU takes part: JAX's probes are replaced, and its kernels
by plain JAX that has the same operands. tests/gpu/test_attention.py runs the real ones."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

import planner
from planner.backend import AttentionCase, BlockwiseAttention, Window
from planner.lowering.attention import kernels_from
from planner_cuda import CudaBackend
from planner_cuda.attention import CudnnAttention
from tests.helpers import assert_same, shaped
from tests.kernels.reference import assert_kernel_is_right, inputs, reference, with_gradients

pytestmark = pytest.mark.usefixtures("quick_compiles")

H100 = SimpleNamespace(platform="gpu", compute_capability="9.0")


def scores(query, key, lengths, *, scale, mask_type, sliding_window_length, **_):
    key = jnp.repeat(key, query.shape[2] // key.shape[2], 2)
    found = jnp.einsum("btnh,bsnh->bnts", query.astype("f4"), key.astype("f4")) * scale
    left = sliding_window_length and sliding_window_length - 1
    window = Window(left, 0 if "CAUSAL" in mask_type.name else None)
    columns = jnp.arange(key.shape[1])
    mask = window.allows(jnp.arange(query.shape[1])[:, None], columns)
    if lengths.size:
        mask &= columns < lengths[:, None, None, None]
    return jnp.where(mask, found, -jnp.inf)


def weighted(weights, value):
    value = jnp.repeat(value, weights.shape[1] // value.shape[2], 2)
    return jnp.einsum("bnts,bsnh->btnh", weights, value.astype("f4"))


def forward(query, key, value, _, __, lengths, *unused, **params):
    found = scores(query, key, lengths, **params)
    output = weighted(jax.nn.softmax(found), value).astype(query.dtype)
    return output, jax.nn.logsumexp(found, -1)


def backward(query, key, value, _, __, lengths, *rest, **params):
    """It trusts the output and statistics that it is given, and leaves skipped keys' rows unset."""
    statistics, output, cotangent = (each.astype("f4") for each in rest[4:7])

    def surrogate(query, key, value):
        weights = jnp.exp(scores(query, key, lengths, **params) - statistics[..., None])
        centred = weighted(weights, value) - weights.sum(-1).mT[..., None] * output
        return (centred * cotangent).sum()

    d_query, *others = jax.grad(surrogate, (0, 1, 2))(query, key, value)
    read = jnp.arange(key.shape[1]) < lengths[:, None] if lengths.size else jnp.ones((1, 1), bool)
    return d_query, *(jnp.where(read[..., None, None], each, jnp.nan) for each in others)


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda c: c == "9.0")
    kernels = cudnn._dot_product_attention_fwd_p, cudnn._dot_product_attention_bwd_p
    for primitive, fn in zip(kernels, (forward, backward), strict=True):
        mlir.register_lowering(primitive, mlir.lower_fun(fn), platform="cpu")


@pytest.mark.parametrize(
    ("keys", "window", "rows"),
    [
        (31, Window(), None),
        (30, Window(None, 0), None),
        (24, Window(None, 0), range(0, 6)),
        (25, Window(None, 0), range(12, 17)),
        (24, Window(5, 0), range(13, 19)),
    ],
)
def test_both_passes(keys, window, rows):
    arrays = inputs(keys=keys, dtype="float16")
    assert_kernel_is_right(CudnnAttention(), arrays, window, rows=rows)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_it_is_lowered_under_plain_jit(devices):
    class Attached(planner.Backend):
        def attention_kernel(self, case, device):
            return CudnnAttention()

    arrays = inputs(dtype="float16")
    mesh = jax.make_mesh((devices,), ("x",), (jax.sharding.AxisType.Auto,))
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P(None, "x")))
    with kernels_from(Attached()):
        found = jax.jit(with_gradients(planner.attention, is_causal=True))(*placed)
    assert_same(found, jax.jit(with_gradients(reference, is_causal=True))(*arrays), 4e-3)


def case(queries=64, keys=64, width=64, dtype="bfloat16", window=(None, 0), scale=1.0, **more):
    query, key = (shaped(2, length, 4, width, dtype=dtype) for length in (queries, keys))
    return AttentionCase(query, key, scale, Window(*window), **more)


def test_cudnn_is_chosen_only_where_it_can_run():
    choose = CudaBackend().attention_kernel
    for able in case(), case(width=256), case(window=(7, 0)), case(1, window=()), case(8, end=64):
        assert isinstance(choose(able, H100), CudnnAttention)
    unable = [
        *(case(dtype="float32"), case(width=12), case(width=512), case(segmented=True)),
        *(case(window=(3, 3)), case(window=(3, None)), case(keys=32), case(8, end=72)),
        case(scale=-1.0),
    ]
    old = SimpleNamespace(platform="gpu", compute_capability="7.5")
    for pair in *((each, H100) for each in unable), (case(), old), (case(), None):
        assert isinstance(choose(*pair), BlockwiseAttention)


def test_a_missing_cudnn_falls_back(monkeypatch):
    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(cudnn, "check_cudnn_version", missing)
    assert isinstance(CudaBackend().attention_kernel(case(), H100), BlockwiseAttention)
