"""The backends' prices for whole steps, and the schedule that the GPU compiler makes of a plan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import planner
from benchmarks import overlap
from planner.backend import Attention, MatmulShape
from planner.target.resolving import resolve
from tests.backends.compilers import require
from tests.helpers import shaped

CHIPS = ["h100-sxm", "tpu-v5e", "tpu-v6e"]


def one(name):
    return planner.Cluster(name, num_devices=1).with_mesh(x=1)


@pytest.mark.parametrize("name", CHIPS)
def test_a_ragged_or_shallow_matmul_reaches_less_of_the_rate(name):
    def share(*sizes):
        return resolve(one(name)).costs.matmul_share(MatmulShape(*np.array([1.0, *sizes])))

    assert share(8192, 8192, 8192) == pytest.approx(1)
    assert share(8192, 8192, 64) <= 0.5 and share(257, 257, 8192) < 0.7
    assert 0 < share(1, 1, 1) < 0.05


@pytest.mark.parametrize("name", CHIPS)
def test_attention_runs_at_its_own_rate(name):
    costs, (query, key) = (
        resolve(one(name)).costs,
        (shaped(1, 8192, 16, 128, dtype="bfloat16"),) * 2,
    )
    step = planner.search(lambda q, k: planner.attention(q, k, k), one(name))
    share, profile = costs.attention_share(Attention(False, 128, 8192)), costs.topology.profile
    at_rate = 4 * 16 * 8192**2 * 128 / profile.flops["default"] * costs.slowdowns.matmuls
    assert step.plan(query, key).seconds == pytest.approx(at_rate / share, rel=0.02)
    narrow, short = Attention(False, 64, 8192), Attention(False, 128, 256)
    assert max(costs.attention_share(narrow), costs.attention_share(short)) < share < 0.8


def test_a_tpu_reads_an_int8_weight_while_it_multiplies():
    def seconds(rows):
        step = planner.search(lambda x, w: x @ w.astype(x.dtype), one("tpu-v5e"))
        return step.plan(
            shaped(rows, 8192, dtype="bfloat16"), shaped(8192, 8192, dtype="int8")
        ).seconds

    assert seconds(64) == pytest.approx(seconds(8), rel=0.05)


def modes(plan):
    options = {
        k: v for o in plan._data.executable._optimizations for k, v in o.compiler_options.items()
    }
    return {value for name, value in options.items() if "collective_matmul" in name}


def test_a_tpu_is_asked_for_collective_matmuls_only_where_they_pay():
    def plan(specs, **options):
        cluster = planner.Cluster("tpu-v5e", topology="2x4").with_mesh(x=2, y=4)
        step = planner.search(
            lambda x, w: jnp.tanh(x) @ w,
            cluster,
            in_shardings=specs,
            out_shardings=P("x", None, "y"),
            **options,
        )
        return step.plan(*(shaped(*n, 8192, 8192, dtype="bfloat16") for n in ([2], [])))

    waits = P("x", "y"), P(None, "y")
    joined, apart = plan(waits), plan(waits, disable=["collective_matmul"])
    assert joined.seconds < 0.9 * apart.seconds
    assert modes(joined) == {"post_spmd_conservative"}
    assert modes(apart) == modes(plan((P("x"), P(None, "y")))) == {"none"}


def sgd(weights, x):
    def loss(weights):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None), prevent_cse=False)
        return jax.lax.scan(layer, x, weights)[0].astype(jnp.float32).sum()

    return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))


HOST = planner.Cluster("h100-sxm").with_mesh(x=8)
ARRAYS = [shaped(12, 4096, 4096, dtype="bfloat16")] * 2, shaped(8 * 4096, 4096, dtype="bfloat16")


def scanned_fsdp(**options):
    specs = {"in_shardings": (P(None, "x"), P("x")), "out_shardings": P(None, "x")}
    return planner.search(sgd, HOST, donate_argnums=0, **specs, **options).plan(*ARRAYS)


def test_turning_the_gpus_pipelining_off_is_priced():
    off = {"xla_gpu_enable_pipelined_all_gather": False}
    usual, within = (scanned_fsdp(compiler_options=each)._data for each in ({}, off))
    assert None in usual.timeline.fetched_at.values() and usual.schedule.guards.by_trip
    assert None not in within.timeline.fetched_at.values() and not within.schedule.guards.by_trip
    assert usual.seconds < within.seconds


def test_a_loaded_plan_asks_the_compiler_for_the_same(tmp_path):
    plan = scanned_fsdp()
    plan.save(tmp_path / "plan.json")
    loaded = planner.load(tmp_path / "plan.json", sgd, HOST).plan(*ARRAYS)
    assert loaded._data.executable._optimizations == plan._data.executable._optimizations
    assert loaded._data.timeline.memory.peak_bytes == plan.peak_bytes


@pytest.mark.slow
def test_the_gpu_compiler_hides_what_the_timeline_does():
    require(HOST)
    row = overlap.compare(scanned_fsdp())
    assert row.sent > 0.2 * row.step and row.predicted < row.sent / 2
    assert row.compiled == pytest.approx(row.predicted, abs=0.03 * row.step)


@pytest.mark.slow
def test_the_gpu_compiler_runs_no_part_of_a_microbatch_twice():
    def step(weights, x):
        def loss(weights):
            hidden = jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1])
            for spec in P(None, "x"), P():
                hidden = jax.lax.with_sharding_constraint(hidden, spec)
            return jnp.square(hidden @ weights[2]).mean()

        return jax.value_and_grad(loss)(weights)

    require(HOST)
    planned = planner.search(step, HOST, constraints=[planner.Microbatches(8)])
    plan = planned.plan([shaped(1024, 1024)] * 3, shaped(8192, 1024))
    assert plan.compile().as_text().count(" tanh(") == 2
