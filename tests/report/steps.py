"""Small steps whose parameters' names give nothing away, and plans for them."""

import jax
import jax.numpy as jnp

import planner
from tests.helpers import abstract_mesh, plain, shaped

PROFILE = plain(flops=1e9, bandwidth=1e10, memory_bandwidth=1e11)


def forward(a, b):
    for layer in a:
        b = jnp.tanh(b @ layer["p"]) @ layer["q"]
    return b


def train(a, b):
    """`a` holds weights and momenta."""
    loss, grads = jax.value_and_grad(lambda w: jnp.mean(forward(w, b) ** 2))(a["u"])
    momenta = jax.tree.map(lambda m, g: 0.9 * m + g, a["v"], grads)
    return {"u": jax.tree.map(lambda w, m: w - 0.1 * m, a["u"], momenta), "v": momenta}, loss


def arguments(layers=2, batch=64, width=32, hidden=128):
    weights = [{"p": shaped(width, hidden), "q": shaped(hidden, width)}] * layers
    return {"u": weights, "v": weights}, shaped(batch, width)


def planned(*constraints, fn=train, args=None, mesh=None, **options):
    options = {"profile": PROFILE, "constraints": constraints, **options}
    return planner.search(fn, mesh or abstract_mesh(4), **options).plan(*args or arguments())


def section(text, title):
    """The lines under the first title that starts so, with runs of spaces squeezed."""
    lines = text.splitlines()
    start = next(n for n, line in enumerate(lines) if line.startswith(title)) + 1
    end = next((n for n in range(start, len(lines)) if lines[n][:1] != " "), len(lines))
    return [" ".join(line.split()) for line in lines[start:end]]


def axes(plan):
    return dict(line.split(" ", 1) for line in section(str(plan), "Mesh axes"))
