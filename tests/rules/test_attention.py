"""How plans split `planner.attention`, and what they pay for it."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from planner.backend import BlockwiseAttention
from planner.hardware.matmuls import Attention
from tests.helpers import (
    EAGER,
    FLOPS,
    abstract_mesh,
    assert_compiled_as_predicted,
    assert_same,
    at_random,
    bytes_by_kind,
    check,
    mesh_of,
    padding_everything,
    plain,
    shaped,
)
from tests.kernels.reference import inputs, reference, segments, with_gradients
from tests.rules.running import count_candidates, run_copies

pytestmark = pytest.mark.usefixtures("quick_compiles")

CAUSAL = with_gradients(planner.attention, is_causal=True)


def run_every_candidate(mesh, arrays, **options):
    fn = with_gradients(planner.attention, **options)
    count = count_candidates("attention", fn, arrays, mesh)
    results, plan = run_copies(fn, arrays, count, mesh)
    assert_same(results, [jax.jit(with_gradients(reference, **options))(*arrays)] * count)
    return count, plan


@pytest.mark.slow
def test_every_candidate_for_one_sequence_on_eight_devices():
    arrays = inputs(1, 48, heads=2, key_heads=1)
    count, plan = run_every_candidate(mesh_of(2, 4), arrays, is_causal=True)
    assert count == 7
    found = bytes_by_kind(plan.verify().compiled.collectives)
    assert all(size <= bytes_by_kind(plan.collectives)[kind] for kind, size in found.items())


@pytest.mark.slow
def test_every_uneven_candidate():
    options = {"is_causal": True, "segment_ids": segments(1, 13)}
    with padding_everything():
        count, _ = run_every_candidate(mesh_of(5), inputs(1, 13, 13, 2, 2), **options)
    assert count == 3


@pytest.mark.slow
def test_mapped_dimensions_split_too():
    arrays = [jnp.stack([each, -each]) for each in inputs(2, 8, heads=1, key_heads=1)]
    plan = check(jax.vmap(CAUSAL), *arrays, mesh=mesh_of(2, 2))
    assert plan.collectives == () and plan.in_shardings[0].spec in (P("x", "y"), P("y", "x"))


@pytest.mark.slow
@pytest.mark.parametrize("tool", [planner.search, planner.estimate])
def test_one_axis_takes_more_query_heads_than_there_are_key_heads(tool):
    arrays, mesh = inputs(1, 15, heads=12, key_heads=3), mesh_of(6)
    given = [jax.NamedSharding(mesh, spec) for spec in (P(None, None, "x"), P(), P())]
    step = tool(CAUSAL, mesh, profile=EAGER, in_shardings=tuple(given))
    assert_same(step(*arrays), jax.jit(with_gradients(reference, is_causal=True))(*arrays))
    plan = step.plan(*arrays)
    assert set(bytes_by_kind(plan.collectives)) <= {"all_reduce", "reduce_scatter"}
    assert (
        plan.compute_seconds < 0.25 * tool(CAUSAL, mesh_of(1), profile=EAGER).plan(*arrays).seconds
    )


def on_a_long_sequence(heads, key_heads, mesh, length):
    """A plan for one sequence that arrives split, as a model's other layers would have it."""
    sharding = jax.NamedSharding(mesh, P(None, "x"))
    step = planner.search(
        CAUSAL, mesh, profile=EAGER, in_shardings=sharding, out_shardings=sharding
    )
    return step, inputs(1, length, heads=heads, key_heads=key_heads)


@pytest.mark.parametrize(
    ("heads", "key_heads", "kinds"),
    [(2, 1, {"all_gather", "permute", "reduce_scatter"}), (8, 8, {"all_to_all"})],
)
def test_context_parallelism_comes_out_of_the_search(heads, key_heads, kinds):
    step, arrays = on_a_long_sequence(heads, key_heads, mesh_of(8), 640)
    plan = step.plan(*arrays)
    assert set(bytes_by_kind(plan.collectives)) == kinds
    assert plan.seconds < 1.2 * 14 * heads * 8 * 640 * 641 / 2 / 8 / 1e8
    assert_compiled_as_predicted(plan)
    assert_same(step(*arrays), jax.jit(with_gradients(reference, is_causal=True))(*arrays))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_plan_calls_it_sequence_parallel(batch):
    def loss(weights, x):
        for w in weights:
            x = planner.attention(*(jnp.einsum("btnh,nhd->btnd", x, each) for each in w))
        return jnp.sin(x).sum()

    given = None, jax.NamedSharding(abstract_mesh(4), P(None, "x"))
    step = planner.search(jax.grad(loss), abstract_mesh(4), profile=plain(), in_shardings=given)
    plan = step.plan([[shaped(1, 64, 64)] * 3] * 2, shaped(batch, 4096, 1, 64))
    assert "x=4  sequence parallel" in str(plan)


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({}, 1024**2),
        ({"is_causal": True}, 1024 * 1025 / 2),
        ({"is_causal": True, "local_window_size": 127}, 1024 * 128 - 128 * 127 / 2),
    ],
)
def test_it_costs_its_unmasked_scores(options, scores):
    q, kv = (shaped(2, 1024, heads, 64, dtype=jnp.bfloat16) for heads in (16, 4))
    fn = with_gradients(planner.attention, **options)
    plan = planner.search(fn, abstract_mesh(2, 4), profile=plain()).plan(q, kv, kv)
    rules = [rule for rule in plan._data.schedule.workload.program.rules if rule.kernel]
    assert [rule.flops for rule in rules] == [n * 2 * 2 * 16 * scores * 64 for n in (2, 5)]
    assert [rule.kernel.attention for rule in rules] == [
        Attention(backward, 64, scores / 1024) for backward in (False, True)
    ]
    assert plan.seconds >= 0.999 * sum(rule.flops for rule in rules) / 8 / FLOPS
    assert {each.spec for each in plan.in_shardings} == {P("x", None, "y")}
    assert plan.peak_bytes < 16 * 2 * q.size / 8


def test_a_saved_plan_loads(tmp_path):
    arrays, mesh = inputs(1, 16, heads=1, key_heads=1), mesh_of(4)
    attend = partial(planner.attention, is_causal=True)
    plan = planner.search(attend, abstract_mesh(4), profile=EAGER).plan(*arrays)
    plan.save(tmp_path / "plan.json")
    loaded = planner.load(tmp_path / "plan.json", attend, mesh)
    assert_same(loaded(*arrays), reference(*arrays, is_causal=True))
    assert loaded.plan(*arrays).collectives == plan.collectives != ()


def test_the_plans_backend_supplies_the_kernel():
    asked = []

    class Recording(planner.Backend):
        def attention_kernel(self, case, device):
            asked.append((case.query.shape, case.backward, device))
            return BlockwiseAttention(4)

    plan = planner.search(CAUSAL, mesh_of(2), profile=EAGER, backend=Recording()).plan(*inputs())
    plan.lower()
    plan.export()  # which must run elsewhere
    devices, block = (jax.devices()[0], None), (1, 24, 4, 8)
    assert asked == [(block, backward, each) for each in devices for backward in (False, True)]


@pytest.mark.slow
def test_in_scanned_and_checkpointed_layers_at_random():
    def loss(weights, x):
        @jax.checkpoint
        def layer(x, w):
            return x + planner.attention(x @ w, x[:, :, :2], x[:, :, 2:], is_causal=True), None

        return jnp.sin(jax.lax.scan(layer, x, weights)[0]).sum()

    query = inputs(2, 16)[0]
    with at_random(1):
        check(jax.grad(loss), query[:, :8, 0] / 3, query, mesh=mesh_of(2, 2, 2, explicit=True))
