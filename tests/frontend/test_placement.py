"""`search` with no mesh."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from tests.api.steps import X, fresh_state, sgd
from tests.helpers import EAGER, SLOW_CPU, assert_same, is_split, mesh_of

THEIRS = Mesh(mesh_of(4, 2).devices, ("data", "model"))
ROWS = NamedSharding(THEIRS, P("data"))


@pytest.mark.parametrize("profile", [None, SLOW_CPU, EAGER, "h100-sxm"])
def test_it_plans_for_all_devices_and_results_work_eagerly(profile):
    step = planner.search(sgd, profile=profile, donate_argnums=0)
    state, _ = step(fresh_state(), X)
    plan = step.plan(state, X[:8])
    assert set(plan.mesh.devices.flat) == set(jax.devices())
    assert set(plan.mesh.axis_types) == {AxisType.Auto} and plan.mesh == state["w"].sharding.mesh
    assert_same(sgd(state, X), sgd(sgd(fresh_state(), X)[0], X))
    if profile is SLOW_CPU:
        assert is_split(state["w"].sharding) and step.plan(state, X)._data.mesh_notes


@pytest.mark.slow
def test_decorating_touches_no_device():
    program = """
import jax, planner
step = planner.search(lambda x: x + 1, donate_argnums=0)
jax.config.update("jax_num_cpu_devices", 3)
print(step.plan(1.0).mesh.size)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "3", done.stderr


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (jnp.sin, {"in_shardings": ROWS}),
        (jnp.sin, {"out_shardings": ROWS}),
        (lambda x: jax.lax.with_sharding_constraint(jnp.sin(x), ROWS), {}),
        (jax.shard_map(jnp.sin, mesh=THEIRS, in_specs=P("data"), out_specs=P("data")), {}),
    ],
)
def test_it_takes_the_mesh_that_the_code_names(fn, options):
    result = planner.search(fn, **options)(X)
    assert result.sharding.mesh == THEIRS
    assert_same(result, jnp.sin(X))


def test_it_takes_the_mesh_that_is_set_at_the_first_call():
    step = planner.search(jnp.sin, out_shardings=P("model"))
    with jax.set_mesh(THEIRS):
        assert step(X).sharding == NamedSharding(THEIRS, P("model"))


def test_an_argument_on_explicit_axes_keeps_the_split_in_its_type():
    def blocks(x):
        return x * (x.shape[0] // jax.typeof(x).sharding.shard_shape(x.shape)[0])

    theirs = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    result = planner.search(blocks)(jax.device_put(X, NamedSharding(theirs, P("data"))))
    assert_same(result, 4 * X)
    assert not result.sharding.mesh.explicit_axes


def test_a_platform_as_the_backend_and_mistakes_that_need_no_mesh():
    assert planner.search(jnp.sin, backend="cpu").plan(X).mesh.size == 8
    with pytest.raises(planner.PlannerError, match="attached GPUs, and JAX has none"):
        planner.search(jnp.sin, backend="gpu")(X)
    with pytest.raises(planner.PlannerError, match="memory_limit"):
        planner.search(jnp.sin, memory_limit="lots")
    with pytest.raises(planner.PlannerError, match=r"x/name is a str"):
        planner.search(lambda x: x)({"name": "adam"})
