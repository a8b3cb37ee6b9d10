"""`estimate` as its users meet it. tests/estimating compares its figures with the compiler's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner.formulation import space

MESH = Mesh(np.reshape(jax.devices(), (4, 2)), ("x", "y"))
POD = planner.Cluster("h100-sxm", num_hosts=2).with_mesh(x=16)
FSDP = {"in_shardings": (P("x"), P("x")), "out_shardings": (P("x"), None), "donate_argnums": 0}


def step(w, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.tanh(x @ w).sum())(w)
    return w - 0.1 * gradient, loss


def shapes(width=4096, batch=65_536):
    return [jax.ShapeDtypeStruct(each, "float32") for each in [(width, width), (batch, width)]]


def arrays():
    rng = np.random.default_rng(0)
    return [rng.normal(size=each).astype(np.float32) for each in [(16, 16), (64, 16)]]


def sent(plan):
    return {(each.kind, each.axes, each.bytes) for each in plan.collectives if each.bytes > 4}


def test_fsdp_gathers_the_weight_and_scatters_its_gradient(monkeypatch, compiles):
    monkeypatch.delattr(space, "SearchSpace")
    plan = planner.estimate(step, POD, **FSDP).plan(*shapes())
    assert sent(plan) == {("all_gather", ("x",), 2**26), ("reduce_scatter", ("x",), 2**26)}
    assert plan.gap is None
    assert not compiles


def test_it_is_priced_although_it_does_not_fit():
    plan = planner.estimate(step, POD, memory_limit="1GiB").plan(*shapes())
    assert plan.peak_bytes > 2**30
    assert "does not fit" in str(plan)
    assert "does not fit" in repr(plan)
    assert "each device runs the whole step" in str(plan)
    assert "does not fit" not in str(planner.estimate(step, POD, **FSDP).plan(*shapes()))


def test_a_call_runs_what_jit_would():
    w, x = arrays()
    x = jax.device_put(x, NamedSharding(MESH, P("x", "y")))
    ours, theirs = planner.estimate(step)(w, x), jax.jit(step)(w, x)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b)
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


def test_arguments_in_other_layouts_get_another_estimate():
    (w, x), today = arrays(), planner.estimate(step, MESH)
    by_rows, by_columns = (
        today.plan(w, jax.device_put(x, NamedSharding(MESH, spec)))
        for spec in (P("x"), P(None, "y"))
    )
    assert by_rows.in_shardings[0].spec == P()
    assert by_columns.in_shardings[0].spec == P("y")
    assert today._cache_size() == 2


def test_explicit_axes_bind_it():
    mesh = MESH.update(axis_types=(AxisType.Explicit,) * 2)
    x = jax.device_put(np.ones((8, 8), np.float32), NamedSharding(mesh, P("x")))
    today = planner.estimate(lambda x: jnp.ones((8, 8)).cumsum(1) @ x.T, mesh)
    assert today.plan(x).out_shardings.spec == today(x).sharding.spec == P(None, "x")


def test_under_explicit_axes_a_bare_shape_is_replicated():
    mesh = MESH.update(axis_types=(AxisType.Explicit,) * 2)
    rows = jax.ShapeDtypeStruct((8, 8), "float32", sharding=NamedSharding(mesh, P("x")))
    bare = jax.ShapeDtypeStruct((8, 8), "float32")
    assert planner.estimate(jnp.add, mesh).plan(rows, bare).in_shardings[1].spec == P()


def test_a_jitted_function_brings_its_shardings():
    rows = NamedSharding(POD.jax_mesh(), P("x"))
    jitted = jax.jit(step, in_shardings=(rows, rows), out_shardings=(rows, None))
    plan = planner.estimate(jitted, POD).plan(*shapes())
    assert sent(plan) == sent(planner.estimate(step, POD, **FSDP).plan(*shapes()))


def test_a_cluster_without_a_mesh_gets_the_one_of_its_wiring():
    today = planner.estimate(step, planner.Cluster("h100-sxm", num_hosts=2), **FSDP)
    assert dict(today.plan(*shapes()).mesh.shape) == {"x": 2, "y": 8}


def test_diff_states_the_gain():
    searched = planner.search(step, POD, in_shardings=(None, None))
    today, best = planner.estimate(searched).plan(*shapes()), searched.plan(*shapes())
    assert today.seconds > 4 * best.seconds
    for text in today.diff(best), best.diff(today):
        assert f"{today.seconds / best.seconds:.2f} times as quick as jax.jit" in text


def test_explain_and_report(tmp_path):
    plan = planner.estimate(step, POD, in_shardings=(P(), P())).plan(*shapes())
    assert "given so by its own sharding" in plan.explain()
    assert "XLA propagates no sharding over x" in plan.explain()
    plan.report(tmp_path / "plan.html")
    assert "nothing was searched" in (tmp_path / "plan.html").read_text()


def test_what_if_is_another_estimate():
    plan = planner.estimate(step, POD).plan(*shapes())
    other = plan.what_if(planner.BatchOn("x", "x"))
    assert (other.gap, sent(other)) == (None, {("all_reduce", ("x",), 2**26)})


def test_it_loads_as_an_estimate_although_it_does_not_fit(tmp_path):
    plan = planner.estimate(step, POD, memory_limit="1MiB", **FSDP).plan(*shapes())
    plan.save(tmp_path / "plan.json")
    loaded = planner.load(tmp_path / "plan.json", step, POD).plan(*shapes())
    assert str(loaded) == str(plan)
    assert loaded.lower().as_text() == plan.lower().as_text()
    with pytest.raises(planner.PlannerError, match="is for other arguments"):
        planner.load(tmp_path / "plan.json", step, POD).plan(*shapes(batch=32))
    with pytest.raises(planner.PlannerError, match="goes against in_shardings"):
        planner.load(tmp_path / "plan.json", step, POD, in_shardings=(P(), None)).plan(*shapes())


@pytest.mark.parametrize(
    "constraint",
    [planner.DataParallel("x"), planner.Forbid("all_gather"), planner.IgnoreAnnotations()],
)
def test_constraints_that_need_a_search_are_refused(constraint):
    with pytest.raises(planner.PlannerError, match="only a search can meet"):
        planner.estimate(step, POD, constraints=[constraint])


def test_an_argument_on_another_mesh_is_refused():
    w, x = arrays()
    with pytest.raises(planner.PlannerError, match="Use one mesh"):
        planner.estimate(step, POD).plan(w, jax.device_put(x, NamedSharding(MESH, P("x"))))


def test_an_nnx_step_updates_its_model():
    from flax import nnx

    def double(model):
        model.kernel[...] *= 2

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    before = np.array(model.kernel[...])
    planner.estimate(planner.nnx_search(double, MESH))(model)
    np.testing.assert_array_equal(model.kernel[...], 2 * before)


def test_an_equinox_step_keeps_its_static_leaves():
    today = planner.estimate(planner.filter_search(lambda f, x: (f(x), "done"), MESH))
    y, word = today(jnp.negative, np.ones(8, np.float32))
    assert (y.tolist(), word) == ([-1.0] * 8, "done")


@pytest.mark.parametrize("make", [planner.estimate, planner.search])
def test_plans_print_their_share_of_the_peak_and_their_likely_range(make):
    def printed(**figures):
        profile = dataclasses.replace(planner.Profile.load("h100-sxm"), provenance=(), **figures)
        pod = planner.Cluster(profile, num_hosts=2).with_mesh(x=16)
        plan = make(step, pod, **FSDP).plan(*shapes())
        return plan.seconds, str(plan)

    seconds, text = printed(peak_flops=1e15, step_error=0.2)
    flops = 2 * 2 * 65_536 * 4096**2 / 16
    assert f"{flops / seconds / 1e15:.0%} of 1000 TFLOP/s" in text
    assert f"{planner.text.seconds(seconds / 1.2)} to {planner.text.seconds(seconds / 0.8)}" in text
    _, text = printed(peak_flops=None, step_error=None)
    assert "states no peak" in text
    assert "has not been checked against timed steps" in text
