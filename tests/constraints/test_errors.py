"""A conflict names just the constraints that are in it."""

import re

import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import planner
from planner import BatchOn, DataParallel, Forbid, Like, Pin
from tests.constraints.plans import FREE, WIDE, plan, plan_of, specs, trained
from tests.helpers import (
    shaped,
)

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
