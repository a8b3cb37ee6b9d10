"""Pins, batches, `Forbid` and `IgnoreAnnotations` change the plan as they say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import training
from planner import BatchOn, Forbid, IgnoreAnnotations, Pin
from tests.constraints.plans import FREE, KERNEL, plan, plan_of, specs
from tests.helpers import (
    array,
    assert_same,
    bytes_by_kind,
    is_split,
    mesh_of,
    plain,
    shaped,
)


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
