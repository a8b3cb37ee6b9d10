"""Memory that a plan leaves free: offloaded state, and weights that stay split until their trip."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner.backend.compiled import read_peak
from tests.helpers import AS_WRITTEN, array, check, mesh_of, shaped
from tests.storage.steps import no_solve

MESH = planner.Cluster("tpu-v6e", num_devices=16).with_mesh(x=16).jax_mesh()


def loss(ws, x):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
    return jax.lax.scan(layer, x, ws)[0].astype(jnp.float32).sum()


def test_all_layers_are_not_gathered_at_once_to_gain_a_little():
    ws, x = shaped(160, 8192, 8192, dtype=jnp.bfloat16), shaped(2**19, 8192, dtype=jnp.bfloat16)

    def plan(ws):
        specs = {"in_shardings": (P(None, "x"), P("x")), "out_shardings": P(None, "x")}
        specs["disable"] = AS_WRITTEN
        return planner.search(jax.grad(loss), MESH, memory_limit=2**40, **specs).plan(ws, x)

    activations = 160 * 2**19 * 8192 * 2 / 16
    found = plan(ws)
    assert found.peak_bytes < 1.1 * activations + 10 * 2**30
    assert 0 < found.gap < 0.03


def test_state_on_the_host_passes_through_one_array_at_a_time():
    weights, adam = [shaped(8192, 8192)] * 12, optax.adam(1e-3)
    state = jax.eval_shape(adam.init, weights)

    def step(weights, state, x):
        gradients = jax.grad(lambda ws: sum(jnp.tanh(x @ w).sum() for w in ws))(weights)
        updates, state = adam.update(gradients, jax.device_put(state, jax.memory.Space.Device))
        return optax.apply_updates(weights, updates), state

    def peak(kind):
        specs = jax.tree.map(
            lambda leaf: NamedSharding(MESH, P(*"x"[: leaf.ndim]), memory_kind=kind), state
        )
        options = {"in_shardings": (P("x"), specs, P()), "out_shardings": (P("x"), specs)}
        planned = planner.search(step, MESH, donate_argnums=(0, 1), **options)
        return planned.plan(weights, state, shaped(8, 8192)).peak_bytes

    moments = 2 * 12 * 8192 * 8192 * 4 / 16
    assert peak("device") - peak("pinned_host") == pytest.approx(moments, rel=0.25)


@pytest.mark.slow
def test_a_block_of_layers_is_recomputed_one_layer_at_a_time_if_need_be(tmp_path):
    def block(x, ws):
        for up, down in zip(*ws, strict=True):
            x = checkpoint_name(x, "input")
            x = x + jnp.sin(x @ up) @ down
        return x, None

    policy = jax.checkpoint_policies.save_only_these_names("input")
    fn = jax.grad(lambda ws, x: jax.lax.scan(jax.checkpoint(block, policy=policy), x, ws)[0].var())
    args = (array(2, 6, 8, 512) / 8, array(2, 6, 512, 8) / 32), array(2048, 8)
    hidden, mesh = 2048 * 512 * 4 // 8, mesh_of(8)
    assert check(fn, *args, mesh=mesh, disable=AS_WRITTEN).peak_bytes > 6 * hidden
    plan = check(fn, *args, mesh=mesh, memory_limit=5 * hidden, disable=AS_WRITTEN)
    assert read_peak(plan.compile()) <= 5 * hidden
    plan.save(tmp_path / "plan.json")
    with no_solve():
        assert planner.load(tmp_path / "plan.json", fn, mesh).plan(*args).peak_bytes < 5 * hidden
