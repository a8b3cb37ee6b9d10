"""Random training steps, with random shardings on their arguments and in between."""

import random

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from tests.helpers import mesh_of, shaped

MESHES = [(8,), (2, 4), (4, 2), (2, 2), (2, 2, 2)]


def random_spec(rng, rank, axes):
    """With at most one axis on a dimension."""
    entries = [axis if rng.random() < 0.75 else None for axis in axes] + [None] * rank
    return P(*rng.sample(entries[: max(rank, len(axes))], rank))


def _normalized(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1)


def _by_heads(x):
    heads = x.reshape(*x.shape[:2], 4, -1)
    scores = jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", heads, heads))
    return jnp.einsum("bhst,bthd->bshd", scores, heads).reshape(x.shape)


def random_step(seed):
    """A step, its arguments' shapes, a mesh, and `in_shardings`."""
    rng = random.Random(seed)
    mesh = mesh_of(*rng.choice(MESHES))
    width, hidden = rng.choice([32, 64]), rng.choice([48, 128])
    between = [rng.choice([jnp.tanh, _normalized, _by_heads, jax.nn.softmax]) for _ in range(2)]
    constraint = random_spec(rng, 3, mesh.axis_names) if rng.random() < 0.5 else None
    scanned, checkpointed = rng.random() < 0.5, rng.random() < 0.4

    def layer(x, weights):
        y = between[1](between[0](x) @ weights[0]) @ weights[1]
        if constraint is not None:
            y = jax.lax.with_sharding_constraint(y, jax.NamedSharding(mesh, constraint))
        return x + y, None

    def loss(weights, x):
        body = jax.checkpoint(layer) if checkpointed else layer
        if scanned:
            return (jax.lax.scan(body, x, weights)[0] ** 2).mean()
        for number in range(2):
            x, _ = body(x, [each[number] for each in weights])
        return (x**2).mean()

    def step(weights, x):
        gradients = jax.grad(loss)(weights, x)
        return [old - 0.1 * new for old, new in zip(weights, gradients, strict=True)]

    shapes = [shaped(2, width, hidden), shaped(2, hidden, width)], shaped(16, 24, width)
    specs = [P(None, *random_spec(rng, 2, mesh.axis_names)) for _ in range(2)]
    return step, shapes, mesh, (specs, random_spec(rng, 3, mesh.axis_names))
