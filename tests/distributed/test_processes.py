"""Two processes of two CPU devices run one plan, or raise one error."""

import re

import jax
import numpy as np
import pytest

from tests.distributed import launch, scenarios

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def results(folder):
    return launch.run(scenarios.__name__, folder)


def agreed(results, name):
    first, second = results[name]
    assert first == second and "raised" not in str(first), results[name]
    return first


def test_a_transformer_trains_as_on_one_device(results, folder):
    train, state, batch = scenarios.training()
    step, losses = jax.jit(train), []
    for _ in range(scenarios.STEPS):
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    found = agreed(results, "transformer")
    assert found["losses"] == pytest.approx(losses, rel=1e-4) and losses[-1] < losses[0]
    assert re.search(r"over x", found["text"]), "nothing crossed between the processes"
    for rank in "01":
        trained = np.load(folder / f"{rank}.npz").values()
        for got, wanted in zip(trained, jax.tree.leaves(state["params"]), strict=True):
            assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "name", ["scalars_and_keys", "alone", "feeding", "own_rows", "orbax", "refusal", "afterwards"]
)
def test_a_scenario_that_checks_itself(results, name):
    agreed(results, name)


def test_a_saved_pipeline_has_a_stage_in_each_process(results):
    assert agreed(results, "pipeline") == "x"


def test_the_first_process_chooses_a_clusters_mesh_for_all(results):
    found = agreed(results, "chosen_mesh")
    assert found["processes"] == [0, 0, 1, 1] and "Runner-up" in found["text"]


def test_no_wait_lasts_as_long_as_the_search(results):
    assert agreed(results, "long_search") > 2


def test_all_compile_for_the_memory_check_under_the_least_limit(results):
    found = agreed(results, "memory_check")
    assert found["compiles"] > 1 and found["kept"] and found["smaller"]


def test_only_the_first_host_needs_the_cache_or_the_file(results, folder):
    searched, cached, loaded = agreed(results, "cache_and_load")
    assert searched == cached == loaded
    assert not (folder / "host1").exists()


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("does_not_fit", "DoesNotFit", "does not fit in 100 B"),
        ("no_mesh_fits", "DoesNotFit", "does not fit in 100 B"),
        ("tracing", "TracerBoolConversionError", "boolean conversion"),
        ("compiling", "MemoryError", "no room"),
        ("option", "FieldError", "time_limit must be"),
        ("no_file", "PlannerError", "none.json cannot be loaded"),
        ("shapes", "PlannerError", r"batch is float32\[24, 16\] in process 0, and .*\[8, 16\] in"),
        ("function", "PlannerError", r"0 has tanh\(.*\) where process 1 has sin\(.*steps.py"),
        ("constant", "PlannerError", r"mul\(.*\) reads another constant in process 1"),
        ("parameter", "PlannerError", "parameters"),
        ("constraints", "PlannerError", r"constraints is \[\] in process 0, and .*Forbid"),
        ("values", "PlannerError", "batch differs between processes 0 and 1"),
        ("calls", "PlannerError", "0 is calling planner.load while process 1 is calling"),
    ],
)
def test_every_process_raises(results, name, kind, message):
    for each in results[name]:
        assert each["raised"] == kind and re.search(message, each["text"]), each
