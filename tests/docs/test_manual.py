"""The README and the pages under docs/: their links, their commands and their code."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

import planner
from planner import Cluster, cli
from tests.backends.compilers import require
from tests.docs import reader
from tests.docs.pages import PAGES, ROOT, blocks, prose


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.stem for page in pages])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def commands(page):
    """The arguments of each `planner` command in a block."""
    lines = (line for block in blocks(page, "sh", "console") for line in block.code.splitlines())
    found = (re.search(r"(?:^|[ /])planner (\w.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", prose(PAGES[0])))
    assert listed == {page.name for page in PAGES[1:]}


def missing_paths(text):
    """Those in the repository, or within `planner/`. A bare file name may be in any package."""
    within = "|".join(each.name for each in ROOT.glob("planner/[a-z]*/"))
    tops = r"planner|tests|backends_\w+|benchmarks|examples|\.ci"
    paths = re.findall(rf"(?<![\w/.-])(?:\./)?((?:{tops})/(?:[\w/.-]*\w)?)", text)
    paths += re.findall(rf"`((?:{within})/[\w/.]*|[\w/]+\.py)`", text)
    return {
        path
        for path in paths
        if not (ROOT / path).exists() and not (ROOT / "planner" / path).exists()
        if "/" in path or not any(ROOT.glob(f"planner/**/{path}"))
    }


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_the_files_and_modules_that_are_named_exist(page):
    text = page.read_text()
    assert missing_paths(text) == set()
    for name in re.findall(r"python -m (benchmarks[\w.]*)", text):
        assert importlib.util.find_spec(name), name


def test_a_missing_path_is_caught():
    there = "`tests/docs`, `schedule/`, `graph/ir.py`, `ir.py`, `state/params`, `pytest tests/api`."
    gone = {"tests/gone", "backends_tpu/gone.py", "api/ir.py", "searching/gone/", "gone.py"}
    assert missing_paths(there + " ".join(f"`{path}`" for path in gone)) == gone
    assert missing_paths("`pytest -m slow tests/gone`") == {"tests/gone"}


def test_the_architecture_lists_the_packages_in_their_order():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    section = prose(ROOT / "docs/architecture.md").partition("## Packages")[2]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    listed = [row.replace("`", "").replace(", ", " | ") for row in rows]
    assert listed == contracts["contracts"][0]["layers"]


def test_the_classes_that_the_architecture_names_exist():
    named = set(re.findall(r"`([A-Z][a-z]\w*)`", prose(ROOT / "docs/architecture.md")))
    code = "".join(file.read_text() for file in ROOT.glob("planner/**/*.py"))
    assert named and named - set(re.findall(r"^class (\w+)", code, re.MULTILINE)) == set()


def test_the_tests_that_are_named_exist():
    named = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", prose(page))}
    code = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    assert named and named - set(re.findall(r"def (test_\w+)", code)) == set()


def test_the_pages_that_the_code_points_to_exist():
    folders = ("planner", "backends_*", "benchmarks", "examples")
    code = "".join(file.read_text() for each in folders for file in ROOT.glob(f"{each}/**/*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", code))
    assert named and {name for name in named if not (ROOT / name).exists()} == set()


def test_the_commands_flags_exist():
    found = [command for page in PAGES for command in commands(page)]
    assert {"search", "solve", "profile"} <= {
        cli.parser().parse_args(command).command for command in found
    }


def test_the_examples_of_formats_load(tmp_path, capsys):
    def written(name, *parts):
        (tmp_path / name).write_text("\n".join(each.code for each in parts))
        return str(tmp_path / name)

    page, api = ROOT / "docs/profiles.md", ROOT / "docs/api.md"
    profile = written("acme.toml", *blocks(page, "toml"))
    assert planner.Profile.load(profile).name == "acme-x1"
    assert cli.main(["solve", written("problem.json", *blocks(api, "json"))]) == 0
    (shown,) = blocks(api, "console")
    assert capsys.readouterr().out == shown.code.partition("\n")[2]
    tables = [written(f"{n}.csv", each) for n, each in enumerate(blocks(page, "csv"))]
    options = ["--base", "h100-sxm", "-o", str(tmp_path / "ours.toml")]
    assert len(tables) == 2 and cli.main(["profile", "import", *tables, *options]) == 0


def test_a_wrong_example_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- not run: no hosts -->\n```python\n1 / 0\n```\n\n```python\n[][0]\n```\n")
    with pytest.raises(IndexError) as caught:
        reader.run(page, {})
    assert caught.traceback[-1].lineno + 1 == 7
    page.write_text("```pycon\n>>> 1 + 1\n3\n```\n")
    with pytest.raises(AssertionError, match="other output"):
        reader.run(page, {})


def stale_lines(page, printed):
    """The lines of output that a page shows, and that were not printed with figures within 5%."""

    def parts(line):
        number = r"[+-]?\d[\d.]*"
        return re.sub(number, "", line).split(), list(map(float, re.findall(number, line)))

    def is_printed(words, figures):
        close = pytest.approx(figures, rel=0.05, abs=0.5)
        return any(each == (words, close) for each in map(parts, printed.splitlines()))

    shown = (line for block in blocks(page, "text") for line in block.code.splitlines())
    return [line for line in shown if line.strip() != "..." and not is_printed(*parts(line))]


def test_stale_output_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```text\ntime  300 ms\n...\nmemory 9 GiB\ndata parallel\n```\n")
    printed = "time 305 ms\nmemory 12 GiB\ntensor parallel"
    assert stale_lines(page, printed) == ["memory 9 GiB", "data parallel"]


@pytest.fixture
def python(tmp_path):
    """Runs in a new process, and in a folder of its own that has the examples."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {**os.environ, "HOME": str(tmp_path), "PYTHONPATH": path}

    def run(*arguments):
        options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *arguments], timeout=900, **options)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout

    return run


@pytest.mark.slow
@each([page for page in PAGES if blocks(page, "python", "pycon")])
def test_the_python_runs(page, python):
    if any(".verify()" in block.code for block in blocks(page, "python")):
        require(Cluster("tpu-v5e", topology="2x2"))
    printed = python("-m", "tests.docs.reader", page)
    if page.stem == "tutorial":
        assert stale_lines(page, printed) == []


@pytest.mark.slow
@each(
    [
        page
        for page in PAGES
        if any(command[0] == "search" for command in commands(page))
        if page.stem != "maxtext"  # tests/production has its packages, and runs it
    ]
)
def test_the_searches_from_the_shell_run(page, python):
    code = "import sys; from tests.backends.compilers import go_offline; go_offline();"
    code += "from planner.cli import main; sys.exit(main())"
    for command in commands(page):
        assert command[0] != "search" or "predicted time" in python("-c", code, *command)
