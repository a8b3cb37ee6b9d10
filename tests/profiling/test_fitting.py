import dataclasses
import itertools

import numpy as np
import pytest

from planner import Cluster, PlannerError, Profile
from planner.hardware import figures
from planner.hardware.collectives import KINDS
from planner.profiling.describe import origins
from planner.profiling.fitting import fit
from planner.profiling.smoothing import fit_curve
from planner.profiling.timings import CollectiveTiming, ComputeTiming, Ranks, Timings
from tests.profiling.samples import BASE, SIZES, TRUE, seconds, timed


def quick(base, rows):
    return fit(base, Timings(rows), "Ours.", judged=False)


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    rows = timed([(2, 1), (8, 1), (16, 2), (8, 8)], noise=lambda: rng.lognormal(0, 0.02))
    return fit(BASE, Timings(rows), "Ours.")


def test_known_figures_are_recovered(fitted):
    assert figures.of(fitted) == pytest.approx(figures.of(TRUE), rel=0.12)


@pytest.mark.parametrize(("devices", "hosts"), [(8, 1), (4, 1), (32, 4), (512, 64)])
def test_other_sizes_kinds_and_groups_are_predicted(fitted, devices, hosts):
    for kind, size in itertools.product(KINDS, (0, 3e5, 5e7, 2**34)):
        case = (kind, devices, hosts, size)
        assert seconds(fitted, *case) == pytest.approx(seconds(TRUE, *case), rel=0.15)


def test_it_records_origins_and_errors(fitted, tmp_path):
    said = origins(fitted)
    assert said["links.network.latency"][0] == "measured"
    assert said["memory_bytes"][0] == "not recorded"
    sizes, groups = fitted.provenance[said["links.nvlink.bandwidth"][1]].errors
    assert (sizes.count, groups.count) == (2 * 2 * 9, 2 * 2 * 4)
    assert 0.005 < sizes.median < 0.05 and 0.005 < groups.median < 0.1
    fitted.save(tmp_path / "p.toml")
    assert Profile.load(tmp_path / "p.toml") == fitted


def test_the_order_of_the_rows_does_not_matter():
    rows = timed([(4, 1)])
    assert quick(BASE, rows) == quick(BASE, rows[::-1])


def test_a_group_between_two_takes_after_both():
    slow = [dataclasses.replace(t, seconds=t.seconds * 16) for t in timed([(8, 1)])]
    profile = quick(BASE, timed([(2, 1)]) + slow)
    for devices, factor in ((2, 1), (4, 4), (8, 16)):
        case = ("all_reduce", devices, 1, 2**28)
        assert seconds(profile, *case) == pytest.approx(factor * seconds(TRUE, *case), rel=0.05)


def test_timings_of_one_link_leave_the_other_as_it_was(fitted):
    faster = [dataclasses.replace(t, seconds=t.seconds / 2) for t in timed([(4, 4)])]
    again = quick(fitted, faster)
    assert again.links[0] == fitted.links[0] and again.extra == fitted.extra
    assert [c for c in again.curves if c.group.link == "nvlink"] == [
        c for c in fitted.curves if c.group.link == "nvlink"
    ]
    case = ("all_gather", 8, 8, 2**28)
    assert seconds(again, *case) == pytest.approx(seconds(TRUE, *case) / 2, rel=0.1)


def test_a_slower_inner_link_slows_the_bases_curves_that_cross_it(fitted):
    slow = [dataclasses.replace(t, seconds=t.seconds * 20) for t in timed([(8, 1)])]
    again = quick(fitted, slow)
    assert seconds(again, "all_reduce", 16, 2, 2**28) > seconds(again, "all_reduce", 8, 1, 2**28)
    assert {c.origin for c in again.curves if c.group.link == "network"} == {"extrapolated"}


def test_hosts_larger_than_the_bases():
    profile = quick(BASE, [CollectiveTiming("all_reduce", Ranks(16, 16), 2**20, 1e-4)])
    assert Cluster(profile, num_hosts=2).num_devices == 32
    assert Cluster(profile).collective_seconds("all_reduce", 2**20) == pytest.approx(1e-4)


def test_a_torus():
    rows = [CollectiveTiming("all_gather", Ranks(8), n, 3e-5 + n / 2e10) for n in SIZES]
    profile = quick(Profile.load("tpu-v5e"), rows)
    small, large = (Cluster(profile, topology=shape) for shape in ("2x4", "4x4"))
    assert small.collective_seconds("all_gather", 2e8) == pytest.approx(0.01, rel=0.02)
    assert large.collective_seconds("all_gather", 2e8) == pytest.approx(0.01, rel=0.15)
    with pytest.raises(PlannerError, match=r"t\.csv, line 2: .*no such group of 7"):
        quick(profile, [CollectiveTiming("all_gather", Ranks(7), 8, 1.0, "t.csv, line 2")])


@pytest.mark.parametrize("seed", range(20))
def test_a_curve_never_falls_whatever_it_is_fitted_to(seed):
    rng = np.random.default_rng(seed)
    sizes = np.sort(np.ceil(2 ** rng.uniform(0, 34, rng.integers(1, 40))))
    times = (1e-5 + sizes / 1e11) * rng.lognormal(0, 1, len(sizes))
    curve = fit_curve("permute", None, sizes, times, lambda n: 1e-5 + n / 1e11)
    values = [curve(n) for n in (0, *np.geomspace(1, 2**40, 300))]
    assert values[0] > 0 and values == sorted(values) and values[-1] > values[-2]


def test_an_outlier_does_not_move_a_curve():
    sizes = 2.0 ** np.arange(10, 30)
    times = 1e-5 + sizes / 1e11
    times[0] *= 12
    curve = fit_curve("permute", None, sizes, times, lambda n: 3e-5 + n / 2e11)
    for size in (0, 2048, 3e6, 2**34):
        assert curve(size) == pytest.approx(1e-5 + size / 1e11, rel=0.05)


def test_matmuls_set_the_rate_of_their_dtype_and_scale_the_others():
    rows = [
        ComputeTiming("bfloat16", 2 * n**3, 6 * n**2, 4e-6 + max(2 * n**3 / 6e14, 3 * n**2 / 1e12))
        for n in range(128, 8192, 512)
    ]
    profile = fit(BASE, Timings(compute=rows), "Ours.")
    assert profile.flops == pytest.approx({"default": 6e14, "float32": 2e14}, rel=0.01)
    assert profile.matmul_latency == pytest.approx(4e-6, rel=0.05)
    assert origins(profile)["flops.float32"][0] == "extrapolated"
