"""A decoder's layers as MaxText writes them: named activations, each with a sharding constraint."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

import planner
from benchmarks.models.hints import Rules, hint
from benchmarks.models.llama import rms_norm, rope
from benchmarks.runs.architecture import Architecture

Layer = Mapping[str, jax.Array]
Product = Callable[[jax.Array, jax.Array], jax.Array]
RESIDUAL = "batch residual_length residual"
_INPUT = "batch length _"
_EIGHT_BITS = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}


def quantized(product: Callable[..., jax.Array], dtype: str) -> Product:
    """`product` with all three of its matmuls in 8 bits. Float8's scales are known ahead."""
    if dtype not in _EIGHT_BITS:
        return product
    narrow = _EIGHT_BITS[dtype]

    def rounded(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.abs(x).max() / 127 if dtype == "int8" else jnp.asarray(0.01, x.dtype)
        return (x / scale).astype(narrow), scale

    def forward(x: jax.Array, y: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        (a, a_scale), (b, b_scale) = rounded(x), rounded(y)
        return product(a, b, x.dtype) * (a_scale * b_scale), (a, a_scale, b, b_scale)

    def backward(kept: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        (a, a_scale, b, b_scale), (c, scale) = kept, rounded(cotangent)
        contract = functools.partial(jnp.einsum, preferred_element_type=cotangent.dtype)
        left, right = contract("bsn,kn->bsk", c, b), contract("bsk,bsn->kn", a, c)
        return left * (scale * b_scale), right * (scale * a_scale)

    function = jax.custom_vjp(lambda x, y: forward(x, y)[0])
    function.defvjp(forward, backward)
    return function


def _dense(x: jax.Array, kernel: jax.Array, dtype: jax.typing.DTypeLike | None = None) -> jax.Array:
    return jnp.matmul(x, kernel, preferred_element_type=dtype)


def _unfused(query: jax.Array, key: jax.Array, value: jax.Array, wide: bool) -> jax.Array:
    """Its softmax stores float32 if it is `wide`, as plain Pax's and MaxText's do."""
    scores = jnp.einsum("bshd,bthd->bhst", query, key).astype(jnp.float32 if wide else key.dtype)
    scores = jnp.where(jnp.tri(key.shape[1], dtype=bool), scores, -6e4)
    return jnp.einsum("bhst,bthd->bshd", jax.nn.softmax(scores).astype(value.dtype), value)


class Layers:
    """The layers of one run, on its mesh."""

    def __init__(self, architecture: Architecture, rules: Rules) -> None:
        self.architecture, self.run, self.rules = architecture, architecture.run, rules
        self.product = quantized(_dense, self.run["dtype"])

    def linear(self, x: jax.Array, kernel: jax.Array, dims: str, name: str = "") -> jax.Array:
        y = hint(self.product(x, kernel.astype(x.dtype)), dims)
        return checkpoint_name(y, name) if name else y

    def layer(self, weights: Layer, x: jax.Array, window: int | None) -> jax.Array:
        x = hint(x, RESIDUAL)
        x = x + self.attention(
            weights, hint(rms_norm(x, weights["attention_norm"]), RESIDUAL), window
        )
        normed = hint(rms_norm(x, weights["mlp_norm"]), RESIDUAL)
        if "up" in weights:
            x = x + self.mlp(weights, normed)
        if "router" in weights:
            mixture = self.dropping if self.run.noted("capacity_factor") else self.dropless
            x = x + checkpoint_name(hint(mixture(weights, normed), RESIDUAL), "mlpwo")
        return hint(x, RESIDUAL)

    def attention(self, weights: Layer, x: jax.Array, window: int | None) -> jax.Array:
        sizes, positions, run = self.architecture, jnp.arange(x.shape[1]), self.run
        inputs = [
            self.linear(x, weights[name], _INPUT) if name in weights else x
            for name in ("query_down", "key_down")
        ]

        def project(name: str) -> jax.Array:
            y = self.linear(inputs[name != "query"], weights[name], "batch length heads")
            y = y.reshape(*x.shape[:2], -1, sizes.head_width)
            if name != "value" and run["model"].startswith(("gemma3", "qwen3")):
                y = rms_norm(y, weights["attention_norm"][: sizes.head_width])
            if name != "value" and not run["model"].startswith(("gpt-", "gpt3", "mpt")):
                y = rope(y, positions, 1e4)
            return checkpoint_name(hint(y, "batch length heads _"), f"{name}_proj")

        arrays = [project(name) for name in ("query", "key", "value")]
        if run.has_attention_kernel:
            reach = window and (window - 1, 0)
            y = planner.attention(*arrays, is_causal=True, local_window_size=reach)
            y = hint(y, "batch length heads _")[..., : sizes.value_width]
        else:
            y = _unfused(*arrays, wide=run["dtype"] != "fp16" and "Engine" not in run["notes"])
        y = hint(y.reshape(*x.shape[:2], -1), "batch length heads")
        return self.linear(y, weights["out"], RESIDUAL, "out_proj")

    def mlp(self, weights: Layer, x: jax.Array) -> jax.Array:
        hidden = jax.nn.silu(self.linear(x, weights["up"], "batch length hidden", "mlpwi"))
        if "gate" in weights:
            hidden *= self.linear(x, weights["gate"], "batch length hidden", "mlpwi")
        return self.linear(hidden, weights["down"], RESIDUAL, "mlpwo")

    def _routed(self, weights: Layer, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = hint(x @ weights["router"].astype(x.dtype), _INPUT)
        gates, chosen = jax.lax.top_k(logits, self.run.count("experts_per_token"))
        return jax.nn.softmax(gates), chosen

    def dropping(self, weights: Layer, x: jax.Array) -> jax.Array:
        """Each expert takes so many tokens of a sequence, which matmuls with masks move."""
        gates, chosen = self._routed(weights, x)
        (batch, length, each), experts = chosen.shape, self.run.count("experts")
        room = int(float(self.run.noted("capacity_factor")) * length * each / experts)
        picks = jax.nn.one_hot(chosen, experts, dtype=jnp.int32)
        places = jnp.cumsum(picks.reshape(batch, -1, experts), 1).reshape(picks.shape) * picks
        shares = (picks * gates[..., None]).sum(2)
        mask = hint(jax.nn.one_hot(places.sum(2) - 1, room, dtype=x.dtype), "batch _ _ _")
        taken = hint(jnp.einsum("bsd,bsec->ebcd", x, mask), "expert group _ _")
        up, gate, down = (weights[f"expert_{n}"].astype(x.dtype) for n in ("up", "gate", "down"))
        first, second = (
            hint(jnp.einsum("ebcd,edf->ebcf", taken, kernel), "expert group _ hidden")
            for kernel in (up, gate)
        )
        given = jnp.einsum("ebcf,efd->ebcd", jax.nn.silu(first) * second, down)
        given = hint(given, "expert group _ _", "_ batch _ _")
        return jnp.einsum("ebcd,bsec->bsd", given, mask * shares[..., None])

    def dropless(self, weights: Layer, x: jax.Array) -> jax.Array:
        """Each device sorts its tokens by expert, and multiplies them in groups."""
        gates, chosen = self._routed(weights, x)
        narrow, tensor = _EIGHT_BITS.get(self.run["dtype"]), self.rules.axes["hidden"] or None
        stored = self.rules.axes["embed"]

        def grouped(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
            if narrow:
                rows, kernels = rows.astype(narrow), kernels.astype(narrow)
            return jax.lax.ragged_dot(rows, kernels, sizes).astype(x.dtype)

        def local(
            x: jax.Array, gates: jax.Array, chosen: jax.Array, *kernels: jax.Array
        ) -> jax.Array:
            kernels = tuple(
                jax.lax.all_gather(each, stored, axis=axis, tiled=True)
                for each, axis in zip(kernels, (1, 1, 2), strict=True)
            )
            order = jnp.argsort(chosen.ravel())
            sizes = jnp.bincount(chosen.ravel(), length=len(kernels[0]))
            rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
            hidden = jax.nn.silu(grouped(rows, kernels[0], sizes)) * grouped(
                rows, kernels[1], sizes
            )
            given = grouped(hidden, kernels[2], sizes)[jnp.argsort(order)]
            y = (given.reshape(*chosen.shape, -1) * gates[..., None]).sum(2)
            return jax.lax.psum(y, tensor) if tensor else y

        tokens = self.rules.sharding(x.shape, _INPUT).spec
        into, out_of = PartitionSpec(None, stored, tensor), PartitionSpec(None, tensor, stored)
        kernels = [weights[f"expert_{name}"].astype(x.dtype) for name in ("up", "gate", "down")]
        specs = (tokens, tokens, tokens, into, into, out_of)
        whole = jax.shard_map(local, mesh=self.rules.mesh, in_specs=specs, out_specs=tokens)
        return whole(x, gates, chosen, *kernels)
