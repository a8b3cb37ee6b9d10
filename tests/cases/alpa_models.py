"""Training steps with the shapes of those in Alpa's tests. Each returns only the new state."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

BATCH, LENGTH, WIDTH, HEADS, GROUP, EXPERTS, VOCABULARY = 64, 16, 64, 16, 32, 16, 32
CAPACITY = 2 * GROUP // EXPERTS
OPTIMIZERS = {"adam": optax.adam(1e-2), "adafactor": optax.adafactor(1e-2, 4)}


class Training(NamedTuple):
    step: Any
    state: Any
    batch: Any


def training(loss, shapes, batch, optimizer):
    """Fills in `shapes`. The optimizer is in mid-run: its first step would magnify rounding."""
    optimizer, generator = OPTIMIZERS[optimizer], np.random.default_rng(0)

    def step(state, batch):
        grads = jax.grad(loss)(state["params"], batch)
        updates, moments = optimizer.update(grads, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}

    def weight(shape):
        return np.float32(generator.standard_normal(shape) * shape[-2:][0] ** -0.5)

    def moment(leaf):
        return np.full(leaf.shape, 1e-6 if leaf.dtype == np.float32 else 10, leaf.dtype)

    params = jax.tree.map(weight, shapes, is_leaf=lambda each: isinstance(each, tuple))
    moments = jax.tree.map(moment, jax.eval_shape(optimizer.init, params))
    return Training(jax.jit(step, inline=True), {"params": params, "optimizer": moments}, batch)


def regression(*shape):
    inputs, targets = np.float32(np.random.default_rng(1).standard_normal((2, *shape)))
    return {"inputs": inputs, "targets": targets}


def dense_shapes(rows, columns):
    return {"kernel": (rows, columns), "bias": (columns,)}


def dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def mlp_loss(layers, batch):
    x = batch["inputs"]
    for layer in layers[:-1]:
        x = jax.nn.relu(dense(layer, x))
    return jnp.mean((dense(layers[-1], x) - batch["targets"]) ** 2)


@functools.cache
def mlp(batch, width, optimizer="adam", layers=6):
    shapes = [dense_shapes(width, width)] * layers
    return training(mlp_loss, shapes, regression(batch, width), optimizer)


NORM = {"scale": (WIDTH,), "bias": (WIDTH,)}
ATTENTION = {"qkv": dense_shapes(WIDTH, 3 * WIDTH), "out": dense_shapes(WIDTH, WIDTH), "norm": NORM}
MIXTURE = {
    "gate": (WIDTH, EXPERTS),
    "up": (EXPERTS, WIDTH, 4 * WIDTH),
    "down": (EXPERTS, 4 * WIDTH, WIDTH),
    "norm": NORM,
}
FEED = {"up": dense_shapes(WIDTH, 4 * WIDTH), "down": dense_shapes(4 * WIDTH, WIDTH), "norm": NORM}


def norm(params, x):
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-12)
    return centred * scale * (1 + params["scale"]) + params["bias"]


def attention(params, x, mask):
    """Query, key and value are the minor factor of one projection."""
    fused = dense(params["qkv"], x).reshape(BATCH, LENGTH, HEADS, -1, 3)
    q, k, v = (fused[..., n] for n in range(3))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(scores + jnp.where(mask, 0, -1e10)[:, None, None])
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
    return norm(params["norm"], x + dense(params["out"], mixed))


def top_two(gates):
    """GShard's routing: each token's weight in each slot of each expert."""
    first = jax.nn.one_hot(gates.argmax(-1), EXPERTS)
    second = jax.nn.one_hot((gates * (1 - first)).argmax(-1), EXPERTS)
    places = [jnp.cumsum(first, 1) - 1, jnp.cumsum(second, 1) - 1 + first.sum(1, keepdims=True)]
    total = jnp.sum(gates * (first + second), -1, keepdims=True)
    return sum(
        (gates * chosen / total)[..., None] * jax.nn.one_hot(place.astype(int), CAPACITY)
        for chosen, place in zip((first, second), places, strict=True)
    )


def mixture(params, x):
    tokens = x.reshape(-1, GROUP, WIDTH)
    combine = top_two(jax.nn.softmax(tokens @ params["gate"]))
    sent = jnp.einsum("gsec,gsh->egch", (combine > 0).astype(x.dtype), tokens)
    inner = jax.nn.relu(jnp.einsum("egch,ehf->egcf", sent, params["up"]))
    back = jnp.einsum("egcf,efh->egch", inner, params["down"])
    return norm(params["norm"], x + jnp.einsum("gsec,egch->gsh", combine, back).reshape(x.shape))


def padding():
    return np.arange(LENGTH) < LENGTH - np.arange(BATCH)[:, None] % 4


@functools.cache
def moe_layer():
    def loss(params, batch):
        x = attention(params["attention"], batch["inputs"], batch["mask"])
        return jnp.mean((mixture(params["mixture"], x) - batch["targets"]) ** 2)

    batch = {**regression(BATCH, LENGTH, WIDTH), "mask": padding()}
    return training(loss, {"attention": ATTENTION, "mixture": MIXTURE}, batch, "adam")


@functools.cache
def moe_lm():
    """Its embeddings are products with one-hot rows, as all of Alpa's are."""

    def loss(params, batch):
        x = sum(
            jax.nn.one_hot(batch[name], len(params[name])) @ params[name]
            for name in ("words", "positions")
        )
        x = attention(params["first"], norm(params["norm"], x), batch["mask"])
        x = attention(params["second"], mixture(params["mixture"], x), batch["mask"])
        feed = params["feed"]
        x = norm(feed["norm"], x + dense(feed["down"], jax.nn.gelu(dense(feed["up"], x), False)))
        scores = jax.nn.log_softmax(x @ params["words"].T + params["bias"])
        losses = -jnp.sum(scores * jax.nn.one_hot(batch["labels"], VOCABULARY), -1)
        return jnp.sum(losses * (batch["labels"] > 0)) / jnp.sum(batch["labels"] > 0)

    shapes = {"words": (VOCABULARY, WIDTH), "positions": (LENGTH, WIDTH), "bias": (VOCABULARY,)}
    shapes |= {"norm": NORM, "first": ATTENTION, "second": ATTENTION}
    shapes |= {"mixture": MIXTURE, "feed": FEED}
    words, labels = np.random.default_rng(1).integers(VOCABULARY, size=(2, BATCH, LENGTH))
    batch = {"words": words, "labels": labels, "positions": np.indices(words.shape)[1]}
    return training(loss, shapes, {**batch, "mask": padding()}, "adafactor")
