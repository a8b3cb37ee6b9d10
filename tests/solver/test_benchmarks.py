"""The benchmarks' baseline and checker are themselves right."""

import json
import math

import pytest

from benchmarks.alpa_formulation import solve_with_alpa
from benchmarks.iopddl_check import InvalidAnswer, check
from tests.solver.problems import frustrated_problem, optimum
from tests.solver.test_iopddl import EXAMPLE


@pytest.mark.slow
def test_alpas_formulation_finds_the_optimum():
    problem = frustrated_problem(6, choices=3)
    assert solve_with_alpa(problem, 60).cost == optimum(problem)


def test_alpas_formulation_is_stopped_at_its_deadline():
    assert solve_with_alpa(frustrated_problem(200), 0.1)[:3] == (None, math.inf, 0.1)


def test_the_checker_accepts_only_valid_answers(tmp_path):
    (path := tmp_path / "p.json").write_text(json.dumps(EXAMPLE))
    assert check(path, [0, 1, 0]) == 16
    for answer, fault in [
        ([0, 0, 0], "uses 14 at time 2"),
        ([0, 2, 0], "forbidden"),
        ([0, -1, 0], "no strategy -1"),
        ([0, 1], "2 strategies for 3 nodes"),
    ]:
        with pytest.raises(InvalidAnswer, match=fault):
            check(path, answer)
