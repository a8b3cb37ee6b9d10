"""Trains through Ray's controller, on real Ray nodes whose TPUs and GPUs are only resources."""

import json
import math
import re
from importlib.util import find_spec

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]

NOTHING = {"groups": [], "tpus": 0}


@pytest.fixture
def seen(drive, tmp_path):
    """Runs a function of `drivers`. Gives what the driver and the workers saw."""

    def seen(name):
        drive("-m", "tests.ray.drivers", name, tmp_path)
        workers = [json.loads(path.read_text()) for path in tmp_path.glob("worker-*.json")]
        workers.sort(key=lambda worker: (worker.get("done"), worker["rank"]))
        return json.loads((tmp_path / "driver.json").read_text()), workers

    return seen


def choices(plan):
    """A saved plan, less what it says of the devices that it was loaded on."""
    return json.loads(plan) | dict.fromkeys(["checksum", "hardware", "predicted"])


def check_training(driver, workers):
    """The workers, in which any solve raises, have the driver's plan and one device's losses."""
    assert driver["devices"] == 1 and driver["losses"][-1] < 0.9 * driver["losses"][0]
    assert driver["axes"] and (driver["pipeline"] or driver["axes"] == sorted(driver["mesh"]))
    assert driver["left_over"] == NOTHING
    for worker in workers:
        assert choices(worker["plan"]) == choices(driver["plan"])
        assert worker["mesh"] == driver["mesh"]
        np.testing.assert_allclose(worker["losses"], driver["losses"][worker["done"] :], rtol=1e-4)
        assert set(worker["listening"]) <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_two_hosts_match_one_device_and_a_killed_worker_changes_nothing(seen):
    driver, workers = seen("two_hosts")
    check_training(driver, workers)
    assert [(each["done"], each["rank"]) for each in workers] == [(0, 0), (0, 1), (2, 0), (2, 1)]
    assert workers[0]["processes"] == [0, 0, 1, 1]
    assert {each["plan"] for each in workers} == {driver["plan"]}
    assert workers[2]["losses"] == workers[3]["losses"] == workers[0]["losses"][2:]


def test_two_slices_are_reserved_and_train_as_a_pipeline(seen):
    driver, workers = seen("two_slices")
    check_training(driver, workers)
    assert driver["pipeline"] == "slices"
    assert [worker["rank"] for worker in workers] == [0, 1, 2, 3]
    assert workers[0]["processes"] == [0] * 4 + [1] * 4 + [2] * 4 + [3] * 4

    *heads, hosts = sorted(workers[0]["reserved"], key=len)
    assert heads == [[{"TPU-v4-16-head": 1}]] * 2
    assert [bundle["TPU"] for bundle in hosts] == [4] * 4

    settings = [worker["environment"] for worker in workers]
    places = [(each["TPU_NAME"], each["TPU_WORKER_ID"]) for each in settings]
    assert places == [("east", "0"), ("east", "1"), ("west", "0"), ("west", "1")]
    assert [each["MEGASCALE_SLICE_ID"] for each in settings] == ["0", "0", "1", "1"]
    for each in settings:
        assert each["MEGASCALE_NUM_SLICES"] == "2"
        assert each["MEGASCALE_COORDINATOR_ADDRESS"] == "127.0.0.1"


def test_a_slice_of_eight_chips_on_two_machines_is_reserved_whole(seen):
    driver, workers = seen("two_machines")
    settings = [worker["environment"] for worker in workers]
    places = [(each["TPU_NAME"], each["TPU_WORKER_ID"]) for each in settings]
    assert places == [("north", "0"), ("north", "1")]
    assert not any("MEGASCALE_NUM_SLICES" in each for each in settings)
    assert driver["left_over"] == NOTHING


def test_asking_for_too_much_fails_and_leaves_nothing_reserved(seen):
    driver, workers = seen("too_much")
    assert not workers
    for name, message in {
        "slices": r"could not reserve 3 slice\(s\) of TPU-V4 2x2x2 .* has 2 whole",
        "one_host_slices": r"could not reserve 2 slice\(s\) of TPU-V5LITEPOD 2x2 .* has 0 whole",
        "unknown_slice": "cannot reserve such a slice.*4x4x32",
        "gpus": r"could not reserve 2 worker\(s\) .* have .*'GPU': 2",
    }.items():
        assert re.search(message, driver[name]["error"])
        assert driver[name]["left_over"] == NOTHING


def test_workers_that_share_a_host_get_their_own_gpus(seen):
    _, workers = seen("shared_host")
    assert [(each["visible"], each["used"]) for each in workers] == [("0,1", "0"), ("0,1", "1")]
    assert all(each["right"] and each["x64"] and each["processes"] == [0, 1] for each in workers)
    assert not any("MEGASCALE_NUM_SLICES" in each["environment"] for each in workers)


def test_the_example_trains_on_two_slices_and_goes_on_from_its_checkpoint_on_one(drive, tmp_path):
    def train(steps, slices):
        options = "--tpu tpu-v4 --topology 2x2x2 --layers 1 --width 64 --batch 16 --sequence 16"
        output = drive(
            *("examples/train_multislice.py", "--simulate", "--storage", tmp_path),
            *(*options.split(), "--steps", steps, "--slices", slices),
        )
        return float(re.search(rf"^step {steps}  loss (\S+)$", output, re.MULTILINE)[1])

    assert train(20, slices=2) < math.log(256) - 0.1
    # One step from the start would still be at chance.
    (folder,) = tmp_path.iterdir()
    assert train(21, slices=1) < math.log(256) - 0.1
    assert sorted(path.name for path in folder.glob("step_*")) == ["step_20", "step_21"]
