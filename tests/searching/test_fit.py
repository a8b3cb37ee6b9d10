"""The memory limit: in the search, against the compiler, and when nothing fits."""

import random
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama, resnet
from planner.backend.compiled import read_peak
from planner.searching import plan_data
from tests.backends.compilers import require
from tests.formulation.layers import KERNEL, data_parallel, eight_layers
from tests.helpers import abstract_mesh, array, mesh_of, plain, shaped


def test_a_lower_limit_costs_time_and_is_kept():
    step, args = eight_layers(False)
    sizes = [None, 8 * KERNEL, 4 * KERNEL]
    plans = [data_parallel(step, abstract_mesh(8), memory_limit=n).plan(*args) for n in sizes]
    assert plans[0].seconds < plans[1].seconds < plans[2].seconds
    assert plans[0].peak_bytes > sizes[1] >= plans[1].peak_bytes > sizes[2] >= plans[2].peak_bytes


def test_a_plan_that_the_compiler_finds_too_big_is_tightened(monkeypatch):
    step, args = eight_layers(False)
    real = plan_data.read_peak
    monkeypatch.setattr(plan_data, "read_peak", lambda compiled: real(compiled) + 2 * KERNEL)
    plan = data_parallel(step, mesh_of(8), memory_limit=8 * KERNEL).plan(*args)
    assert real(plan.compile()) <= 6 * KERNEL


def test_a_limit_that_was_tightened_too_far_is_loosened_again(
    monkeypatch,
):
    step, args = eight_layers(False)
    tried = []

    def compiled_peak(plan):
        tried.append(plan.peak_bytes)
        return plan.peak_bytes * (100 if len(tried) == 1 else 1)

    monkeypatch.setattr(plan_data, "compiled_peak", compiled_peak)
    data_parallel(step, abstract_mesh(8), memory_limit=8 * KERNEL).plan(*args)
    assert 0.4 * tried[0] < tried[1] < 0.6 * tried[0]


def test_rows_are_not_cut_short_once_a_tpus_compiler_has_padded_them(monkeypatch):
    def step(table, rows):
        return table.at[rows].add(1.0)

    def compiled_peak(plan):
        widths.append(plan.boundary.in_shardings[0].shard_shape(table.shape)[1])
        return plan.peak_bytes * 128 // widths[-1]

    table, widths = shaped(2**20, 128), []
    monkeypatch.setattr(plan_data, "compiled_peak", compiled_peak)
    cluster = planner.Cluster("tpu-v5e", topology="2x2").with_mesh(x=4)
    planned = planner.search(step, cluster, donate_argnums=0, memory_limit="200MiB")
    planned.plan(table, shaped(64, dtype=jnp.int32))
    assert widths == [32, 128]


def test_a_plan_that_fits_is_given_although_it_was_predicted_not_to(monkeypatch):
    step, args = eight_layers(False)
    real = plan_data.read_peak
    monkeypatch.setattr(plan_data, "read_peak", lambda compiled: real(compiled) // 4)
    with pytest.raises(planner.DoesNotFit):
        data_parallel(step, abstract_mesh(8), memory_limit=KERNEL).plan(*args)
    plan = data_parallel(step, mesh_of(8), memory_limit=KERNEL).plan(*args)
    assert plan.peak_bytes == real(plan.compile()) // 4 <= KERNEL
    assert "The peak is the compiler's" in str(plan)


def test_scratch_space_that_the_prediction_lacks_is_not_silently_over_the_limit():
    def noise(key):
        return jax.random.normal(key, (512, 512), jnp.bfloat16)

    def peak(limit):
        step = planner.search(noise, mesh_of(8), profile=plain(), memory_limit=limit)
        return step.plan(jax.random.key(0)).verify().compiled.peak_bytes

    with pytest.raises(planner.DoesNotFit):
        peak(peak(None) - 1)


def refusal(step, args, limit, *constraints, disable=()):
    planned = planner.search(
        step,
        abstract_mesh(8),
        profile=plain(),
        donate_argnums=0,
        memory_limit=limit,
        constraints=constraints,
        disable=disable,
    )
    with pytest.raises(planner.PlannerError) as caught:
        planned.plan(*args)
    return str(caught.value)


def test_only_the_pin_that_costs_memory_is_blamed():
    step, args = eight_layers(False)
    guilty, innocent = planner.Pin("weights/3", P()), planner.Pin("weights/5", P("x"))
    message = refusal(step, args, KERNEL, guilty, innocent)
    assert f"To blame: {guilty!r}." in message
    assert repr(innocent) not in message
    assert re.search(r"1 MiB +weights/3 +float32\[512, 512\] as P\(\)", message), message
    assert "blame" not in refusal(step, args, KERNEL, innocent)


def test_a_scans_residuals_are_named_by_their_source_line():
    def step(weights, batch):
        def loss(weights):
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), batch, weights)[0].sum()

        return weights - jax.grad(loss)(weights)

    first = refusal(
        step, (shaped(64, 8, 8), shaped(4096, 8)), 1000, disable=["microbatching"]
    ).splitlines()[1]
    assert re.search(r"at .*test_fit.py:\d+, from every trip of a scan", first), first


def test_demands_that_leave_no_plan_are_named_without_the_others():
    def step(weights, batch):
        return weights, batch.sum(0)

    reductions = planner.Forbid("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
    split, other = planner.Pin("batch", P("x")), planner.Pin("weights", P("x"))
    message = refusal(step, (shaped(8, 8), shaped(8, 8)), None, other, reductions, split)
    assert repr(reductions) in message and repr(split) in message
    assert repr(other) not in message


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_smallest_limit_that_is_given_works(seed):
    pick = random.Random(seed).choice
    config = llama.Config(
        layers=1, batch=pick([4, 16]), scan=pick([False, True]), checkpoint=pick([False, True])
    )
    case = llama.build(config, abstract=True)
    limit = int(re.search(r"memory_limit=(\d+)", refusal(case.step, case.args, 1000))[1])
    step = planner.search(
        case.step, abstract_mesh(8), profile=plain(), donate_argnums=0, memory_limit=limit
    )
    assert step.plan(*case.args).peak_bytes <= limit


def test_donation_and_closed_over_arrays_count():
    def peak(fn, **options):
        step = planner.search(fn, abstract_mesh(8), profile=plain(), **options)
        return step.plan(shaped(512, 512)).peak_bytes

    constant = array(512, 512)
    assert peak(jnp.sin, donate_argnums=0) == KERNEL / 8
    assert peak(jnp.sin) == 2 * KERNEL / 8
    assert peak(lambda x: x + constant, donate_argnums=0) == KERNEL / 8 + KERNEL


def adagrad_on_tables(state, ids):
    tables, squares = state
    gradients = jax.grad(lambda tables: sum(jnp.sin(t[ids]).sum() for t in tables))(tables)
    squares = [s + g * g for s, g in zip(squares, gradients, strict=True)]
    return [t - g / s for t, g, s in zip(tables, gradients, squares, strict=True)], squares


def test_the_gradients_of_embedding_tables_are_held_one_at_a_time():
    tables = [shaped(2**14, 16)] * 4
    step = planner.search(adagrad_on_tables, mesh_of(1), donate_argnums=0)
    found = step.plan((tables, tables), shaped(64, dtype=jnp.int32)).verify()
    assert found.predicted.peak_bytes < 9.5 * 2**20
    assert found.predicted.peak_bytes == pytest.approx(found.compiled.peak_bytes, rel=0.15)


def test_a_split_filter_is_gathered_once_for_both_passes_if_there_is_room():
    def gradients(kernel, x):
        return jax.grad(lambda k, x: jnp.sin(jax.lax.conv(x, k, (1, 1), "SAME")).sum(), (0, 1))(
            kernel, x
        )

    args = shaped(64, 64, 3, 3), shaped(64, 64, 16, 16)
    options = {"profile": plain(), "in_shardings": (P("x"), P("x")), "memory_limit": "8MiB"}
    plan = planner.search(gradients, abstract_mesh(8), **options).plan(*args)
    assert [each.kind for each in plan.collectives].count("all_gather") == 1


@pytest.mark.slow
def test_the_tpus_padding_of_few_features_is_predicted():
    cluster = planner.Cluster("tpu-v5e", topology="2x2").with_mesh(x=4)
    require(cluster)
    config = resnet.Config(stages=(1,), channels=32, image_size=224, batch=128)
    case = resnet.build(config, abstract=True)
    plan = planner.search(case.step, cluster, donate_argnums=0).plan(*case.args)
    assert plan.peak_bytes == pytest.approx(read_peak(plan.compile()), rel=0.3)
