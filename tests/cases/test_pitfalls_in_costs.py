"""Programs that broke other tools: memory and communication.

Each test names the public report of its fault.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama, mlp
from benchmarks.xla_warnings import capture_warnings
from tests.formulation.layers import KERNEL, data_parallel, eight_layers
from tests.helpers import (
    EAGER,
    abstract_mesh,
    array,
    assert_compiled_as_predicted,
    assert_same,
    bytes_by_kind,
    check,
    is_split,
    mesh_of,
    plain,
    shaped,
)

search = functools.partial(planner.search, profile=EAGER)


@pytest.mark.slow
def test_activations_are_split_when_only_the_weights_would_fit_whole():
    """autoparallel#22."""
    config = llama.Config(layers=2, width=256, vocab=128 * 1024, batch=1, sequence=8192)
    case = llama.build(config, abstract=True)
    logits = 4 * 8192 * 128 * 1024
    step = planner.search(case.step, abstract_mesh(8), profile=plain(), memory_limit=0.75 * logits)
    assert step.plan(*case.args).peak_bytes <= 0.75 * logits


@pytest.mark.slow
def test_a_pin_that_does_not_fit_is_named_with_the_smallest_limit_that_works():
    """autoparallel#394, autoparallel#475: 280 divides by 8 but not by 64."""
    case = mlp.build(mlp.Config(width=280, batch=64, bias=True), abstract=True)

    def plan(limit, *constraints):
        options = {"profile": plain(), "memory_limit": limit, "constraints": constraints}
        return planner.search(case.step, abstract_mesh(8, 8), donate_argnums=0, **options).plan(
            *case.args
        )

    pin = planner.Pin("*/kernel", P())
    assert plan(300_000).peak_bytes <= 300_000
    with pytest.raises(planner.DoesNotFit, match=r"Pin\(pattern='\*/kernel'") as caught:
        plan(300_000, pin)
    smallest = int(re.search(r"memory_limit=(\d+)", str(caught.value))[1])
    assert plan(smallest, pin).peak_bytes <= smallest
    with pytest.raises(planner.DoesNotFit):
        plan(int(0.95 * smallest), pin)


def test_no_involuntary_rematerialization_between_distant_layouts():
    """xla#15207."""
    step = search(
        jnp.sin, mesh_of(4, 2), in_shardings=P("y", None, "x"), out_shardings=P(None, ("x", "y"))
    )
    with capture_warnings() as found:
        assert_same(step(array(16, 16, 16)), np.sin(array(16, 16, 16)))
    assert found == []
    assert_compiled_as_predicted(step.plan(shaped(16, 16, 16)))


@pytest.mark.parametrize(("rows", "devices"), [(17, 8), (50257, 8), (64, 5)])
def test_memory_is_true_when_sizes_do_not_divide(rows, devices):
    """jax#26946."""

    def step(table, tokens):
        return table - jax.grad(lambda table: jnp.sum((table[tokens] @ table.T) ** 2))(table)

    planned = planner.search(step, mesh_of(devices), profile=plain(), donate_argnums=0)
    found = planned.plan(shaped(rows, 16), shaped(40, dtype=jnp.int32)).verify()
    assert found.predicted.peak_bytes == pytest.approx(found.compiled.peak_bytes, rel=0.3)


def test_memory_is_true_with_fewer_key_heads_than_devices():
    """jax#26946."""

    def attend(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("sghd,tgd->ghst", q, k))
        return jnp.einsum("ghst,tgd->sghd", weights, v)

    args = array(127, 2, 4, 16), array(127, 2, 16), array(127, 2, 16, seed=1)
    plan = check(attend, *args, mesh=mesh_of(4), profile=plain())
    found = plan.verify()
    assert found.ok and is_split(plan.out_shardings)
    assert found.predicted.peak_bytes == pytest.approx(found.compiled.peak_bytes, rel=0.3)


@pytest.mark.parametrize(
    ("microbatches", "constraints"),
    [
        (lambda x: x.reshape(8, -1, 64), []),
        (lambda x: x.reshape(-1, 8, 64).swapaxes(0, 1), [planner.BatchOn("batch", "x")]),
    ],
    ids=["searched", "split by the loader"],
)
def test_a_reshape_to_microbatches_needs_no_all_to_all(microbatches, constraints):
    """xla#19166."""

    def gradient(w, batch):
        def add(total, x):
            return total + jax.grad(lambda w: jnp.sum(jnp.tanh(x @ w) @ w))(w), None

        return lax.scan(add, jnp.zeros_like(w), microbatches(batch))[0]

    args = array(64, 64) / 8, array(4096, 64)
    plan = check(gradient, *args, mesh=mesh_of(8), profile=plain(), constraints=constraints)
    sent = bytes_by_kind(plan.verify().compiled.collectives)
    assert sent and set(sent) <= {"all_reduce", "reduce_scatter"}


def test_gradients_summed_over_microbatches_are_reduced_once_a_step_unless_disabled():
    """maxtext#5099."""
    case = mlp.build(mlp.Config(layers=3, width=128, batch=8192, microbatches=8))
    expected = jax.jit(case.step)(*case.args)
    for disable, times in ((["deferred_reduction"], 8), ([], 1)):
        step = search(case.step, mesh_of(8), profile=plain(flops=1e10), disable=disable)
        plan = step.plan(*case.args)
        sent = bytes_by_kind(each for each in plan.verify().compiled.collectives if each.bytes > 64)
        reduced = sent.get("all_reduce", 0) + sent.get("reduce_scatter", 0)
        assert reduced == pytest.approx(times * 3 * 4 * 128 * 128, abs=64)
        assert "all_to_all" not in sent
        assert_same(step(*case.args), expected)
    assert_compiled_as_predicted(plan)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_gathered_weights_do_not_stay_live(checkpoint):
    """jax#25010."""
    step, args = eight_layers(checkpoint)
    planned = data_parallel(step, mesh_of(8), memory_limit=5 * KERNEL)
    found = planned.plan(*args).verify()
    assert found.ok, str(found)
    assert bytes_by_kind(found.compiled.collectives)["all_gather"] > 8 * KERNEL
    assert found.compiled.peak_bytes <= 5 * KERNEL
    assert found.predicted.peak_bytes == pytest.approx(found.compiled.peak_bytes, rel=0.25)
    assert_same(planned(*args), step(*args))


def test_an_axis_over_two_slices_pays_for_both_kinds_of_link():
    """jax#37769."""

    def gather(topology, slices, rows):
        cluster = planner.Cluster("tpu-v5e", topology=topology, num_slices=slices)
        options = {"in_shardings": P("a"), "out_shardings": P(), "disable": ["overlap"]}
        step = planner.search(lambda x: x, cluster.with_mesh(a=cluster.num_devices), **options)
        return step.plan(shaped(rows, 4096)).communication_seconds

    # Each chip sends its quarter to the other slice, and then each slice gathers the whole.
    within, across, both = gather("2x2", 1, 4096), gather("1x1", 2, 1024), gather("2x2", 2, 4096)
    assert both == pytest.approx(within + across, abs=0.25 * min(within, across))
