import subprocess
import sys

import jax
import pytest

from planner import Backend, PlannerError, Profile, backends, register_backend
from planner.backend import registry
from planner.errors import PlannerWarning
from tests.backend.fakes import gpus, tpus

OURS = {"cpu", "cuda", "generic", "tpu"}


class Mine(Backend):
    name = "mine"
    device_types = ("cpu", "rocm")


def test_installed_backends_are_found():
    assert set(backends()) >= OURS


@pytest.mark.slow
def test_the_core_imports_no_backend_until_asked():
    code = "import sys, planner; planner.search, planner.Cluster; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "planner.backend.registry" in modules
    assert not [name for name in modules if name.startswith("planner_")]


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (gpus(1, 1)[0], "cuda"),
        (gpus(1, 1, version="PJRT C API\nNVIDIA H100 80GB HBM3")[0], "cuda"),
        (gpus(1, 1, kind="AMD Instinct MI300X", version="PJRT C API\nrocm 60342")[0], "generic"),
        (gpus(1, 1, kind="Intel Max 1100", version="PJRT C API\noneapi 2025")[0], "generic"),
        (tpus((1, 1))[0], "tpu"),
    ],
)
def test_gpus_of_other_vendors_are_not_taken_for_cuda(device, name):
    assert registry.backend_of(device).name == name


def test_registering_adds_a_default_only_where_there_is_none(own_registry):
    register_backend(Mine)
    assert isinstance(backends()["mine"], Mine)
    assert registry.backend_of(gpus(1, 1, version="rocm 60342")[0]).name == "mine"
    assert registry.backend_of(jax.devices()[0]).name == "cpu"


def test_default_for_overrides_a_default_and_can_restore_it(own_registry):
    register_backend(Mine(), default_for=["cpu"])
    assert registry.backend_of(jax.devices()[0]).name == "mine"
    register_backend("cpu", default_for="cpu")
    assert registry.backend_of(jax.devices()[0]).name == "cpu"


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": "cuda"}, "'cuda' is already registered.*another `name`"),
        ({}, "'generic' is already registered"),
        ({"name": ""}, r"Bad\.name must be"),
        ({"name": "bad", "device_types": "rocm"}, r"Bad\.device_types must be a list"),
        ({"name": "bad", "api_version": 2}, "needs version 2.*Upgrade"),
    ],
)
def test_a_bad_backend_is_refused(own_registry, members, message):
    with pytest.raises(PlannerError, match=message):
        register_backend(type("Bad", (Backend,), members))
    assert "bad" not in backends()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_driver", "ModuleNotFoundError.*no_such_driver"),
        ("Plugin = 3", "must be a planner.Backend"),
        ("class Plugin(Backend): name = 'cpu'", "already named 'cpu'"),
        ("class Plugin(Backend): name = 'new'; api_version = 99", "needs version 99"),
    ],
    ids=["broken", "no backend", "duplicate", "too new"],
)
def test_a_bad_plugin_is_named_once_and_stops_no_other(install, source, reason):
    install("a_bad_one", source)
    install("good", "class Plugin(Backend): name = 'good'")
    with pytest.warns(PlannerWarning, match=f"'a_bad_one' of a_bad_one is left out: .*{reason}"):
        found = backends()
    assert set(found) >= OURS | {"good"} and "new" not in found
    assert type(found["cpu"]).__name__ == "CpuBackend"
    with pytest.raises(PlannerError, match=f"No backend named 'new'.*a_bad_one.*{reason}"):
        registry.find_backend("new")


def test_a_plugin_whose_profiles_fail_hides_no_others(install):
    install("sad", "class Plugin(Backend):\n name = 'sad'\n def profiles(self): return 1 / 0")
    with pytest.warns(PlannerWarning, match="profiles of backend 'sad' are left out"):
        assert Profile.load("tpu-v5e").backend == "tpu"


def test_a_subclass_inherits_profiles_without_taking_their_names(own_registry):
    register_backend(type("Tuned", (type(backends()["cuda"]),), {"name": "a-tuned"}))
    assert Profile.load("h100-sxm").backend == "cuda"
    register_backend("a-tuned", default_for=["cuda"])
    assert Profile.load("h100-sxm").backend == "a-tuned"
