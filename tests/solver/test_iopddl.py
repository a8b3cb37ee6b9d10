"""Reading and writing the contest's format."""

import copy
import gzip
import json
import math

import numpy as np
import pytest

from planner.errors import PlannerError
from planner.solver import packed_json, read_iopddl, solve, write_iopddl
from planner.solver.iopddl import read_instance
from tests.solver.problems import optimum, random_problem

EXAMPLE = {
    "problem": {
        "name": 'with [1, 2] and \\" inside',
        "nodes": {
            "intervals": [[0, 3], [2, 5], [4, 4]],
            "costs": [[1, 5], [2, 4, 10**18], [7]],
            "usages": [[8, 2], [6, 1, 0], [99]],
        },
        "edges": {"nodes": [[0, 1], [2, 1]], "costs": [[0, 3, 0, 1, 0, 0], [0, 1, 0]]},
        "usage_limit": 9,
    }
}
TEXT = json.dumps(EXAMPLE, indent=1)


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "problem.json"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_iopddl(path)

    return read


def changed(path, value):
    document = parent = copy.deepcopy(EXAMPLE)
    *keys, last = ["problem", *path]
    for key in keys:
        parent = parent[key]
    if value is ...:
        del parent[last]
    else:
        parent[last] = value
    return json.dumps(document)


@pytest.mark.parametrize("chunk", [7, 1 << 20])
@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        json.dumps(EXAMPLE, separators=(",", ":"), sort_keys=True).encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode("utf-8-sig")),
        TEXT.replace(str(10**18), "1e18").replace("99", "99.0").encode(),
    ],
    ids=["indented", "compact", "bom-crlf", "utf-16", "gzip", "floats"],
)
def test_every_spelling_gives_the_same_problem(read, monkeypatch, data, chunk):
    monkeypatch.setattr(packed_json, "_CHUNK", chunk)
    problem = read(data)
    assert [costs.tolist() for costs in problem.costs] == [[1, 5], [2, 4, math.inf], [7]]
    assert problem.edges[0].costs.tolist() == [[0, 3, 0], [1, 0, 0]]
    assert [usage[:3] for usage in problem.usages] == [(0, 0, 3), (1, 2, 5)]
    assert problem.limit == 9


def test_equal_rows_share_one_array(read):
    problem = read(changed(["edges"], {"nodes": [[0, 1]] * 2, "costs": [[1, 2, 3, 4, 5, 6]] * 2}))
    assert problem.edges[0].costs is problem.edges[1].costs


def test_the_limit_is_optional(read):
    assert read(changed(["usage_limit"], ...)).limit is None


def test_costs_stay_exact_beyond_floats(tmp_path):
    (path := tmp_path / "p.json").write_text(changed(["nodes", "costs", 2], [10**17 + 1]))
    assert read_instance(path).exact_cost([0, 1, 0]) == 10**17 + 1 + 1 + 4 + 3 + 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "the file is empty"),
        ("[]", 'the top level must be an object with the key "problem"'),
        (changed(["edges"], ...), "problem.edges is missing"),
        (changed(["nodes", "costs"], [1, 2, 3]), "problem.nodes.costs must be a list of lists"),
        (changed(["nodes", "costs", 1], []), "problem.nodes.costs[1] has 0 entries"),
        (changed(["nodes", "costs", 1], 4), "problem.nodes.costs[1] must be a list"),
        (changed(["nodes", "costs", 1, 2], -1), "problem.nodes.costs[1][2] must be an integer"),
        (changed(["nodes", "costs", 1, 0], 0.5), "problem.nodes.costs[1][0] must be an integer"),
        (changed(["nodes", "costs", 0, 1], "5"), "problem.nodes.costs[0][1] must be an integer"),
        (changed(["nodes", "costs", 0, 1], True), "problem.nodes.costs[0][1] must be an integer"),
        (changed(["nodes", "costs", 0, 1], math.nan), "not NaN"),
        (changed(["nodes", "usages", 0], [1]), "problem.nodes.usages[0] has 1 entries"),
        (changed(["nodes", "intervals"], [[0, 1]]), "problem.nodes.intervals has 1 entries"),
        (changed(["nodes", "intervals", 2], [1]), "problem.nodes.intervals[2] must be a pair"),
        (changed(["edges", "nodes", 1], [3, 0]), "problem.edges.nodes[1] must be a pair"),
        (changed(["edges", "costs", 1], [0]), "problem.edges.costs[1] has 1 entries"),
        (changed(["usage_limit"], "9"), "problem.usage_limit must be an integer"),
        (TEXT.replace("99", "9 9"), "problem.nodes.usages[2] is not a valid JSON list"),
        (TEXT.replace('"name"', '"usage_limit"'), 'the key "usage_limit" appears twice'),
        (TEXT[:-3], f'near line {TEXT[:-3].count(chr(10)) + 1}, after the key "usage_limit"'),
        (gzip.compress(TEXT.encode())[:-20], "the gzip data is damaged"),
        ("// note\n" + TEXT, "near line 1: Expecting value, but found '// note'"),
        (TEXT + "\x001\x00", "the file is not text"),
        (b"\x89PNG\r\n\x1a\n", "not UTF-8 text"),
        ("[" * 100_000, "more than 32 levels of nesting"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_malformed_file_names_the_field(read, data, message):
    with pytest.raises(PlannerError) as error:
        read(data)
    assert message in str(error.value)
    assert "problem.json" in str(error.value)


@pytest.mark.parametrize(
    "filler",
    [
        b"[" + b"1," * 5000 + b"1],",
        *(pytest.param(text, marks=pytest.mark.slow) for text in (b" ", b"[1],")),
    ],
    ids=["rows", "spaces", "lists"],
)
def test_a_gzip_bomb_is_refused(read, filler):
    member = gzip.compress(filler * (2**22 // len(filler)))
    with pytest.raises(PlannerError, match="too large"):
        read(member * 2500)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PlannerError, match=r"nothing\.json: cannot read the file"):
        read_iopddl(tmp_path / "nothing.json")


def test_a_written_problem_has_the_same_optimum(tmp_path):
    checked = 0
    for seed in range(20):
        problem = random_problem(seed, max_nodes=5)
        if (best := optimum(problem)) == math.inf:
            continue
        write_iopddl(problem, path := tmp_path / "p.json.gz")
        document = json.loads(gzip.decompress(path.read_bytes()))["problem"]
        assert all(type(cost) is int for row in document["nodes"]["costs"] for cost in row)
        cost = solve(read_iopddl(path)).cost
        assert cost / document["cost_scale"] == pytest.approx(best, rel=1e-9, abs=0)
        checked += 1
    assert checked > 5
    assert [file.name for file in tmp_path.iterdir()] == ["p.json.gz"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "p.json").write_text("old")
    problem = random_problem(0)
    problem.costs[0][0] = np.nan
    with pytest.raises(PlannerError, match="NaN"):
        write_iopddl(problem, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    with pytest.raises(PlannerError, match="json cannot be written"):
        write_iopddl(random_problem(0), tmp_path / "no" / "p.json")
