"""A stack of layers whose weights fill most of a device's memory."""

import jax
import jax.numpy as jnp

import planner
from tests.helpers import array, plain

KERNEL = 4 * 512 * 512


def eight_layers(checkpoint):
    def layer(x, w):
        return jnp.tanh(x @ w)

    def loss(weights, x):
        for w in weights:
            x = (jax.checkpoint(layer) if checkpoint else layer)(x, w)
        return jnp.mean(x**2)

    def step(weights, batch):
        return [w - 0.1 * g for w, g in zip(weights, jax.grad(loss)(weights, batch), strict=True)]

    return step, ([array(512, 512, seed=n) / 20 for n in range(8)], array(256, 512))


def data_parallel(step, mesh, **options):
    constraints = [planner.BatchOn("batch", "x")]
    return planner.search(
        step, mesh, donate_argnums=0, profile=plain(), constraints=constraints, **options
    )
