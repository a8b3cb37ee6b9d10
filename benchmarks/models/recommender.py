"""A DLRM-style click predictor in plain JAX: large embedding tables and two small MLPs.

It is trained as an Optax user would train it, by Adagrad on dense gradients.
"""

import itertools
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.models import training
from benchmarks.models.case import Case, PyTree, make_args
from benchmarks.models.hints import hint


@dataclass(frozen=True)
class Config:
    tables: tuple[int, ...] = (1024, 256, 16)
    """The rows of each. An example has one id for each table."""
    width: int = 16
    dense_features: int = 13
    bottom: tuple[int, ...] = (32,)
    """The hidden sizes of the MLP that makes one more embedding of the dense features."""
    top: tuple[int, ...] = (32,)
    """The hidden sizes of the MLP that reads the embeddings' pairwise products."""
    batch: int = 32
    learning_rate: float = 1e-2
    seed: int = 0


def init_mlp(key: jax.Array, *sizes: int) -> PyTree:
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        {"kernel": jax.random.normal(key, shape) * shape[0] ** -0.5, "bias": jnp.zeros(shape[1])}
        for key, shape in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def init_params(key: jax.Array, config: Config) -> PyTree:
    """Tables with fewer rows than a batch has ids are kept apart: people replicate those."""
    bottom_key, top_key, *keys = jax.random.split(key, 2 + len(config.tables))
    pairs = len(config.tables) * (len(config.tables) + 1) // 2
    params = {
        "bottom": init_mlp(bottom_key, config.dense_features, *config.bottom, config.width),
        "top": init_mlp(top_key, config.width + pairs, *config.top, 1),
        "large_tables": {},
        "small_tables": {},
    }
    for feature, (table_key, rows) in enumerate(zip(keys, config.tables, strict=True)):
        table = jax.random.normal(table_key, (rows, config.width)) * config.width**-0.5
        params["small_tables" if rows < config.batch else "large_tables"][str(feature)] = table
    return params


def mlp(layers: PyTree, x: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = hint(jax.nn.relu(x @ layer["kernel"] + layer["bias"]), "batch _")
    return x @ layers[-1]["kernel"] + layers[-1]["bias"]


def look_up(params: PyTree, batch: PyTree) -> jax.Array:
    """The embeddings, of shape (batch, tables, width). The large tables' come first."""

    def rows(tables: PyTree, ids: jax.Array) -> list[jax.Array]:
        return [table[ids[:, int(feature)]] for feature, table in sorted(tables.items())]

    large = rows(params["large_tables"], hint(batch["ids"], "lookups _"))
    small = rows(params["small_tables"], batch["ids"])
    parts = []
    if large:
        summed = [hint(each, "lookups columns", "looked_up columns") for each in large]
        parts.append(hint(jnp.stack(summed, axis=1), "looked_up _ columns", "batch _ _"))
    if small:
        parts.append(hint(jnp.stack(small, axis=1), "batch _ _"))
    return jnp.concatenate(parts, axis=1)


def loss_fn(params: PyTree, batch: PyTree) -> jax.Array:
    dense = mlp(params["bottom"], batch["dense"])
    features = hint(jnp.concatenate([dense[:, None], look_up(params, batch)], axis=1), "batch _ _")
    products = jnp.einsum("bid,bjd->bij", features, features)
    pairs = hint(products[:, *np.triu_indices(features.shape[1], 1)], "batch _")
    logits = mlp(params["top"], jnp.concatenate([dense, pairs], axis=1))[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits, batch["clicked"]).mean()


def build(config: Config = Config(), *, abstract: bool = False) -> Case:
    optimizer = optax.adagrad(config.learning_rate)

    def init() -> tuple[PyTree, PyTree]:
        params_key, *keys = jax.random.split(jax.random.key(config.seed), 4)
        ids = partial(jax.random.randint, minval=0, maxval=np.array(config.tables))
        batch = {
            "ids": ids(keys[0], (config.batch, len(config.tables))),
            "dense": jax.random.normal(keys[1], (config.batch, config.dense_features)),
            "clicked": jax.random.bernoulli(keys[2], shape=(config.batch,)).astype(jnp.float32),
        }
        return training.init_state(init_params(params_key, config), optimizer), batch

    return Case(training.make_train_step(loss_fn, optimizer), make_args(init, abstract=abstract))
