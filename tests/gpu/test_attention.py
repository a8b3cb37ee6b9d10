"""`planner.attention` on an NVIDIA GPU. Run these with `PLANNER_TEST_PLATFORMS=cuda,cpu`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import planner
from planner.backend import AttentionCase, Window
from planner_cuda import CudaBackend
from planner_cuda.attention import CudnnAttention
from tests.helpers import EAGER, assert_same, mesh_of, shaped
from tests.kernels.reference import (
    TOLERANCE,
    assert_kernel_is_right,
    inputs,
    reference,
    segments,
    with_gradients,
)

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU here")

causal = partial(planner.attention, is_causal=True)


def cudnn_calls(compiled):
    """How many forward kernels a module has, and how many backward ones."""
    names = re.findall(r'custom_call_target="__cudnn\$fmha(\w+)"', compiled.as_text())
    backward = sum(name.endswith("Backward") for name in names)
    return len(names) - backward, backward


def run(fn, arrays, **options):
    """Compares `fn` with JAX's plain attention, and counts its cuDNN calls."""
    compiled = fn.lower(*arrays).compile()
    expected = jax.jit(with_gradients(reference, **options))(*arrays)
    assert_same(compiled(*arrays), expected, max(TOLERANCE[arrays[0].dtype.name], 4e-3))
    return cudnn_calls(compiled)


def half(**sizes):
    return inputs(**{"queries": 512, "width": 64, "dtype": "bfloat16", **sizes})


@pytest.mark.parametrize(
    ("sizes", "options", "calls"),
    [
        ({"width": 128}, {"is_causal": True}, (1, 1)),
        ({"queries": 333, "keys": 777, "dtype": "float16"}, {"scale": 0.2}, (1, 1)),
        ({"queries": 333, "keys": 777}, {"is_causal": True, "local_window_size": 50}, (1, 1)),
        ({"queries": 5, "width": 40, "key_heads": 1}, {"is_causal": True}, (1, 1)),
        ({"queries": 1, "keys": 300}, {}, (1, 1)),
        ({}, {"is_causal": True, "segment_ids": segments(2, 512)}, (0, 0)),
        ({"queries": 700, "dtype": "float32"}, {"local_window_size": 50}, (0, 0)),
    ],
)
def test_values_gradients_and_the_kernels_in_the_module(sizes, options, calls):
    fn = jax.jit(with_gradients(planner.attention, **options))
    assert run(fn, half(**sizes), **options) == calls


def test_the_widest_heads():
    arrays = half(width=256, queries=256)
    case = AttentionCase(*(shaped(*x.shape, dtype=x.dtype) for x in arrays[:2]), 1.0, Window())
    count = int(isinstance(CudaBackend().attention_kernel(case, jax.devices()[0]), CudnnAttention))
    assert run(jax.jit(with_gradients(causal)), arrays, is_causal=True) == (count, count)


@pytest.mark.parametrize(
    ("window", "rows"),
    [
        (Window(None, 0), range(0, 128)),
        (Window(None, 0), range(384, 512)),
        (Window(None, 0), range(101, 202)),
        (Window(100, 0), range(64, 192)),
        (Window(100, 0), range(384, 512)),
    ],
)
def test_a_part_of_the_sequence(window, rows):
    """What one device runs under context parallelism."""
    assert_kernel_is_right(CudnnAttention(), half(), window, rows=rows, scale=0.125)


def test_eagerly_and_under_vmap():
    arrays = half()
    expected = reference(*arrays, is_causal=True)
    assert_same([causal(*arrays), jax.vmap(causal)(*arrays)], [expected] * 2, 3e-2)


def test_a_checkpoint_that_saves_its_names_runs_one_forward_kernel():
    names = "attention_output", "attention_statistics"
    layer = jax.checkpoint(causal, policy=jax.checkpoint_policies.save_only_these_names(*names))
    assert run(jax.jit(with_gradients(layer)), half(), is_causal=True) == (1, 1)


def test_under_shard_map():
    mapped = jax.shard_map(causal, mesh=mesh_of(1), in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert run(jax.jit(with_gradients(mapped)), half(), is_causal=True) == (1, 1)


@pytest.mark.parametrize("explicit", [False, True])
def test_in_a_plan(explicit):
    mesh, arrays = mesh_of(1, explicit=explicit), half()
    step = planner.search(with_gradients(causal), mesh, profile=EAGER)
    assert cudnn_calls(step.plan(*arrays).compile()) == (1, 1)
    assert_same(step(*arrays), jax.jit(with_gradients(reference, is_causal=True))(*arrays), 3e-2)


def test_a_long_sequence_holds_no_score_matrix():
    array = shaped(1, 32768, 8, 128, dtype=jnp.bfloat16)
    compiled = jax.jit(with_gradients(causal)).lower(array, array, array).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2 * array.size
