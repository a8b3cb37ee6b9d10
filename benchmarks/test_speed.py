"""The cost of a call that is already planned, beside `jax.jit`'s for the same layouts.

    pytest benchmarks/test_speed.py

The step does next to nothing, so that what is timed is the call.
"""

import jax
import jax.numpy as jnp
import pytest

import planner

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


def step(state):
    return jax.tree.map(jnp.negative, state)


@pytest.mark.parametrize("arrays", [10, 300])
@pytest.mark.parametrize("kind", ["planner", "jit"])
def test_second_call(benchmark, kind, arrays):
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    planned = planner.search(step, mesh, donate_argnums=0)
    held = [planned({f"w{n}": jnp.ones((8, 8)) for n in range(arrays)})]
    fn = planned if kind == "planner" else jax.jit(step, donate_argnums=0)

    def call():
        held[0] = fn(held[0])
        return held[0]["w0"].block_until_ready()

    call()
    benchmark.group = f"{arrays} arrays"
    assert abs(benchmark(call)).min() == 1
