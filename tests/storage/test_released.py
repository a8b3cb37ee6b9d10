"""Plans that a release saved open with no search, and with the same layouts and traffic."""

import json

import jax
import pytest

import planner
from tests.helpers import assert_same
from tests.storage.released import choices
from tests.storage.released.programs import ARGS, FOLDER, PROGRAMS, facts, mesh
from tests.storage.steps import no_solve


@pytest.mark.skipif(
    not FOLDER.exists(), reason=f"No release saved plans with jax {jax.__version__}."
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_opens_whole_and_can_be_saved_again(name, tmp_path):
    said, fn = json.loads((FOLDER / "facts.json").read_text())[name], PROGRAMS[name]
    with no_solve():
        step = planner.load(FOLDER / f"{name}.json", fn, mesh())
        step.plan(*ARGS).save(tmp_path / "again.json")
        again = planner.load(tmp_path / "again.json", fn, mesh())
        assert facts(step.plan(*ARGS)) == facts(again.plan(*ARGS)) == said
    with jax.set_mesh(mesh()):
        expected = jax.jit(fn)(*ARGS)
    assert_same(step(*ARGS), expected)
    assert "Plan for" in str(step.plan(*ARGS)) and step.plan(*ARGS).explain()


@pytest.mark.skipif(
    not choices.FOLDER.exists(), reason=f"No release saved plans with jax {jax.__version__}."
)
@pytest.mark.parametrize("name", choices.FIELDS)
def test_a_plan_that_rewrites_its_program_opens_whole(name, quick_compiles):
    said = json.loads((choices.FOLDER / "facts.json").read_text())[name]
    file, args = choices.FOLDER / f"{name}.json", choices.arguments()
    assert set(choices.FIELDS[name]) <= set(json.loads(file.read_text())["program"])
    with no_solve():
        step = planner.load(file, choices.step, mesh())
        assert choices.facts(step.plan(*args)) == said
    assert_same(step(*args), jax.jit(choices.step)(*choices.arguments()), 2e-3)
