"""An `arange` among the indices becomes a batch dimension, but nothing that only looks like one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from planner import BatchOn
from tests.helpers import array, check, mesh_of

X, CHOSEN = array(8, 6), np.array([0, 5, -1, 2, 9, 3, 3, -7], np.int32)


def lookups(rows):
    def fn(x, chosen):
        spread = jnp.zeros_like(x).at[rows(), chosen].add(x[:, 0]).at[rows(), chosen // 2].set(1.0)
        return spread, jax.grad(lambda x: jnp.sin(x[rows(), chosen]).sum())(x)

    return fn


def test_each_device_looks_up_its_own_rows():
    constraints = [BatchOn("*", "x")]
    plan = check(
        lookups(lambda: jnp.arange(8)), X, CHOSEN, mesh=mesh_of(4), constraints=constraints
    )
    assert not plan.collectives and all(each.spec[0] == "x" for each in plan.out_shardings)


@pytest.mark.parametrize(
    "rows",
    [
        lambda: jnp.arange(8)[::-1],
        lambda: jnp.arange(8) - 1,
        lambda: jnp.broadcast_to(jnp.arange(1), 8),
        lambda: jnp.where(jnp.arange(8) < 3, 0, jnp.arange(8)),
    ],
)
def test_other_rows_are_left_as_they_are(rows):
    check(lookups(rows), X, CHOSEN, mesh=mesh_of(4))
