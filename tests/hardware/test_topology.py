import numpy as np
import pytest

from planner import PlannerError, Profile
from planner.backend import Level, Link, Request, Topology
from planner.hardware import hosts
from tests.backend.fakes import gpus

FAST, SLOW = Link("fast", 1e-6, 1e11, 4), Link("slow", 1e-5, 1e10)
PROFILE = Profile("two-tier", {"default": 1e12}, 1e11, 2**30, links=(FAST, SLOW))


def links(topology):
    return {a: [(s.size, s.link.name) for s in spans] for a, spans in topology.axes.items()}


@pytest.mark.parametrize(
    ("count", "mesh", "expected"),
    [
        (8, {"a": 2, "b": 4}, {"a": [(2, "slow")], "b": [(4, "fast")]}),
        (8, {"a": 4, "b": 2}, {"a": [(2, "slow"), (2, "fast")], "b": [(2, "fast")]}),
        (8, {"a": 1, "b": 8}, {"a": [], "b": [(2, "slow"), (4, "fast")]}),
        (2, {"a": 2}, {"a": [(2, "fast")]}),
        # Groups of three that straddle two hosts are priced by the link between hosts.
        (12, {"a": 4, "b": 3}, {"a": [(4, "slow")], "b": [(3, "slow")]}),
    ],
)
def test_the_first_axis_is_outermost(count, mesh, expected):
    assert links(hosts.described(PROFILE, Request(num_devices=count)).with_mesh(mesh)) == expected


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 7], {"a": [(2, "slow")], "b": [(4, "fast")]}),
        ([7, 5, 6, 4, 2, 0, 3, 1], {"a": [(2, "slow")], "b": [(4, "fast")]}),
        ([0, 4, 1, 5, 2, 6, 3, 7], {"a": [(2, "fast")], "b": [(2, "slow"), (2, "fast")]}),
        ([0, 1, 2, 4, 3, 5, 6, 7], {"a": [(2, "slow")], "b": [(2, "slow"), (2, "fast")]}),
    ],
)
def test_links_are_read_from_the_devices_in_the_meshs_order(order, expected):
    devices = gpus(hosts=2, per_host=4)
    topology = hosts.attached(PROFILE, [devices[i] for i in order])
    assert links(topology.with_mesh({"a": 2, "b": 4})) == expected
    assert topology.num_workers == 2


def test_processes_that_share_a_host_share_its_links():
    devices = gpus(hosts=2, per_host=4)
    for device in devices:
        device.process_index = device.id
    topology = hosts.attached(PROFILE, devices).with_mesh({"a": 2, "b": 4})
    assert links(topology) == {"a": [(2, "slow")], "b": [(4, "fast")]}


def test_an_axis_gets_a_whole_side_of_a_torus_where_it_can():
    levels = tuple(Level(size, FAST) for size in (4, 4, 8))
    topology = Topology(PROFILE, levels=levels).with_mesh({"a": 8, "b": 16})
    assert [(s.level, s.size) for s in topology.axes["a"]] == [(2, 8)]
    assert [(s.level, s.size) for s in topology.axes["b"]] == [(0, 4), (1, 4)]
    assert sorted(topology.places) == list(np.ndindex(4, 4, 8))


def test_axes_on_one_level_merge_into_one_span():
    topology = Topology(PROFILE, levels=(Level(8, FAST),)).with_mesh({"a": 2, "b": 4})
    assert [(s.size, s.stride) for s in topology.spans(["a"])] == [(2, 4)]
    assert [(s.size, s.stride) for s in topology.spans(["a", "b"])] == [(8, 1)]


def test_links_that_do_not_reach_every_device():
    profile = Profile("one-host", {"default": 1e12}, 1e11, 2**30, links=(FAST,))
    with pytest.raises(PlannerError, match=r"join 4 of these 8 devices.*outer link"):
        hosts.described(profile, Request(num_hosts=2))
