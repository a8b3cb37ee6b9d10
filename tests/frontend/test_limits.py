"""The default memory limit, and the compiler's word on every plan for attached devices."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from planner.backend.compiled import read_peak
from planner.errors import PlannerWarning
from planner.frontend import limits
from planner.rules import random
from planner.searching import plan_data
from planner_cpu import CpuBackend
from tests.formulation.layers import KERNEL, data_parallel, eight_layers
from tests.helpers import abstract_mesh, assert_same, mesh_of, plain, shaped
from tests.storage.steps import no_solve

GIB = 2**30


def limit_of(mesh, **options):
    return planner.search(jnp.sin, mesh, **options).plan(shaped(8))._data.memory_limit


def test_without_devices_it_is_the_runtimes_share_less_a_tenth(monkeypatch):
    gpus = planner.Cluster("h100-sxm").with_mesh(x=8)
    memory = planner.Profile.load("h100-sxm").memory_bytes
    assert limit_of(gpus) == pytest.approx(0.9 * 0.75 * memory)
    assert limit_of(planner.Cluster("tpu-v6e", num_devices=4)) == pytest.approx(0.9 * 31.25 * GIB)
    assert limit_of(gpus, memory_limit="100GiB") == 100 * GIB
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert limit_of(gpus) == pytest.approx(0.9 * 0.5 * memory)


@pytest.mark.parametrize(
    "options", [{}, {"profile": "h100-sxm"}, {"profile": plain()}, {"memory_limit": "5GiB"}]
)
def test_what_attached_devices_report_counts_whatever_else_is_given(options, monkeypatch):
    monkeypatch.setattr(limits, "usable_memory", lambda devices: GIB // 2)
    assert limit_of(mesh_of(8), **options) == GIB // 2


def within(memory):
    profile = dataclasses.replace(plain(), memory_bytes=memory)
    return planner.search(jnp.sin, abstract_mesh(8), profile=profile).plan(shaped(2**20))


def test_the_margin_is_given_up_only_if_nothing_leaves_it():
    need = within(GIB).peak_bytes
    assert "leaves less than" not in str(within(int(1.2 * need)))
    assert "leaves less than 10%" in str(within(int(1.05 * need)))
    with pytest.raises(planner.DoesNotFit):
        within(int(0.95 * need))


@pytest.mark.slow
def test_a_plan_far_under_the_limit_is_checked_too(monkeypatch):
    monkeypatch.setitem(random._SAMPLER_BYTES, "random_gamma", 0)  # so that the prediction is low
    args = jax.random.key(0), shaped(8, 2**14)
    with pytest.raises(planner.DoesNotFit):
        planner.search(jax.random.gamma, mesh_of(8), memory_limit="1MiB").plan(*args)


class Refusing(CpuBackend):
    """Raises as the TPU's compiler does, and needs two more kernels' worth than was planned."""

    def __init__(self, capacity, message):
        self.capacity, self.message, self.refusals = capacity, message, 0

    def compile(self, lowered, optimizations):
        compiled = super().compile(lowered, optimizations)
        if (peak := read_peak(compiled) + 2 * KERNEL) > self.capacity:
            self.refusals += 1
            text = self.message.format(peak / 2**20, self.capacity / 2**20)
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {text}")
        return compiled


MESSAGES = [
    "Ran out of memory in memory space hbm. Used {:.2f}M of {:.2f}M hbm.",
    "HLO temporaries ({:.2f}M) exceeds available HBM ({:.2f}M).",
    "Out of memory.",
]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [8 * KERNEL, 100 * KERNEL])
@pytest.mark.parametrize("message", MESSAGES)
def test_a_refusal_tightens_the_search(message, limit):
    step, args = eight_layers(False)
    backend = Refusing(8 * KERNEL, message)
    plan = data_parallel(step, mesh_of(8), backend=backend, memory_limit=limit).plan(*args)
    assert backend.refusals and read_peak(plan.compile()) <= 6 * KERNEL


def test_when_every_plan_is_refused_nothing_fits():
    step, args = eight_layers(False)
    with pytest.raises(planner.DoesNotFit):
        data_parallel(step, mesh_of(8), backend=Refusing(KERNEL, MESSAGES[0])).plan(*args)


def test_a_kernels_own_memory_is_not_the_plans_to_mend():
    step, args = eight_layers(False)
    backend = Refusing(KERNEL, "Ran out of memory in memory space vmem. Used {}M of {}M vmem.")
    planned = data_parallel(step, mesh_of(8), backend=backend)
    assert planned.plan(*args).seconds and backend.refusals == 1
    with pytest.raises(jax.errors.JaxRuntimeError, match="vmem"):
        planned(*args)


def test_a_saved_plan_that_compiles_too_big_is_planned_again_inside(tmp_path, monkeypatch):
    step, args = eight_layers(False)
    options = {"in_shardings": (P("x"), P("x")), "profile": plain(), "donate_argnums": 0}
    options["constraints"] = [planner.BatchOn("batch", "x")]
    saved = planner.search(step, abstract_mesh(8), **options).plan(*args)
    saved.save(tmp_path / "plan.json")
    limit = saved.peak_bytes + KERNEL
    monkeypatch.setattr(plan_data, "read_peak", lambda compiled: read_peak(compiled) + 3 * KERNEL)
    loaded = planner.load(tmp_path / "plan.json", step, mesh_of(8), memory_limit=limit, **options)
    with pytest.warns(PlannerWarning, match="compiles to .* and the limit here is"):
        plan = loaded.plan(*args)
    assert read_peak(plan.compile()) + 3 * KERNEL <= limit
    assert [each.spec for each in plan.in_shardings[0]] == [P("x")] * 8


def test_a_plan_for_all_of_a_gpus_memory_still_opens_and_says_so(tmp_path):
    gpus, x = planner.Cluster("h100-sxm").with_mesh(x=8), shaped(70, GIB)
    planner.search(jnp.sin, gpus, memory_limit="79GiB").plan(x).save(tmp_path / "plan.json")
    with no_solve():
        plan = planner.load(tmp_path / "plan.json", jnp.sin, gpus).plan(x)
    assert plan.peak_bytes == 70 * GIB and "The peak is over the 59" in str(plan)


def with_constants(offset, scale, trips):
    def fn(x):
        y = jax.lax.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, c[1] / 2), (0, x))[1]
        return ((x @ y + offset) * scale + y @ x).sum(0)

    return fn


CONSTANTS = [(0.0, 2.0, 3), (1.0, 0.5, 4), (0.0, 0.0, 5)]


@pytest.mark.parametrize("before", CONSTANTS)
@pytest.mark.parametrize("after", CONSTANTS)
def test_a_saved_plan_serves_other_constants(before, after, tmp_path):
    x, path = jnp.arange(256.0).reshape(16, 16) / 256, tmp_path / "plan.json"
    options = {"profile": plain(flops=1.0), "in_shardings": P(None, "x")}
    planner.search(with_constants(*before), abstract_mesh(8), **options).plan(x).save(path)
    with no_solve():
        found = planner.load(path, with_constants(*after), mesh_of(8))(x)
    assert_same(found, with_constants(*after)(x))
