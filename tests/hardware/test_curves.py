import dataclasses
import itertools

import numpy as np
import pytest

from planner import Cluster, Profile, backends
from planner.backend import CostModel
from planner.hardware import figures
from planner.hardware.collectives import KINDS
from planner.profiling.describe import origins
from planner.target.resolving import resolve
from planner_cuda import CudaBackend

H100 = Profile.load("h100-sxm")
SHIPPED = [profile for backend in backends().values() for profile in backend.profiles()]


def test_a_group_that_was_timed_costs_what_its_curve_says_wherever_it_lies():
    [curve] = [c for c in H100.curves if (c.collective, str(c.group)) == ("all_reduce", "4 nvlink")]
    costs = resolve(Cluster(H100, num_hosts=2).with_mesh(x=4, y=4)).costs
    for size in (0, 1, 5000, 3e6, 2**31, 2**38, 2**50):
        assert costs.collective_seconds("all_reduce", ("y",), size) == pytest.approx(curve(size))


@pytest.mark.parametrize("profile", backends()["cuda"].profiles(), ids=lambda p: p.name)
def test_times_start_at_a_latency_and_never_fall(profile):
    costs = resolve(
        Cluster(profile, num_hosts=6).with_mesh(x=3, y=profile.extra["devices_per_host"], z=2)
    ).costs
    sizes = [0, *np.geomspace(1, 2**46, 120)]
    for kind, axes in itertools.product(KINDS, [("x",), ("z",), ("y", "z"), ("x", "y", "z")]):
        times = [costs.collective_seconds(kind, axes, size) for size in sizes]
        assert 1e-6 < times[0] < 1e-3 and times == sorted(times), (kind, axes)


def test_an_edit_to_a_link_moves_the_times_although_there_are_curves():
    half = figures.changed(H100, {"links.network.bandwidth": H100.links[1].bandwidth / 2})
    before, after = (
        Cluster(profile, num_hosts=10, num_devices=20).collective_seconds("all_gather", 2**33)
        for profile in (H100, half)
    )
    assert after == pytest.approx(2 * before, rel=0.02)
    assert origins(half)["links.network.bandwidth"][0] == "edited"


def test_curves_do_not_undo_another_backends_cost_model():
    class Renamed(CudaBackend):
        name = "renamed"

    class Plain(Renamed):
        def cost_model(self, topology):
            return CostModel(topology)

    def seconds(profile, backend):
        return Cluster(profile, backend=backend).collective_seconds("all_gather", 1e7)

    plain = seconds(dataclasses.replace(H100, curves=()), "generic")
    assert seconds(H100, "generic") == seconds(H100, Plain()) == plain
    assert seconds("h100-sxm", Plain()) == plain
    assert (
        seconds("h100-sxm", Renamed()) == seconds(H100, Renamed()) == seconds(H100, None) != plain
    )


@pytest.mark.parametrize("profile", SHIPPED, ids=lambda p: p.name)
def test_every_shipped_figure_has_its_origin(profile):
    said = {origin for origin, _ in origins(profile).values()}
    assert said <= {"measured", "specification", "extrapolated"}
    if profile.backend == "cuda":
        links = {origin for name, (origin, _) in origins(profile).items() if "links" in name}
        assert bool(profile.curves) == ("measured" in links) != ("specifications" in profile.source)
        assert not any(curve.timed_bytes for curve in profile.curves)
