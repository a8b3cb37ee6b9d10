import dataclasses

import pytest

from planner import Cluster, PlannerError, Profile, backends
from planner.api.target import resolve
from planner.backend import Link
from planner_cuda import compiler
from tests.backend.fakes import gpus

CUDA = backends()["cuda"]
IDEAL = dataclasses.replace(
    Profile.load("h100-sxm"),
    links=(Link("nvlink", 0, 400e9, 8), Link("network", 0, 25e9)),
    extra={},
    curves=(),
)


@pytest.mark.parametrize(
    ("kind", "axes", "seconds_per_byte"),
    [
        ("all_gather", ("y",), 7 / 8 / 400e9),
        ("all_reduce", ("y",), 2 * 7 / 8 / 400e9),
        ("all_gather", ("x",), 3 / 4 / 25e9),
        ("reduce_scatter", ("x", "y"), 31 / 32 / (8 * 25e9)),
        ("all_to_all", ("x", "y"), 24 / 32 / 25e9),
    ],
)
def test_a_hosts_network_cards_work_together(kind, axes, seconds_per_byte):
    costs = resolve(Cluster(IDEAL, num_hosts=4)).costs
    assert costs.collective_seconds(kind, axes, 1e9) == pytest.approx(1e9 * seconds_per_byte)


# Timings of 256 MiB as GB/s, from the sources that the profiles name.
@pytest.mark.parametrize(
    ("name", "sizes", "kind", "timed"),
    [
        ("h100-sxm", {}, "all_reduce", 213),
        ("h100-sxm", {"num_hosts": 10, "num_devices": 40}, "all_gather", 173),
        ("h100-sxm", {"num_hosts": 10, "num_devices": 20}, "all_to_all", 49),
        ("a100-sxm", {"num_hosts": 4}, "all_reduce", 87),
        ("b200-sxm", {}, "reduce_scatter", 608),
        ("gb200", {"num_hosts": 18}, "all_gather", 509),
        ("l40s", {"num_devices": 2}, "all_reduce", 20),
    ],
)
def test_predictions_are_near_published_timings(name, sizes, kind, timed):
    predicted = 2**28 / Cluster(name, **sizes).collective_seconds(kind, 2**28) / 1e9
    assert predicted == pytest.approx(timed, rel=0.2)


def test_attached_gpus_get_their_profile_and_the_allocators_limit():
    devices = gpus(1, 2, kind="NVIDIA H200")
    assert CUDA.profile_for(devices) == Profile.load("h200-sxm")
    devices[1].memory_stats = lambda: {"bytes_limit": 100 * 2**30 + 12345}
    assert CUDA.profile_for(devices).memory_bytes == 100 * 2**30
    assert CUDA.profile_for(gpus(1, 2, kind="NVIDIA H200 NVL")) is None


@pytest.mark.parametrize(
    ("name", "hosts", "per_host", "per_domain", "grid"),
    [("h100-sxm", 16, 1, 8, (2, 8)), ("h100-sxm", 8, 1, 8, (1, 8)), ("gb200", 4, 4, 8, (2, 8))],
    ids=["a process for each GPU", "the same on one host", "parts of two racks"],
)
def test_slice_index_tells_the_nvlink_domains(name, hosts, per_host, per_domain, grid):
    devices = gpus(hosts, per_host)
    for device in devices:
        device.slice_index = device.id // per_domain
    assert CUDA.topology(Profile.load(name), devices).grid == grid


def test_without_the_compiler_it_says_what_to_install(monkeypatch):
    def missing(**_):
        raise NotImplementedError("topology not implemented for cuda")

    monkeypatch.setattr(compiler.topologies, "get_topology_desc", missing)
    with pytest.raises(PlannerError, match=r"`compiler` extra.*JAX_PLATFORMS=cpu"):
        resolve(Cluster("h100-sxm")).device_mesh()
    with pytest.raises(PlannerError, match=r"\[extra\.device\]"):
        resolve(Cluster(IDEAL)).device_mesh()
