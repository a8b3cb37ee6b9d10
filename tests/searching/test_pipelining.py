"""A search makes a pipeline where a slow link makes it pay, and says what stands in the way."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import planner
from examples import llama_70b
from planner import BatchOn, Cluster, DataParallel, Microbatches, Pipeline, PlannerError
from planner.hardware.figures import changed
from tests.helpers import FLOPS, abstract_mesh, bytes_by_kind, plain, shaped

LAYERS, ROWS, WIDTH = 32, 64, 1024
SLOW, FAST = plain(x=2e9, y=1e12), plain(x=1e12, y=1e12)


def layer(x, w):
    return jnp.tanh(x @ w), None


def training(layer=layer, scanned=True):
    def loss(stack, x):
        if scanned:
            return lax.scan(layer, x, stack)[0].sum()
        return functools.reduce(lambda x, w: layer(x, w)[0], stack, x).sum()

    return lambda stack, x: stack - jax.grad(loss)(stack, x)


def plan(profile=SLOW, fn=None, sizes=(4, 2), layers=LAYERS, **options):
    step = planner.search(fn or training(), abstract_mesh(*sizes), profile=profile, **options)
    return step.plan(shaped(layers, WIDTH, WIDTH), shaped(ROWS, 8, WIDTH))


@pytest.fixture(scope="module")
def chosen():
    return plan()


def test_a_slow_link_gets_a_pipeline_and_a_fast_one_does_not(chosen):
    without = plan(disable=["pipelining"])
    assert (chosen.pipeline_axis, without.pipeline_axis, plan(FAST).pipeline_axis) == (
        "x",
        None,
        None,
    )
    assert chosen.seconds < without.seconds / 1.5 and chosen.in_shardings[0].spec[0] == "x"
    assert "pipeline parallel" in str(chosen) and "found without a pipeline" in str(chosen)
    assert re.search(r"pipeline +along x +none", chosen.diff(without))


@pytest.mark.parametrize("count", [2, 16])
def test_the_bubble_and_the_ticks_by_their_closed_forms(count):
    found = plan(FAST, sizes=(4,), constraints=[Pipeline("x", count)])
    ticks, flops = count + 3, 3 * 2 * LAYERS * ROWS * 8 * WIDTH**2
    assert found.compute_seconds == pytest.approx(flops / 4 / FLOPS * ticks / count, rel=1e-3)
    assert found._data.model_flops == pytest.approx(flops)
    assert bytes_by_kind(found.collectives)["permute"] == 2 * ticks * 4 * ROWS * 8 * WIDTH // count
    bubble = f"{3 / ticks:.0%} of the step"
    assert re.search(f"4 stages of 8 layers along x, {count} microbatches; .* {bubble}", str(found))


def test_no_weight_crosses_the_slow_axis(chosen):
    assert (
        max(each.bytes for each in chosen.collectives if "x" in each.axes) <= 4 * ROWS * 8 * WIDTH
    )


def test_gradients_are_reduced_once_after_all_ticks():
    found = plan(plain(x=1e12, y=1e9), constraints=[Pipeline("x", 8), BatchOn("x", "y")])
    large = [x for x in found.collectives if "y" in x.axes and x.bytes >= 2 * WIDTH**2]
    assert large and {each.trips for each in large} == {1}


def test_less_is_kept_as_the_limit_falls():
    def wide(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T), None

    def under(limit):
        options = {"memory_limit": limit, "constraints": [Pipeline("x", 8)]}
        step = planner.search(training(wide), abstract_mesh(4), profile=FAST, **options)
        return step.plan(shaped(32, 256, 256), shaped(4096, 256))

    roomy = under(None)
    tight = under(int(0.6 * roomy.peak_bytes))
    assert tight.peak_bytes <= 0.6 * roomy.peak_bytes and roomy.seconds < tight.seconds


def test_it_is_saved_and_loaded_with_no_search(chosen, tmp_path):
    def load(fn, **options):
        step = planner.load(
            tmp_path / "plan.json", fn, abstract_mesh(4, 2), profile=SLOW, **options
        )
        return step.plan(shaped(LAYERS, WIDTH, WIDTH), shaped(ROWS, 8, WIDTH))

    chosen.save(tmp_path / "plan.json")
    loaded = load(training())
    assert loaded.lower().as_text() == chosen.lower().as_text()
    assert (loaded.pipeline_axis, loaded.microbatches) == ("x", chosen.microbatches)
    with pytest.raises(PlannerError, match=r"microbatches on 'x', against Pipeline"):
        load(training(), constraints=[Pipeline("y")])
    with pytest.raises(PlannerError, match="is for another program"):
        load(training(scanned=False))


def normed(x, w):
    return layer(x - x.mean((0, 1)), w)


def pinned(x, w):
    return lax.with_sharding_constraint(layer(x, w)[0], jax.P("x")), None


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (training(scanned=False), "is in no scan over layers"),
        (training(normed), "needs a sum over the whole batch"),
        (training(pinned), r"uses that axis in the layers. Give Pipeline\(axis='x'"),
    ],
)
def test_a_plan_says_what_stands_in_the_way_only_if_it_would_pay(fn, words):
    slow = plan(fn=fn)
    assert slow.pipeline_axis is None and "ipeline" not in str(plan(FAST, fn))
    assert re.search(
        rf"A pipeline of 4 stages along x might be .*pipelining.py:\d+.* {words}", str(slow)
    )


def test_the_users_constraints_are_kept(chosen):
    assert plan(constraints=[Microbatches(16)]).microbatches == 16
    assert plan(constraints=[Microbatches(1)]).pipeline_axis is None
    assert plan(constraints=[BatchOn("x", "x")]).pipeline_axis is None
    assert chosen.what_if(Pipeline("y", 4)).pipeline_axis == "y"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"constraints": [Pipeline("stage")]}, "an axis that the mesh does not have"),
        ({"constraints": [Pipeline("x")], "disable": ["pipelining"]}, "needs the optimization"),
        ({"constraints": [Pipeline("x"), DataParallel("x")]}, "conflict"),
        ({"constraints": [Pipeline("x", 4), Microbatches(2)]}, "Give one count"),
        ({"constraints": [Pipeline("x", 7)]}, "7 microbatches do not divide"),
        ({"constraints": [Pipeline("x")], "layers": 3}, "has 3 layers, too few for 4 stages"),
        ({"constraints": [Pipeline("y")], "sizes": (4, 1)}, "would have one stage"),
    ],
)
def test_a_pipeline_that_cannot_be_had(options, words):
    with pytest.raises(PlannerError, match=words):
        plan(**options)


@pytest.mark.parametrize("bad", [(3,), ("x", 0), ("x", 2.0)])
def test_a_malformed_pipeline(bad):
    with pytest.raises(PlannerError, match="Pipeline's"):
        Pipeline(*bad)


@pytest.mark.slow
@pytest.mark.parametrize("constraints", [[], [Pipeline("x")]])
def test_with_the_mesh_left_open_the_stages_are_the_hosts(constraints):
    profile = changed(planner.Profile.load("h100-sxm"), {"links.network.bandwidth": 6e9})
    fn, (state, batch), options = llama_70b.setup()
    step = planner.search(fn, Cluster(profile, num_hosts=8), constraints=constraints, **options)
    found = step.plan(state, dict.fromkeys(batch, shaped(32, 2048, dtype="int32")))
    assert (found.pipeline_axis, found.mesh.shape["x"]) == ("x", 8)
