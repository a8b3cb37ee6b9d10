import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
# Importing JAX sets the second, if libtpu is installed.
LEAKS = ("PYTHONPATH", "TPU_LIBRARY_PATH")


def run(*command, cwd):
    """Runs with nothing of the checkout or of this Python environment in reach."""
    env = {key: value for key, value in os.environ.items() if key not in LEAKS}
    done = subprocess.run(
        [str(part) for part in command], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository of the working tree's files, so that builds leave nothing in this one."""
    copy = tmp_path_factory.mktemp("source")
    shutil.copy(ROOT / ".gitignore", copy)
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    for pattern in ("planner", "profiles", "backends_*", "examples/acme_backend"):
        for folder in ROOT.glob(pattern):
            shutil.copytree(folder, copy / folder.relative_to(ROOT), symlinks=True)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-q", "-m", "Copy", cwd=copy)
    return copy


@pytest.fixture(scope="session")
def build(source, tmp_path_factory):
    """Builds a folder's "wheel" or "sdist" once, and returns the file."""
    built = {}

    def build(folder, kind):
        if (folder, kind) not in built:
            out = tmp_path_factory.mktemp("dist")
            command = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "-o", out]
            run(*command, source / folder, cwd=out)
            (built[folder, kind],) = out.iterdir()
        return built[folder, kind]

    return build


@pytest.fixture
def installed(tmp_path):
    """Makes a fresh environment of these packages, and returns a way to run its programs."""

    def installed(*packages):
        uv, environment = find_uv_bin(), tmp_path / "environment"
        run(uv, "venv", "-q", "-p", sys.executable, environment, cwd=tmp_path)
        pinned = [f"jax=={jax.__version__}", *packages]
        run(uv, "pip", "install", "-q", "-p", environment, *pinned, cwd=tmp_path)
        return lambda program, *rest: run(environment / "bin" / program, *rest, cwd=tmp_path)

    return installed
