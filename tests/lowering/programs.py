"""Random programs: a seeded chain of operations on a few arrays, with loops and gradients."""

import random

import jax
import jax.numpy as jnp
from jax import lax

from tests.helpers import array

SIZES = (2, 4, 6, 8, 8, 16)


def _matmul(rng, x, w):
    axis = rng.randrange(x.ndim)
    kernel = jnp.resize(w, (x.shape[axis], rng.choice(SIZES)))
    return jnp.tanh(jnp.tensordot(x, kernel, (axis, 0)))


def _square(x, w):
    """A product that keeps the shape."""
    return x @ jnp.resize(w, (x.shape[-1],) * 2) / x.shape[-1]


def _reshape(rng, x, w):
    first = rng.choice([n for n in (2, 4, 8) if x.size % n == 0] or [1])
    second = rng.choice([n for n in (1, 2, 3, 4) if x.size // first % n == 0])
    return x.reshape(first, second, -1) if second > 1 else x.reshape(first, -1)


def _scan_rows(rng, x, w):
    def trip(total, row):
        return total + _square(row, w), jnp.sin(row)

    total, rows = lax.scan(trip, jnp.zeros_like(x[0]), x, reverse=rng.random() < 0.5)
    return rows + total


def _nested(rng, x, w):
    seed = rng.random()

    def inner(x):
        again = random.Random(seed)
        for _ in range(2):
            x = again.choice(KEEP_SHAPE)(again, x, w)
        return x

    return rng.choice(
        [
            lambda: lax.scan(lambda x, _: (inner(x), None), x, length=2)[0],
            lambda: lax.cond(jnp.cos(x).sum() * w[0, rng.randrange(8)] > 0, inner, jnp.cos, x),
            lambda: lax.switch(jnp.argmax(w[0, :3]), [jnp.cos, inner, jnp.negative], x),
            lambda: jax.checkpoint(inner)(x),
        ]
    )()


def _window(rng, x, w):
    """A pad and a slice, which leave a length that no mesh need divide."""
    axis = rng.randrange(x.ndim)
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = rng.randrange(3), rng.randrange(1, 3), rng.choice((0, 0, 1))
    padded = lax.pad(x, 0.5, widths)
    return lax.slice_in_dim(padded, rng.randrange(2), None, rng.choice((1, 1, 2)), axis)


def _pooled(rng, x, w):
    window = [rng.choice((1, 2, 3)) for _ in x.shape]
    strides = [rng.choice((1, 1, 2)) for _ in x.shape]
    return lax.reduce_window(x, 0.0, lax.add, window, strides, "SAME") / 3


def _interior(rng, x, w):
    """Without the barrier, plain `jit` on one CPU device overwrites rows before it reads them."""
    return x.at[1:].add(lax.optimization_barrier(x[:-1] * x[-1])) if len(x) > 1 else x


KEEP_SHAPE = [
    lambda rng, x, w: x + _square(x, w),
    lambda rng, x, w: _square(x, w) - _square(jnp.sin(x), w.T) / 2,
    lambda rng, x, w: jax.nn.softmax(x, rng.randrange(x.ndim)),
    lambda rng, x, w: x - x.mean(rng.randrange(x.ndim), keepdims=True),
    lambda rng, x, w: jnp.cumsum(x, rng.randrange(x.ndim)) / 4,
    lambda rng, x, w: jnp.flip(x, rng.randrange(x.ndim)),
    lambda rng, x, w: jnp.roll(x, 1, rng.randrange(x.ndim)),
    lambda rng, x, w: x[(jnp.arange(len(x)) * 3) % len(x)],
    lambda rng, x, w: x.at[1].add(x[0]),
    lambda rng, x, w: x * jax.random.bernoulli(jax.random.key(rng.randrange(9)), 0.8, x.shape),
    _scan_rows,
    _interior,
]
OPERATIONS = [
    *KEEP_SHAPE,
    *[_matmul, _reshape, _nested, _window] * 3,
    _pooled,
    lambda rng, x, w: jnp.fft.fftn(x, axes=range(x.ndim)[-2:]).real / x.size**0.5,
    lambda rng, x, w: jnp.transpose(x, rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, w: jnp.concatenate([x, -x], rng.randrange(x.ndim)),
]


def random_program(seed, length=5, differentiated=False):
    """A function and its arguments."""
    setup = random.Random(seed)
    shape = [setup.choice(SIZES) for _ in range(setup.choice((2, 3)))]
    differentiated |= setup.random() < 0.6

    def forward(x, w):
        rng = random.Random(seed)
        for _ in range(length):
            x = rng.choice(OPERATIONS)(rng, x, w)
        return x

    def backward(x, w):
        return jax.value_and_grad(lambda x, w: jnp.sin(forward(x, w)).sum(), (0, 1))(x, w)

    return backward if differentiated else forward, (array(*shape, seed=seed), array(8, 8))
