"""Decoding with a key-value cache, over the Llama decoder's parameters.

A step is one turn of a conversation: it appends the batch's prompts to the cache, then generates.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from benchmarks.models import llama
from benchmarks.models.case import Case, PyTree, make_args
from benchmarks.models.hints import hint


@dataclass(frozen=True)
class Config:
    model: llama.Config = llama.Config(dtype="float32")  # noqa: RUF009
    """Gives the weights' shapes and the dtype. Its layers must be stacked (`scan=True`)."""
    batch: int = 8
    prompt: int = 8
    new_tokens: int = 8
    turns: int = 4
    """Steps that the cache has room for. Any more would overwrite its end."""
    temperature: float = 0.0
    """At 0, takes the likeliest token; otherwise samples."""
    stop_token: int | None = 0
    """Ends a reply, and pads it. With None the loop's trip count is static."""
    seed: int = 0


def init_state(key: jax.Array, config: Config) -> PyTree:
    model = config.model
    length = config.turns * (config.prompt + config.new_tokens)
    shape = (model.layers, config.batch, length, model.kv_heads, model.head_dim)
    return {
        "cache": {"keys": jnp.zeros(shape, model.dtype), "values": jnp.zeros(shape, model.dtype)},
        "position": jnp.zeros((), jnp.int32),
        "rng": key,
    }


def prefill(
    params: PyTree, state: PyTree, tokens: jax.Array, config: Config
) -> tuple[PyTree, jax.Array]:
    """Appends `tokens`, of shape (batch, length), to the cache, and gives the next one's logits."""
    start = state["position"]
    positions = start + jnp.arange(tokens.shape[1])

    def layer_fn(x: jax.Array, scanned: tuple[PyTree, PyTree]) -> tuple[jax.Array, PyTree]:
        layer, cache = scanned
        x = hint(x, llama.RESIDUAL)
        normed = llama.rms_norm(x, layer["attention_norm"])
        q, k, v = llama.project_qkv(layer["attention"], normed, positions, config.model)
        keys = jax.lax.dynamic_update_slice(cache["keys"], k, (0, start, 0, 0))
        values = jax.lax.dynamic_update_slice(cache["values"], v, (0, start, 0, 0))
        keys, values = (hint(each, "cache_batch _ cache_heads _") for each in (keys, values))
        attended = llama.attend(q, keys, values, positions)
        x = x + hint(llama.linear(attended, layer["attention"]["out"]), llama.RESIDUAL)
        x = x + llama.swiglu(layer["mlp"], llama.rms_norm(x, layer["mlp_norm"]))
        return x, {"keys": keys, "values": values}

    x = llama.embed(params, tokens, config.model)
    x, cache = jax.lax.scan(layer_fn, x, (params["layers"], state["cache"]))
    state = {**state, "cache": cache, "position": start + tokens.shape[1]}
    return state, llama.unembed(params, x[:, -1])


def generate(
    params: PyTree, state: PyTree, logits: jax.Array, config: Config
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Continues from `prefill`. Gives the state, the new tokens and the logits after them."""

    def add_token(carry: PyTree) -> PyTree:
        index, state, logits, tokens, done = carry
        if config.temperature > 0:
            rng, sample_key = jax.random.split(state["rng"])
            state = {**state, "rng": rng}
            token = jax.random.categorical(sample_key, logits / config.temperature)
        else:
            token = jnp.argmax(logits, axis=-1)
        if config.stop_token is not None:
            token = jnp.where(done, config.stop_token, token)
            done = token == config.stop_token
        state, logits = prefill(params, state, token[:, None], config)
        return index + 1, state, logits, tokens.at[:, index].set(token), done

    def unfinished(carry: PyTree) -> jax.Array:
        index, *_, done = carry
        return (index < config.new_tokens) & ~done.all()

    tokens = jnp.full((len(logits), config.new_tokens), config.stop_token or 0, jnp.int32)
    carry = 0, state, logits, tokens, jnp.zeros(len(logits), bool)
    if config.stop_token is None:
        carry = jax.lax.fori_loop(0, config.new_tokens, lambda _, carry: add_token(carry), carry)
    else:
        carry = jax.lax.while_loop(unfinished, add_token, carry)
    _, state, logits, tokens, _ = carry
    return state, tokens, logits


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    if not config.model.scan:
        raise ValueError("decoding scans over stacked layers: give it a model with scan=True")

    def init() -> tuple[PyTree, PyTree, PyTree]:
        params_key, prompt_key, sample_key = jax.random.split(jax.random.key(config.seed), 3)
        shape = (config.batch, config.prompt)
        batch = {"prompt": jax.random.randint(prompt_key, shape, 0, config.model.vocab)}
        params = llama.init_params(params_key, config.model)
        params = jax.tree.map(lambda weight: weight.astype(config.model.dtype), params)
        return init_state(sample_key, config), batch, params

    def step(state: PyTree, batch: PyTree, params: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        state, logits = prefill(params, state, batch["prompt"], config)
        state, tokens, logits = generate(params, state, logits, config)
        return state, {"tokens": tokens, "logits": logits}

    return Case(step, make_args(init, abstract=abstract))
