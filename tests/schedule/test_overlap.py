"""Transfers beside compute, against closed forms: their time, their memory and their barriers."""

import random
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner.backend import CostModel, Link, Optimization
from planner.schedule.streams import Slot, Transfer, overlap
from planner.searching import plan_data
from tests.helpers import abstract_mesh, array, assert_same, mesh_of, shaped

DEVICES, WIDTH, LAYERS, FLOPS, SLOWING = 4, 512, 6, 1e12, 0.25
WEIGHT = 4 * WIDTH**2


class Costs(CostModel):
    hidden_share = SLOWING


class Overlapping(planner.Backend):
    name = "overlapping"

    def __init__(self, across_trips=True, in_matmuls=(), prefetch_bytes=0):
        self.offered = [Optimization("overlap", across_trips=across_trips)]
        self.offered += [Optimization("collective_matmul", kinds=in_matmuls)] * bool(in_matmuls)
        self.prefetch_bytes = prefetch_bytes

    def cost_model(self, topology):
        costs = Costs(topology)
        costs.prefetch_bytes = self.prefetch_bytes
        return costs

    def optimizations(self, topology):
        return [*super().optimizations(topology), *self.offered]


def hardware(bandwidth, memory_bandwidth=1e18, **backend):
    profile = planner.Profile(
        "test",
        {"default": FLOPS},
        memory_bandwidth,
        2**40,
        (Link("wire", 0.0, bandwidth),),
        extra={"devices_per_host": DEVICES},
        host_bandwidth=bandwidth,
    )
    return {"profile": profile, "backend": Overlapping(**backend)}


def scanned(x, weights):
    return jax.lax.scan(lambda x, w: (x @ w, None), x, weights)[0]


def unrolled(x, weights):
    for w in weights:
        x = x @ w
    return x


def fsdp(fn, ratio, using=planner.estimate, rows=2**14, limit=None, **backend):
    """With links on which a weight's gather takes `ratio` times its product. And that product."""
    product = 2 * rows * WIDTH**2 / DEVICES / FLOPS
    options = hardware(WEIGHT * (DEVICES - 1) / DEVICES / (ratio * product), **backend)
    weights = shaped(LAYERS, WIDTH, WIDTH) if fn is scanned else [shaped(WIDTH, WIDTH)] * LAYERS
    specs = P("x"), P(None, "x") if fn is scanned else P("x")
    mesh = abstract_mesh(DEVICES)
    step = using(fn, mesh, in_shardings=specs, out_shardings=P("x"), memory_limit=limit, **options)
    return step.plan(shaped(rows, WIDTH), weights), product


@pytest.mark.parametrize("ratio", [0.5, 1])
@pytest.mark.parametrize("fn", [unrolled, scanned])
def test_all_gathers_but_the_first_only_slow_the_compute(fn, ratio):
    plan, product = fsdp(fn, ratio)
    exposed = ratio * product * (1 + SLOWING * (LAYERS - 1))
    assert plan.communication_seconds == pytest.approx(exposed, rel=1e-3)


def test_what_the_compute_is_too_short_to_hide_stalls_it():
    plan, product = fsdp(scanned, 3)
    hidden = (1 - SLOWING) * product * (LAYERS - 1)
    assert plan.communication_seconds == pytest.approx(3 * product * LAYERS - hidden, rel=1e-3)


def test_a_loop_that_is_not_pipelined_waits_for_each_trips_first_gather():
    plan, product = fsdp(scanned, 0.5, across_trips=False)
    assert plan.communication_seconds == pytest.approx(LAYERS * product / 2, rel=1e-3)


def test_a_gather_starts_before_the_product_that_reads_it_and_beside_the_one_before():
    plan, product = fsdp(unrolled, 0.5)
    events = plan._data.timeline.events
    gathers = [each for each in events if each.collective]
    products = [each for each in events if not each.collective and each.seconds > product / 2]
    for before, gather, reader in zip(products, gathers[1:], products[1:], strict=False):
        assert before.start < gather.start < gather.end <= reader.start * (1 + 1e-9)


@pytest.mark.parametrize("fn", [unrolled, scanned])
def test_a_weight_that_is_fetched_ahead_takes_memory_and_waits_if_there_is_none(fn):
    free, product = fsdp(fn, 0.5)
    cramped, _ = fsdp(fn, 0.5, limit=free.peak_bytes - WEIGHT // 2)
    assert free.peak_bytes - cramped.peak_bytes == pytest.approx(WEIGHT, rel=0.11)
    assert free.seconds + product / 2 < cramped.seconds


@pytest.mark.parametrize("ratio", [0.1, 0.5, 1])
def test_the_ilp_follows_the_timeline(ratio):
    plan, _ = fsdp(scanned, ratio, planner.search)
    assert plan.gap < 0.11 and plan.seconds <= fsdp(scanned, ratio)[0].seconds * (1 + 1e-6)


def test_a_barrier_lets_a_gather_start_where_the_timeline_has_it():
    free, _ = fsdp(unrolled, 0.5, planner.search)
    data = fsdp(unrolled, 0.5, planner.search, limit=free.peak_bytes + WEIGHT // 2)[0]._data
    schedule = data.schedule
    products = [n for n, op in enumerate(schedule.graph.ops) if op.primitive == "dot_general"]
    gathers = [each for each in schedule.reshards if each.hoistable]
    assert schedule.guards.gathers and len(gathers) == LAYERS
    for before, gather in zip(products[1:], gathers[2:], strict=False):
        assert gather.barrier_before == schedule.computes[before].operands[:1]


def test_barriers_that_run_ahead_change_no_result(monkeypatch):
    monkeypatch.setattr(plan_data, "compiled_peak", lambda plan: None)
    x, weights = array(2**11, 64), [array(64, 64, seed=n) / 8 for n in range(LAYERS)]
    options = hardware(1e11) | {"in_shardings": (P("x"), P("x")), "out_shardings": P("x")}
    free = planner.search(unrolled, abstract_mesh(DEVICES), **options).plan(x, weights)
    step = planner.search(unrolled, mesh_of(DEVICES), memory_limit=free.peak_bytes + 99, **options)
    assert step.plan(x, weights)._data.timeline.fetched_at
    assert_same(step(x, weights), unrolled(x, weights))


@pytest.mark.parametrize("using", [planner.estimate, planner.search])
@pytest.mark.parametrize("in_matmuls", [(), ("all_gather", "reduce_scatter")])
def test_a_collective_matmul_hides_what_its_own_product_waits_for(using, in_matmuls):
    def block(x, up, down):
        return jnp.tanh(x) @ up @ down

    rows, hidden = 1024, 16 * WIDTH
    sent = 4 * rows * WIDTH * (DEVICES - 1) / DEVICES / 1e10
    specs = {"in_shardings": (P("x"), P(None, "x"), P("x")), "out_shardings": P("x")}
    step = using(block, abstract_mesh(DEVICES), **specs, **hardware(1e10, in_matmuls=in_matmuls))
    plan = step.plan(shaped(rows, WIDTH), shaped(WIDTH, hidden), shaped(hidden, WIDTH))
    times = {e.collective.kind: e.seconds for e, _ in plan._data.timeline.sent()}
    assert times["all_gather"] == pytest.approx(sent * (SLOWING if in_matmuls else 1), rel=1e-3)
    if using is planner.search:
        assert times["reduce_scatter"] == pytest.approx(times["all_gather"], rel=1e-3)
        assert plan._data.schedule.collective_matmuls == bool(in_matmuls)


@pytest.mark.parametrize(("ratio", "exposed"), [(0.5, 0.5), (2, 2 + (LAYERS - 1))])
def test_a_copy_from_the_host_takes_time_unless_compute_hides_it(ratio, exposed):
    def fetching(x, weights):
        def layer(x, w):
            return x @ jax.device_put(w, jax.memory.Space.Device), None

        return jax.lax.scan(layer, x, weights)[0]

    mesh, product = abstract_mesh(1), 2 * 4096 * WIDTH**2 / FLOPS
    host = NamedSharding(mesh, P(), memory_kind="pinned_host")
    step = planner.search(fetching, mesh, **hardware(WEIGHT / ratio / product))
    weights = jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), "float32", sharding=host)
    plan = step.plan(shaped(4096, WIDTH), weights)
    assert plan.seconds / product == pytest.approx(LAYERS + exposed, rel=1e-3)


@pytest.mark.parametrize(("is_free", "share"), [(True, SLOWING), (False, 1)])
def test_a_collective_in_a_shard_map_hides_only_behind_what_does_not_need_it(is_free, share):
    def body(x, w):
        passed = jax.lax.ppermute(x, "x", [(n, (n + 1) % DEVICES) for n in range(DEVICES)])
        return (x if is_free else passed) @ w + passed

    mesh = abstract_mesh(DEVICES)
    fn = jax.shard_map(body, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    plan = planner.search(fn, mesh, **hardware(1e11)).plan(
        shaped(4096, WIDTH), shaped(WIDTH, WIDTH)
    )
    assert plan.communication_seconds == pytest.approx(share * 4 * 1024 * WIDTH / 1e11)


def test_weights_are_read_ahead_while_a_product_waits_for_a_collective():
    def decode(x, weights):
        for up, down in weights:
            x = jnp.tanh(x @ up) @ down
        return x

    def seconds(prefetch_bytes):
        options = hardware(1e9, memory_bandwidth=1e9, prefetch_bytes=prefetch_bytes)
        specs = P(), [(P(None, "x"), P("x"))] * 2
        step = planner.estimate(decode, abstract_mesh(DEVICES), in_shardings=specs, **options)
        plan = step.plan(shaped(1, WIDTH), [(shaped(WIDTH, WIDTH),) * 2] * 2)
        return plan.communication_seconds

    assert seconds(WEIGHT) == pytest.approx(seconds(0) * (1 + SLOWING) / 2)


@pytest.mark.parametrize("seed", range(40))
def test_no_link_carries_more_than_the_compute_beside_it_lasts(seed):
    rng, count = random.Random(seed), 12
    slots = [Slot(rng.choice([0, 1, 2.5]), is_product=rng.random() < 0.5) for _ in range(count)]
    transfers = [
        Transfer(n, 4 * rng.random(), (rng.choice("ab"),), *span, is_fetch=span[1] == n)
        for n in sorted(rng.sample(range(count), 6))
        for span in [rng.choice([(rng.randint(-count, n), n), (n, rng.randint(n + 1, 2 * count))])]
    ]
    overlap(slots, transfers, lambda transfer, reach: True)
    carried = Counter()
    for each in transfers:
        beside = sum(slots[n % count].seconds for n in range(each.first, each.last))
        assert 0 <= each.across <= each.hidden <= min(each.seconds, beside) + 1e-9
        assert each.first <= each.reach <= each.last
        carried[each.stream] += each.hidden
    assert 0 < max(carried.values()) <= sum(slot.seconds for slot in slots) + 1e-9
