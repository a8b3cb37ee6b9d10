"""An estimate's peak, in the compiler's order of kernels."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from tests.helpers import abstract_mesh, shaped

MIB = 2**20
POD = planner.Cluster("h100-sxm", num_hosts=2).with_mesh(x=16)


def peak(fn, *args, **options):
    return (
        planner.estimate(fn, abstract_mesh(1), profile="h100-sxm", **options).plan(*args).peak_bytes
    )


def test_a_donated_argument_that_no_result_takes_over_stays():
    def fn(x, w):
        return (jnp.tanh(x @ w) @ w @ w).sum()

    args = shaped(4096, 256), shaped(256, 256)
    assert peak(fn, *args, donate_argnums=0) == peak(fn, *args) >= 12 * MIB


@pytest.mark.parametrize("make", [planner.estimate, planner.search])
def test_weights_stacked_along_another_axis_are_copied_for_their_scan(make):
    def layers(weights, x, axis):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, jnp.moveaxis(weights, axis, 0))[0]

    step = make(layers, abstract_mesh(1), profile="h100-sxm", static_argnums=2)
    leading = step.plan(shaped(16, 512, 512), shaped(8, 512), 0).peak_bytes
    second = step.plan(shaped(512, 16, 512), shaped(8, 512), 1).peak_bytes
    assert 16 * MIB <= second - leading < 18 * MIB


def test_a_gpu_puts_gradients_off_only_while_it_has_room():
    def loss(weights, x):
        for w in weights:
            x = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, w)
        return x.sum()

    def estimated(limit):
        specs = {"in_shardings": (P("x"), P("x")), "out_shardings": P("x")}
        today = planner.estimate(jax.grad(loss), POD, memory_limit=limit, **specs)
        return today.plan([shaped(4096, 4096)] * 6, shaped(65_536, 4096)).peak_bytes

    roomy = estimated("64GiB")
    assert estimated(roomy - 1) < roomy
