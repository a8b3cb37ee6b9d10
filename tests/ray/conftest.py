import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from planner_tpu.compiler import OFFLINE

ROOT = Path(__file__).parents[2]
# Without these, Ray reports usage, listens on every interface, and asks a cloud about the TPUs.
LOOPBACK = {
    **OFFLINE,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TPU_NAME": "none",
    "TPU_ACCELERATOR_TYPE": "v4-16",
    "TPU_TOPOLOGY": "2x2x2",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(
        {"runtime_env": {"worker_process_setup_hook": "tests.ray.nodes.keep_gloo_on_loopback"}}
    ),
}
BUSY_MACHINE = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_enable_metrics_collection": "false",
    "RAY_enable_worker_prestart": "false",
    "RAY_health_check_failure_threshold": "100",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}


@contextlib.contextmanager
def started(arguments, environment, **options):
    """Python in a process group of its own, which ends with the block."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def drive():
    """Starts the cluster of `nodes`. Gives a function that runs a driver and returns its output."""
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "CUDA_VISIBLE"))},
            **LOOPBACK,
            **BUSY_MACHINE,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        }
        # Dozens of processes import Ray and JAX, which is slow without bytecode.
        if environment.pop("PYTHONDONTWRITEBYTECODE", None):
            environment.setdefault("PYTHONPYCACHEPREFIX", f"{home}/bytecode")

        def drive(*arguments):
            with started(arguments, environment, stderr=subprocess.STDOUT) as driver:
                try:
                    output, _ = driver.communicate(timeout=900)
                except subprocess.TimeoutExpired as error:
                    pytest.fail(f"The driver hangs after:\n{(error.output or b'').decode()}")
            assert driver.returncode == 0, output
            return output

        with started(["-m", "tests.ray.nodes"], environment, stdin=subprocess.PIPE) as nodes:
            address = next((line for line in nodes.stdout if line.startswith("address ")), None)
            assert address, "Ray did not start"
            environment["RAY_ADDRESS"] = address.split()[1]
            yield drive
            with contextlib.suppress(subprocess.TimeoutExpired):
                nodes.communicate(timeout=60)
