"""A run's training step, with its shardings, its checkpoint policy and its microbatches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from benchmarks.models.case import PyTree
from benchmarks.models.hints import Rules, following, hint
from benchmarks.models.llama import rms_norm
from benchmarks.runs.architecture import Architecture, Weight
from benchmarks.runs.layers import RESIDUAL, Layers
from benchmarks.runs.rows import Run

_QKV = "query_proj key_proj value_proj"
_CONTEXT = "attention_output attention_statistics"
_DOTS = f"{_QKV} out_proj mlpwi mlpwo"
_SAVED = {
    "full": "",
    "custom": "",
    "qkv_proj_offloaded": "",
    "minimal": _DOTS,
    "dots_saveable": _DOTS,
    "minimal_flash": f"{_DOTS} {_CONTEXT}",
    "save_dot_only": f"{_DOTS} {_CONTEXT}",
    "save_qkv_proj": _QKV,
    "save_qkv_out_proj": f"{_QKV} out_proj",
    "save_dot_with_context_except_mlp": f"{_QKV} {_CONTEXT} out_proj",
}
"""What each framework's checkpoint policy keeps on the device, besides a layer's input."""
_SPELLED = {"context": _CONTEXT, "dots": _DOTS, "attention projections": f"{_QKV} out_proj"}


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[PyTree, ...]
    """Shapes with shardings. The first is the state, which the step returns first."""


def rules_of(run: Run, mesh: Mesh) -> Rules:
    """MaxText's. Megatron's and Alpa's runs keep the residual stream whole, or split its length."""

    def present(*axes: str) -> tuple[str, ...]:
        return tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)

    tensor, splits_features = present("tensor"), run["jax"] == "1" and run["framework"] != "alpa"
    data = () if is_replicated_by_hand(run) else ("data",)
    return Rules(
        mesh,
        {
            **dict.fromkeys(("heads", "hidden", "vocab"), tensor),
            "batch": present(*data, "fsdp", "expert"),
            "group": present(*data, "fsdp"),
            "length": present("context"),
            "residual_length": present("context") + tensor * run.count("sequence_parallel", 0),
            "residual": tensor * splits_features,
            "embed": present("fsdp", "context", "expert"),
            "expert": present("expert"),
        },
    )


def is_replicated_by_hand(run: Run) -> bool:
    """PyTorch adds up microbatches' gradients on each replica, and reduces them once."""
    return run["jax"] != "1" and run.count("dp") > 1


def _policy(run: Run, remat: str) -> Any:
    def names(text: str) -> list[str]:
        spelled = _SPELLED.get(text, text).split()
        return [name for word in spelled for name in _SPELLED.get(word, word).split()]

    own = remat.removeprefix("custom:save") if ":" in remat else _SAVED[remat]
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=names(own),
        names_which_can_be_offloaded=names(run["offload"]),
        offload_src="device",
        offload_dst="pinned_host",
    )


def loss_of(layers: Layers, remat: str, tiles: int, params: PyTree, tokens: jax.Array) -> jax.Array:
    run, windows = layers.run, layers.architecture.unstated.windows
    table = params["embed"].astype(jnp.float16 if run["dtype"] == "fp16" else jnp.bfloat16)
    x = hint(hint(table, "vocab _")[tokens], RESIDUAL)

    def layer(weights: PyTree, x: jax.Array, window: int | None) -> jax.Array:
        return layers.layer(weights, checkpoint_name(x, "decoder_layer_input"), window)

    def block(x: jax.Array, weights: list[PyTree]) -> tuple[jax.Array, None]:
        for each, window in zip(weights, windows, strict=False):
            one = functools.partial(layer, window=window)
            if remat != "none":
                one = jax.checkpoint(one, policy=_policy(run, remat), prevent_cse=len(weights) > 1)
            x = one(each, x)
        return x, None

    for stack in params["stacks"]:
        x = jax.lax.scan(block, x, stack)[0]
    x = hint(rms_norm(x, params["norm"]), "batch length _")
    kernel = params["unembed"].astype(x.dtype) if "unembed" in params else table.T

    def cross_entropy(x: jax.Array, targets: jax.Array) -> jax.Array:
        logits = hint(x @ kernel, "batch length vocab").astype(jnp.float32)
        picked = jax.nn.one_hot(targets, logits.shape[-1]) * logits
        return (jax.nn.logsumexp(logits, -1) - picked.sum(-1)).sum()

    if tiles > 1:
        kernel = hint(kernel, "_ vocab")
        parts = [
            jnp.moveaxis(a.reshape(len(a), -1, tiles, *a.shape[2:]), 2, 0) for a in (x, tokens)
        ]
        total = jax.lax.map(lambda part: jax.checkpoint(cross_entropy)(*part), parts).sum()
    else:
        total = cross_entropy(x, tokens)
    return total / tokens.size


def abstract_weights(architecture: Architecture, rules: Rules | None, dtype: Any) -> PyTree:
    def abstract(weights: dict[str, Weight], *lead: int) -> PyTree:
        return {
            name: jax.ShapeDtypeStruct(
                (*lead, *shape), dtype, sharding=rules and rules.sharding((*lead, *shape), names)
            )
            for name, (shape, names) in weights.items()
        }

    stacks = [[abstract(each, trips) for each in block] for trips, block in architecture.stacks()]
    return abstract(architecture.embeddings()) | {"stacks": stacks}


def updated(state: PyTree, grads: PyTree) -> PyTree:
    weights, mu, nu = state
    grads = jax.tree.map(lambda g, w: g.astype(w.dtype), grads, weights)
    grads = optax.clip_by_global_norm(1.0).update(grads, optax.EmptyState())[0]
    mu = jax.tree.map(lambda m, g: (0.9 * m + 0.1 * g).astype(m.dtype), mu, grads)
    nu = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g * g, nu, grads)
    weights = jax.tree.map(lambda w, m, v: 0.99 * w - m / (v**0.5 + 1e-8), weights, mu, nu)
    return weights, mu, nu


def bare_step(run: Run) -> Step:
    """A dense run's model and optimizer, with no sharding, checkpoint, accumulation or tiling."""
    architecture, dtype = Architecture(run), run.noted("weight_dtype") or "float32"
    params = abstract_weights(architecture, None, dtype)
    first = jax.tree.map(lambda x: x.update(dtype=run.noted("mu_dtype") or dtype), params)
    layers = Layers(architecture, Rules(AbstractMesh((), ()), {}))

    def step(state: PyTree, tokens: jax.Array) -> PyTree:
        return updated(
            state, jax.grad(functools.partial(loss_of, layers, "none", 1))(state[0], tokens)
        )

    batch = run.count("global_batch_seqs"), run.count("seq_len_tokens")
    return Step(step, ((params, first, params), jax.ShapeDtypeStruct(batch, "int32")))


def training_step(run: Run, mesh: Mesh, remat: str) -> Step:
    """AdamW with clipping, on float32 weights unless the row says otherwise."""
    architecture, rules = Architecture(run), rules_of(run, mesh)
    dtype = run.noted("weight_dtype") or "float32"
    params = abstract_weights(architecture, rules, dtype)
    # ZeRO's first stages split the optimizer's state, and the float32 weights with it.
    stored = params
    if run.count("zero_stage", 0) in (1, 2) and "data" in mesh.shape:
        split = Rules(mesh, {**rules.axes, "embed": ("data", *rules.axes["embed"])})
        stored = abstract_weights(architecture, split, dtype)
    first = jax.tree.map(lambda x: x.update(dtype=run.noted("mu_dtype") or dtype), stored)
    replicas = run.count("dp") if is_replicated_by_hand(run) else 1
    trips, layers = run.count("accumulation_steps"), Layers(architecture, rules)

    def laid_out(tree: PyTree, like: PyTree) -> PyTree:
        return jax.lax.with_sharding_constraint(tree, jax.tree.map(lambda x: x.sharding, like))

    def gradient(weights: PyTree, tokens: jax.Array) -> PyTree:
        def add(total: PyTree, tokens: jax.Array) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, total, one(weights, tokens)), None

        one = jax.grad(functools.partial(loss_of, layers, remat, run.loss_tiles))
        if trips == 1:
            return one(weights, tokens[0])
        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), tokens)[0]

    def step(state: PyTree, tokens: jax.Array) -> PyTree:
        used = weights = state[0]
        if stored is not params or run["jax"] != "1":
            used = laid_out(jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights), params)
        with following(rules):
            if replicas > 1:
                each = jax.vmap(gradient, (None, 0), spmd_axis_name="data")(used, tokens)
                grads = jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), each)
            else:
                grads = gradient(used, tokens[0])
        return laid_out(updated(state, laid_out(grads, stored)), (stored, first, stored))

    batch = run.count("global_batch_seqs") // replicas // trips, run.count("seq_len_tokens")
    spec = PartitionSpec(
        "data" if replicas > 1 else None, None, *rules.sharding(batch, "batch length").spec
    )
    tokens = jax.ShapeDtypeStruct(
        (replicas, trips, *batch), "int32", sharding=NamedSharding(mesh, spec)
    )
    return Step(step, ((stored, first, stored), tokens))
