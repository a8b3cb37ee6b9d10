"""A saved plan gives the same module with no search, and only for the call that it was made for."""

import functools
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama
from planner.graph import build
from planner.storage import documents, saving
from tests.helpers import EAGER, abstract_mesh, array, assert_same, at_random, mesh_of, plain
from tests.lowering.programs import random_program
from tests.storage.steps import ARGS, no_solve, searched, step


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "plan.json"
    plan = searched().plan(*ARGS)
    plan.save(path)
    return path, plan


def reloaded(plan, path, fn, mesh, *args, **options):
    plan.save(path)
    with no_solve():
        again = planner.load(path, fn, mesh, **options).plan(*args)
    assert again.lower().as_text() == plan.lower().as_text()
    assert (again.collectives, again.peak_bytes) == (plan.collectives, plan.peak_bytes)
    assert again.seconds == pytest.approx(plan.seconds, rel=1e-11)
    return again


def test_a_loaded_plan_runs_donates_and_saves_as_the_same_file(saved, tmp_path):
    path, plan = saved
    again = reloaded(plan, tmp_path / "a.json", step, mesh_of(2, 4), *ARGS, profile=EAGER)
    again.save(tmp_path / "b.json")
    assert (tmp_path / "b.json").read_text() == path.read_text()
    assert str(again) == str(plan)
    weights = jax.device_put(ARGS[0], plan.in_shardings[0])
    assert_same(planner.load(path, step, mesh_of(2, 4))(weights, ARGS[1]), step(*ARGS))
    assert weights["first"].is_deleted()


@pytest.mark.parametrize("seed", range(5))
def test_any_plan_of_a_random_program_comes_back(seed, tmp_path):
    fn, args = random_program(seed)
    mesh = abstract_mesh(*[(2, 4), (2, 2, 2), (8,)][seed % 3])
    with at_random(seed):
        plan = planner.search(fn, mesh, profile=EAGER).plan(*args)
    reloaded(plan, tmp_path / "plan.json", fn, mesh, *args, profile=plain())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"disable": ["deferred_reduction"], "memory_limit": "600kB"}]
)
def test_what_constraints_and_the_limit_decided_needs_neither_again(options, tmp_path):
    case, mesh = llama.build(llama.Config(batch=8, sequence=4), abstract=True), abstract_mesh(8)
    options |= {"constraints": [planner.DataParallel("batch", zero=3)], "donate_argnums": 0}
    plan = planner.search(case.step, mesh, profile=plain(), **options).plan(*case.args)
    reloaded(plan, tmp_path / "plan.json", case.step, mesh, *case.args, profile=plain())


def test_a_plan_for_a_cluster_runs_on_its_devices(tmp_path):
    cluster = planner.Cluster("cpu", num_devices=8).with_mesh(x=2, y=4)
    pins = [planner.Pin("*/first", P("x", "y"))]
    planner.search(step, cluster, constraints=pins).plan(*ARGS).save(tmp_path / "plan.json")
    with no_solve():
        result = planner.load(tmp_path / "plan.json", step, mesh_of(2, 4, explicit=True))(*ARGS)
    assert result[0]["first"].sharding.spec == P("x", "y")
    assert_same(result, step(*ARGS))


def test_what_was_disabled_in_another_backend_is_no_obstacle(tmp_path):
    off = ["overlap", "whole_collectives"]
    priced = planner.search(step, mesh_of(2, 4), profile="tpu-v5e", disable=off)
    priced.plan(*ARGS).save(tmp_path / "plan.json")
    loaded = planner.load(tmp_path / "plan.json", step, mesh_of(2, 4)).plan(*ARGS)
    assert saving.document_of(loaded._data)["options"]["disable"] == ["overlap"]


def test_static_arguments_and_frameworks_are_remembered(tmp_path):
    def scaled(model, x, times):
        return model(x) * times

    x, mesh, path = array(8), mesh_of(4), tmp_path / "plan.json"
    for search, model, options in (
        (planner.nnx_search, nnx.Linear(8, 8, rngs=nnx.Rngs(0)), {"static_argnums": 2}),
        (planner.filter_search, eqx.nn.Linear(8, 8, key=jax.random.key(0)), {}),
    ):
        search(scaled, mesh, profile=EAGER, **options).plan(model, x, 3).save(path)
        with no_solve():
            assert_same(planner.load(path, scaled, mesh)(model, x, 3), scaled(model, x, 3))


def test_another_mesh_shape_or_program_is_refused_with_what_differs(saved):
    path, _ = saved
    with pytest.raises(planner.PlannerError, match=r"'x': 2, 'y': 4}, and this one is {'x': 4, 'y"):
        planner.load(path, step, mesh_of(4, 2))
    with pytest.raises(planner.PlannerError, match=r"of 8 devices, and Cluster.* has 16"):
        planner.load(path, step, planner.Cluster("h100-sxm", num_hosts=2))
    with pytest.raises(planner.PlannerError, match=r"batch is float32\[8, 16\], and was .*24, 16"):
        planner.load(path, step, mesh_of(2, 4)).plan(ARGS[0], array(8, 16))
    with pytest.raises(
        planner.PlannerError, match=r"has tanh where this one has sin, at .*steps.py"
    ):
        planner.load(path, functools.partial(step, activation=jnp.sin), mesh_of(2, 4)).plan(*ARGS)


def test_demands_that_the_saved_plan_does_not_meet_are_refused(saved):
    path, plan = saved
    load = functools.partial(planner.load, path, step, mesh_of(2, 4))
    with pytest.raises(planner.PlannerError, match=r"lays batch out as .* against Pin"):
        other = P() if plan.in_shardings[1].spec != P() else P("x")
        load(constraints=[planner.Pin("batch", other)]).plan(*ARGS)
    with pytest.raises(planner.PlannerError, match="against Forbid"):
        load(constraints=[planner.Forbid(plan.collectives[0].kind)]).plan(*ARGS)
    with pytest.raises(planner.DoesNotFit):
        load(memory_limit=plan.peak_bytes - 1).plan(*ARGS)


def test_under_another_jax_the_layouts_are_kept_and_the_inside_is_planned_again(tmp_path):
    pins = [planner.Pin("*/first", P(None, ("y", "x"))), planner.Pin("batch", P(None, "x"))]
    plan = searched(constraints=pins).plan(*ARGS)
    plan.save(path := tmp_path / "plan.json")
    content = json.loads(path.read_text())
    content["program"]["jax"] = "0.9.0"
    del content["checksum"]
    documents.write(path, documents.sealed(content))

    newer = functools.partial(step, activation=lambda x: -jnp.tanh(-x))
    loaded = planner.load(path, newer, mesh_of(2, 4))
    with pytest.warns(planner.PlannerWarning, match="saved with jax 0.9.0"):
        assert loaded.plan(*ARGS).in_shardings == plan.in_shardings
    assert_same(loaded(*ARGS), step(*ARGS))
    other = functools.partial(step, activation=lambda x: x @ x.T @ x)
    with pytest.raises(planner.PlannerError, match="another program"):
        planner.load(path, other, mesh_of(2, 4)).plan(*ARGS)


def test_a_planner_that_builds_another_graph_plans_the_inside_again(saved, monkeypatch):
    def swapped(self, eqn, operands, *rest, primitive=build._Builder.primitive):
        return primitive(self, eqn, operands[:: -1 if eqn.primitive.name == "mul" else 1], *rest)

    path, plan = saved
    monkeypatch.setattr(build._Builder, "primitive", swapped)
    loaded = planner.load(path, step, mesh_of(2, 4))
    with pytest.warns(planner.PlannerWarning, match="another version of the planner"):
        assert loaded.plan(*ARGS).in_shardings == plan.in_shardings


@pytest.mark.filterwarnings("ignore:.*planned again:planner.errors.PlannerWarning")
@pytest.mark.parametrize(
    ("name", "spec"),
    [("format_1.json", P("x", "y")), ("format_1_with_timeline.json", P(None, ("y", "x")))],
)
def test_a_file_of_format_1_opens(name, spec):
    path = Path(__file__).with_name(name)
    loaded = planner.load(path, step, mesh_of(2, 4))
    current = saving.document_of(searched().plan(*ARGS)._data)["program"]["planned"]
    if json.loads(path.read_text())["program"]["planned"] == current:
        with no_solve():
            loaded.plan(*ARGS)
    assert loaded.plan(*ARGS).in_shardings[0]["first"].spec == spec
    assert_same(loaded(*ARGS), step(*ARGS))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
    ],
)
def test_a_file_that_an_editor_saved_loads(saved, resave, tmp_path):
    (tmp_path / "plan.json").write_bytes(resave(saved[0].read_text()))
    assert planner.load(tmp_path / "plan.json", step, mesh_of(2, 4)).plan(*ARGS).collectives


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace("\n ]", "\n<<<<<<< ours\n ]", 1), "merge conflict"),
        (lambda text: text.replace('"tanh"', '"sin"'), "checksum"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (lambda text: "[1, 2]", "no field 'format'"),
        (lambda text: "[" * 10**6, "nested too deeply"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(saved, damage, cause, tmp_path):
    (tmp_path / "plan.json").write_text(damage(saved[0].read_text()))
    with pytest.raises(planner.PlannerError, match=f"plan.json cannot be loaded: .*{cause}"):
        planner.load(tmp_path / "plan.json", step, mesh_of(2, 4))


def test_a_save_that_fails_loses_nothing(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "plan.json").write_text("the old plan")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(planner.PlannerError, match="No space left"):
        saved[1].save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["the old plan"]


def test_what_load_and_save_cannot_reach_is_named(saved):
    path, plan = saved
    with pytest.raises(planner.PlannerError, match="profile 'plain', which is not installed"):
        planner.load(path, step, abstract_mesh(2, 4))
    with pytest.raises(planner.PlannerError, match="not a URL"):
        plan.save("gs://bucket/plan.json")


@pytest.mark.parametrize("options", [{}, {"profile": EAGER}])
def test_with_no_mesh_the_saved_axes_are_laid_on_the_attached_devices(saved, options):
    path, plan = saved
    with no_solve():
        loaded = planner.load(path, step, **options)
        assert_same(loaded(*ARGS), step(*ARGS))
    assert loaded.plan(*ARGS).mesh.shape == plan.mesh.shape
