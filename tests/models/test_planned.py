"""Real training steps on eight devices match one device over three optimizer steps.

A primitive without a rule would warn, and warnings are errors here.
"""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx

import planner
from benchmarks.models import MODELS, nnx_transformer, unet
from tests.helpers import EAGER, assert_same, is_split, mesh_of, to_numpy
from tests.transforms.running import forcing

slow = pytest.mark.slow


def assert_same_training(state, expected, start, tolerance):
    """Compares what training changed, array by array and relative to that change's norm.

    Adam divides by a gradient's own size, so a gradient that is zero but for rounding, as that of
    an attention key's bias is, moves by whole steps. Such arrays are judged with all the others.
    """
    errors, changes = [], []
    leaves = (map(to_numpy, jax.tree.leaves(each)) for each in (state, expected, start))
    for got, wanted, first in zip(*leaves, strict=True):
        if np.issubdtype(wanted.dtype, np.floating):
            errors.append(np.linalg.norm(got - wanted))
            changes.append(np.linalg.norm(wanted - first))
        else:
            np.testing.assert_array_equal(got, wanted)
    errors, changes = np.array(errors), np.array(changes)
    assert np.linalg.norm(errors) < tolerance * np.linalg.norm(changes)
    assert np.mean(errors <= tolerance * changes) > 0.85


@pytest.mark.parametrize(
    ("name", "changes", "shape", "tolerance"),
    [
        ("mlp", {"microbatches": 4, "bias": True, "optimizer": "adamw"}, (2, 4), 1e-3),
        pytest.param("llama", {"dtype": "float32"}, (2, 4), 1e-2, marks=slow),
        pytest.param("llama", {}, (4, 2), 0.25, marks=slow, id="llama-bfloat16"),
        pytest.param("llama", {"dtype": "float32", "microbatches": 2}, (8,), 1e-2, marks=slow),
        pytest.param("llama", {"dtype": "float32", "scan": False}, (2, 2, 2), 1e-2, marks=slow),
        pytest.param("moe", {}, (2, 4), 1e-2, marks=slow),
        pytest.param("moe", {"dropless": True}, (8,), 1e-2, marks=slow),
        pytest.param("nnx_transformer", {}, (8,), 2e-2, marks=slow),
        pytest.param("resnet", {}, (2, 4), 1e-2, marks=slow),
        pytest.param("unet", {}, (8,), 2e-2, marks=slow),
        pytest.param("decode", {}, (2, 4), 1e-3, marks=slow),
    ],
)
def test_three_steps_match_one_device(name, changes, shape, tolerance):
    module = MODELS[name]
    case = module.build(dataclasses.replace(module.Config(), **changes))
    start, *rest = case.args
    step = planner.search(
        case.step, mesh_of(*shape, explicit=True), donate_argnums=0, profile=EAGER
    )
    reference = jax.jit(case.step)
    state, expected = jax.tree.map(lambda leaf: jax.numpy.copy(leaf), start), start
    for _ in range(3):
        state, metrics = jax.block_until_ready(step(state, *rest))
        expected, wanted = reference(expected, *rest)
        assert_same(metrics, wanted, tolerance / 10)
    assert_same_training(state, expected, start, tolerance)
    plan = step.plan(state, *rest)
    assert any(map(is_split, jax.tree.leaves(plan.in_shardings)))
    assert "no rule" not in str(plan)


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mlp", {"microbatches": 2}),
        ("llama", {"dtype": "float32", "checkpoint": False}),
        ("llama", {"dtype": "float32", "scan": False}),
        ("moe", {"scan": True, "checkpoint": True}),
        ("moe", {"dropless": True}),
        *((name, {}) for name in ("nnx_transformer", "resnet", "unet", "decode", "recommender")),
    ],
)
def test_two_steps_under_forced_choices(name, changes, quick_compiles):
    """Microbatches, chunks of the loss, and values that are kept or offloaded at random."""
    module = MODELS[name]
    case = module.build(dataclasses.replace(module.Config(), **changes))
    (state, *rest), reference = case.args, jax.jit(case.step)
    expected = start = state
    step = planner.search(
        case.step, mesh_of(2), profile=EAGER, constraints=[planner.Microbatches(2)]
    )
    with forcing(0, offloaded=0.1):
        assert step.plan(*case.args).microbatches == 2
    for _ in range(2):
        state, metrics = jax.block_until_ready(step(state, *rest))
        expected, wanted = reference(expected, *rest)
        assert_same(metrics, wanted, 2e-3)
    assert_same_training(state, expected, start, 2e-2)


@slow
def test_nnx_step_as_its_users_write_it():
    config = nnx_transformer.Config(layers=1)
    model, optimizer, batch = nnx_transformer.create(config)
    other, other_optimizer = jax.tree.map(jax.numpy.copy, (model, optimizer))
    start = jax.tree.map(jax.numpy.copy, nnx.state((model, optimizer)))
    step = planner.nnx_search(
        nnx_transformer.train_step, mesh_of(8), donate_argnums=(0, 1), profile=EAGER
    )
    reference = nnx.jit(nnx_transformer.train_step)
    for _ in range(3):
        loss = step(model, optimizer, batch).block_until_ready()
        assert_same(loss, reference(other, other_optimizer, batch))
    trained = nnx.state((model, optimizer))
    assert_same_training(trained, nnx.state((other, other_optimizer)), start, 2e-2)
    assert any(is_split(leaf.sharding) for leaf in jax.tree.leaves(trained))


@slow
def test_equinox_step_as_its_users_write_it():
    model, opt_state, batch = unet.create(unet.Config())
    step = planner.filter_search(unet.train_step, mesh_of(2, 4), profile=EAGER)
    reference = eqx.filter_jit(unet.train_step)
    state = expected = start = (model, opt_state)
    for _ in range(3):
        *state, loss = jax.block_until_ready(step(*state, batch))
        *expected, wanted = reference(*expected, batch)
        assert_same(loss, wanted)
    assert type(state[0]) is type(model)
    arrays = (eqx.filter(each, eqx.is_array) for each in (state, expected, start))
    assert_same_training(*arrays, 2e-2)
