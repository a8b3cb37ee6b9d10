"""A decoder with mixture-of-experts layers, in plain JAX, built from the Llama decoder's parts."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax

from benchmarks.models import llama, training
from benchmarks.models.case import Case, PyTree
from benchmarks.models.hints import hint
from benchmarks.models.llama import init_kernel, linear, rms_norm, rope, swiglu


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention: queries, keys and values pass through low-rank projections."""

    query_rank: int = 32
    kv_rank: int = 16
    rope_dim: int = 8
    """The rotated part of each query and key, on top of the `head_dim` that is not rotated."""


@dataclass(frozen=True)
class Config(llama.Config):
    """`layers` counts the dense layers too, and `hidden` is their feed-forward size."""

    dtype: str = "float32"
    scan: bool = False
    checkpoint: bool = False
    optimizer: training.OptimizerName = "adafactor"
    learning_rate: float = 1e-2
    clip_norm: float | None = None

    experts: int = 8
    expert_hidden: int = 128
    top_k: int = 2
    shared_experts: int = 0
    """Experts that every token visits."""
    dense_layers: int = 0
    """Leading layers with a plain feed-forward block."""
    dropless: bool = False
    """Sort the tokens by expert and use ragged products, with no groups and no capacity."""
    group_size: int | None = None
    """Tokens that compete for capacity; by default, one sequence."""
    capacity_factor: float = 1.0
    balance_weight: float = 1e-2
    latent: LatentAttention | None = None
    """Replaces grouped-query attention, so that `kv_heads` has no effect."""


# The weights have DeepSeek-V3's shapes, less its multi-token prediction module. The routing is
# GShard's, and the batch is ours.
DEEPSEEK_V3 = Config(
    layers=61,
    dense_layers=3,
    width=7168,
    hidden=18_432,
    heads=128,
    kv_heads=128,
    head_dim=128,
    latent=LatentAttention(query_rank=1536, kv_rank=512, rope_dim=64),
    rope_theta=10_000.0,
    vocab=129_280,
    experts=256,
    expert_hidden=2048,
    shared_experts=1,
    top_k=8,
    group_size=1024,
    batch=1024,
    sequence=4096,
    dtype="bfloat16",
    scan=True,
    checkpoint=True,
    optimizer="adamw",
    learning_rate=2e-4,
    clip_norm=1.0,
)


def init_latent_attention(key: jax.Array, config: Config, latent: LatentAttention) -> PyTree:
    keys = jax.random.split(key, 5)
    heads, head_dim = config.heads, config.head_dim
    return {
        "query_down": init_kernel(keys[0], config.width, latent.query_rank),
        "query_norm": jnp.ones(latent.query_rank),
        "query_up": init_kernel(keys[1], latent.query_rank, heads * (head_dim + latent.rope_dim)),
        "kv_down": init_kernel(keys[2], config.width, latent.kv_rank + latent.rope_dim),
        "kv_norm": jnp.ones(latent.kv_rank),
        "kv_up": init_kernel(keys[3], latent.kv_rank, heads * 2 * head_dim),
        "out": init_kernel(keys[4], heads * head_dim, config.width),
    }


def init_mixture(key: jax.Array, config: Config) -> PyTree:
    keys = jax.random.split(key, 3)
    width, hidden = config.width, config.expert_hidden
    params = {
        "router": init_kernel(keys[0], width, config.experts),
        "experts": llama.init_swiglu(keys[1], width, hidden, stack=(config.experts,)),
    }
    if config.shared_experts:
        params["shared"] = llama.init_swiglu(keys[2], width, config.shared_experts * hidden)
    return params


def init_layer(key: jax.Array, config: Config, *, dense: bool) -> PyTree:
    attention_key, mlp_key = jax.random.split(key)
    layer = {"attention_norm": jnp.ones(config.width), "mlp_norm": jnp.ones(config.width)}
    if config.latent:
        layer["attention"] = init_latent_attention(attention_key, config, config.latent)
    else:
        layer["attention"] = llama.init_attention(attention_key, config)
    if dense:
        layer["mlp"] = llama.init_swiglu(mlp_key, config.width, config.hidden)
    else:
        layer["mixture"] = init_mixture(mlp_key, config)
    return layer


def init_params(key: jax.Array, config: Config) -> PyTree:
    def init_layers(key: jax.Array, count: int, *, dense: bool) -> PyTree:
        init = partial(init_layer, config=config, dense=dense)
        return llama.init_layers(key, init, count, scan=config.scan)

    keys = jax.random.split(key, 3)
    params = llama.init_embeddings(keys[0], config)
    if config.dense_layers:
        params["dense_layers"] = init_layers(keys[1], config.dense_layers, dense=True)
    params["layers"] = init_layers(keys[2], config.layers - config.dense_layers, dense=False)
    return params


def latent_attention(
    params: PyTree, x: jax.Array, config: Config, latent: LatentAttention
) -> jax.Array:
    by_head = (*x.shape[:2], config.heads, -1)
    positions = jnp.arange(x.shape[1])

    q = rms_norm(linear(x, params["query_down"]), params["query_norm"])
    q = linear(q, params["query_up"]).reshape(by_head)
    q, q_rotary = jnp.split(q, [config.head_dim], axis=-1)
    q_rotary = rope(q_rotary, positions, config.rope_theta)

    kv, k_rotary = jnp.split(linear(x, params["kv_down"]), [latent.kv_rank], axis=-1)
    kv = linear(rms_norm(kv, params["kv_norm"]), params["kv_up"]).reshape(by_head)
    k, v = jnp.split(kv, 2, axis=-1)
    k_rotary = rope(k_rotary[:, :, None], positions, config.rope_theta)  # One for all the heads.

    q = jnp.concatenate([q, q_rotary], axis=-1)
    k = jnp.concatenate([k, jnp.broadcast_to(k_rotary, q_rotary.shape)], axis=-1)
    return linear(llama.attend(q, k, v, positions), params["out"])


def experts_with_capacity(
    params: PyTree, x: jax.Array, gates: jax.Array, choices: jax.Array, config: Config
) -> jax.Array:
    """GShard's dispatch and combine: an expert takes so many of a group's tokens, and no more."""
    size = config.group_size or x.shape[1]
    capacity = math.ceil(config.capacity_factor * size * config.top_k / config.experts)
    tokens, gates, choices = (a.reshape(-1, size, a.shape[-1]) for a in (x, gates, choices))

    # Tokens queue for their experts with all first choices ahead of all second choices.
    chosen = jax.nn.one_hot(choices, config.experts, dtype=jnp.int32)  # group, token, rank, expert
    per_rank = chosen.sum(axis=1, keepdims=True)
    place = jnp.cumsum(chosen, axis=1) + jnp.cumsum(per_rank, axis=2) - per_rank
    slot = (place * chosen).sum(axis=2) - 1
    dispatch = jax.nn.one_hot(slot, capacity, dtype=x.dtype)  # Zeros if unchosen or too late.
    combine = dispatch * (gates[..., None] * chosen).sum(axis=2).astype(x.dtype)[..., None]

    def matmul(x: jax.Array, kernels: jax.Array) -> jax.Array:
        return jnp.einsum("egci,eio->egco", x, kernels.astype(x.dtype))

    names = ("experts groups _ _", "experts groups _ hidden", "experts groups _ routed")
    inputs = jnp.einsum("gsec,gsd->egcd", dispatch, hint(tokens, "batch _ routed"))
    outputs = swiglu(params, hint(inputs, "_ batch _ routed"), matmul, names)
    y = jnp.einsum("gsec,egcd->gsd", combine, hint(outputs, "_ batch _ routed"))
    y = hint(y, "batch _ routed")
    return hint(y.reshape(x.shape), llama.RESIDUAL)


def experts_dropless(
    params: PyTree, x: jax.Array, gates: jax.Array, choices: jax.Array, config: Config
) -> jax.Array:
    """Sorts one copy of each token per choice by expert, so that every choice is served."""
    order = jnp.argsort(choices.ravel())
    group_sizes = jnp.bincount(choices.ravel(), length=config.experts)

    def matmul(x: jax.Array, kernels: jax.Array) -> jax.Array:
        return jax.lax.ragged_dot(x, kernels.astype(x.dtype), group_sizes)

    names = ("batch _", "batch hidden", "batch _")
    outputs = swiglu(params, x.reshape(-1, config.width)[order // config.top_k], matmul, names)
    outputs = outputs[jnp.argsort(order)].reshape(*choices.shape, config.width)
    return jnp.einsum("bskd,bsk->bsd", outputs, gates.astype(x.dtype))


def mixture(params: PyTree, x: jax.Array, config: Config) -> tuple[jax.Array, jax.Array]:
    """The experts' output, and a balance loss that is 1 when they are used evenly."""
    x = hint(x, llama.BLOCK_INPUT)
    probabilities = jax.nn.softmax(hint(x.astype(jnp.float32) @ params["router"], "batch _ _"))
    gates, choices = jax.lax.top_k(probabilities, config.top_k)
    if config.top_k > 1:  # A lone gate would become 1, and pass no gradient to the router.
        gates = gates / gates.sum(axis=-1, keepdims=True)

    experts = experts_dropless if config.dropless else experts_with_capacity
    y = experts(params["experts"], x, gates, choices, config)
    if config.shared_experts:
        y = y + swiglu(params["shared"], x)

    load = jax.nn.one_hot(choices, config.experts).mean(axis=(1, 2))
    return y, config.experts**2 * jnp.mean(load * probabilities.mean(axis=1))


def forward(params: PyTree, tokens: jax.Array, config: Config) -> tuple[jax.Array, jax.Array]:
    """The logits, and the balance loss summed over the layers."""

    def add_attention(layer: PyTree, x: jax.Array) -> jax.Array:
        x = hint(x, llama.RESIDUAL)
        normed = rms_norm(x, layer["attention_norm"])
        if config.latent:
            return x + latent_attention(layer["attention"], normed, config, config.latent)
        return x + llama.attention(layer["attention"], normed, config)

    def dense_layer(layer: PyTree, x: jax.Array) -> jax.Array:
        x = add_attention(layer, x)
        return x + swiglu(layer["mlp"], rms_norm(x, layer["mlp_norm"]))

    def mixture_layer(
        layer: PyTree, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        x, total = carry
        x = add_attention(layer, x)
        y, balance = mixture(layer["mixture"], rms_norm(x, layer["mlp_norm"]), config)
        return x + y, total + balance

    x = llama.embed(params, tokens, config)
    if config.dense_layers:
        x = llama.apply_layers(dense_layer, params["dense_layers"], x, config)
    x, balance = llama.apply_layers(mixture_layer, params["layers"], (x, jnp.zeros(())), config)
    return llama.unembed(params, x), balance


def loss_fn(params: PyTree, batch: PyTree, config: Config) -> jax.Array:
    logits, balance = forward(params, batch["inputs"], config)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()
    return loss + config.balance_weight * balance


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    init, loss = partial(init_params, config=config), partial(loss_fn, config=config)
    return llama.training_case(init, loss, config, abstract=abstract)
