"""Each constraint changes the plan as it says, and a conflict names just those that are in it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import decode, llama, mlp, training
from planner import BatchOn, DataParallel, Forbid, IgnoreAnnotations, Like, Pin
from tests.helpers import (
    EAGER,
    abstract_mesh,
    array,
    assert_same,
    bytes_by_kind,
    is_split,
    mesh_of,
    plain,
    shaped,
)

slow = pytest.mark.slow
WIDE = mlp.build(mlp.Config(width=1024, batch=32, optimizer="adamw"), abstract=True)
KERNEL = 4 * 1024 * 1024
FREE = P.UNCONSTRAINED


def plan_of(fn, args, *constraints, mesh=(8,), **options):
    mesh = abstract_mesh(*mesh) if isinstance(mesh, tuple) else mesh
    options = {"profile": plain(), "constraints": constraints, **options}
    return planner.search(fn, mesh, **options).plan(*args)


def plan(*constraints, **options):
    return plan_of(WIDE.step, WIDE.args, *constraints, **options)


def by_path(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


def specs(plan, ending):
    found = by_path(plan.in_shardings[0])
    return [sharding.spec for path, sharding in found.items() if path.endswith(ending)]


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def sent(collectives):
    """Bytes by kind, without scalars such as the loss."""
    return bytes_by_kind(each for each in collectives if each.bytes > 16)


# Pins


def test_a_pin_holds_a_weight_and_its_moments_and_the_rest_is_searched():
    free, pinned = plan(), plan(Pin("*/0/kernel", P("x")))
    assert specs(free, "0/kernel")[0] != P("x")
    assert specs(pinned, "0/kernel") == [P("x")] * 3
    assert pinned.out_shardings[0] == pinned.in_shardings[0]
    assert (
        free.seconds < pinned.seconds < plan(Pin("*/0/kernel", P("x")), Pin("*/1/*", P())).seconds
    )


def test_partial_demands_add_up():
    rows, columns = Pin("*/0/kernel", P("x", FREE)), Pin("state/params", P(FREE, "y"))
    assert specs(plan(rows, columns, mesh=(2, 4)), "params/layers/0/kernel") == [P("x", "y")]
    found = plan(BatchOn("batch", "x"), mesh=(2, 4), in_shardings=(None, P(FREE, "y")))
    assert {each.spec for each in found.in_shardings[1].values()} == {P("x", "y")}


def test_shardings_are_prefixes_at_any_depth():
    given = {"params": {"layers": [P(None, "x"), None]}, "opt_state": None}
    found = plan(in_shardings=(given, {"inputs": P("x"), "targets": None}))
    assert specs(found, "params/layers/0/kernel") == [P(None, "x")]
    assert found.in_shardings[1]["inputs"].spec == P("x")
    found = plan(out_shardings=({"params": P(), "opt_state": None}, P()))
    assert not any(map(is_split, jax.tree.leaves(found.in_shardings[0]["params"])))
    assert found.out_shardings[0] == found.in_shardings[0]


@pytest.mark.parametrize("spec", [P("x"), P("x", None), P(None, "x")])
def test_a_pin_passes_over_what_adafactor_keeps_in_other_shapes(spec):
    shape = (64, 20) if spec[0] else (20, 64)
    optimizer = training.make_optimizer("adafactor", 1e-2)
    step = training.make_train_step(lambda p, x: jnp.sum(p["embed"][x] ** 2), optimizer)
    state = jax.eval_shape(lambda p: training.init_state(p, optimizer), {"embed": shaped(*shape)})
    found = plan_of(step, (state, shaped(8, dtype=jnp.int32)), Pin("*/embed", spec))
    assert found.in_shardings[0]["params"]["embed"].shard_shape(shape) in ((8, 20), (20, 8))


def test_a_key_with_the_signs_of_a_glob_can_be_named():
    found = plan_of(lambda x: x["w[0]"] + 1, [{"w[0]": shaped(8, 8)}], Pin("x/w[0]", P()))
    assert found.in_shardings[0]["w[0]"].spec == P()


# Batches


def test_a_batch_is_followed_through_the_program():
    followed = plan(BatchOn("batch", "x"), mesh=(2, 4))
    pinned = plan(Pin("batch", P("x")), mesh=(2, 4))
    assert followed.in_shardings[1]["inputs"].spec[0] == "x"

    def over_x(plan):
        return sum(each.bytes for each in plan.collectives if "x" in each.axes)

    assert over_x(followed) >= 2 * KERNEL / 4 > over_x(pinned)


def recurrent(w, x):
    trip = lambda h, x: (jnp.tanh(h @ w) + x, None)  # noqa: E731
    return lax.scan(trip, jnp.zeros((len(x), len(w))), x.swapaxes(0, 1))[0]


def sliced(w, x):
    part = lambda n: lax.dynamic_slice_in_dim(x, 8 * n, 8)  # noqa: E731
    return lax.fori_loop(0, 2, lambda n, total: total + jnp.sum(jnp.sin(part(n) @ w)), 0.0)


@pytest.mark.parametrize(
    "model",
    [
        recurrent,
        lambda w, x: jnp.concatenate([x, -x]) @ w,
        lambda w, x: lax.map(lambda x: x @ w, x.reshape(2, 8, 2, -1)),
        lambda w, x: [part @ w for part in x.reshape(2, 8, 2, -1)],
        sliced,
    ],
    ids=["carry from zeros", "two views", "scanned parts", "unrolled parts", "sliced parts"],
)
def test_a_batch_is_not_lost_on_the_way(model):
    """Left to itself, the search would gather the small batch, and never so wide a weight."""
    args, columns = (shaped(1024, 1024), shaped(16, 2, 1024)), Pin("w", P(None, "x"))
    for batch, gathers in ((Pin("x", P("x")), False), (BatchOn("x", "x"), True)):
        found = plan_of(model, args, batch, columns).collectives
        assert any(each.bytes == KERNEL for each in found) == gathers


def test_two_batches_may_have_axes_of_their_own():
    constraints = BatchOn("a", "x"), BatchOn("b", "y")
    found = plan_of(lambda a, b: a @ b.T, [shaped(8, 64)] * 2, *constraints, mesh=(2, 4))
    assert found.out_shardings.spec == P("x", "y") and not found.collectives


# ZeRO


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


@slow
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


# Forbid and IgnoreAnnotations


def test_forbidden_collectives_are_not_used():
    used = set(bytes_by_kind(plan().collectives))
    assert used and used.isdisjoint(bytes_by_kind(plan(Forbid(*used)).collectives))


def test_a_forbidden_collective_is_not_in_the_compiled_module():
    def compiled(*constraints):
        options = {"in_shardings": P("x"), "out_shardings": P(None, "x"), "mesh": mesh_of(8)}
        found = plan_of(jnp.sin, [shaped(64, 64)], *constraints, **options)
        return set(bytes_by_kind(found.verify().compiled.collectives))

    assert compiled() == {"all_to_all"} and compiled(Forbid("all_to_all")) == {"all_gather"}


OTHER = NamedSharding(mesh_of(8), P(None, "x"))
ANNOTATIONS = {
    "spec": lambda x: lax.with_sharding_constraint(x, P(None, "x")),
    "jit": lambda x: jax.jit(jnp.cos, out_shardings=OTHER)(x),
    "device_put": lambda x: jax.device_put(x, OTHER),
    "in a loop": lambda x: lax.fori_loop(0, 2, lambda _, x: ANNOTATIONS["spec"](x), x),
    "in a gradient": jax.grad(lambda x: jnp.sum(jnp.sin(ANNOTATIONS["spec"](x)))),
}


@pytest.mark.parametrize("name", ANNOTATIONS)
def test_annotations_can_be_ignored(name):
    options = {"in_shardings": P("x"), "out_shardings": P("x"), "profile": plain()}
    x, fn = array(8, 8), ANNOTATIONS[name]
    assert planner.search(fn, mesh_of(8), **options).plan(x).collectives
    step = planner.search(fn, mesh_of(8), constraints=[IgnoreAnnotations()], **options)
    assert not step.plan(x).collectives and not step.plan(x).verify().compiled.collectives
    with jax.set_mesh(mesh_of(8)):
        expected = jax.jit(fn)(x)
    assert_same(step(x), expected)


def test_annotations_for_another_mesh_can_be_ignored():
    x, fn = array(8, 8), lambda x: jnp.sin(lax.with_sharding_constraint(x, OTHER))
    with pytest.raises(planner.PlannerError, match="Use one mesh for both"):
        planner.search(fn, mesh_of(2, 4))(x)
    assert_same(planner.search(fn, mesh_of(2, 4), constraints=[IgnoreAnnotations()])(x), np.sin(x))


# Like


@functools.cache
def trained(mesh=(8,)):
    return plan(Pin("*/kernel", P("x")), Pin("batch", P(None, "x")), mesh=mesh)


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


@slow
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


# Errors

BYSTANDERS = [Pin("*/count", P()), Pin("result/1", P()), Forbid("permute")]
ROWS, COLUMNS = Pin("*/0/kernel", P("x")), Pin("state/params", P(None, "x"))


def like():
    return Like(trained((2, 4)))


@pytest.mark.parametrize(
    "culprits",
    [
        (ROWS, COLUMNS),
        (Pin("*/kernel", P("x", FREE)), Pin("*/0/kernel", P(FREE, "x"))),
        (ROWS, {"in_shardings": (P(), None)}),
        (Pin("state/params", P("x")), {"out_shardings": P()}),
        (Pin("state/params", P("x")), Pin("result/0/params", P("y"))),
        (BatchOn("batch", "x"), BatchOn("batch/inputs", "y")),
        (BatchOn("batch/targets", "x"), BatchOn("batch/inputs", "y")),
        (BatchOn("batch", "x"), Pin("batch/inputs", P())),
        (BatchOn("batch", "x"), {"in_shardings": (None, P("y"))}),
        (BatchOn("batch", "x"), DataParallel("batch")),
        (BatchOn("batch/targets", "x"), DataParallel("batch/inputs")),
        (DataParallel("batch", zero=1), DataParallel("batch", zero=2)),
        (DataParallel("batch"), ROWS),
        (DataParallel("batch", zero=1), Pin("*/nu", P())),
        (DataParallel("batch", zero=3), Pin("result/0/params", P("y"))),
        (DataParallel("batch", zero=3), {"in_shardings": (P(), None)}),
        (DataParallel("batch"), like),
        (COLUMNS, like),
        (DataParallel("batch", zero=3), Forbid("all_gather")),
        (BatchOn("batch", "x"), Forbid("all_reduce", "all_gather")),
    ],
    ids=lambda culprits: "-".join(getattr(c, "__name__", type(c).__name__) for c in culprits),
)
def test_a_conflict_names_the_two_that_are_in_it(culprits):
    culprits = [each() if callable(each) else each for each in culprits]
    options = next((each for each in culprits if isinstance(each, dict)), {})
    given = [each for each in culprits if not isinstance(each, dict)]
    for constraints in ([*BYSTANDERS, *given], [*given[::-1], *BYSTANDERS]):
        with pytest.raises(planner.PlannerError) as caught:
            plan(*constraints, mesh=(2, 4), **options)
        message = str(caught.value)
        assert all(name in message for name in (*map(repr, given), *options)), message
        assert not any(repr(each) in message for each in BYSTANDERS), message
        assert not isinstance(caught.value, planner.DoesNotFit)


def test_a_conflict_names_the_demand_that_clashes_and_not_just_the_first_on_that_array():
    agrees, first = Pin("*/0/kernel", P("x", FREE)), Pin("state/params", P(FREE, "y"))
    with pytest.raises(planner.PlannerError) as caught:
        plan(agrees, first, Pin("*/kernel", P(FREE, None)), mesh=(2, 4))
    assert repr(first) in str(caught.value) and repr(agrees) not in str(caught.value)


def test_forbid_against_pins_or_annotations_names_those_that_need_the_collective():
    def fn(a, b, c):
        return jnp.sin(a), jnp.sin(b), lax.with_sharding_constraint(c, P())

    def message(*constraints, **options):
        with pytest.raises(planner.PlannerError) as caught:
            plan_of(fn, [shaped(8, 8)] * 3, *constraints, Forbid("all_gather"), **options)
        return re.search("meets all of: (.*). Drop one", str(caught.value))[1]

    pins = Pin("a", P("x")), Pin("b", P("x")), Pin("result/0", P())
    assert message(*pins) == f"{pins[0]!r}, {pins[2]!r}, Forbid('all_gather')"
    found = message(pins[1], in_shardings=(None, None, P("x")))
    assert found == "in_shardings, Forbid('all_gather'), the sharding constraints in the function"


def test_constraints_that_agree_are_no_conflict():
    found = plan(
        DataParallel("batch/inputs", zero=3),
        DataParallel("batch/targets", zero=3),
        BatchOn("batch", "x"),
        ROWS,
        Pin("*/layers/0/*", P("x", None)),
        Like(trained()),
    )
    assert set(specs(found, "kernel")) == {P("x")}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pin("kernel", P()), r"Pin\(pattern='kernel'.* Did you mean '\*/kernel'"),
        (lambda: Pin("*/kernal", P()), r"matches no array.* Did you mean '\*/kernel'"),
        (lambda: Pin("state.params", P()), "Did you mean 'state/params'"),
        (lambda: Pin("*/kernel", "x"), "a PartitionSpec, such as"),
        (lambda: Pin("*/kernel", P(None, None, "x")), "at most one entry for each dimension"),
        (lambda: BatchOn("result", "x"), r"BatchOn\(pattern='result'.* matches no argument"),
        (lambda: BatchOn("batch", "data"), "the axis 'data', which the mesh does not have"),
        (lambda: BatchOn("batch", [0]), "a list of mesh axis names"),
        (lambda: BatchOn("*/count", "x"), "matches only scalars"),
        (lambda: DataParallel("btach"), r"DataParallel\(.*Did you mean 'batch'"),
        (lambda: DataParallel("batch", zero=4), "0, 1, 2 or 3"),
        (lambda: Forbid("allgather"), "Did you mean 'all_gather'"),
        (lambda: Forbid(["all_gather"]), "one collective's name"),
        (lambda: Like(WIDE.step), "a Plan"),
        (lambda: Like(trained((2, 4))), r"Like\(<plan for train_step>\) is on the mesh \{'x': 2"),
        (lambda: Like(trained(), {"state": "state", "bach": "batch"}), "has no bach"),
        (lambda: Like(trained(), {"state": "stat"}), "that plan has no stat/"),
        (
            lambda: Like(trained(), {"batch/inputs": "state/params/layers/0/kernel"}),
            r"batch/inputs is float32\[32, 1024\], and \S+ is float32\[1024, 1024\]",
        ),
        (lambda: Like(plan_of(jnp.sin, [shaped(8)])), "finds no array of the same path"),
    ],
)
def test_a_constraint_that_matches_nothing_or_is_malformed(make, message):
    with pytest.raises(planner.PlannerError, match=message):
        plan(make())
