"""The rule for cuDNN's attention. No GPU takes part: its probes and its kernels are replaced."""

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

import planner
from tests.helpers import EAGER, FLOPS, abstract_mesh, array, assert_same, at_random, mesh_of, plain


def reference(query, key, value, bias, q_lengths, kv_lengths, *, scale, mask_type, **_):
    given = {"bias": bias, "query_seq_lengths": q_lengths, "key_value_seq_lengths": kv_lengths}
    given = {name: each for name, each in given.items() if each.size}
    wide = (each.astype(jnp.float32) for each in (query, key, value))
    causal = "CAUSAL" in mask_type.name
    out = jax.nn.dot_product_attention(*wide, scale=scale, is_causal=causal, **given)
    return out.astype(query.dtype)


def forward(*operands, is_training, **params):
    out = reference(*operands[:6], **params)
    return [out, out[..., 0].astype(jnp.float32).mT][: 1 + is_training]


def backward(*operands, variadic_args, **params):
    _, pull_back = jax.vjp(lambda *a: reference(*a, *operands[4:6], **params), *operands[:4])
    return pull_back(operands[12])[: 3 + variadic_args[1]]


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda c: c == "9.0")
    kernels = cudnn._dot_product_attention_fwd_p, cudnn._dot_product_attention_bwd_p
    for primitive, fn in zip(kernels, (forward, backward), strict=True):
        mlir.register_lowering(primitive, mlir.lower_fun(fn), platform="cpu")


def gradients(**options):
    def loss(q, k, v, bias=None, lengths=None):
        lengths = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        out = jax.nn.dot_product_attention(
            q, k, v, bias, implementation="cudnn", **lengths, **options
        )
        return jnp.sin(out.astype(jnp.float32)).sum()

    return lambda *args: jax.grad(loss, range(min(len(args), 4)))(*args)


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({}, 1024**2),
        ({"is_causal": True}, 1024**2 / 2),
        ({"is_causal": True, "local_window_size": (127, 0)}, 1024 * 128 - 128**2 / 2),
    ],
)
def test_it_splits_by_batch_and_heads_and_costs_its_unmasked_scores(options, scores):
    q, kv = (jax.ShapeDtypeStruct((2, 1024, heads, 64), jnp.bfloat16) for heads in (16, 4))
    step = planner.search(gradients(**options), abstract_mesh(2, 4), profile=plain())
    plan = step.plan(q, kv, kv)
    assert plan.seconds == pytest.approx(3.5 * 4 * 2 * 16 * scores * 64 / 8 / FLOPS, rel=1e-3)
    kernels = [rule.kernel for rule in plan._data.schedule.workload.program.rules if rule.kernel]
    assert [each.attention for each in kernels] == [(n > 0, 64, scores / 1024) for n in range(2)]
    assert {each.spec for each in plan.in_shardings} == {P("x", None, "y")}
    assert plan.peak_bytes < 16 * 2 * 1024 * 16 * 64 * 2 / 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_every_split_is_right(seed):
    q, k, v = (array(4, 16, n, 8, seed=n + s).astype(jnp.float16) for s, n in enumerate((8, 2, 2)))
    bias = array(1, 8, 16, 16).astype(jnp.float16)
    args = (q, k, v, bias, jnp.array([16, 9, 12, 5]))[: (3, 4, 5)[seed % 3]]
    fn = gradients(is_causal=True)
    with at_random(seed):
        found = planner.search(fn, mesh_of(2, 2, 2), profile=EAGER)(*args)
    assert_same(found, jax.jit(fn)(*args), 1e-2)


def test_it_runs_in_microbatches_and_need_not_run_again_for_a_checkpoint(quick_compiles):
    def layer(x, w):
        y = jnp.tanh(x @ w).astype(jnp.float16)
        return x + jax.nn.dot_product_attention(y, y, y, implementation="cudnn"), None

    fn = jax.grad(lambda w, x: jnp.sin(jax.lax.scan(jax.checkpoint(layer), x, w)[0]).sum())
    args = array(2, 8, 8) / 3, array(4, 16, 2, 8)
    step = planner.search(fn, mesh_of(2), profile=EAGER, constraints=[planner.Microbatches(2)])
    assert_same(step(*args), jax.jit(fn)(*args), 1e-2)
    graph = step.plan(*args)._data.schedule.graph
    kernels = [op for op in graph.ops if op.primitive.startswith("dot_product_attention")]
    assert [graph.types[op.operands[0]].shape[0] for op in kernels] == [2, 2]
