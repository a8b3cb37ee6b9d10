"""An AdamW step with the sizes of Llama 3.1 70B, to plan from shapes alone:

planner search examples/llama_70b.py:setup --cluster tpu-v5p --mesh data=32,model=8 --explain
"""

import jax
import jax.numpy as jnp
import optax

optimizer = optax.adamw(1e-3)


def init(key, layers=80, width=8192, hidden=28_672, heads=64, kv_heads=8, vocab=128_256):
    keys, head = iter(jax.random.split(key, 9)), width // heads

    def weight(*shape):
        return 0.02 * jax.random.normal(next(keys), shape)

    params = {
        "embed": weight(vocab, width),
        "layers": {
            "attention_norm": jnp.ones((layers, width)),
            "query": weight(layers, width, heads, head),
            "key": weight(layers, width, kv_heads, head),
            "value": weight(layers, width, kv_heads, head),
            "out": weight(layers, heads, head, width),
            "mlp_norm": jnp.ones((layers, width)),
            "gate": weight(layers, width, hidden),
            "up": weight(layers, width, hidden),
            "down": weight(layers, hidden, width),
        },
        "final_norm": jnp.ones(width),
        "unembed": weight(width, vocab),
    }
    return {"params": params, "opt_state": optimizer.init(params)}


def norm(x, scale):
    square = jnp.mean(x.astype(jnp.float32) ** 2, axis=-1, keepdims=True)
    return (x * jax.lax.rsqrt(square + 1e-5) * scale).astype(x.dtype)


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 500_000.0 ** (-jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def layer(x, weights):
    w = {name: each.astype(x.dtype) for name, each in weights.items()}
    y = norm(x, w["attention_norm"])
    q, k, v = (jnp.einsum("bsd,dhk->bshk", y, w[name]) for name in ("query", "key", "value"))
    y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x += jnp.einsum("bshk,hkd->bsd", y, w["out"])
    y = norm(x, w["mlp_norm"])
    y = jax.nn.silu(y @ w["gate"]) * (y @ w["up"])
    return x + y @ w["down"], None


def loss_fn(params, batch):
    x = params["embed"][batch["inputs"]].astype(jnp.bfloat16)
    x, _ = jax.lax.scan(jax.checkpoint(layer, prevent_cse=False), x, params["layers"])
    logits = (norm(x, params["final_norm"]) @ params["unembed"].astype(x.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, loss


def setup():
    """The step, the shapes of its arguments, and options for `planner.search`."""
    state = jax.eval_shape(lambda: init(jax.random.key(0)))
    tokens = jax.ShapeDtypeStruct((256, 4096), jnp.int32)
    return train_step, (state, {"inputs": tokens, "targets": tokens}), {"donate_argnums": 0}
