import functools
import sys

import pytest

from planner.backend import registry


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
