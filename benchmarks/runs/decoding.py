"""A run's decoding step: one token for each sequence, with int8 weights and an int8 cache."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from benchmarks.models.case import PyTree
from benchmarks.models.hints import Rules, following, hint
from benchmarks.models.llama import linear, rms_norm
from benchmarks.runs.architecture import Architecture
from benchmarks.runs.rows import Run
from benchmarks.runs.training import Step, abstract_weights


def decoding_step(run: Run, mesh: Mesh) -> Step:
    """Heads, hidden layers and experts are split. The cache is full, and all experts are read."""
    architecture, tensor = Architecture(run), ("tensor",)
    data = ("data",) * ("data" in mesh.shape)
    names = dict.fromkeys(("heads", "hidden", "vocab", "expert"), tensor)
    rules = Rules(mesh, names | {"batch": data})
    weights = abstract_weights(architecture, rules, jnp.int8)
    batch, heads = run.count("global_batch_seqs"), architecture.heads[0]
    kv_heads, width = architecture.heads[1], architecture.head_width
    shape, dims = (batch, kv_heads, run.count("seq_len_tokens"), width), "batch heads _ _"

    def cache(trips: int) -> jax.ShapeDtypeStruct:
        whole = (trips, *shape)
        return jax.ShapeDtypeStruct(whole, jnp.int8, sharding=rules.sharding(whole, dims))

    def layer(x: jax.Array, scanned: PyTree) -> tuple[jax.Array, None]:
        (own,), (keys, values) = scanned
        y = rms_norm(x, own["attention_norm"])
        inputs = [linear(y, own[n]) if n in own else y for n in ("query_down", "key_down")]
        query = hint(linear(inputs[0], own["query"]), "batch heads")
        key, value = (
            hint(linear(inputs[1], own[name]), "batch heads").reshape(batch, kv_heads, 1, width)
            for name in ("key", "value")
        )
        query = hint(query.reshape(batch, kv_heads, heads // kv_heads, width) + key, dims)
        scores = jax.nn.softmax(jnp.einsum("bkgd,bktd->bkgt", query, keys.astype(x.dtype)))
        y = jnp.einsum("bkgt,bktd->bkgd", scores, values.astype(x.dtype)) + value
        y = hint(y[..., : architecture.value_width].reshape(batch, -1), "batch heads")
        x = x + hint(linear(y, own["out"]), "batch _")
        y = rms_norm(x, own["mlp_norm"])
        hidden = hint(jax.nn.silu(linear(y, own["up"])) * linear(y, own["gate"]), "batch hidden")
        out = linear(hidden, own["down"])
        if "router" in own:
            up, gate, down = (own[f"expert_{n}"].astype(x.dtype) for n in ("up", "gate", "down"))
            shares = jax.nn.softmax(linear(y, own["router"]))[..., None]
            first, second = (jnp.einsum("bd,edf->bef", y, kernel) for kernel in (up, gate))
            hidden = hint(jax.nn.silu(first) * second * shares, "batch expert _")
            out += jnp.einsum("bef,efd->bd", hidden, down)
        return x + hint(out, "batch _"), None

    def step(tokens: jax.Array, weights: PyTree, caches: PyTree) -> jax.Array:
        with following(rules):
            x = hint(weights["embed"][tokens].astype(jnp.bfloat16), "batch _")
            for scanned in zip(weights["stacks"], caches, strict=True):
                x = jax.lax.scan(layer, x, scanned)[0]
            logits = linear(rms_norm(x, weights["norm"]), weights["unembed"])
            return hint(hint(logits, "batch vocab").argmax(-1), "batch")

    tokens = jax.ShapeDtypeStruct((batch,), "int32", sharding=rules.sharding((batch,), "batch"))
    caches = [(cache(trips),) * 2 for trips, _ in architecture.stacks()]
    return Step(step, (tokens, weights, caches))
