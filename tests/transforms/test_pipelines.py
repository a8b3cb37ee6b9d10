"""A pipelined step computes what one device does."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import planner
from planner import Pipeline, PlannerError
from tests.helpers import EAGER, array, assert_same, at_random, mesh_of
from tests.lowering.programs import KEEP_SHAPE
from tests.transforms.layered import MODELS, arguments, dense, loss_of, simple, training
from tests.transforms.running import forcing

pytestmark = pytest.mark.usefixtures("quick_compiles")


def check_steps(fn, args, mesh, count, **options):
    """Takes three steps, and returns the plan."""
    step = planner.search(fn, mesh, profile=EAGER, constraints=[Pipeline("x", count)], **options)
    (ours, tokens), theirs, jitted = args, args[0], jax.jit(fn)
    for _ in range(3):
        (ours, loss), (theirs, expected) = step(ours, tokens), jitted(theirs, tokens)
        assert_same((ours, loss), (theirs, expected), 2e-3)
    plan = step.plan(*args)
    assert (plan.pipeline_axis, plan.microbatches) == ("x", count)
    return plan


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in ("normalized", "balanced")))
        for x in MODELS
    ],
)
def test_layers_with_a_checkpoint_on_two_stages(name):
    check_steps(training(MODELS[name], jax.checkpoint), arguments(4), mesh_of(2, 2), 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_layers_as_written_that_three_stages_do_not_divide(name):
    check_steps(training(MODELS[name]), arguments(5), mesh_of(3), 4, disable=["recomputation"])


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 12])
def test_four_stages_hold_a_block_of_the_layers_each(count):
    plan = check_steps(training(MODELS["masked"]), arguments(8), mesh_of(4, 2), count)
    assert {each.spec[0] for each in plan.in_shardings[0][0]["layers"].values()} <= {
        "x",
        ("x", "y"),
    }


@pytest.mark.slow
def test_within_the_users_own_accumulation():
    check_steps(training(MODELS["normalized"], parts=2), arguments(4), mesh_of(2), 3)


@pytest.mark.slow
def test_a_forward_pass_alone():
    fn, ((params, _), tokens) = loss_of(MODELS["auxiliary"]), arguments(6)
    step = planner.search(fn, mesh_of(3), profile=EAGER, constraints=[Pipeline("x")])
    assert_same(step(params, tokens), jax.jit(fn)(params, tokens))
    assert step.plan(params, tokens).microbatches > 1


@pytest.mark.parametrize("explicit", [False, True])
def test_the_users_constraints_give_up_the_stages_axis(explicit):
    mesh = mesh_of(2, 2, explicit=explicit)
    pin = jax.sharding.reshard if explicit else lax.with_sharding_constraint

    def fn(w, x):
        def layer(x, w):
            return pin(jnp.tanh(x @ w), jax.NamedSharding(mesh, jax.P(("x", "y")))), None

        return lax.scan(layer, pin(x, jax.NamedSharding(mesh, jax.P(("x", "y")))), w)[0]

    w, x = array(4, 8, 8), array(8, 8)
    step = planner.search(fn, mesh, profile=EAGER, constraints=[Pipeline("x", 2)])
    assert_same(step(w, x), lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0])


def batch_norm(x, w, shared):
    return dense(x - x.mean((0, 1)), w)


def sorting(x, w, shared):
    return dense(jnp.sort(x.reshape(-1, x.shape[-1]), 0).reshape(x.shape), w)


def printing(x, w, shared):
    jax.debug.print("{}", x.sum())
    return dense(x, w)


def iterating(x, w, shared):
    bound = lax.stop_gradient(w["up"][0, 0])
    return dense(x, w) * lax.while_loop(lambda n: n < bound, lambda n: n + 1.0, 0.5)


def unrolled(x, params, shared):
    for n in range(4):
        x = jnp.tanh(x @ params["layers"]["up"][n]) @ params["layers"]["down"][n]
    return x, 0.0


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (simple(batch_norm), "needs a sum over the whole batch"),
        (simple(sorting), "mixes the examples"),
        (simple(printing), "has an effect"),
        (simple(iterating), "more trips in one layer"),
        (unrolled, "is in no scan over layers"),
    ],
)
def test_what_cannot_be_pipelined_is_an_error_with_its_line(layers, words):
    step = planner.search(training(layers), mesh_of(2), profile=EAGER, constraints=[Pipeline("x")])
    with pytest.raises(PlannerError, match=rf"cannot be met.*test_pipelines.py:\d+.* {words}"):
        step.plan(*arguments(4))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_layers_under_any_plan(seed):
    """Each example goes through random operations of its own, so that none mixes them."""
    rng = random.Random(seed)
    stages, count, extra = rng.choice([2, 3, 4]), rng.choice([2, 3, 6]), rng.choice([0, 0, 1])
    seeds = [rng.random() for _ in range(3)]

    def one(x, w):
        for each in map(random.Random, seeds):
            x = jnp.tanh(each.choice(KEEP_SHAPE)(each, x, w))
        return x

    def layer(x, w, shared):
        return dense(jax.vmap(one, (0, None))(x, w["down"][:8]), w)

    fn = training(simple(layer), rng.choice([jax.checkpoint, lambda body: body]))
    with at_random(seed), forcing(seed):
        check_steps(fn, arguments(stages * 2 + extra), mesh_of(stages, 2), count)


@pytest.mark.slow
def test_only_what_was_predicted_is_sent():
    plan = check_steps(training(MODELS["rolling"]), arguments(4), mesh_of(2, 2), 3)
    found = plan.verify()
    assert found.ok, str(found)
    assert any(
        each.kind == "permute" and each.axes == ("x",) for each in found.compiled.collectives
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stages"), [("llama", 2), ("llama", 3), ("moe", 4)])
def test_the_benchmarks_models(name, stages):
    models = pytest.importorskip("benchmarks.models")
    module = models.MODELS[name]
    config = dataclasses.replace(
        module.Config(), layers=5, scan=True, dtype="float32", optimizer="sgd"
    )
    case = module.build(config)
    check_steps(case.step, case.args, mesh_of(stages, 2), 4)


def _tanhs(x, weights):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), x), x, weights)


def _with_skips(weights, x):
    x, skips = _tanhs(x, weights)
    up = lax.scan(lambda x, own: (jnp.tanh(x @ own[0]) + own[1], None), x, (weights, skips[::-1]))
    return jnp.square(up[0]).mean()


def _gradient_penalty(weights, x):
    return jnp.square(jax.grad(lambda x: _tanhs(x, weights)[0].sum())(x)).mean()


def _with_a_cache(weights, x):
    def layer(token, own):
        keys = own[1].at[:, 2].set(token @ own[0])
        return token + (jax.nn.softmax(keys @ token[..., None], 1) * keys).sum(1), keys

    return lax.scan(layer, x[:, 0], (weights, jnp.stack([x] * len(weights))))


@pytest.mark.slow
@pytest.mark.parametrize("fn", [jax.grad(_with_skips), jax.grad(_gradient_penalty), _with_a_cache])
def test_scans_that_hand_on_more_than_their_carry(fn):
    args = array(4, 8, 8) / 3, array(4, 6, 8)
    step = planner.search(fn, mesh_of(2, 2), profile=EAGER, constraints=[Pipeline("x", 2)])
    assert_same(step(*args), jax.jit(fn)(*args), 1e-3)
