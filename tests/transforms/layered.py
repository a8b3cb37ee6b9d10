"""Small scanned models, each with something that a pipeline must cope with."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax

import planner
from tests.helpers import array

BATCH, LENGTH, WIDTH, VOCAB = 12, 4, 8, 16
ADAM = optax.adam(1e-2, eps=1e-3)


def dense(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["down"]


def simple(layer, **options):
    """The layers of `layer(x, w, shared)`, and the loss that they add."""

    def layers(x, params, shared):
        def body(x, w):
            return layer(x, w, shared), None

        return lax.scan(shared["wrap"](body), x, params["layers"], **options)[0], 0.0

    return layers


def normalized(x, w, shared):
    """Zeros, as an idle stage has them, become NaN."""
    return dense(x / jnp.linalg.norm(x, axis=-1, keepdims=True), w)


def masked(x, w, shared):
    scores = jnp.einsum("bsd,btd->bst", x + shared["positions"], x)
    visible = shared["mask"][:, None, :] | jnp.eye(LENGTH, dtype=bool)
    return dense(jax.nn.softmax(jnp.where(visible, scores, -1e9)) @ x, w)


def attending(x, w, shared):
    heads = x.reshape(*x.shape[:2], 2, -1)
    return dense(planner.attention(heads, heads, heads, is_causal=True).reshape(x.shape), w)


def kernel(x, w, shared):
    return dense(
        planner.shardable(lambda x: jnp.cumsum(x, 1) / 3, "b s d -> b s d", whole="s")(x), w
    )


def rolling(x, w, shared):
    return dense(x + jnp.roll(x, 1, 1) / 2, w)


def routed(x, w, shared):
    """As MaxText spreads the chosen experts' gates."""
    gates, chosen = lax.top_k(x, 2)
    rows = jnp.arange(len(x))[:, None, None], jnp.arange(LENGTH)[:, None]
    spread = jnp.zeros_like(x).at[(*rows, chosen)].set(jax.nn.softmax(gates))
    return dense(x + spread + x[(*rows, chosen[..., :1])], w)


def foreign(x, w, shared):
    """A solver, which is an FFI call that does not touch the batch."""
    square = w["down"][:WIDTH] + 3 * jnp.eye(WIDTH)
    return dense(x @ jnp.linalg.inv(square), w)


def nested(x, w, shared):
    return lax.scan(lambda x, up: (dense(x, w | {"up": up}), None), x, jnp.stack([w["up"]] * 2))[0]


def branching(x, w, shared):
    return lax.cond(w["up"][0, 0] > 0, dense, lambda x, w: jnp.sin(x), x, w)


def counted(x, w, shared):
    count = lax.while_loop(lambda n: n < shared["mask"].shape[1], lambda n: n + 1, 0)
    return dense(x, w) / count


def dropping(x, params, shared, *, impl="threefry2x32", carried=False):
    def body(carry, own):
        (x, key), (w, given) = carry, own
        key, new = jax.random.split(key)
        return (
            dense(x, w) * jax.random.bernoulli(new if carried else given, 0.8, x.shape),
            key,
        ), None

    key = jax.random.fold_in(jax.random.key(3, impl=impl), shared["mask"].size)
    keys = jax.random.split(key, len(params["layers"]["up"]))
    return lax.scan(shared["wrap"](body), (x, key), (params["layers"], keys))[0][0], 0.0


def auxiliary(x, params, shared):
    def body(carry, w):
        x = dense(carry[0], w)
        return (x, carry[1] + jnp.square(x).mean()), (jnp.abs(x).mean(), x, w["up"].sum())

    (x, total), (each, hidden, sums) = lax.scan(shared["wrap"](body), (x, 0.5), params["layers"])
    return x, total + each @ jnp.arange(len(each)) + jnp.sin(hidden[1]).mean() + sums[0] / 9


def balanced(x, params, shared):
    """Switch's balance loss, which is no sum over the examples."""

    def body(carry, w):
        x, total = carry
        gates = jax.nn.softmax(x @ w["up"])
        load = jax.nn.one_hot(gates.argmax(-1), gates.shape[-1]).mean((0, 1))
        balance = (load * gates.mean((0, 1))).sum()
        return (x + gates @ w["down"], total + balance), jnp.square(gates.mean())

    (x, total), each = lax.scan(shared["wrap"](body), (x, 0.0), params["layers"])
    return x, 5 * total + each.sum()


def two_stacks(x, params, shared):
    """The second reads what the first gave, as a decoder does, and all share a weight."""
    first = simple(lambda x, w, _: dense(x, w) * params["scale"])(x, params, shared)[0]
    second = simple(lambda y, w, _: dense(y * first, w), reverse=True)
    return second(x, {"layers": jax.tree.map(jnp.cos, params["layers"])}, shared)


def flattened(x, params, shared):
    def layer(rows, w, shared):
        return dense(jnp.cumsum(rows.reshape(x.shape), 1).reshape(rows.shape) / 2, w)

    return simple(layer)(x.reshape(-1, WIDTH), params, shared)[0].reshape(x.shape), 0.0


def time_major(x, params, shared):
    layers = simple(lambda x, w, _: dense(jnp.cumsum(x, 0) / 2, w))
    return layers(x.swapaxes(0, 1), params, shared)[0].swapaxes(0, 1), 0.0


MODELS = {
    **{each.__name__: simple(each) for each in (normalized, masked, attending, kernel, rolling)},
    **{each.__name__: simple(each) for each in (foreign, routed, nested, branching, counted)},
    **{each.__name__: each for each in (dropping, auxiliary, balanced, two_stacks, flattened)},
    "time_major": time_major,
    "carried key": partial(dropping, carried=True),
    "rbg keys": partial(dropping, impl="unsafe_rbg"),
}


def loss_of(layers, wrap=lambda body: body):
    """With tied embeddings."""

    def loss(params, tokens):
        shared = {"mask": tokens > 3, "positions": params["positions"], "wrap": wrap}
        x, more = layers(params["embed"][tokens], params, shared)
        logits = x @ params["embed"].T
        return (
            optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, ::-1]).mean() + more
        )

    return loss


def training(layers, wrap=lambda body: body, parts=1):
    gradient = jax.value_and_grad(loss_of(layers, wrap))

    def step(state, tokens):
        params, moments = state
        if parts == 1:
            loss, grads = gradient(params, tokens)
        else:

            def add(total, part):
                return jax.tree.map(jnp.add, total, gradient(params, part)), None

            zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
            loss, grads = lax.scan(add, zeros, tokens.reshape(parts, -1, LENGTH))[0]
        updates, moments = ADAM.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    return step


def arguments(layers):
    params = {
        "embed": array(VOCAB, WIDTH) / 2,
        "positions": array(LENGTH, WIDTH),
        "scale": 1 + array(WIDTH) / 9,
        "layers": {
            "up": array(layers, WIDTH, 2 * WIDTH) / 4,
            "down": array(layers, 2 * WIDTH, WIDTH) / 8,
        },
    }
    tokens = (abs(array(BATCH, LENGTH)) * 100).astype("int32") % VOCAB
    return (params, ADAM.init(params)), tokens
