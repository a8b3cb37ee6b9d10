"""One timeline prices a plan, and every row of a report is a sum of its events."""

import json
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import planner
from benchmarks.models import MODELS
from planner.searching.rounds import Rounds
from planner.storage import documents
from tests.helpers import EAGER, FLOPS, abstract_mesh, at_random, plain, shaped
from tests.lowering.programs import random_program

UNLISTED = "difference to the stated total"
CLUSTERS = {
    "gpu": lambda: planner.Cluster("h100-sxm", num_devices=8).with_mesh(x=2, y=4),
    "tpu": lambda: planner.Cluster("tpu-v5e", topology="2x4").with_mesh(x=2, y=4),
}


def assert_rows_add_up(plan):
    summary, details = plan._reader.summary, plan._reader.details
    exposed = pytest.approx(plan.communication_seconds, rel=1e-9)
    assert UNLISTED not in {*summary.compute, *summary.memory}
    assert sum(summary.compute.values()) == pytest.approx(plan.compute_seconds, rel=1e-9)
    assert sum(row.seconds for row in summary.traffic) == exposed
    assert sum(row.seconds for row in details.sent) == exposed
    assert sum(summary.memory.values()) == plan.peak_bytes


def timeline_of(fn, *args, devices=1):
    return planner.search(fn, abstract_mesh(devices), profile=plain()).plan(*args)._data.timeline


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cluster"),
    [
        ("mlp", "tpu"),
        ("moe", "gpu"),
        pytest.param("moe", "tpu", marks=pytest.mark.slow),
        pytest.param("llama", "gpu", marks=pytest.mark.slow),
    ],
)
def test_a_models_rows_add_up_before_and_after_saving(model, cluster, tmp_path):
    case, mesh = MODELS[model].build(abstract=True), CLUSTERS[cluster]()
    with at_random(0):  # the best plan for so small a model sends nothing
        plan = planner.search(case.step, mesh).plan(*case.args)
    assert len(plan.collectives) > 5
    assert_rows_add_up(plan)
    plan.save(tmp_path / "plan.json")
    assert_rows_add_up(planner.load(tmp_path / "plan.json", case.step, mesh).plan(*case.args))


@pytest.mark.parametrize("seed", range(6))
def test_any_plans_rows_are_its_collectives_prices(seed):
    fn, args = random_program(seed)
    with at_random(seed):
        plan = planner.search(fn, abstract_mesh(2, 4), profile=EAGER).plan(*args)
    assert_rows_add_up(plan)
    costs = plan._data.request.target.costs
    for (row, _), sent in zip(plan._reader.sent, plan.collectives, strict=True):
        whole = sent.trips * costs.collective_seconds(sent.kind, sent.axes, sent.bytes)
        assert row.seconds == pytest.approx(whole)


def test_a_total_that_the_events_do_not_reach_gets_a_row_and_no_row_is_rescaled(tmp_path):
    """As for a file without a timeline that is opened under other prices."""
    fn, args, path = jnp.matmul, (shaped(64, 64),) * 2, tmp_path / "plan.json"
    plan = planner.search(fn, abstract_mesh(4), profile=plain()).plan(*args)
    plan.save(path)
    saved = json.loads(path.read_text())
    del saved["timeline"], saved["checksum"]
    path.write_text(json.dumps(documents.sealed(saved)))
    again = planner.load(path, fn, abstract_mesh(4), profile=plain(flops=4 * FLOPS)).plan(*args)
    rows = again._reader.summary.compute
    assert again.seconds == pytest.approx(plan.seconds)
    assert rows == pytest.approx({"compute": plan.seconds / 4, UNLISTED: plan.seconds * 3 / 4})


def test_events_follow_one_another_and_a_loop_takes_all_its_trips():
    def fn(x, ws):
        return jax.lax.scan(lambda x, w: (x @ w, None), x @ x, ws)[0] @ x

    timeline, product = timeline_of(fn, shaped(64, 64), shaped(5, 64, 64)), 2 * 64**3 / FLOPS
    products = [each for each in timeline.events if each.seconds > product / 2]
    assert [each.runs for each in products] == [1, 5, 1]
    assert [each.start / product for each in products] == pytest.approx([0, 1, 6], abs=1e-3)
    assert products[-1].end == pytest.approx(timeline.seconds) == pytest.approx(7 * product)


@pytest.mark.parametrize("order", [1, -1])
def test_a_cond_takes_its_dearest_branch(order):
    def fn(flag, x):
        return jax.lax.cond(flag, *[lambda: x @ x, lambda: x @ x @ x @ x][::order])

    timeline, product = timeline_of(fn, shaped(dtype=bool), shaped(64, 64)), 2 * 64**3 / FLOPS
    runs = [each.runs for each in timeline.events if each.seconds > product / 2]
    assert sorted(runs) == [0, 1, 1, 1]
    assert timeline.seconds == pytest.approx(3 * product)


@pytest.mark.parametrize("seed", range(8))
def test_the_ilp_costs_its_answer_as_the_simulator_does(seed):
    fn, args = random_program(seed)
    with mock.patch.object(Rounds, "schedule", autospec=True, side_effect=Rounds.schedule) as spy:
        plan = planner.search(fn, abstract_mesh(2, 4), profile=EAGER).plan(*args)
    costs = [call.args[1].solution.cost for call in spy.call_args_list]
    assert min(costs) == pytest.approx(plan.seconds, rel=0.01)
