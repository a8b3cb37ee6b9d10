"""The optimizers and the training step that the plain JAX models share."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax

from benchmarks.models.case import PyTree

OptimizerName: TypeAlias = Literal["sgd", "adamw", "adafactor"]
Metrics: TypeAlias = dict[str, jax.Array]


def make_optimizer(
    name: OptimizerName, learning_rate: float, clip_norm: float | None = None
) -> optax.GradientTransformation:
    """The named optimizer, after clipping by global norm if `clip_norm` is given."""
    match name:
        case "sgd":
            optimizer = optax.sgd(learning_rate)
        case "adamw":
            optimizer = optax.adamw(learning_rate)
        case "adafactor":
            # Optax's threshold of 128 would leave the tiny models' moments unfactored.
            optimizer = optax.adafactor(learning_rate, min_dim_size_to_factor=16)
        case _:
            raise ValueError(f"unknown optimizer {name!r}: choose sgd, adamw or adafactor")
    if clip_norm is None:
        return optimizer
    return optax.chain(optax.clip_by_global_norm(clip_norm), optimizer)


def init_state(params: PyTree, optimizer: optax.GradientTransformation) -> PyTree:
    return {"params": params, "opt_state": optimizer.init(params)}


def make_train_step(
    loss_fn: Callable[[PyTree, PyTree], jax.Array],
    optimizer: optax.GradientTransformation,
    microbatches: int = 1,
) -> Callable[[PyTree, PyTree], tuple[PyTree, Metrics]]:
    """One optimizer step on `loss_fn(params, batch)`, which is a mean over the batch."""
    loss_and_grads = jax.value_and_grad(loss_fn)

    def accumulate(params: PyTree, batch: PyTree) -> tuple[jax.Array, PyTree]:
        def add(total: PyTree, microbatch: PyTree) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, loss_and_grads(params, microbatch)), None

        stacked = jax.tree.map(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), batch)
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        total, _ = jax.lax.scan(add, zeros, stacked)
        return jax.tree.map(lambda x: x / microbatches, total)

    def train_step(state: PyTree, batch: PyTree) -> tuple[PyTree, Metrics]:
        params = state["params"]
        loss, grads = (accumulate if microbatches > 1 else loss_and_grads)(params, batch)
        updates, opt_state = optimizer.update(grads, state["opt_state"], params)
        params = optax.apply_updates(params, updates)
        return {"params": params, "opt_state": opt_state}, {"loss": loss}

    return train_step


def token_batch(key: jax.Array, size: int, length: int, vocab: int) -> dict[str, jax.Array]:
    """Random sequences, and the same sequences one token later."""
    tokens = jax.random.randint(key, (size, length + 1), 0, vocab)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
