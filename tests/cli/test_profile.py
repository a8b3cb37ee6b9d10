import sys

import pytest

from planner import Cluster, Profile
from planner.cli import main
from tests.profiling import samples


@pytest.fixture
def planner(tmp_path, monkeypatch, capsys):
    """Runs `planner profile ...` in an empty folder, for its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(["profile", *line.split()]), *capsys.readouterr())


def test_import_then_plan_with_it(planner, tmp_path):
    (tmp_path / "a.log").write_text(samples.log().partition("# Out")[0])
    (tmp_path / "b.csv").write_text(samples.table(samples.timed([(8, 1)], ["all_gather"])))
    status, out, err = planner("import a.log b.csv --base h100-sxm -o ours.toml")
    assert status == 0 and "a.log, line 20: this test is truncated" in err
    assert "Timings in a.log, b.csv" in out and "Error on held-out sizes" in out
    assert Profile.load("ours.toml").name == "ours"
    seconds = Cluster("ours.toml", num_hosts=2).collective_seconds("all_reduce", 1e8)
    assert seconds == pytest.approx(1.02e-3, rel=0.02)


def test_hardware_that_no_backend_knows(planner, tmp_path):
    (tmp_path / "a.log").write_text(samples.log(ranks=12, hosts=2))
    assert planner("import a.log --base generic -o new.toml")[0] == 0
    assert Cluster("new.toml", num_hosts=3).num_devices == 18


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import a.log -o old.toml", "Give --base"),
        ("import a.log gone.csv --base l40s -o old.toml", "gone.csv cannot be read"),
        ("import a.log --base l41s -o old.toml", "Did you mean 'l40s'"),
        ("import a.log --base l40s -o a.log", "one of the files"),
        ("import a.log --base l40s -o no/p.toml", "folder that does not exist"),
        ("import b.log --base l40s -o old.toml", "nothing to fit"),
        ("import long.txt --base l40s -o old.toml", "not a file of timings"),
        ("show", "Name a profile"),
        ("show tpu-v4 --plot", "no curves to draw"),
        ("show l40s --plot p.gif", "must end in .png"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(planner, tmp_path, line, message):
    files = {"a.log": samples.log(), "b.log": samples.log("broadcast"), "old.toml": "old"}
    files["long.txt"] = "x" * 200_000
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, _, err = planner(line)
    assert status == 1 and message in err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_list_and_show_tell_origins_and_errors(planner):
    rows = {line.split()[0]: line for line in planner("list")[1].splitlines()}
    assert "measured" in rows["h100-sxm"] and "% network" in rows["h100-sxm"]
    assert "specification" in rows["h100-pcie"] and "measured" not in rows["h100-pcie"]
    out = planner("show b200-sxm")[1]
    assert "openxla/xla (Apache-2.0)" in out and "held-out groups" in out
    assert "extrapolated" in next(line for line in out.splitlines() if "network.latency" in line)


def test_a_plot_has_the_timings_and_keeps_names_as_text(planner, tmp_path):
    (tmp_path / "a.log").write_text(samples.log())
    assert planner(r"import a.log --base generic -o p.toml --name ../$\x{<b>$")[0] == 0
    assert planner("show p.toml --plot p.svg")[0] == 0
    picture = (tmp_path / "p.svg").read_text()
    assert "dots are timed" in picture and "2 network x 8 host" in picture and "<b>" not in picture


def test_a_plot_without_matplotlib(planner, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in planner("show --plot l40s")[2]
