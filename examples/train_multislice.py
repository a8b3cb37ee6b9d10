"""Trains a byte-level language model on several TPU slices, through Ray Train.

Run it on any node of a Ray cluster that has the slices. That node plans the step and needs no TPU.

    python train_multislice.py --storage gs://bucket/runs --tpu tpu-v6e --topology 4x4 --slices 2

Started again with the same --storage and --name, it goes on from its last checkpoint.
"""

import argparse
import functools
import os
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import ray.train

import planner
import planner.ray

VOCAB, HEADS = 256, 8

Tree = dict[str, Any]
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


def init_state(layers: int, width: int) -> Tree:
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def weight(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    params = {
        "embed": weight(VOCAB, width),
        "layers": {
            "qkv": weight(layers, 3, width, HEADS, width // HEADS),
            "out": weight(layers, HEADS, width // HEADS, width),
            "up": weight(layers, width, 4 * width),
            "down": weight(layers, 4 * width, width),
        },
        "unembed": weight(width, VOCAB),
    }
    return {"params": params, "opt_state": optimizer.init(params)}


def block(x: jax.Array, layer: Tree) -> tuple[jax.Array, None]:
    q, k, v = jnp.einsum("bsd,ndhk->nbshk", jax.nn.standardize(x), layer["qkv"])
    y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += jnp.einsum("bshk,hkd->bsd", y, layer["out"])
    return x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"], None


def train_step(state: Tree, tokens: jax.Array) -> tuple[Tree, jax.Array]:
    def loss_fn(params: Tree) -> jax.Array:
        x = params["embed"][tokens[:, :-1]]
        x, _ = jax.lax.scan(jax.checkpoint(block), x, params["layers"])
        logits = jax.nn.standardize(x) @ params["unembed"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state["params"])
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, loss


def shapes(config: Tree) -> tuple[Tree, jax.ShapeDtypeStruct]:
    state = jax.eval_shape(lambda: init_state(config["layers"], config["width"]))
    return state, jax.ShapeDtypeStruct((config["batch"], config["sequence"] + 1), jnp.int32)


def batch_at(index: int, text: np.ndarray, shape: tuple[int, int], layout: Any) -> jax.Array:
    """Each host reads only the part that the plan puts on its own devices."""
    starts = np.random.default_rng(index).integers(len(text) - shape[1], size=(shape[0], 1))
    places = starts + np.arange(shape[1])
    return jax.make_array_from_callback(shape, layout, lambda at: text[places[at]].astype(np.int32))


def train_loop(config: Tree) -> None:
    """Runs on every host, and again from the last checkpoint after a failure."""
    step = planner.ray.load("train", train_step)
    state, batch = shapes(config)
    state_layout, batch_layout = step.plan(state, batch).in_shardings

    folder, checkpointer = f"{config['storage']}/{config['name']}", ocp.StandardCheckpointer()
    if last := ray.train.get_checkpoint():
        done = int(last.path.rsplit("_", 1)[1])
        target = jax.tree.map(lambda x, layout: x.update(sharding=layout), state, state_layout)
        state = checkpointer.restore(f"{folder}/step_{done}", target)
    else:
        init = functools.partial(init_state, config["layers"], config["width"])
        done, state = 0, jax.jit(init, out_shardings=state_layout)()

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    for index in range(done + 1, config["steps"] + 1):
        state, loss = step(state, batch_at(index, text, batch.shape, batch_layout))
        if index % config["save_every"] == 0 or index == config["steps"]:
            checkpointer.save(path := f"{folder}/step_{index}", state, force=True)
            checkpointer.wait_until_finished()
            ray.train.report(
                {"step": index, "loss": float(loss)},
                ray.train.Checkpoint(path),
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--storage", required=True, help="a bucket or folder that all hosts reach")
    parser.add_argument("--simulate", action="store_true", help="run on the hosts' CPUs")
    defaults = {
        **{"name": "multislice", "tpu": "tpu-v6e", "topology": "4x4", "slices": 2, "wait": 600},
        **{"layers": 12, "width": 1024, "batch": 256, "sequence": 1024},
        **{"steps": 1000, "save-every": 200},
    }
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"({default})")
    args = parser.parse_args()
    args.storage = (
        args.storage.rstrip("/") if "://" in args.storage else os.path.abspath(args.storage)
    )

    jax.config.update("jax_platforms", "cpu")  # If this node has TPUs, a worker needs them.
    cluster = planner.Cluster(args.tpu, topology=args.topology, num_slices=args.slices)
    plan = planner.search(train_step, cluster, donate_argnums=0).plan(*shapes(vars(args)))
    print(plan, flush=True)

    trainer = planner.ray.JaxTrainer(
        train_loop,
        train_loop_config=vars(args),
        cluster=cluster,
        plans={"train": plan},
        resource_timeout_s=args.wait,
        simulate=args.simulate,
        run_config=ray.train.RunConfig(
            name=args.name,
            storage_path=args.storage,
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    )
    result = trainer.fit()
    print(f"step {result.metrics['step']}  loss {result.metrics['loss']:.4f}")


if __name__ == "__main__":
    main()
