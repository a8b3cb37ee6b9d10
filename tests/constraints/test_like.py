"""`Like` gives other functions a plan's layouts."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import decode, llama, mlp, training
from planner import BatchOn, DataParallel, Like, Pin
from tests.constraints.plans import WIDE, nbytes, plan, plan_of, trained
from tests.helpers import (
    abstract_mesh,
    array,
    assert_same,
    mesh_of,
    plain,
    shaped,
)


def evaluate(params, batch):
    return mlp.loss_fn(params, batch)


PARAMS, BATCH = WIDE.args[0]["params"], WIDE.args[1]


@pytest.mark.parametrize(
    "paths", [None, {"params": "state/params"}, {"params/": "result/0/params"}]
)
def test_like_gives_an_eval_function_the_weights_layouts(paths):
    wanted = trained().in_shardings[0]["params"]
    assert plan_of(evaluate, (PARAMS, BATCH)).in_shardings[0] != wanted
    found = plan_of(evaluate, (PARAMS, BATCH), Like(trained(), paths), BatchOn("batch", "x"))
    assert found.in_shardings[0] == wanted and found.in_shardings[1]["inputs"].spec == P("x")


@pytest.mark.parametrize(
    ("part", "paths"),
    [
        (lambda state: state, None),
        (lambda state: state, {"result": "state"}),
        (lambda state: state["params"], None),
        (lambda state: (state["params"], state["opt_state"]), None),
    ],
)
def test_like_gives_an_init_function_the_states_layouts(part, paths):
    def init():
        return part(jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), WIDE.args[0]))

    columns = plan(Pin("state/params", P(None, "x")), Pin("*/mu", P()), Pin("*/nu", P("x")))
    assert plan_of(init, (), Like(columns, paths)).out_shardings == part(columns.in_shardings[0])


def test_like_asks_which_of_two_look_alikes_is_meant():
    state = {"weights": {"w": shaped(8, 8)}, "average": {"w": shaped(8, 8)}}
    both = plan_of(lambda state: state, [state], Pin("*/weights", P("x")), Pin("*/average", P()))
    with pytest.raises(planner.PlannerError, match=r"Like\(plan, \{'result': 'state/average'\}\)"):
        plan_of(lambda: {"w": jnp.zeros((8, 8))}, (), Like(both))


def test_state_is_created_in_shards_and_is_never_whole_on_one_device():
    optimizer, mesh, key = optax.adam(1e-2), mesh_of(2, 4), jax.random.key(0)
    config = mlp.Config(layers=2, width=512)

    def init(key):
        return training.init_state(mlp.init_params(key, config), optimizer)

    batch = dict.fromkeys(("inputs", "targets"), array(8, 512))
    train = training.make_train_step(mlp.loss_fn, optimizer)
    step = planner.search(train, mesh, constraints=[DataParallel("batch", 3)], donate_argnums=0)
    plan = step.plan(jax.eval_shape(init, key), batch)
    create = planner.search(init, mesh, constraints=[Like(plan)])
    state, found = create(key), create.plan(key).verify()
    assert jax.tree.map(lambda leaf: leaf.sharding, state) == plan.in_shardings[0]
    assert "f32[512,512]" not in create.plan(key).compile().as_text()
    assert found.compiled.peak_bytes < nbytes(state) / 4 and not found.compiled.collectives
    assert_same(state, jax.jit(init)(key))


@pytest.mark.slow
def test_one_layout_serves_init_training_and_decoding_of_a_scanned_model():
    model, mesh = llama.Config(dtype="float32", optimizer="sgd"), mesh_of(8)
    case, key = llama.build(model, abstract=True), jax.random.key(0)
    constraints = [DataParallel("batch", zero=3)]
    plan = planner.search(case.step, mesh, constraints=constraints).plan(*case.args)
    like = {"constraints": [Like(plan)]}
    init = planner.search(lambda key: llama.init_params(key, model), mesh, **like)
    params = init(key)
    assert init.plan(key).verify().compiled.peak_bytes < nbytes(params) / 2

    turn = decode.build(decode.Config(model=model), abstract=True)
    like = {"constraints": [Like(plan, {"params": "state/params"})]}
    decoding = planner.search(turn.step, mesh, **like).plan(*turn.args)
    placed = jax.tree.map(lambda leaf: leaf.sharding, params)
    assert decoding.in_shardings[2] == plan.in_shardings[0]["params"] == placed


def test_nnx_objects_are_created_in_the_steps_layouts():
    def create():
        model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    def train(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(batch) ** 2))(model))

    options = {"mesh": abstract_mesh(8), "profile": plain()}
    step = planner.nnx_search(train, constraints=[DataParallel("batch", zero=1)], **options)
    plan = step.plan(*nnx.eval_shape(create), shaped(8, 64))
    made = planner.nnx_search(create, constraints=[Like(plan)], **options).plan()
    assert jax.tree.leaves(made.out_shardings) == jax.tree.leaves(plan.in_shardings[:2])
