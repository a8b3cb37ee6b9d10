"""The search chooses recomputation, offload and microbatches by the memory that it has."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import planner
from benchmarks.models import llama
from planner import Cluster, DoesNotFit, Microbatches, PlannerError
from planner.backend import Optimization
from planner.searching.economy.guesses import Economy
from planner.searching.preparation import prepare
from planner_cpu import CpuBackend
from tests.helpers import AS_WRITTEN, SLOW_CPU, array, assert_same, mesh_of, shaped
from tests.transforms.running import flops_by_phase, request_of

ADAM, GIB = optax.adam(1e-3), 2**30
HOST = Cluster("h100-sxm").with_mesh(x=8)


def layer(x, w):
    gate, up = (checkpoint_name(x @ w[name].astype(x.dtype), name) for name in ("gate", "up"))
    return x + (jax.nn.silu(gate) * up) @ w["down"].astype(x.dtype), None


def training(wrap=lambda layer: layer, scanned=True):
    def loss(params, x):
        if scanned:
            x = lax.scan(wrap(layer), x, params)[0]
        for each in () if scanned else params:
            x = wrap(layer)(x, each)[0]
        return jnp.square(x.astype(jnp.float32)).mean()

    def step(state, x):
        updates, moments = ADAM.update(jax.grad(loss)(state["params"], x), state["moments"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}

    return step


def arguments(rows, width=2048, layers=8, scanned=True, make=shaped, dtype=jnp.bfloat16):
    shapes = {"gate": (width, 4 * width), "up": (width, 4 * width), "down": (4 * width, width)}
    params = {name: make(*[layers] * scanned, *shape) for name, shape in shapes.items()}
    params = params if scanned else [params] * layers
    moments = jax.eval_shape(ADAM.init, params) if make is shaped else ADAM.init(params)
    return {"params": params, "moments": moments}, make(rows, width, dtype=dtype)


def plan(limit=None, rows=2**18, wrap=lambda layer: layer, scanned=True, where=HOST, **options):
    step = planner.search(
        training(wrap, scanned), where, donate_argnums=0, memory_limit=limit, **options
    )
    return step.plan(*arguments(rows, scanned=scanned))


def products_again(found):
    flops = flops_by_phase(found._data)
    return round(3 * flops["recompute"] / flops["forward"], 2)


@pytest.mark.parametrize("scanned", [True, False])
def test_with_room_a_checkpoint_is_only_a_hint(scanned):
    ours, theirs = (plan(wrap=jax.checkpoint, scanned=scanned, disable=x) for x in ((), AS_WRITTEN))
    assert (products_again(ours), products_again(theirs)) == (0, 2)
    assert theirs.seconds > 1.15 * ours.seconds and ours.microbatches == 1 and not ours.host_bytes
    assert "traded" not in str(theirs)


@pytest.mark.parametrize("scanned", [True, False])
def test_a_model_with_no_checkpoint_fits_wherever_one_with_them_does(scanned):
    theirs = plan(wrap=jax.checkpoint, scanned=scanned, disable=AS_WRITTEN)
    limit = int(1.02 * theirs.peak_bytes)
    with pytest.raises(DoesNotFit, match="do not disable 'recomputation'"):
        plan(limit, scanned=scanned, disable=AS_WRITTEN)
    ours = plan(limit, scanned=scanned, disable=["microbatching", "offload"])
    assert ours.peak_bytes <= limit and ours.seconds < 1.02 * theirs.seconds


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [True, False])
def test_layers_are_recomputed_a_few_at_a_time_as_the_limit_falls(scanned):
    limits = np.linspace(12, 5.5, 4) * GIB
    plans = [plan(int(n), scanned=scanned, disable=["microbatching", "offload"]) for n in limits]
    again = list(map(products_again, plans))
    assert again == sorted(set(again)) and again[1] > 0 and again[2] < 1.8
    assert all(b.seconds < 1.1 * a.seconds for a, b in itertools.pairwise(plans))


def test_a_large_batch_runs_in_parts_where_that_beats_recomputation():
    ours, whole = plan("8GiB", 2**20), plan("40GiB", 2**20, constraints=[Microbatches(1)])
    assert ours.microbatches > 1 == whole.microbatches and ours.peak_bytes <= 8 * GIB
    assert products_again(ours) < products_again(whole) and ours.seconds < whole.seconds


def test_offload_stays_within_the_hosts_limit_and_the_links_time():
    fast = dataclasses.replace(planner.Profile.load("h100-sxm"), host_bandwidth=5e11)
    options = {"disable": ["microbatching"], "where": Cluster(fast).with_mesh(x=8)}
    none, some, all_ = (plan("6GiB", host_memory_limit=n, **options) for n in (0, "5GiB", "64GiB"))
    assert none.host_bytes == 0 < some.host_bytes <= 5 * GIB < all_.host_bytes
    assert none.seconds > some.seconds > all_.seconds
    assert plan("6GiB", host_memory_limit="64GiB", disable=["microbatching"]).host_bytes < 4 * GIB
    assert plan("6GiB", **options | {"disable": ["microbatching", "offload"]}).host_bytes == 0


def test_the_default_host_limit(monkeypatch):
    def limit(where):
        return planner.search(jnp.sin, where)._options.host_memory_limit

    assert limit(HOST) == 8 * GIB  # XLA pins 64 GiB for the eight
    assert limit(Cluster("tpu-v5e", topology="2x4")) == 24e9 and limit(mesh_of(2)) == 0
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "2000")
    assert limit(HOST) == planner.Profile.load("h100-sxm").host_memory_bytes / 2
    with pytest.raises(PlannerError, match="host_memory_limit"):
        planner.search(jnp.sin, HOST, host_memory_limit="a lot")


def test_the_limit_that_the_error_names_works():
    with pytest.raises(DoesNotFit) as error:
        plan("100MiB")
    limit = int(re.search(r"memory_limit=(\d+)", str(error.value))[1])
    assert limit < GIB and plan(limit).peak_bytes <= limit


def test_choices_are_shown_by_their_names_and_saved(tmp_path):
    ours = plan("9.5GiB", wrap=jax.checkpoint, disable=["microbatching", "offload"])
    kept, again = (
        re.search(rf"{fate} +(gate|up) +(.*)", str(ours)) for fate in ("kept", "recomputed")
    )
    assert {kept[1], again[1]} == {"gate", "up"} and kept[2] == "4 GiB" and again[2].endswith("ms")
    assert (
        f"policy = jax.checkpoint_policies.save_only_these_names('{kept[1]}')" in ours.as_python()
    )
    ours.save(tmp_path / "plan.json")
    ours.report(tmp_path / "plan.html")
    for text in ours.explain(), *(each.read_text() for each in tmp_path.iterdir()):
        assert "4 GiB" in text and again[2] in text
    loaded = planner.load(tmp_path / "plan.json", training(jax.checkpoint), HOST).plan(
        *arguments(2**18)
    )
    assert loaded.lower().as_text() == ours.lower().as_text()


def test_with_no_names_the_nearest_of_jaxs_policies_is_printed():
    def unnamed(x, w):
        return x + jnp.tanh(x @ w[0]) @ w[1], None

    def fn(w, x):
        return jax.grad(lambda w: lax.scan(jax.checkpoint(unnamed), x, w)[0].sum())(w)

    def policy(limit):
        step = planner.search(fn, HOST, memory_limit=limit, disable=["microbatching", "offload"])
        code = step.plan(
            [shaped(8, 1024, 8192), shaped(8, 8192, 1024)], shaped(2**17, 1024)
        ).as_python()
        return re.search(r"policy = jax.checkpoint_policies.(\w+)", code)

    assert policy(None)[1] == "dots_with_no_batch_dims_saveable"


class Offloading(CpuBackend):
    def optimizations(self, topology):
        return [*super().optimizations(topology), Optimization("offload")]


@pytest.mark.slow
def test_the_optimizers_state_waits_on_the_host_if_nothing_else_fits(tmp_path, searches):
    def make(*shape, dtype=np.float32):
        return array(*shape, dtype=dtype) / 20

    state, x = arguments(8, 256, 4, make=make, dtype=np.float32)
    fn, weights = training(), 4 * 4 * 12 * 256**2 // 2
    options = {"backend": Offloading(), "profile": SLOW_CPU, "host_memory_limit": "1GiB"}
    step = planner.search(fn, mesh_of(2), donate_argnums=0, memory_limit=3.9 * weights, **options)
    with (
        pytest.MonkeyPatch.context() as patch
    ):  # on a CPU, the compiler counts the host's memory too
        patch.setattr("planner.searching.plan_data.compiled_peak", lambda plan: None)
        found = step.plan(state, x)
        assert found.host_bytes == 2 * weights and "optimizer state" in str(found)
        found.save(tmp_path / "plan.json")
        loaded = planner.load(tmp_path / "plan.json", fn, mesh_of(2), **options)
        ours, theirs = jax.tree.map(np.array, state), state
        for each in step, step, loaded:
            ours, theirs = each(ours, x), jax.jit(fn)(theirs, x)
    assert ours["moments"][0].mu["up"].sharding.memory_kind == "pinned_host"
    assert ours["params"]["up"].sharding.memory_kind == "device" and searches.call_count == 2
    assert_same(ours["moments"], theirs["moments"], 1e-2)


def test_state_that_the_user_has_laid_out_stays_where_it_is():
    moved = plan("700MiB", 64)
    assert moved.host_bytes > 0
    specs = jax.tree.map(lambda each: each.spec, moved.in_shardings)
    with pytest.raises(DoesNotFit):
        plan("700MiB", 64, in_shardings=specs)


def test_smaller_parts_are_tried_if_larger_ones_are_much_slower_than_was_guessed():
    def step(weights, batch):
        def loss(w):
            return jnp.mean((jnp.tanh(batch @ w[0]) @ w[1] - batch) ** 2)

        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))

    args = [shaped(8192, 32768), shaped(32768, 8192)], shaped(262144, 8192)
    pod = planner.Cluster("tpu-v5e", topology="4x4").with_mesh(data=4, model=4)
    roomy, tight = (
        planner.search(step, pod, donate_argnums=0, memory_limit=limit).plan(*args)
        for limit in ("6GiB", "4GiB")
    )
    assert roomy.seconds < 1.02 * tight.seconds


@pytest.mark.parametrize("share", [0.9, 0.7])
def test_a_guess_counts_the_writing_of_what_would_have_been_fused(share):
    sizes = {"layers": 2, "vocab": 1024}
    case = llama.build(dataclasses.replace(llama.LLAMA_8B, **sizes), abstract=True)
    cluster = Cluster("h100-sxm", num_hosts=8).with_mesh(x=64)
    economy = Economy(prepare(request_of(case.step, case.args, cluster, profile=None)))
    policy = economy._ledger(()).best(share * economy.footprint.peak)
    built = economy._footprint(economy.plain._replace(keeping=policy.keeping))
    assert policy.seconds == pytest.approx(built.seconds, rel=0.02)


def test_fetching_from_the_host_has_no_logits_written_out():
    sizes = {"layers": 4, "sequence": 1024, "checkpoint": False}
    case = llama.build(dataclasses.replace(llama.LLAMA_8B, **sizes), abstract=True)
    cluster = Cluster("h100-sxm", num_hosts=8).with_mesh(x=64)
    economy = Economy(prepare(request_of(case.step, case.args, cluster, profile=None)))
    policy = economy._ledger(()).best(0.7 * economy.footprint.peak, host_bytes=100 * GIB)
    built = economy._footprint(economy.plain._replace(keeping=policy.keeping))
    assert policy.keeping.offloaded and built.peak < 1.05 * policy.peak


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [True, False])
def test_a_compiler_that_refuses_plan_after_plan_does_not_bring_the_leanest(scanned, monkeypatch):
    first = plan("4GiB", 2**17, scanned=scanned)

    def compiled_peak(found):
        return found.peak_bytes if found.peak_bytes < 2 * GIB else 4 * GIB + 1

    monkeypatch.setattr("planner.searching.plan_data.compiled_peak", compiled_peak)
    assert first.seconds < plan("4GiB", 2**17, scanned=scanned).seconds < 2 * first.seconds
