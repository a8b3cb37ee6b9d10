import functools
import gc
import os
import sys
from pathlib import Path
from unittest import mock

# tests/gpu runs with `PLANNER_TEST_PLATFORMS=cuda,cpu`.
os.environ["JAX_PLATFORMS"] = os.environ.get("PLANNER_TEST_PLATFORMS", "cpu")

import jax
import pytest

from planner.api import planning
from planner.backend import registry

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def room_for_machine_code():
    """Each compiled kernel maps memory, and Linux refuses a process more than 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def compiles():
    """The compilations that happen during a test."""
    events = []

    def listen(name, seconds, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def quick_compiles():
    """XLA partitions as ever, but does not optimize its machine code, which takes the most time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def quick_unless_slow(request):
    """Only the slow tests, and those on a GPU, pay for optimized machine code."""
    if not request.node.get_closest_marker("slow") and os.environ["JAX_PLATFORMS"] == "cpu":
        request.getfixturevalue("quick_compiles")


@pytest.fixture
def searches():
    """Its `call_count` is the number of plans that were searched for during a test."""
    with mock.patch.object(planning, "plan_for", wraps=planning.plan_for) as spy:
        yield spy


@pytest.fixture
def own_registry(monkeypatch):
    """Backends are discovered anew, and whatever the test registers is forgotten after it."""
    monkeypatch.setattr(registry, "_discover", functools.cache(registry._discover.__wrapped__))


@pytest.fixture
def no_plugins(own_registry, monkeypatch):
    monkeypatch.setattr(registry, "GROUP", "planner.no_such_group")


@pytest.fixture
def install(own_registry, tmp_path, monkeypatch):
    """Installs a distribution of one module, whose class `Plugin` is its entry point."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def install(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(f"from planner import Backend\n{source}")
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[planner.backends]\n{name} = {name}:Plugin\n")

    yield install
    for name in names:
        sys.modules.pop(name, None)
