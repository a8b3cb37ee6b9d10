"""Each stage of ZeRO splits and sends what it says."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import mlp, training
from planner import DataParallel, Pin
from tests.constraints.plans import nbytes, plan_of, sent
from tests.helpers import (
    EAGER,
    abstract_mesh,
    array,
    assert_same,
    is_split,
    mesh_of,
    plain,
    shaped,
)


def with_optimizer(optimizer, microbatches=1):
    config = mlp.Config(layers=6, width=64, batch=32, bias=True)
    batch = {name: array(32, 64, seed=n) for n, name in enumerate(("inputs", "targets"))}
    layers = [
        {"kernel": array(64, 64, seed=n) / 8, "bias": array(64)} for n in range(config.layers)
    ]
    step = training.make_train_step(mlp.loss_fn, optimizer, microbatches)
    return step, (training.init_state({"layers": layers}, optimizer), batch)


def scanned(checkpoint):
    """The stack has more layers than any other dimension has elements."""

    def loss(params, batch):
        def layer(x, w):
            return x + jnp.tanh(x @ w["kernel"] + w["bias"]), None

        x = batch + params["position"][jnp.arange(batch.shape[1])]
        return jnp.mean(
            lax.scan(jax.checkpoint(layer) if checkpoint else layer, x, params["stack"])[0] ** 2
        )

    stack = {"kernel": array(40, 32, 32) / 40, "bias": array(40, 32) / 40}
    optimizer = optax.sgd(0.1, momentum=0.9)
    state = training.init_state({"stack": stack, "position": array(2, 32)}, optimizer)
    return training.make_train_step(loss, optimizer), (state, array(8, 2, 32))


def chain():
    schedule = optax.cosine_decay_schedule(1e-2, 10)
    adamw = optax.inject_hyperparams(optax.adamw)(schedule, eps=1e-3)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw, optax.ema(0.9))


TRAININGS = {
    "adam": lambda: with_optimizer(optax.adam(1e-2, eps=1e-3)),
    "scanned": lambda: scanned(False),
    "scanned and checkpointed": lambda: scanned(True),
    "chain": lambda: with_optimizer(chain()),
    "adafactor": lambda: with_optimizer(training.make_optimizer("adafactor", 1e-2)),
}


def assert_stage(zero, weights, others, shardings, collectives):
    """`shardings` has those of the weights and of the other state."""
    for arrays, placed, stage in zip((weights, others), shardings, (3, 1), strict=True):
        for leaf, sharding in zip(jax.tree.leaves(arrays), jax.tree.leaves(placed), strict=True):
            blocks = leaf.size // np.prod(sharding.shard_shape(leaf.shape))
            assert blocks == (8 if zero >= stage and leaf.size >= 8 else 1), leaf.shape
    found = {kind: total / nbytes(weights) for kind, total in sent(collectives).items()}
    reduced = "reduce_scatter" if zero >= 2 else "all_reduce"
    assert found.pop(reduced) == pytest.approx(1, abs=0.05)
    gathered = found.pop("all_gather", 0)
    # The first layer's weight is not read again, and a small update may be done by every device.
    low, high = [(0, 0), (0, 1.05), (0.99, 1.05), (1.8, 2.05)][zero]
    assert low <= gathered <= high
    assert sum(found.values()) <= (0.05 if zero else 0)


@pytest.mark.parametrize("name", TRAININGS)
def test_each_stage_of_zero_is_what_it_says(name):
    step, (state, batch) = TRAININGS[name]()
    peaks = []
    for zero in range(4):
        found = plan_of(step, (state, batch), DataParallel("batch", zero), donate_argnums=0)
        placed = found.in_shardings[0]
        parts = [[each[part] for part in ("params", "opt_state")] for each in (state, placed)]
        assert_stage(zero, *parts[0], parts[1], found.collectives)
        assert {each.spec for each in jax.tree.leaves(found.in_shardings[1])} == {P("x")}
        peaks.append(found.peak_bytes)
    assert peaks[0] > peaks[2] > peaks[3]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scanned and checkpointed", "chain"])
def test_the_stages_compile_to_what_they_say_and_match_one_device(name):
    step, (state, batch) = TRAININGS[name]()
    expected, peaks = jax.jit(step)(state, batch), []
    for zero in range(4):
        constraints = [DataParallel("batch", zero)]
        planned = planner.search(
            step, mesh_of(2, 4), profile=plain(), constraints=constraints, donate_argnums=0
        )
        result = planned(jax.tree.map(np.array, state), batch)
        assert_same(result, expected, 1e-3)
        found = planned.plan(state, batch).verify()
        assert found.ok, str(found)
        peaks.append(found.compiled.peak_bytes)
    assert peaks[0] > peaks[2] > peaks[3]


def several_steps():
    step, args = with_optimizer(optax.adam(1e-2))
    return lambda state, batch: lax.scan(lambda s, _: step(s, batch), state, length=1), args


@pytest.mark.parametrize(
    ("training", "mesh"),
    [
        (several_steps, (8,)),
        (lambda: with_optimizer(optax.apply_if_finite(optax.adam(1e-2), 3)), (8,)),
        (lambda: with_optimizer(optax.sgd(0.1, momentum=0.9)), (2, 2, 2)),
    ],
    ids=["in a loop", "in a branch", "on three axes"],
)
def test_the_stages_hold_wherever_the_update_is(training, mesh):
    step, (state, batch) = training()
    for zero in range(4):
        found = plan_of(step, (state, batch), DataParallel("batch", zero), mesh=mesh)
        sides = state, found.in_shardings[0]
        arrays, placed = ([each[part] for part in ("params", "opt_state")] for each in sides)
        assert_stage(zero, *arrays, placed, found.collectives)


def test_stage_two_is_the_first_that_holds_no_whole_sum_of_microbatches():
    step, args = with_optimizer(optax.adam(1e-2), microbatches=4)
    weights = nbytes(args[0]["params"])
    one, two = (plan_of(step, args, DataParallel("batch", n), donate_argnums=0) for n in (1, 2))
    assert sent(one.collectives)["all_reduce"] == weights
    assert sent(two.collectives)["reduce_scatter"] == 4 * weights
    assert two.peak_bytes < one.peak_bytes - weights / 2


@pytest.mark.parametrize("zero", range(4))
def test_the_stages_under_nnx(zero):
    def train(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(batch) ** 2))(model))

    def create():
        layers = [nnx.Linear(64, 64, rngs=nnx.Rngs(n)) for n in range(6)]
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    objects, constraints = nnx.eval_shape(create), [DataParallel("batch", zero)]
    step = planner.nnx_search(train, abstract_mesh(8), profile=plain(), constraints=constraints)
    found = step.plan(*objects, shaped(32, 64))
    assert_stage(zero, *map(nnx.state, objects), found.in_shardings[:2], found.collectives)


def test_zero_splits_what_divides_as_far_as_it_does_and_along_a_pinned_dimension():
    def step(weights, batch):
        grads = jax.grad(lambda w: jnp.sum(jnp.sin(batch @ w[0] @ w[1] @ w[2] @ w[3])))(weights)
        return jax.tree.map(jnp.subtract, weights, grads)

    weights = [shaped(16, 8), shaped(8, 6), shaped(6, 12), shaped(12, 3)]
    constraints = DataParallel("batch", zero=3), Pin("weights/0", P(None, ("y", "x")))
    found = plan_of(step, (weights, shaped(8, 16)), *constraints, mesh=(2, 4)).in_shardings[0]
    shards = [each.shard_shape(leaf.shape) for each, leaf in zip(found, weights, strict=True)]
    assert shards[0] == (16, 1) and [np.prod(shape) for shape in shards[1:]] == [6, 9, 9]


def test_labels_and_caches_go_with_the_batch_and_frozen_weights_with_the_stage():
    def step(cache, frozen, x, labels):
        logits = x @ frozen
        return {"sum": cache["sum"] + logits}, jnp.sum(logits * jax.nn.one_hot(labels, 64))

    args = {"sum": shaped(16, 64)}, shaped(64, 64), shaped(16, 64), shaped(16, dtype=jnp.int32)
    for zero in (0, 3):
        found = plan_of(step, args, DataParallel("x", zero))
        assert found.in_shardings[0]["sum"].spec == found.in_shardings[3].spec == P("x")
        assert is_split(found.in_shardings[1]) == (zero == 3)


def test_a_later_signature_keeps_the_dimensions_that_the_first_one_split():
    def step(state, batch):
        return {"w": state["w"] + jnp.sum(batch @ state["w"])}

    constraints = [DataParallel("batch", zero=3)]
    planned = planner.search(step, abstract_mesh(2, 4), profile=EAGER, constraints=constraints)
    first, second = (planned.plan({"w": shaped(64, 64)}, shaped(n, 64)) for n in (8, 4096))
    assert first.in_shardings[0] == second.in_shardings[0] and is_split(first.in_shardings[0]["w"])
