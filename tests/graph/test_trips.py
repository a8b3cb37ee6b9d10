"""Loops that may stop early, loops with no bound, and `Trips`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import planner
from planner import Trips
from tests.helpers import FLOPS, abstract_mesh, array, check, mesh_of, plain, shaped
from tests.storage.steps import no_solve

X, W = shaped(64, 32), shaped(32, 32)
MATMUL = 2 * 64 * 32 * 32 / 8 / FLOPS


def looping(going):
    def run(x, w):
        def trip(state):
            return state[0] + 1, jnp.tanh(state[1] @ w)

        return lax.while_loop(lambda s: going(s[0], s[1].max() > 0.5), trip, (0, x))[1]

    return run


def trips(fn, *constraints):
    step = planner.search(
        fn, abstract_mesh(8), profile=plain(bandwidth=1e15), constraints=constraints
    )
    return round(step.plan(X, W).compute_seconds / MATMUL)


@pytest.mark.parametrize(
    ("going", "count"),
    [
        (lambda n, more: (n < 40) & more, 40),
        (lambda n, more: more & (n <= 40) & (n < 70), 41),
        (lambda n, more: jnp.logical_and(more, n < 40), 40),
        (lambda n, more: ~((n >= 40) | ~more), 40),
        (lambda n, more: (n < 40) | more, 100),
        (lambda n, more: ~((n >= 40) & more), 100),
        (lambda n, more: more, 100),
    ],
)
def test_a_loop_is_counted_up_to_its_bound_or_else_as_many_trips(going, count):
    assert trips(looping(going)) == count


def two_loops(x, w):
    with jax.named_scope("inner_solve"):
        x = looping(lambda n, more: more)(x, w)

    def refine(x):
        return jnp.tanh(x @ w)

    return lax.while_loop(lambda x: x.min() < 0, refine, x)


@pytest.mark.parametrize(
    "where", ["refine", "ref*", f"test_trips.py:{two_loops.__code__.co_firstlineno + 7}"]
)
def test_trips_names_a_loop_and_wins_over_a_wider_pattern(where):
    assert trips(two_loops, Trips(3, where)) == 103
    assert trips(two_loops, Trips(3, where), Trips(20)) == 23


def test_trips_names_a_scope_and_makes_the_time_certain():
    assert trips(two_loops, Trips(7, "inner_solve")) == 107
    step = planner.search(two_loops, abstract_mesh(8), profile=plain(), constraints=[Trips(7)])
    assert "uncertain" not in str(step.plan(X, W))


def test_a_pattern_that_matches_nothing_is_told_where_the_loops_are():
    with pytest.raises(planner.PlannerError, match=r"matches no while loop.*test_trips.py:\d+"):
        trips(two_loops, Trips(3, "outer"))
    with pytest.raises(planner.PlannerError, match="The function has none"):
        trips(jnp.matmul, Trips(3))


@pytest.mark.parametrize("count", [-1, 2.5, "3", True])
def test_a_count_is_a_whole_number(count):
    with pytest.raises(planner.PlannerError, match="Trips' count"):
        Trips(count)


def test_a_count_changes_no_result_and_is_saved_with_its_plan(tmp_path):
    fn, args = looping(lambda n, more: (n < 4) & more), (array(64, 32), array(32, 32))
    plan = check(fn, *args, constraints=[Trips(2)])
    plan.save(tmp_path / "plan.json")
    with no_solve():
        loaded = planner.load(tmp_path / "plan.json", fn, mesh_of(2, 4)).plan(*args)
    assert loaded.collectives == plan.collectives and {c.trips for c in plan.collectives} == {2}


def test_the_bound_is_read_under_vmap_too():
    def batched(x, w):
        return jax.vmap(looping(lambda n, more: (n < 7) & more), (0, None))(x, w)

    assert trips(batched) == 7


def mapped(fn):
    return jax.shard_map(fn, mesh=abstract_mesh(8), in_specs=(P(), P()), out_specs=P())


def declared(fn):
    return planner.shardable(fn, "i j, j k -> i j", whole="i j k")


@pytest.mark.parametrize("wrap", [mapped, declared, lambda fn: mapped(declared(fn))])
def test_trips_reaches_the_loops_in_a_body(wrap, tmp_path):
    def fn(x, w):
        with jax.named_scope("first"):
            x = wrap(two_loops)(x, w)
        return wrap(two_loops)(x, w)

    def planned(*constraints):
        return planner.search(fn, abstract_mesh(8), profile=plain(), constraints=constraints).plan(
            X, W
        )

    one, plan = planned(Trips(1)), planned(Trips(3, "refine"), Trips(20), Trips(5, "first"))
    assert plan.seconds / one.seconds == pytest.approx((5 + 5 + 20 + 3) / 4, rel=1e-3)
    assert "uncertain" not in str(plan) and "planner.Trips" in str(planned())
    plan.save(tmp_path / "plan.json")
    with no_solve():
        loaded = planner.load(tmp_path / "plan.json", fn, abstract_mesh(8), profile=plain())
        assert loaded.plan(X, W).seconds == pytest.approx(plan.seconds)
