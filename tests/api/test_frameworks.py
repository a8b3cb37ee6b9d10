"""`nnx_search` and `filter_search` behave as `nnx.jit` and `eqx.filter_jit` do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import planner
from tests.helpers import EAGER, array, assert_same, mesh_of

X = array(16, 8)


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


def test_nnx_changes_of_structure_are_refused():
    def sowing(model, x):
        model.sow(nnx.Intermediate, "seen", x)

    with pytest.raises(planner.PlannerError, match=r"nnx.pop"):
        planner.nnx_search(sowing, mesh_of(8))(Net(), X)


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
