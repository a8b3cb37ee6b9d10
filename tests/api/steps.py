"""A small training step, for the tests of calls."""

import functools

import jax
import jax.numpy as jnp

import planner
from tests.helpers import EAGER, array

X, W = array(16, 8), array(8, 32)
search = functools.partial(planner.search, profile=EAGER)


def sgd(state, batch):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((batch @ p["w"] + p["b"]) ** 2))(state)
    return jax.tree.map(lambda p, g: p - 0.1 * g, state, grads), loss


def fresh_state():
    return {"w": jnp.array(W), "b": jnp.zeros(32)}
