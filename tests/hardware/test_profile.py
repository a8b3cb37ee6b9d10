import dataclasses
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from planner import Cluster, PlannerError, Profile
from planner.backend import Link
from planner.hardware.curves import Curve, Extent, Group
from planner.hardware.provenance import Accuracy, Provenance

SAVED = Path(__file__).with_name("format_1.toml")
TEXT = SAVED.read_text()
KEPT = Profile(
    "kept",
    {"default": 4e14, "float32": 1e14},
    2e12,
    48 * 10**9,
    links=(Link("switch", 2e-6, 2e11, 4), Link("ethernet", 2e-5, 1.25e10)),
    backend="generic",
    platform="acme",
    device_kinds=("Acme X0", "Acme X0 lite"),
    source="A file as the first release saved it. Every later release must read it: do not edit.",
    extra={
        "resource": "ACME",
        "timings": [{"kind": "all_reduce", "bytes": [1024, 2**20], "seconds": [1e-5, 3e-5]}],
    },
    matmul_latency=3e-6,
    provenance=(
        Provenance("specification", "The data sheet.", {"memory_bandwidth": 2e12}),
        Provenance(
            "measured",
            "Our timings.",
            {"links.switch.latency": 2e-6, "links.switch.bandwidth": 1e11},
            (Accuracy("sizes", 20, 0.02, 0.11),),
        ),
    ),
    curves=(
        Curve(
            "all_reduce",
            Group((Extent("ethernet", 2, 1), Extent("switch", 4, 4, wraps=True)), workers=2),
            latency=1.5e-5,
            bandwidth=6e10,
            bytes=(1024, 2**20, 2**26),
            seconds=(1.6e-5, 4e-5, 1.2e-3),
            error=0.02,
            timed_bytes=(1024, 2**26),
            timed_seconds=(1.7e-5, 1.2e-3),
        ),
        Curve(
            "permute",
            Group((Extent("ethernet", 2, 2), Extent("switch", 1, 1))),
            latency=3e-5,
            bandwidth=1e10,
            bytes=(2**20,),
            seconds=(1.4e-4,),
            origin="extrapolated",
        ),
    ),
)
PLAIN = {
    "flops": 1e12,
    "memory_bandwidth": 1e11,
    "memory_bytes": 2**30,
    "axes": {"x": (1e-6, 1e10)},
}


def test_a_file_of_format_1_still_loads():
    assert Profile.load(SAVED) == KEPT


def test_a_file_of_format_1_still_means_the_same():
    pair = Cluster(SAVED, num_devices=2, num_hosts=2)
    assert pair.collective_seconds("permute", 2**20 + 1e9) == pytest.approx(0.10014)
    # Its switch was edited to twice the bandwidth that the curve was fitted at.
    assert Cluster(SAVED).collective_seconds("all_reduce", 2**26) == pytest.approx(6.07e-4, 1e-3)


def test_keys_may_be_in_any_letter_case(tmp_path):
    for key in ("format", "[flops]", "default", "latency =", "[[curves]]", '"permute"'):
        (tmp_path / "p.toml").write_text(TEXT.replace(key, key.upper()))
        assert Profile.load(tmp_path / "p.toml") == KEPT


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("memory_bandwidth = 2e12", "memory_bandwith = 2e12"),
        ("latency = 2e-05", "latency = -2e-05"),
        ("latency = 2e-05, ", ""),
        ("float32 = 1e14", "float32 = nan"),
        ("float32 = 1e14", "float32 = 1,5e14"),
        ("float32 = 1e14", "float32 ="),
        ("resource =", "resuorce ="),
        ('resource = "ACME"', "devices_per_host = -4"),
        ("1.6e-05, 4e-05", "1.6e-05, -4e-05"),
        ("1.6e-05, 4e-05", "1,6e-05, 4e-05"),
        ("1.6e-05, 4e-05", "1.6e-05, 1e-05"),
        ('"permute"', '"permuet"'),
        ('[[curves]]\ncollective = "permute"', "[[curves]]"),
        ('link = "switch", size = 1', 'link = "swatch", size = 1'),
        ('"links.switch.latency" = 2e-06', '"links.switch.latency" = nan'),
        ("p90", "p99"),
    ],
)
def test_a_bad_figure_or_key_is_refused_with_its_line(old, new, tmp_path):
    line = TEXT[: TEXT.index(old)].count("\n") + 1
    (tmp_path / "bad.toml").write_text(TEXT.replace(old, new, 1))
    with pytest.raises(PlannerError, match=rf"bad\.toml: .*line {line}\b"):
        Profile.load(tmp_path / "bad.toml")


@pytest.mark.parametrize("profile", [KEPT, Profile.from_axes(**PLAIN)], ids=["links", "axes"])
def test_saving_loses_nothing(profile, tmp_path):
    profile.save(tmp_path / "p.toml")
    loaded = Profile.load(str(tmp_path / "p.toml"))
    assert loaded == profile == pickle.loads(pickle.dumps(profile))
    assert hash(loaded) == hash(profile)
    assert os.listdir(tmp_path) == ["p.toml"]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "p.toml"
    KEPT.save(path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PlannerError, match=r"p\.toml.*No space left"):
        Profile.from_axes(**PLAIN).save(path)
    assert Profile.load(path) == KEPT
    assert os.listdir(tmp_path) == ["p.toml"]


@pytest.mark.parametrize("name", ["missing/p.toml", "."])
def test_saving_where_no_file_can_be(name, tmp_path):
    with pytest.raises(PlannerError, match="cannot be written"):
        KEPT.save(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding, tmp_path):
    (tmp_path / "p.toml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert Profile.load(tmp_path / "p.toml") == KEPT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2\nlater = 1", "format 2.*Upgrade"),
        ("format = 1", "", "lacks the field 'format'"),
        ("format = 1", 'format = "1"', "format must be a whole number"),
        ("memory_bandwidth", "memory_bandwith", "Did you mean 'memory_bandwidth'"),
        ("memory_bytes = 48000000000", "", "lacks the field 'memory_bytes'"),
        ("48000000000", '"48GB"', "memory_bytes must be a positive.*bytes, not '48GB'"),
        ("48000000000", "true", "memory_bytes must be"),
        ("48000000000", "9" * 400, "memory_bytes must be"),
        ("48000000000", "9" * 5000, "not valid TOML"),
        ("= 1.25e10", "= nan", r"links\[1\]\.bandwidth must be"),
        ("latency = 2e-06", "latency = -1", r"links\[0\]\.latency must be zero or a positive"),
        ("latency = 2e-06, ", "", r"links\[0\] lacks the field 'latency'"),
        ("1.25e10 }", "1e10, devices = 6 }", "not a multiple of the 4"),
        ("default =", "bfloat16 =", "flops lacks 'default'"),
        ("float32 =", "bf16 =", "'bf16', which is not a dtype"),
        ('[\n    "Acme X0",\n    "Acme X0 lite",\n]', '"Acme X0"', "device_kinds must be a list"),
        ("[flops]", "[axes.x]\nlatency = 0\nbandwidth = 1\n[flops]", "either links or axes"),
        ('"ACME"', "2024-01-01", r"extra\.resource must be a number, string"),
        ('"ACME"', "[" * 20 + "]" * 20, "nested more than"),
        ('"ACME"', "[" * 5000 + "]" * 5000, "nested more than|not valid TOML"),
        ('"ACME"', '"' + "a" * 2**22 + '"', "too large"),
        ("format = 1", "format =\xa01", r"line 1.*'format =\\xa01'"),
        ("[flops]", "[flops", r"not valid TOML.*line 18"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_file_and_the_field(old, new, message, tmp_path):
    assert old in TEXT
    (tmp_path / "bad.toml").write_text(TEXT.replace(old, new, 1), encoding="utf-8")
    with pytest.raises(PlannerError, match=rf"bad\.toml: .*({message})"):
        Profile.load(tmp_path / "bad.toml")


def test_files_that_are_no_profile(tmp_path):
    (tmp_path / "binary").write_bytes(b"\x80\x04\x95")
    for name, message in [("binary", "not UTF-8"), ("gone.toml", "No such file"), ("", "read")]:
        with pytest.raises(PlannerError, match=message):
            Profile.load(tmp_path / name)
    with pytest.raises(PlannerError, match="a name, a path or a Profile"):
        Profile.load(3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"flops": 0}, "flops must be a positive"),
        ({"memory_bandwidth": math.inf}, "memory_bandwidth must be"),
        ({"memory_bytes": -1}, "memory_bytes must be"),
        ({"axes": {}}, "axes is empty"),
        ({"axes": [("x", 1, 2)]}, "axes must be a table"),
        ({"axes": {"x": 1e9}}, r"axes\.x must be a pair"),
        ({"axes": {"x": (1e-6, 0)}}, r"axes\.x\.bandwidth must be"),
        ({"axes": {"x": (math.nan, 1)}}, r"axes\.x\.latency must be"),
    ],
)
def test_from_axes_checks_its_figures(change, message):
    with pytest.raises(PlannerError, match=message):
        Profile.from_axes(**PLAIN | change)


def test_from_axes_takes_numpy_numbers_and_no_latency():
    figures = {"memory_bytes": np.float32(2**30), "axes": {"x": [np.int64(0), np.float64(1e9)]}}
    profile = Profile.from_axes(**PLAIN | figures)
    assert profile.memory_bytes == 2**30 and profile.axes["x"] == Link("x", 0.0, 1e9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": " "}, "name must be a string that is not empty"),
        ({"links": set(KEPT.links)}, "links must be a list"),
        ({"links": [Link("switch", 0, 1, True)]}, r"links\[0\]\.devices must be a whole number"),
    ],
)
def test_a_profile_that_is_made_in_code_is_checked(change, message):
    with pytest.raises(PlannerError, match=message):
        dataclasses.replace(KEPT, **change)


def test_a_provenance_needs_no_source(tmp_path):
    (tmp_path / "p.toml").write_text(TEXT.replace('source = "The data sheet."', ""))
    assert Profile.load(tmp_path / "p.toml").provenance[0].source == ""


def test_a_name_wins_over_a_file_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cpu", "mine"):
        dataclasses.replace(KEPT, name="from a file").save(name)
    assert Profile.load("cpu").name == "cpu"
    assert Profile.load("./cpu").name == Profile.load("mine").name == "from a file"


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(PlannerError, match=r"Did you mean 'h100-sxm'.*cpu.*tpu-v5e"):
        Profile.load("H100_SXM")


@pytest.mark.slow
def test_names_are_found_by_the_first_call_of_a_process():
    code = "import planner; print(planner.Profile.load('tpu-v5e').memory_bytes)"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 16 * 2**30
