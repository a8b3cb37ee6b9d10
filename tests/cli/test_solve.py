"""`planner solve`."""

import gzip
import json
import subprocess
import sys

import pytest

from benchmarks.iopddl_check import check
from planner.cli import main
from planner.solver import write_iopddl
from tests.solver.problems import frustrated_problem
from tests.solver.test_iopddl import TEXT, changed


@pytest.mark.slow
def test_prints_cost_bound_and_last_the_answer_without_jax(tmp_path):
    (path := tmp_path / "no-suffix").write_bytes(gzip.compress(TEXT.encode()))
    code = "import sys; from planner.cli import main; sys.exit(main() or 'jax' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "solve", path], capture_output=True, text=True, check=True
    )
    lines = ["status: optimal", "cost: 15", "bound: 15", "gap: 0.0000%", "peak: 8", "[1, 0, 0]"]
    assert done.stdout.splitlines() == lines
    assert not done.stderr


def test_the_cost_is_exact_beyond_floats(tmp_path, capsys):
    (path := tmp_path / "p.json").write_text(changed(["nodes", "costs", 2], [10**17 + 1]))
    assert main(["solve", str(path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == f"cost: {check(path, json.loads(lines[-1]))}"
    assert int(lines[2].removeprefix("bound: ")) <= 10**17 + 9


def test_the_time_limit_gives_a_valid_answer_and_its_gap(tmp_path, capsys):
    write_iopddl(frustrated_problem(300, degree=6), path := tmp_path / "p.json")
    assert main(["solve", str(path), "--time-limit", "0.5"]) == 0
    *lines, answer = capsys.readouterr().out.splitlines()
    fields = dict(line.split(": ") for line in lines)
    assert fields["status"] == "time limit"
    assert 0 < int(fields["bound"]) < int(fields["cost"]) == check(path, json.loads(answer))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (changed(["usage_limit"], 1), "infeasible"),
        (changed(["nodes", "usages"], ...), "problem.nodes.usages is missing"),
    ],
    ids=["infeasible", "malformed"],
)
def test_an_error_is_one_line_and_no_answer(tmp_path, capsys, text, message):
    (path := tmp_path / "p.json").write_text(text)
    assert main(["solve", str(path)]) == 1
    output, error = capsys.readouterr()
    assert not output
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize("option", ["--time-limit=0", "--time-limit=nan", "--tolerance=5%"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["solve", "p.json", option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err
