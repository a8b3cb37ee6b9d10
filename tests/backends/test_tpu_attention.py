"""The Pallas kernels of `planner.attention`, interpreted or lowered. No TPU takes part."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import planner
from planner.backend import AttentionCase, Positions, Window
from planner_tpu.attention import PallasAttention
from tests.helpers import EAGER, assert_same, mesh_of, shaped
from tests.kernels.reference import (
    assert_kernel_is_right,
    inputs,
    reference,
    segments,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

SLOW, IDS = pytest.mark.slow, (segments(2, 200, 4), segments(2, 200))
INTERPRETED = PallasAttention(128, interpret=True)
KERNELS = ["attention_forward", "attention_backward_query", "attention_backward_keys"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "window", "more"),
    [
        pytest.param({"queries": 130, "keys": 300, "dtype": "bfloat16"}, Window(), {}, marks=SLOW),
        ({"queries": 700, "keys": 500, "batch": 1}, Window(70, 9), {"rows": range(61, 700)}),
        pytest.param({"queries": 200}, Window(None, 0), {"ids": IDS}, marks=SLOW),
    ],
)
def test_both_passes_in_interpret_mode(sizes, window, more):
    assert_kernel_is_right(INTERPRETED, inputs(**sizes), window, **more)


def test_tiles_outside_the_window_are_never_computed():
    query, key, value = inputs(1, 512, heads=1, key_heads=1)
    value[:, :128] = value[:, 384:] = np.nan
    case = AttentionCase(shaped(*query.shape), shaped(*key.shape), 1.0, Window(64, 0))
    output, _ = jax.jit(lambda *x: INTERPRETED.forward(case, *x, Positions()))(query, key, value)
    assert list(np.flatnonzero(np.isfinite(output).all((0, 2, 3)))) == list(range(256, 384))


@pytest.mark.slow
def test_a_plan_that_splits_the_sequence_in_interpret_mode():
    class Interpreting(planner.Backend):
        def attention_kernel(self, case, device):
            return INTERPRETED

    arrays, fn = (
        inputs(1, 600, heads=1, key_heads=1),
        with_gradients(planner.attention, is_causal=True),
    )
    step = planner.search(fn, mesh_of(2), profile=EAGER, backend=Interpreting())
    assert_same(step(*arrays), jax.jit(with_gradients(reference, is_causal=True))(*arrays))
    assert "permute" in {each.kind for each in step.plan(*arrays).collectives}


def kernels_in(lowered):
    return list(dict.fromkeys(re.findall(r'kernel_name = "(\w+)"', lowered.as_text())))


@pytest.mark.parametrize(("dtype", "kernels"), [("float32", KERNELS), ("float16", [])])
def test_plain_jit_lowers_for_a_tpu(dtype, kernels):
    options = {"local_window_size": 300, "segment_ids": segments(2, 1000)}
    fn = with_gradients(planner.attention, **options)
    traced = jax.jit(fn).trace(*inputs(queries=1000, width=64, dtype=dtype))
    assert kernels_in(traced.lower(lowering_platforms=("tpu",))) == kernels


@pytest.mark.parametrize("own_shard_map", [False, True])
def test_a_plan_for_absent_tpus_lowers_to_the_kernels(own_shard_map):
    array = shaped(4 if own_shard_map else 1, 8192, 1, 128, dtype=jnp.bfloat16)
    cluster, fn = (
        planner.Cluster("tpu-v5e", num_devices=4),
        with_gradients(planner.attention, is_causal=True),
    )
    if own_shard_map:
        fn = jax.shard_map(fn, in_specs=jax.P("x"), out_specs=jax.P("x"))
    plan = planner.search(fn, cluster.with_mesh(x=4)).plan(array, array, array)
    assert kernels_in(plan.lower()) == KERNELS
    assert "tpu_custom_call" in plan.export().mlir_module()
