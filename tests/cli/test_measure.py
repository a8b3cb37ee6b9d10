"""Real runs of `planner profile measure`, each in a process of its own."""

import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import planner
from planner.cli import main
from planner.profiling import journal, text

pytestmark = pytest.mark.slow

# Gloo listens on the host's own address unless it is told otherwise. Only the first few probes
# are timed, so that a run's length does not depend on the clock.
COMMAND = """
import functools, sys
from jax._src.lib import xla_client
from planner.cli import main, profile_measure
from planner.profiling import kernels

kernels._BATCH = 2
gloo = xla_client._xla.make_gloo_tcp_collectives
xla_client._xla.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
every = profile_measure.probes
profile_measure.probes = lambda topology: every(topology)[:10]
sys.exit(main(["profile", "measure", "--budget", "600", *sys.argv[1:]]))
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(arguments):
        command = [sys.executable, "-c", COMMAND, *arguments.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def together(start, arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = f"--cpu-devices 2 --coordinator {address} --processes 2"
    team = [start(f"{shared} --process-id {i} {each}") for i, each in enumerate(arguments)]
    return [(*process.communicate(timeout=200), process.returncode) for process in team]


def test_a_killed_run_resumes_and_its_measurements_fit_again_anywhere(start, tmp_path):
    raw = tmp_path / "measured.measurements.jsonl"
    first = start("--cpu-devices 4")
    while not raw.exists() or raw.read_text().count("\n") < 4:
        assert first.poll() is None, first.communicate()
        time.sleep(0.02)
    first.send_signal(signal.SIGKILL)
    first.wait()
    kept = raw.read_text().rpartition("\n")[0]

    second = start("--cpu-devices 4")
    out, err = second.communicate(timeout=200)
    assert second.returncode == 0 and "Resuming after" in err and "Wrote measured.toml" in out
    assert raw.read_text().startswith(kept)
    record = journal.parse("raw", text.lines(raw))
    assert len(record.samples) == raw.read_text().count("\n") - 1 > kept.count("\n")

    again = tmp_path / "again.toml"
    assert main(["profile", "import", str(raw), "-o", str(again), "--name", "measured"]) == 0
    assert again.read_text() == (tmp_path / "measured.toml").read_text()
    step = planner.search(lambda x: x @ x, jax.make_mesh((2, 4), ("x", "y")), profile=again)
    assert "profile measured" in str(step.plan(np.ones((64, 64), np.float32)))


def test_two_processes_time_both_kinds_of_link(start, tmp_path):
    results = together(start, ["-o a.toml", "-o b.toml"])
    assert [status for *_, status in results] == [0, 0], results
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.measurements.jsonl", "a.toml"]
    profile = planner.Profile.load(tmp_path / "a.toml")
    assert {str(curve.group) for curve in profile.curves} == {"2 memory", "2 network x 2 memory"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-o no/a.toml", ""], "Process 0"), (["", "--base no"], "Process 1")],
)
def test_when_one_process_fails_the_other_does_not_hang(start, arguments, message):
    results = together(start, arguments)
    assert [status for *_, status in results] == [1, 1]
    assert any(message in err for _, err, _ in results)
