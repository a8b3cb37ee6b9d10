"""A GPT-style transformer in Flax NNX, with dropout.

`create` and `train_step` are the form for `nnx.jit`; `build` wraps them for `jax.jit`.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.models import training
from benchmarks.models.case import Case, PyTree, make_args
from benchmarks.models.hints import hint
from benchmarks.models.llama import BLOCK_INPUT, RESIDUAL


@dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 64
    hidden: int = 128
    heads: int = 8
    vocab: int = 256
    batch: int = 16
    sequence: int = 32
    dropout: float = 0.1
    learning_rate: float = 1e-3
    clip_norm: float = 1.0
    seed: int = 0


def attend(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    names = "batch _ heads _"
    query, key, value = (hint(each, names) for each in (query, key, value))
    return hint(nnx.dot_product_attention(query, key, value, **options), names)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            config.heads,
            config.width,
            dropout_rate=config.dropout,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            attention_fn=attend,
            # The keys' bias has no true gradient, so Adam would train it on rounding errors.
            use_bias=False,
            rngs=rngs,
        )
        self.mlp_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.up = nnx.Linear(config.width, config.hidden, rngs=rngs)
        self.down = nnx.Linear(config.hidden, config.width, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        y = hint(self.attention_norm(x), RESIDUAL, BLOCK_INPUT)
        x = hint(x + self.dropout(hint(self.attention(y, mask=mask), RESIDUAL)), RESIDUAL)
        y = hint(self.mlp_norm(x), RESIDUAL, BLOCK_INPUT)
        y = hint(nnx.gelu(hint(self.up(y), "batch _ hidden")), "batch _ hidden")
        return hint(x + self.dropout(hint(self.down(y), RESIDUAL)), RESIDUAL)


class Transformer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocab, config.width, rngs=rngs)
        self.positions = nnx.Embed(config.sequence, config.width, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.final_norm = nnx.LayerNorm(config.width, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = hint(self.embed(hint(tokens, "lookups _")), "lookups length embed", RESIDUAL)
        x = x + self.positions(jnp.arange(tokens.shape[1]))
        mask = nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        x = hint(self.final_norm(x), RESIDUAL, BLOCK_INPUT)
        return hint(self.embed.attend(x), "batch _ vocab")


def create(config: Config = Config()) -> tuple[Transformer, nnx.Optimizer, PyTree]:
    params_key, dropout_key, batch_key = jax.random.split(jax.random.key(config.seed), 3)
    model = Transformer(config, nnx.Rngs(params=params_key, dropout=dropout_key))
    adamw = training.make_optimizer("adamw", config.learning_rate, config.clip_norm)
    batch = training.token_batch(batch_key, config.batch, config.sequence, config.vocab)
    return model, nnx.Optimizer(model, adamw, wrt=nnx.Param), batch


def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: PyTree) -> jax.Array:
    """Updates the model, its random streams and the optimizer in place."""

    def loss_fn(model: Transformer) -> jax.Array:
        logits = model(batch["inputs"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    graphdef = None

    def init() -> tuple[nnx.State, PyTree]:
        nonlocal graphdef
        model, optimizer, batch = create(config)
        graphdef, state = nnx.split({"model": model, "optimizer": optimizer})
        return state, batch

    def step(state: nnx.State, batch: PyTree) -> tuple[nnx.State, dict[str, jax.Array]]:
        objects = nnx.merge(graphdef, state)
        loss = train_step(objects["model"], objects["optimizer"], batch)
        return nnx.state(objects), {"loss": loss}

    return Case(step, make_args(init, abstract=abstract))
