"""A Llama-style decoder in plain JAX. The mixture of experts and the decode loop reuse its parts.

Weights are float32, and each is cast to the activations' dtype where it is used.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name

from benchmarks.models import training
from benchmarks.models.case import Case, PyTree, make_args
from benchmarks.models.hints import hint

RESIDUAL = "batch length residual"
BLOCK_INPUT = "batch _ features"


@dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 64
    hidden: int = 128
    heads: int = 8
    kv_heads: int = 4
    head_dim: int = 8
    vocab: int = 256
    rope_theta: float = 500_000.0
    batch: int = 16
    sequence: int = 32
    dtype: str = "bfloat16"
    """Of activations and matrix products."""
    scan: bool = True
    """Stack the layers' weights and scan over them; otherwise keep a list and unroll."""
    checkpoint: bool = True
    policy: Callable[..., Any] | None = None
    """Of that checkpoint. Each layer's input and its four projections for attention have names."""
    microbatches: int = 1
    optimizer: training.OptimizerName = "adamw"
    learning_rate: float = 1e-3
    clip_norm: float | None = 1.0
    seed: int = 0


# The weights have Llama 3.1's shapes. The batches are ours: one sequence for each of 64 and of
# 1,024 devices, short enough for attention that materializes its scores.
LLAMA_8B = Config(
    layers=32,
    width=4096,
    hidden=14_336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocab=128_256,
    batch=64,
    sequence=2048,
    scan=False,
    checkpoint=False,
)
LLAMA_405B = Config(
    layers=126,
    width=16_384,
    hidden=53_248,
    heads=128,
    kv_heads=8,
    head_dim=128,
    vocab=128_256,
    batch=1024,
    sequence=4096,
    scan=True,
    checkpoint=True,
)
LLAMA_70B = replace(LLAMA_405B, layers=80, width=8192, hidden=28_672, heads=64)


def init_kernel(key: jax.Array, *shape: int) -> jax.Array:
    """A matrix, or a stack of them, that keeps its input's variance."""
    return jax.random.normal(key, shape) * shape[-2] ** -0.5


def init_attention(key: jax.Array, config: Config) -> PyTree:
    keys = jax.random.split(key, 4)
    return {
        "query": init_kernel(keys[0], config.width, config.heads * config.head_dim),
        "key": init_kernel(keys[1], config.width, config.kv_heads * config.head_dim),
        "value": init_kernel(keys[2], config.width, config.kv_heads * config.head_dim),
        "out": init_kernel(keys[3], config.heads * config.head_dim, config.width),
    }


def init_swiglu(key: jax.Array, width: int, hidden: int, stack: tuple[int, ...] = ()) -> PyTree:
    keys = jax.random.split(key, 3)
    return {
        "gate": init_kernel(keys[0], *stack, width, hidden),
        "up": init_kernel(keys[1], *stack, width, hidden),
        "down": init_kernel(keys[2], *stack, hidden, width),
    }


def init_layer(key: jax.Array, config: Config) -> PyTree:
    attention_key, mlp_key = jax.random.split(key)
    return {
        "attention_norm": jnp.ones(config.width),
        "attention": init_attention(attention_key, config),
        "mlp_norm": jnp.ones(config.width),
        "mlp": init_swiglu(mlp_key, config.width, config.hidden),
    }


def init_layers(
    key: jax.Array, init: Callable[[jax.Array], PyTree], count: int, *, scan: bool
) -> PyTree:
    """The same weights either way: stacked for a scan, or in a list."""
    keys = jax.random.split(key, count)
    return jax.vmap(init)(keys) if scan else [init(layer_key) for layer_key in keys]


def init_embeddings(key: jax.Array, config: Config) -> PyTree:
    embed_key, unembed_key = jax.random.split(key)
    return {
        "embed": jax.random.normal(embed_key, (config.vocab, config.width)),
        "final_norm": jnp.ones(config.width),
        "unembed": init_kernel(unembed_key, config.width, config.vocab),
    }


def init_params(key: jax.Array, config: Config) -> PyTree:
    embeddings_key, layers_key = jax.random.split(key)
    init = partial(init_layer, config=config)
    return {
        **init_embeddings(embeddings_key, config),
        "layers": init_layers(layers_key, init, config.layers, scan=config.scan),
    }


def linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel.astype(x.dtype)


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    y = x.astype(jnp.float32)
    y = y * jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + 1e-5)
    return (y * scale).astype(x.dtype)


def rope(x: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """Rotates `x`, of shape (batch, sequence, heads, head_dim), by its positions."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(x.dtype)


def project_qkv(
    params: PyTree, x: jax.Array, positions: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def by_head(name: str) -> jax.Array:
        y = hint(linear(x, params[name]), "batch _ heads", "cache_batch _ cache_heads")
        y = checkpoint_name(y, name)
        return y.reshape(*x.shape[:2], -1, config.head_dim)

    x = hint(x, RESIDUAL, BLOCK_INPUT)
    q, k, v = map(by_head, ("query", "key", "value"))
    return rope(q, positions, config.rope_theta), rope(k, positions, config.rope_theta), v


def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    """Causal grouped-query attention, with the heads joined in the result.

    The queries are at `positions`; the keys and values start at position 0.
    """
    batch, length, _, head_dim = q.shape
    q = q.reshape(batch, length, k.shape[2], -1, head_dim)
    scores = jnp.einsum("bskgd,btkd->bkgst", q, k, preferred_element_type=jnp.float32)
    visible = jnp.arange(k.shape[1]) <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores * head_dim**-0.5, -1e30))
    y = jnp.einsum("bkgst,btkd->bskgd", weights.astype(v.dtype), v).reshape(batch, length, -1)
    return hint(y, "cache_batch _ cache_heads", "batch _ heads")


def attention(params: PyTree, x: jax.Array, config: Config) -> jax.Array:
    positions = jnp.arange(x.shape[1])
    q, k, v = project_qkv(params, x, positions, config)
    return checkpoint_name(hint(linear(attend(q, k, v, positions), params["out"]), RESIDUAL), "out")


def swiglu(
    params: PyTree,
    x: jax.Array,
    matmul: Callable[[jax.Array, jax.Array], jax.Array] = linear,
    names: tuple[str, str, str] = (BLOCK_INPUT, "batch _ hidden", RESIDUAL),
) -> jax.Array:
    """`names` are those of the dimensions of the input, the hidden layer and the output."""
    x = hint(x, names[2], names[0])
    gate = jax.nn.silu(hint(matmul(x, params["gate"]), names[1]))
    hidden = hint(gate * hint(matmul(x, params["up"]), names[1]), names[1])
    return hint(matmul(hidden, params["down"]), names[2])


def embed(params: PyTree, tokens: jax.Array, config: Config) -> jax.Array:
    rows = params["embed"][hint(tokens, "lookups _")].astype(config.dtype)
    return hint(rows, "lookups _ columns", "batch _ columns", RESIDUAL)


def unembed(params: PyTree, x: jax.Array) -> jax.Array:
    between = " _" * (x.ndim - 2)
    x = hint(rms_norm(x, params["final_norm"]), f"batch{between} features")
    return hint(linear(x, params["unembed"]), f"batch{between} vocab").astype(jnp.float32)


def apply_layers(
    layer_fn: Callable[[PyTree, PyTree], PyTree], layers: PyTree, carry: PyTree, config: Config
) -> PyTree:
    """Passes `carry` through `layer_fn(layer, carry)` for each layer of `init_layers`."""
    if config.checkpoint:
        plain = layer_fn

        def named(layer: PyTree, carry: PyTree) -> PyTree:
            return plain(layer, jax.tree.map(lambda x: checkpoint_name(x, "input"), carry))

        layer_fn = jax.checkpoint(named, prevent_cse=not config.scan, policy=config.policy)
    if config.scan:
        return jax.lax.scan(lambda carry, layer: (layer_fn(layer, carry), None), carry, layers)[0]
    for layer in layers:
        carry = layer_fn(layer, carry)
    return carry


def forward(params: PyTree, tokens: jax.Array, config: Config) -> jax.Array:
    def layer_fn(layer: PyTree, x: jax.Array) -> jax.Array:
        x = hint(x, RESIDUAL)
        x = x + attention(layer["attention"], rms_norm(x, layer["attention_norm"]), config)
        return x + swiglu(layer["mlp"], rms_norm(x, layer["mlp_norm"]))

    x = apply_layers(layer_fn, params["layers"], embed(params, tokens, config), config)
    return unembed(params, x)


def loss_fn(params: PyTree, batch: PyTree, config: Config) -> jax.Array:
    logits = forward(params, batch["inputs"], config)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def training_case(
    init_params: Callable[[jax.Array], PyTree],
    loss_fn: Callable[[PyTree, PyTree], jax.Array],
    config: Config,
    *,
    abstract: bool,
) -> Case:
    """Next-token training of a decoder, with the optimizer and batch that `config` asks for."""
    optimizer = training.make_optimizer(config.optimizer, config.learning_rate, config.clip_norm)

    def init() -> tuple[PyTree, PyTree]:
        params_key, batch_key = jax.random.split(jax.random.key(config.seed))
        batch = training.token_batch(batch_key, config.batch, config.sequence, config.vocab)
        return training.init_state(init_params(params_key), optimizer), batch

    step = training.make_train_step(loss_fn, optimizer, config.microbatches)
    return Case(step, make_args(init, abstract=abstract))


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    init, loss = partial(init_params, config=config), partial(loss_fn, config=config)
    return training_case(init, loss, config, abstract=abstract)
