"""`plan.explain()`."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import planner
from planner import BatchOn, DataParallel, Pin, text
from tests.helpers import abstract_mesh, padding_nothing, shaped
from tests.report import steps
from tests.report.steps import PROFILE, arguments, forward, planned, section, train


def reasons(plan):
    lines = section(plan.explain(), "Large tensors")
    names = [line.split(" ", 2)[2].rpartition(" float")[0] for line in lines[::2]]
    return dict(zip(names, lines[1::2], strict=True))


def test_collectives_have_their_tensor_their_time_and_the_users_line():
    lines = section(planned(DataParallel("b")).explain(), "Costliest collectives")
    ring = text.seconds(2 * 2 * 3 / 4 * 32 * 128 * 4 / 1e10)
    assert {lines[0], lines[2]} == {
        f"{ring} all_reduce over x 2 x 16 KiB gradient of a/u/*/{name}" for name in "pq"
    }
    line = inspect.getsourcelines(forward)[1] + 2
    assert lines[1].startswith(f"at {steps.__file__}:{line}, called from steps.py:")


def test_lines_inside_a_library_give_way_to_the_users():
    import optax

    def loss(a):
        return optax.tree.sum(a)

    explained = planned(fn=loss, args=[[shaped(64, 64)]], in_shardings=(P("x"),)).explain()
    assert f"at {__file__}:{inspect.getsourcelines(loss)[1] + 1}" in explained


def test_each_pin_is_blamed_for_its_own_array():
    first, second = Pin("a/u/0/p", P()), Pin("a/u/1/p", P(None, None))
    found = reasons(planned(first, second))
    assert found["a/u/0/p"] == f"replicated over x: pinned by {first!r}"
    assert found["a/u/1/p"] == f"replicated over x: pinned by {second!r}"


def test_state_that_is_pinned_on_its_way_out_says_so():
    found = reasons(planned(out_shardings=({"u": P(), "v": None}, None)))
    assert found["a/u/*/p (x2)"].endswith("pinned by out_shardings")


def test_a_shape_that_no_axis_divides():
    found = reasons(planned(args=arguments(width=31, hidden=127)))
    assert found["a/*/*/p (x4)"] == "replicated over x: no dimension of [31, 127] divides by 4"


def test_a_scan_takes_its_leading_dimension_whole():
    def scanned(a, b):
        return jax.lax.scan(lambda b, w: (b @ w, None), b, a)[0]

    args = shaped(8, 31, 31), shaped(64, 31)
    with padding_nothing():
        explained = planned(fn=scanned, args=args, in_shardings=(P("x"), None)).explain()
    stack, reason, *_ = section(explained, "Large tensors")
    assert "a copy of a float32[8, 31, 31]" in stack and "a scan's leading dimension" in reason


def test_a_primitive_without_a_rule():
    odd = Primitive("odd")
    odd.def_abstract_eval(lambda x: x)
    with pytest.warns(planner.PlannerWarning, match="no rule"):
        plan = planned(fn=lambda a: odd.bind(a), args=[shaped(64, 64)])
    assert all(f"odd at {__file__}:" in x and "has no rule" in x for x in reasons(plan).values())
    assert len(reasons(plan)) == 2
    assert "has no rule" in section(plan.explain(), "Work that")[1]


def test_a_sharding_constraint():
    def constrained(a):
        return jax.lax.with_sharding_constraint(a @ a, P()) @ a

    explained = planned(fn=constrained, args=[shaped(64, 64)]).explain()
    assert f"pinned by the sharding constraint at {__file__}:" in explained


def test_a_price_is_what_a_search_with_that_split_pays():
    args = arguments(layers=1, batch=4096)[0]["u"], shaped(4096, 32)
    plan = planned(BatchOn("b", "x"), fn=forward, args=args)
    gather = 3 / 4 * 32 * 128 * 4 / 1e10
    assert plan.what_if(Pin("a/0/p", P("x"))).seconds - plan.seconds == pytest.approx(gather)
    small = planned(BatchOn("b", "x"), fn=forward, args=(args[0], shaped(64, 32)))
    assert (
        reasons(small)["a/0/p"]
        == f"replicated over x: splitting it would add {text.seconds(gather)}"
    )


def test_a_loaded_plan_reads_the_same_and_does_not_invent_a_pin(tmp_path):
    plan = planned(DataParallel("b"))
    plan.save(tmp_path / "plan.json")
    again = planner.load(tmp_path / "plan.json", train, abstract_mesh(4), profile=PROFILE)
    again = again.plan(*arguments())
    assert str(again) == str(plan) and again.as_python() == plan.as_python()
    assert section(again.explain(), "Costliest") == section(plan.explain(), "Costliest")
    assert reasons(again) and "pinned" not in again.explain()
    assert again.what_if().seconds <= plan.seconds
    again.report(tmp_path / "plan.html")


def test_a_cached_plan_keeps_its_reasons(tmp_path):
    first, second = (planned(DataParallel("b", 1), cache_dir=tmp_path) for _ in range(2))
    assert "pinned by DataParallel" in first.explain()
    assert second.explain() == first.explain()


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda: (), ()),
        (lambda: jnp.ones(8), ()),
        (lambda a: a, [shaped(8)]),
        (jnp.sum, [shaped(0, 4)]),
    ],
)
def test_trivial_programs_can_be_read(fn, args, tmp_path):
    plan = planner.search(fn, abstract_mesh(4), profile=PROFILE).plan(*args)
    assert "predicted time" in str(plan) and "Costliest collectives: none" in plan.explain()
    assert section(plan.diff(plan), "Layouts") == ["none"]
    compile(plan.as_python(), "plan", "exec")
    plan.report(tmp_path / "plan.html")


def test_a_diff_says_which_phase_of_the_compute_changed():
    def checkpointed(a, b):
        return jax.grad(lambda w: jnp.mean(jax.checkpoint(forward)(w, b) ** 2))(a["u"])

    written, free = planned(fn=checkpointed, disable=["recomputation"]), planned()
    rows = section(written.diff(free), "Figures")
    first, end = (
        next(n for n, row in enumerate(rows) if row.startswith(x)) for x in ("compute", "exposed")
    )
    phases = {row.split()[0]: row for row in rows[first + 1 : end]}
    assert {"forward", "backward"} <= set(phases) and phases["recomputed"].endswith(" -")


def test_a_prompt_shows_the_text_unquoted():
    explained = planned().explain()
    assert isinstance(explained, str) and repr(explained) == explained
