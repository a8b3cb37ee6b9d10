"""`plan.what_if` and `plan.diff`."""

import dataclasses
from unittest import mock

import jax
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama
from planner import BatchOn, DataParallel, Forbid, IgnoreAnnotations, Pin
from planner.runtime import sources
from tests.helpers import EAGER, abstract_mesh, array, assert_same, mesh_of, shaped
from tests.report.steps import PROFILE, arguments, forward, planned, section, train


def specs(plan):
    return [each.spec for each in jax.tree.leaves(plan.in_shardings)]


def test_a_whole_hand_layout_is_priced_as_a_search_would_price_it():
    hand = BatchOn("b", "x"), Pin("*/p", P(None, "y")), Pin("*/q", P("y"))
    mesh = abstract_mesh(2, 2)
    plan = planned(mesh=mesh)
    before = str(plan)
    other, direct = plan.what_if(*hand), planned(*hand, mesh=mesh)
    assert other.seconds == direct.seconds >= plan.seconds and specs(other) == specs(direct)
    assert "Against the plan that it came from: time" in str(other) and str(plan) == before


def test_earlier_demands_hold_unless_they_are_contradicted():
    plan = planned(Pin("*/p", P()), Pin("*/q", P("x")), Forbid("all_to_all"))
    other = plan.what_if(Pin("*/q", P(None, "x")))
    assert specs(other)[:2] == [P(), P(None, "x")]
    assert f"{Pin('*/q', P('x'))!r} gave way" in str(other) and str(other).count("gave way") == 1
    assert specs(other.what_if([BatchOn("b", "x")]))[:2] == [P(), P(None, "x")]


def test_in_shardings_give_way_array_by_array():
    other = planned(in_shardings=(P(), P("x"))).what_if(Pin("a/u/0/p", P("x")))
    assert specs(other) == [P("x"), *[P()] * 7, P("x")]


@pytest.mark.slow
def test_a_chosen_mesh_is_shown_with_its_rivals_and_stays(tmp_path):
    cluster = planner.Cluster("h100-sxm", num_hosts=2)
    plan = planner.search(train, cluster).plan(*arguments(1, 4096, 1024, 4096))
    choice = section(str(plan), "Choice of mesh")
    assert "on nvlink" in choice[0] and str(plan).count(choice[0]) == 1
    plan.report(page := tmp_path / "plan.html")
    assert choice[0] in page.read_text()
    other = plan.what_if(Pin("b", P("x")))
    assert other.mesh == plan.mesh and "Choice of mesh" not in str(other)


def test_the_other_plan_runs():
    weights, batch = [{"p": array(8, 16), "q": array(16, 8)}], array(8, 8)
    other = planned(fn=forward, args=(weights, batch), mesh=mesh_of(4)).what_if(Pin("*/p", P("x")))
    placed = jax.device_put((weights, batch), other.in_shardings)
    assert_same(other.compile()(*placed), forward(weights, batch))


def test_a_loaded_plan_keeps_its_limit_and_its_dropped_annotations(tmp_path):
    def annotated(a):
        return jax.lax.with_sharding_constraint(a @ a, P())

    plan = planned(IgnoreAnnotations(), fn=annotated, args=[shaped(64, 64)], memory_limit=30000)
    plan.save(path := tmp_path / "plan.json")
    again = planner.load(path, annotated, abstract_mesh(4), profile=PROFILE).plan(shaped(64, 64))
    assert again.what_if().seconds == pytest.approx(plan.seconds)
    with pytest.raises(planner.DoesNotFit):
        again.what_if(Pin("a", P()), Pin("result", P()))


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ([P("x")], "instance of one of Pin"),
        ([Pin("*/r", P())], "matches no array"),
        ([Pin("*/p", P()), Pin("*/p", P("x"))], "different layouts"),
    ],
)
def test_bad_constraints_are_refused(constraints, message):
    with pytest.raises(planner.PlannerError, match=message):
        planned(DataParallel("b")).what_if(*constraints)


def test_diff_sets_figures_words_and_changed_layouts_side_by_side():
    plan = planned(DataParallel("b"))
    other = planned(BatchOn("b", "x"), Pin("a/u", P()), Pin("*/v/*/p", P("x")), Pin("*/v/*/q", P()))
    text = plan.diff(other)
    assert section(text, "Layouts") == ["this other", "a/v/0/p P() P('x')", "a/v/1/p P() P('x')"]
    assert section(text, "Mesh axes") == [
        "x=4 this data parallel; weights replicated",
        "x=4 other data parallel; weights replicated; 50% of optimizer state split (ZeRO)",
    ]
    (memory,) = (line for line in section(text, "Figures") if line.startswith("predicted memory"))
    assert memory.endswith(f"{other.peak_bytes / plan.peak_bytes - 1:+.1%}")


def test_diff_across_meshes_and_programs():
    other = planned(fn=train, args=arguments(layers=1, batch=128), mesh=abstract_mesh(2, 2))
    text = planned(DataParallel("b")).diff(other)
    assert "mesh x=4 x=2, y=2" in section(text, "Figures")
    assert "a/u/1/p P() -" in section(text, "Layouts")
    assert any(
        x.startswith("b float32[64, 32] P('x') float32[128, 32]") for x in section(text, "Lay")
    )
    with pytest.raises(planner.PlannerError, match="a Plan"):
        other.diff("plan.json")


@pytest.mark.parametrize("is_costly", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_a_costly_constraint_takes_a_whole_search(is_costly):
    case = llama.build(dataclasses.replace(llama.LLAMA_70B, layers=4, batch=16), abstract=True)
    cluster = planner.Cluster("h100-sxm", num_hosts=2).with_mesh(x=2, y=8)
    pin = Pin("*/mlp/*", P()) if is_costly else Pin("*/final_norm", P("y"))
    plan, direct = (
        planner.search(case.step, cluster, donate_argnums=0, constraints=each).plan(*case.args)
        for each in ([], [pin])
    )
    with mock.patch.object(sources, "searched", wraps=sources.searched) as searched:
        other = plan.what_if(pin)
    assert searched.called == is_costly == (direct.seconds > 1.005 * plan.seconds)
    assert other.seconds == pytest.approx(direct.seconds, rel=0.005) and other.gap < 0.05
    assert is_costly or other.in_shardings[0]["params"]["final_norm"].spec == P("y")


def test_a_program_that_starts_with_a_loop_gets_a_quick_answer_too():
    def fn(weights, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, weights)[0]

    args = array(3, 8, 8), array(64, 8)
    plan = planner.search(fn, mesh_of(2, 2), profile=EAGER).plan(*args)
    with mock.patch.object(sources, "searched") as searched:
        other = plan.what_if(Pin("x", plan.in_shardings[1].spec))
    assert not searched.called and other.seconds == pytest.approx(plan.seconds)
