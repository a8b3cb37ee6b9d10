"""With no hints, the known kinds of parallelism come out, at the cost that a formula gives."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import mlp, moe
from tests.helpers import BANDWIDTH, FLOPS, abstract_mesh, bytes_by_kind, plain, shaped

N = 8
close = functools.partial(pytest.approx, rel=1e-3)


def all_reduce(nbytes, n=N, bandwidth=BANDWIDTH, latency=0.0):
    return 2 * (n - 1) * (latency + nbytes / n / bandwidth)


def plan_mlp(mesh, profile, **sizes):
    case = mlp.build(mlp.Config(**sizes), abstract=True)
    return planner.search(case.step, mesh, profile=profile, donate_argnums=0).plan(*case.args)


def kernels(plan):
    return [layer["kernel"].spec for layer in plan.in_shardings[0]["params"]["layers"]]


def mlp_flops(layers, batch, width):
    """Three products a layer, less the gradient of the inputs."""
    return (3 * layers - 1) * 2 * batch * width**2


def test_a_wide_mlp_is_tensor_parallel():
    batch, width = 32, 8192
    plan = plan_mlp(abstract_mesh(N), plain(), layers=2, batch=batch, width=width)
    assert kernels(plan) == [P(None, "x"), P("x")]
    assert plan.compute_seconds == close(mlp_flops(2, batch, width) / N / FLOPS)
    assert plan.communication_seconds == close(all_reduce(4 * batch * width))
    assert plan.gap < 1e-3


@pytest.mark.parametrize("latency", [0.0, 1e-6])
def test_a_big_batch_is_data_parallel(latency):
    batch, width = 65536, 256
    plan = plan_mlp(abstract_mesh(N), plain(latency=latency), layers=4, batch=batch, width=width)
    assert {each.spec for each in plan.in_shardings[1].values()} == {P("x")}
    assert plan.compute_seconds == close(mlp_flops(4, batch, width) / N / FLOPS)
    gradients, loss = all_reduce(4 * width**2, latency=latency), all_reduce(4, latency=latency)
    assert plan.communication_seconds == close(4 * gradients + loss)


def test_a_big_batch_is_split_over_two_axes_and_reduced_on_the_faster_first():
    batch, width, nbytes = 65536, 256, 4 * 256**2
    plan = plan_mlp(abstract_mesh(2, 4), plain(x=1e9, y=1e10), layers=2, batch=batch, width=width)
    assert set(plan.in_shardings[1]["inputs"].spec[0]) == {"x", "y"}
    each = all_reduce(nbytes, 4, 1e10) + all_reduce(nbytes / 4, 2, 1e9)
    assert plan.communication_seconds == close(2 * each)


def test_a_mixture_is_expert_parallel():
    """One top-2 layer. Its tokens are state, so they cannot simply arrive on every device."""
    groups, tokens, width, hidden, capacity = 8, 512, 256, 8192, 128

    def layer(params, x):
        gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
        wanted = jax.nn.one_hot(chosen, N).reshape(groups, 2 * tokens, N)
        slots = jax.nn.one_hot((jnp.cumsum(wanted, 1) * wanted).astype(int) - 1, capacity)
        slots = slots.reshape(groups, tokens, 2, N, capacity)
        sent = jnp.einsum("gsec,gsd->egcd", slots.sum(2), x)
        inner = jax.nn.relu(jnp.einsum("egcd,edh->egch", sent, params["up"]))
        back = jnp.einsum("egch,ehd->egcd", inner, params["down"])
        return jnp.einsum("gsec,egcd->gsd", (slots * gates[..., None, None]).sum(2), back)

    def step(params, x):
        grads, dx = jax.grad(lambda *args: jnp.sum(layer(*args) ** 2), (0, 1))(params, x)
        return jax.tree.map(lambda p, g: p - g, params, grads), dx

    params = {
        "router": shaped(width, N),
        "up": shaped(N, width, hidden),
        "down": shaped(N, hidden, width),
    }
    search = planner.search(step, abstract_mesh(N), profile=plain(), donate_argnums=(0, 1))
    plan = search.plan(params, shaped(groups, tokens, width))
    assert plan.in_shardings[0]["up"].spec == plan.in_shardings[0]["down"].spec == P("x")
    buffer = 4 * N * groups * capacity * width / N
    assert bytes_by_kind(plan.collectives)["all_to_all"] == 4 * buffer
    exchanges = 4 * (N - 1) / N * buffer / BANDWIDTH
    assert plan.communication_seconds == close(exchanges + all_reduce(4 * width * N))


def test_the_experts_of_a_whole_model_are_split_by_expert():
    config = moe.Config(
        layers=1, width=256, head_dim=32, expert_hidden=8192, batch=64, sequence=128
    )
    case = moe.build(config, abstract=True)
    plan = planner.search(case.step, abstract_mesh(N), profile=plain()).plan(*case.args)
    leaves = zip(
        jax.tree.leaves(case.args[0]["params"]),
        jax.tree.leaves(plan.in_shardings[0]["params"]),
        strict=True,
    )
    assert [sharding.spec for leaf, sharding in leaves if leaf.ndim == 3] == [P("x")] * 3


def test_partial_sums_are_added_before_they_are_reduced():
    def three(x, a, b, c):
        return jnp.tanh(x @ a + jnp.sin(x) @ b - (jnp.cos(x) @ c) / 2)

    step = planner.search(
        three,
        abstract_mesh(N),
        profile=plain(),
        in_shardings=(P(None, "x"), *[P("x")] * 3),
        out_shardings=P(),
    )
    plan = step.plan(shaped(16, 4096), *[shaped(4096, 64)] * 3)
    assert plan.communication_seconds == close(all_reduce(4 * 16 * 64))


def test_uses_of_one_value_share_a_gather():
    def projections(x, a, b, c):
        return x @ a, x @ b, x @ c

    step = planner.search(
        projections, abstract_mesh(N), profile=plain(), in_shardings=(P("x"), *[P(None, "x")] * 3)
    )
    plan = step.plan(shaped(16, 4096), *[shaped(4096, 4096)] * 3)
    assert bytes_by_kind(plan.collectives) == {"all_gather": 4 * 16 * 4096}


def test_a_repeated_sum_is_reduced_once():
    step = planner.search(
        lambda x: jnp.sin(x.sum(0)) * jnp.cos(x.sum(0)),
        abstract_mesh(N),
        profile=plain(),
        in_shardings=P("x"),
        out_shardings=P(),
    )
    plan = step.plan(shaped(4096, 64))
    assert plan.communication_seconds == close(all_reduce(4 * 64))


def test_ties_go_to_less_memory():
    plan = planner.search(lambda x, unused: x, abstract_mesh(2, 4), profile=plain()).plan(
        *[shaped(64, 64)] * 2
    )
    assert [each.shard_shape((64, 64)) for each in plan.in_shardings] in [
        [s] * 2 for s in ((8, 64), (16, 32), (32, 16), (64, 8))
    ]


def test_three_axes_are_no_worse_than_two_that_merge_a_pair_of_them():
    sizes = {"layers": 2, "batch": 4096, "width": 2048}
    merged = plan_mlp(abstract_mesh(4, 4), plain(x=1e9), **sizes)
    apart = plan_mlp(abstract_mesh(4, 2, 2), plain(x=1e9), **sizes)
    assert apart.seconds <= merged.seconds * 1.001
