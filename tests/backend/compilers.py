"""The real GPU and TPU compilers, kept from reaching beyond this machine."""

import os

import pytest

from planner import Cluster, PlannerError
from planner.api.target import resolve
from planner_tpu.compiler import OFFLINE

IN_CI = os.environ.get("CI", "").lower() in ("1", "true")


def go_offline():
    """Unlike the backend, this overrides the environment, and does so on a TPU host too."""
    os.environ.update(OFFLINE, TPU_NAME="none", TPU_TOPOLOGY="2x2")


def require(cluster: Cluster) -> Cluster:
    """Skips the test if the cluster's compiler is not installed. In CI, fails it."""
    go_offline()
    try:
        resolve(cluster).device_mesh()
    except PlannerError as error:
        (pytest.fail if IN_CI else pytest.skip)(str(error))
    return cluster
