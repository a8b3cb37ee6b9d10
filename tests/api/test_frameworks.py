"""`nnx_search` and `filter_search` behave as `nnx.jit` and `eqx.filter_jit` do."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from tests.helpers import EAGER, array, assert_same, mesh_of

X = array(16, 8)
nnx_search = functools.partial(planner.nnx_search, profile=EAGER)


class Net(nnx.Module):
    def __init__(self, width=8):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.middle = nnx.Linear(width, width, rngs=rngs)
        self.tied = self.middle

    def __call__(self, x):
        return self.tied(jnp.tanh(self.middle(self.dropout(self.norm(self.first(x))))))


def train(model, optimizer, x, *, metrics=None):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, grads)
    if metrics is not None:
        metrics.update(values=loss)
    return loss


def training(optimizer, width=8):
    model = Net(width)
    return model, nnx.Optimizer(model, optimizer, wrt=nnx.Param)


def test_nnx_updates_shared_variables_metrics_and_modes():
    results = []
    for step in (planner.nnx_search(train, mesh_of(2, 4), profile=EAGER), nnx.jit(train)):
        (model, optimizer), metrics = training(optax.sgd(0.1)), nnx.metrics.Average()
        for mode in (model.train, model.train, model.eval):
            mode()
            step(model, optimizer, X, metrics=metrics).block_until_ready()
        assert model.tied is model.middle
        results.append((jax.tree.leaves(nnx.state(model)), metrics.compute()))
    assert_same(*results)


def test_nnx_objects_can_be_made_and_passed_back():
    made = planner.nnx_search(Net, mesh_of(8), profile=EAGER)()
    assert made.tied is made.middle
    assert_same(made.first.kernel[...], Net().first.kernel[...])
    assert planner.nnx_search(lambda model: [model], mesh_of(8))(made)[0] is made


@pytest.mark.parametrize("mode", [{}, {"graph_updates": False}, {"graph": False}])
def test_nnx_attributes_reach_the_caller_as_under_nnx_jit(mode):
    def noting(model, x):
        model.kernel[...] += 1
        model.seen = nnx.Intermediate(model(x))

    states = []
    for jit in (functools.partial(nnx_search, mesh=mesh_of(8)), nnx.jit):
        model, step = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), jit(**mode)(noting)
        step(model, X), step(model, 2 * X)
        assert hasattr(model, "seen") == (not mode)
        states.append(nnx.to_pure_dict(nnx.state(model)))
    assert_same(*states)


def test_nnx_parts_of_arguments_and_bare_variables_keep_their_identity():
    def step(model, count):
        count[...] += 1
        return model.first, model.norm.mean

    model, count = Net(), nnx.Variable(jnp.zeros(8))
    first, mean = nnx_search(step, mesh_of(8))(model, count)
    assert first is model.first and mean is model.norm.mean
    assert_same(count[...], jnp.ones(8))


@pytest.mark.slow
def test_nnx_cached_partial_and_a_config_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Config:
        scale: float

    def scaled(model, optimizer, x):
        return train(model, optimizer, model.config.scale * x)

    results, momentum = [], optax.sgd(0.1, momentum=0.9)
    for jit in (functools.partial(nnx_search, mesh=mesh_of(2, 4)), nnx.jit):
        jitted, losses = jit(scaled, donate_argnames=("optimizer",)), []
        for scale in (1.0, 3.0, 3.0):
            model, optimizer = training(momentum)
            model.config = Config(scale)
            step = nnx.cached_partial(jitted, model, optimizer)
            losses += [step(X), step(X), jax.tree.leaves(nnx.state(model))]
        results.append(losses)
        assert jit is nnx.jit or step.jitted_fn._cache_size() == 2
    assert_same(*results)


def test_nnx_state_sharding():
    mesh = mesh_of(2, 4)
    kernels, whole = NamedSharding(mesh, P(None, "y")), NamedSharding(mesh, P())
    layout = nnx.StateSharding({nnx.PathContains("kernel"): kernels, ...: whole})
    model = nnx_search(Net, out_shardings=layout)()
    assert (model.first.kernel[...].sharding, model.first.bias[...].sharding) == (kernels, whole)
    nnx_search(lambda model, x: model(x), mesh, in_shardings=(layout, None))(model := Net(), X)
    assert (model.tied.kernel[...].sharding, model.norm.mean[...].sharding) == (kernels, whole)
    with pytest.raises(planner.PlannerError, match=r"No filter .* takes dropout/rngs/count"):
        nnx_search(Net, mesh, out_shardings=nnx.StateSharding({nnx.Param: whole}))()


def test_nnx_ahead_of_time():
    step, (model, optimizer) = nnx_search(train, mesh_of(2, 4)), training(optax.sgd(0.1))
    assert step.eval_shape(model, optimizer, X).shape == ()
    compiled = step.trace(model, optimizer, X).lower().compile()
    assert optimizer.step[...] == 0
    assert_same(compiled(model, optimizer, X), nnx.jit(train)(*training(optax.sgd(0.1)), X))
    assert optimizer.step[...] == 1 and compiled.compiled.memory_analysis() is not None
    abstract = nnx_search(lambda: Net(16), mesh_of(8)).eval_shape()
    assert abstract.first.kernel.shape == (8, 16) and abstract.tied is abstract.middle


@pytest.mark.slow
def test_nnx_methods_and_nesting():
    class Counted(Net):
        @nnx_search(mesh=mesh_of(8))
        def loss(self, x):
            return self(x).var()

    def grads(loss):
        return lambda model: (jax.tree.leaves(nnx.grad(loss)(model, X)), model.norm.mean[...])

    assert_same(Counted().loss(X), Net()(X).var())
    expected = grads(lambda model, x: model(x).var())(Net())
    assert_same(nnx_search(grads(Counted.loss), mesh_of(8))(Counted()), expected)


@pytest.mark.slow
def test_filter_search_as_a_decorator_ahead_of_time_and_nested():
    @planner.filter_search(profile=EAGER, donate="none")
    def apply(model, x, repeats):
        for _ in range(repeats):
            x = jax.vmap(model)(x)
        return x.var(), "done"

    model = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0))
    compiled = apply.lower(model, X, 2).compile()
    assert_same(compiled(model, X, 2)[0], apply.__wrapped__(model, X, 2)[0])
    assert apply.eval_shape(model, X, 2) == (jax.ShapeDtypeStruct((), jnp.float32), "done")
    with pytest.raises(planner.PlannerError, match="compiled for other arguments"):
        compiled(model, X, 3)
    both = [eqx.filter_grad(f, has_aux=True)(model, X, 2)[0] for f in (apply, apply.__wrapped__)]
    assert_same(*both)


def test_filter_search_keeps_what_is_not_an_array_static():
    model = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0))

    def apply(x, model, repeats, label):
        for _ in range(repeats):
            x = jax.vmap(model)(x)
        return x, model, label.upper()

    step = planner.filter_search(apply, mesh_of(8), profile=EAGER, donate="all-except-first")
    for repeats in (1, 2):
        expected = apply(X, model, repeats, "a")[0]
        before, (result, model, label) = model, step(X, model, repeats, label="a")
        assert_same(result, expected)
        assert (label, model.activation) == ("A", jax.nn.relu)
    assert before.layers[0].weight.is_deleted()
    with pytest.raises(planner.PlannerError, match="all-except-first"):
        planner.filter_search(apply, mesh_of(8), donate=True)


def test_verify_takes_a_frameworks_objects():
    def tied(model, x):
        return model.tied(model.middle(x))

    for search, model, fn in (
        (planner.nnx_search, Net(), tied),
        (
            planner.filter_search,
            eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0)),
            lambda f, x: f(x[0]),
        ),
    ):
        assert search(fn, mesh_of(8)).plan(model, X).verify(model, X).ok
