"""Each constraint changes the plan as it says."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import mlp
from tests.helpers import abstract_mesh, bytes_by_kind, is_split, plain, shaped

WIDE = mlp.build(mlp.Config(width=1024, batch=32, optimizer="adamw"), abstract=True)
KERNEL = 4 * 1024 * 1024


def plan(*constraints, mesh=(8,)):
    step = planner.search(WIDE.step, abstract_mesh(*mesh), profile=plain(), constraints=constraints)
    return step.plan(*WIDE.args)


def matrices(plan, part):
    pairs = zip(
        jax.tree.leaves(WIDE.args[0][part]),
        jax.tree.leaves(plan.in_shardings[0][part]),
        strict=True,
    )
    return [sharding for leaf, sharding in pairs if leaf.ndim == 2]


def test_a_pin_holds_a_weight_and_its_moments():
    pinned = plan(planner.Pin("*/0/kernel", P("x")))
    assert matrices(plan(), "params")[0].spec != P("x")
    assert [
        each.spec for each in matrices(pinned, "params")[:1] + matrices(pinned, "opt_state")[::2]
    ] == [P("x")] * 3


def test_a_batch_is_followed_through_the_program():
    followed = plan(planner.BatchOn("batch", "x"), mesh=(2, 4))
    pinned = plan(planner.Pin("batch", P("x")), mesh=(2, 4))
    assert followed.in_shardings[1]["inputs"].spec[0] == "x"

    def over_x(plan):
        return sum(each.bytes for each in plan.collectives if "x" in each.axes)

    assert over_x(followed) >= 2 * KERNEL / 4 > over_x(pinned)


@pytest.mark.parametrize(
    ("zero", "weights", "moments"), [(0, False, False), (1, False, True), (3, True, True)]
)
def test_data_parallel_stages(zero, weights, moments):
    found = plan(planner.DataParallel("batch", zero=zero))
    assert {is_split(each) for each in matrices(found, "params")} == {weights}
    assert {is_split(each) for each in matrices(found, "opt_state")} == {moments}
    assert found.communication_seconds == pytest.approx(2 * 2 * 7 / 8 * KERNEL / 1e10, rel=1e-3)


def test_forbidden_collectives_are_not_used():
    used = set(bytes_by_kind(plan().collectives))
    assert used and used.isdisjoint(bytes_by_kind(plan(planner.Forbid(*used)).collectives))
    with pytest.raises(planner.PlannerError, match="Did you mean 'all_gather'"):
        planner.Forbid("allgather")
    nothing = planner.Forbid("all_gather", "all_to_all", "permute")
    step = planner.search(
        jnp.sin,
        abstract_mesh(8),
        profile=plain(),
        in_shardings=P("x"),
        out_shardings=P(),
        constraints=[nothing],
    )
    with pytest.raises(
        planner.PlannerError, match="meets all of: in_shardings, out_shardings, Forbid"
    ):
        step.plan(shaped(8, 8))


def test_like_copies_layouts_by_path():
    training = plan(planner.Pin("*/kernel", P("x")))

    def evaluate(params, x):
        return x @ params["layers"][0]["kernel"]

    def like(*paths):
        constraints = [planner.Like(training, *paths)]
        step = planner.search(evaluate, abstract_mesh(8), profile=plain(), constraints=constraints)
        return step.plan(WIDE.args[0]["params"], shaped(4, 1024))

    assert like({"params": "state/params"}).in_shardings[0] == training.in_shardings[0]["params"]
    with pytest.raises(planner.PlannerError, match="finds no array of the same path"):
        like()


def test_annotations_can_be_ignored():
    def detour(x):
        return jax.lax.with_sharding_constraint(jnp.sin(x), P(None, "x"))

    def sent(*constraints):
        options = {"in_shardings": P("x"), "out_shardings": P("x"), "constraints": constraints}
        return (
            planner.search(detour, abstract_mesh(8), profile=plain(), **options)
            .plan(shaped(8, 8))
            .collectives
        )

    assert len(sent()) == 2 and sent(planner.IgnoreAnnotations()) == ()
