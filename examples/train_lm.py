"""Trains a byte-level language model on the source of Python's standard library.

Nothing here says how to shard anything: `planner.search` stands where `jax.jit` would.
"""

import argparse
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import planner

jax.config.update("jax_num_cpu_devices", 8)  # JAX uses these only if there is no accelerator.

LAYERS, WIDTH, HEADS, VOCAB = 2, 64, 4, 256
BATCH, SEQUENCE = 32, 32

Tree = dict[str, Any]
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-3))


def init_params(rng: np.random.Generator) -> Tree:
    def weight(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(0, 0.05, shape), jnp.float32)

    def layer() -> Tree:
        return {
            **{name: weight(WIDTH, HEADS, WIDTH // HEADS) for name in ("query", "key", "value")},
            "out": weight(HEADS, WIDTH // HEADS, WIDTH),
            "up": weight(WIDTH, 4 * WIDTH),
            "down": weight(4 * WIDTH, WIDTH),
        }

    return {
        "embed": weight(VOCAB, WIDTH),
        "positions": weight(SEQUENCE, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "unembed": weight(WIDTH, VOCAB),
    }


def forward(params: Tree, tokens: jax.Array) -> jax.Array:
    x = params["embed"][tokens] + params["positions"]
    for layer in params["layers"]:
        y = jax.nn.standardize(x)
        q, k, v = (jnp.einsum("bsd,dhk->bshk", y, layer[n]) for n in ("query", "key", "value"))
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += jnp.einsum("bshk,hkd->bsd", y, layer["out"])
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.nn.standardize(x) @ params["unembed"]


def train_step(state: Tree, batch: Tree) -> tuple[Tree, jax.Array]:
    def loss_fn(params: Tree) -> jax.Array:
        logits = forward(params, batch["inputs"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state["params"])
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, loss


def load_text() -> np.ndarray:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)


def next_batch(text: np.ndarray, rng: np.random.Generator) -> Tree:
    starts = rng.integers(len(text) - SEQUENCE, size=(BATCH, 1))
    windows = text[starts + np.arange(SEQUENCE + 1)].astype(np.int32)
    return {"inputs": windows[:, :-1], "targets": windows[:, 1:]}


def sample(params: Tree, prompt: str, rng: np.random.Generator) -> str:
    predict = jax.jit(lambda params, window: forward(params, window[None])[0, -1])
    tokens = list(prompt.encode().rjust(SEQUENCE, b"\n"))
    for _ in range(200):
        logits = np.asarray(predict(params, np.array(tokens[-SEQUENCE:])))
        tokens.append(int(np.argmax(logits / 0.7 + rng.gumbel(size=VOCAB))))
    return prompt + bytes(tokens[SEQUENCE:]).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="optimizer steps (%(default)s)")
    steps = parser.parse_args().steps

    rng, text = np.random.default_rng(0), load_text()
    params = init_params(rng)
    state = {"params": params, "opt_state": optimizer.init(params)}

    columns = 2 if jax.device_count() % 2 == 0 else 1
    mesh = jax.make_mesh((jax.device_count() // columns, columns), ("x", "y"))
    step = planner.search(train_step, mesh, donate_argnums=0)
    print(step.plan(state, next_batch(text, rng)))

    for index in range(1, steps + 1):
        state, loss = step(state, next_batch(text, rng))
        if index % 100 == 0 or index in (1, steps):
            print(f"step {index:4}  loss {loss:.3f}", flush=True)

    print(f"\n{sample(jax.device_get(state['params']), 'def ', rng)}")


if __name__ == "__main__":
    main()
