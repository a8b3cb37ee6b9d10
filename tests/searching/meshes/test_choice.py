"""A search on a `Cluster` chooses the mesh."""

import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import llama
from planner import Cluster
from planner.searching import plan_data, rounds
from planner.searching.meshes import trials
from planner.tuning import Budgets
from tests.helpers import shaped
from tests.storage.steps import no_solve

HOSTS = Cluster("h100-sxm", num_hosts=2)
SLICES = Cluster("tpu-v5e", topology="2x2", num_slices=2)


def step(weights, batch):
    def loss(weights):
        return jnp.sum((jnp.tanh(batch @ weights["up"]) @ weights["down"]) ** 2)

    return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))


def arguments(batch=4096, width=4096, hidden=16_384):
    return {"up": shaped(width, hidden), "down": shaped(hidden, width)}, shaped(batch, width)


def planned(cluster=HOSTS, fn=step, args=None, **options):
    return planner.search(fn, cluster, donate_argnums=0, **options).plan(*args or arguments())


def by_hand(cluster, fn=step, args=None, **options):
    """The time on each mesh of one or two axes that has a plan."""
    count, times = cluster.num_devices, {}
    for x in (x for x in range(2, count + 1) if count % x == 0):
        axes = {"x": x, "y": count // x} if x < count else {"x": x}
        try:
            times[x, count // x] = planned(cluster.with_mesh(**axes), fn, args, **options).seconds
        except (planner.PlannerError, ValueError):  # JAX refuses an axis that the mesh lacks
            continue
    return times


def says(plan):
    return " ".join(str(plan).split())


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2, 3, 4, 5))]
)
def test_no_mesh_by_hand_is_quicker(seed):
    random = np.random.default_rng(seed)
    cluster = [HOSTS, SLICES, Cluster("a100-sxm", num_hosts=3, num_devices=12)][seed % 3]
    args = arguments(*(int(random.choice([1, 3]) << random.integers(8, 14)) for _ in range(3)))
    options = {}
    if seed % 2:
        options["memory_limit"] = 0.9 * planned(cluster, args=args).peak_bytes
    times = by_hand(cluster, args=args, **options)
    if not times:
        with pytest.raises(planner.DoesNotFit):
            planned(cluster, args=args, **options)
        return
    plan = planned(cluster, args=args, **options)
    assert plan.seconds <= min(times.values()) * (1 + 1e-9)
    assert plan.mesh.axis_names == tuple("xyzw"[: len(plan.mesh.shape)])
    fixed = planned(cluster.with_mesh(**plan.mesh.shape), args=args, **options)
    assert (fixed.seconds, fixed.in_shardings) == (plan.seconds, plan.in_shardings)


@pytest.mark.slow
def test_no_mesh_by_hand_is_quicker_for_a_transformer():
    cluster = HOSTS
    config = llama.Config(layers=1, width=1024, sequence=512, batch=8)
    case = llama.build(config, abstract=True)
    plan, times = (each(cluster, case.step, case.args) for each in (planned, by_hand))
    assert plan.seconds <= min(times.values()) * (1 + 1e-9)
    fixed = planned(cluster.with_mesh(**plan.mesh.shape), case.step, case.args)
    assert fixed.lower().as_text() == plan.lower().as_text()


def test_runners_up_are_shown_with_their_times_and_are_saved(tmp_path):
    plan, times = planned(), by_hand(HOSTS)
    assert re.search(r"x=\d+ on network", says(plan))
    shown = re.findall(r"Runner-up x=(\d+)(?:, y=(\d+))?: ([\d.]+) ms", says(plan))
    assert shown
    for x, y, milliseconds in shown:
        assert float(milliseconds) == pytest.approx(1e3 * times[int(x), int(y or 1)], rel=0.01)

    plan.save(tmp_path / "first.json")
    planned().save(tmp_path / "second.json")
    assert (tmp_path / "first.json").read_text() == (tmp_path / "second.json").read_text()
    with no_solve():
        loaded = planner.load(tmp_path / "first.json", step, HOSTS).plan(*arguments())
    assert str(loaded) == str(plan) and loaded.lower().as_text() == plan.lower().as_text()


@pytest.mark.slow
def test_a_bound_ends_the_search_of_a_shape_that_cannot_win():
    cluster = Cluster("h100-sxm", num_hosts=8)
    plan = planned(cluster)
    assert "ruled out by a bound" in says(plan)
    with mock.patch.object(trials, "BUDGETS", Budgets(exact_shapes=100)):
        unpruned = planned(cluster)
    assert "bound" not in "".join(unpruned._data.mesh_notes)
    assert unpruned._data.mesh_notes[:3] == plan._data.mesh_notes[:3]


def test_ties_go_to_less_memory():
    x = shaped(4096, 4096)
    plan = planner.search(jnp.matmul, HOSTS).plan(x, x)
    oblong = planner.search(jnp.matmul, HOSTS.with_mesh(x=2, y=8)).plan(x, x)
    assert plan.seconds == pytest.approx(oblong.seconds) and plan.peak_bytes < oblong.peak_bytes


def test_a_third_axis_is_added_where_it_pays():
    def product(a, b):
        return a @ b

    # Each dimension can be cut in two and no more, so only three axes put all devices to work.
    profile = dataclasses.replace(planner.Profile.load("h100-sxm"), flops={"default": 1.0})
    cluster, args = Cluster(profile), (shaped(2, 2), shaped(2, 2))
    plan = planner.search(product, cluster).plan(*args)
    assert dict(plan.mesh.shape) == {"x": 2, "y": 2, "z": 2}
    alone = planner.search(product, Cluster(profile, num_devices=1)).plan(*args)
    assert plan.compute_seconds == pytest.approx(alone.seconds / 8, rel=0.01)


def test_the_cache_keeps_the_choice_apart_from_a_fixed_mesh(tmp_path):
    args = arguments(batch=4098)
    fixed = planned(HOSTS.with_mesh(x=2, y=8), args=args, cache_dir=tmp_path)
    plan = planned(args=args, cache_dir=tmp_path)
    with no_solve():
        assert str(planned(args=args, cache_dir=tmp_path)) == str(plan) != str(fixed)


@pytest.mark.slow
def test_later_signatures_and_like_keep_the_mesh():
    search = planner.search(step, HOSTS, donate_argnums=0)
    first, other = search.plan(*arguments(batch=2**14)), arguments(batch=2**6)
    assert planned(args=other).mesh != first.mesh
    for later in search.plan(*other), planned(args=other, constraints=[planner.Like(first)]):
        assert later.mesh == first.mesh and later.in_shardings[0] == first.in_shardings[0]
    with pytest.raises(planner.PlannerError, match="has 8 devices"):
        planned(SLICES, constraints=[planner.Like(first)])


def test_a_named_sharding_settles_the_mesh():
    rows = NamedSharding(AbstractMesh((4, 4), ("data", "model")), P("data"))
    assert dict(planned(in_shardings=(None, rows)).mesh.shape) == {"data": 4, "model": 4}


def test_shapes_that_a_constraint_does_not_divide_are_skipped():
    options = {"args": arguments(batch=4 * 1023), "constraints": [planner.BatchOn("batch", "y")]}
    plan, times = planned(**options), by_hand(HOSTS, **options)
    assert set(times) == {(4, 4), (8, 2)} and plan.seconds <= min(times.values())
    assert plan.in_shardings[1].spec[0] == "y" and "against a constraint" in says(plan)
    with pytest.raises(planner.PlannerError, match="splits a dimension of 1023"):
        planned(**options | {"args": arguments(batch=1023)})


def test_a_mesh_gets_every_axis_that_is_named():
    pin = planner.Pin("*/up", P(None, "z"))
    assert planned(SLICES, constraints=[pin]).in_shardings[0]["up"].spec == pin.spec
    pair = Cluster("h100-sxm", num_devices=2)
    assert planned(pair, in_shardings=(None, P("y"))).mesh.shape == {"x": 1, "y": 2}
    with pytest.raises(planner.PlannerError, match=r"names the axis 'data'.*with_mesh"):
        planned(constraints=[planner.BatchOn("batch", "data")])


def annotated(axis):
    return lambda weights, batch: step(weights, jax.lax.with_sharding_constraint(batch, P(axis)))


def test_the_function_may_name_axes():
    plan = planned(fn=annotated("y"))
    assert plan.seconds <= min(by_hand(HOSTS, annotated("y")).values())
    assert "z" in planned(SLICES, annotated("z")).mesh.shape
    with pytest.raises(ValueError, match="with_mesh"):
        planned(fn=annotated("data"))


@pytest.mark.parametrize("rows", [4096, 2**14])
def test_a_function_that_reads_the_mesh_is_traced_under_each(rows):
    def fn(weights, batch):
        return step(weights, batch[: rows // jax.sharding.get_abstract_mesh().shape["x"]])

    args = arguments(rows)
    plan, times = planned(HOSTS, fn, args), by_hand(HOSTS, fn, args)
    assert plan.seconds <= min(times.values())
    assert planned(HOSTS.with_mesh(**plan.mesh.shape), fn, args).seconds == plan.seconds


def test_shapes_share_one_trace():
    traced = mock.Mock(side_effect=step)
    planned(Cluster("h100-sxm", num_hosts=4), lambda weights, batch: traced(weights, batch))
    assert traced.call_count <= 2


@pytest.mark.slow
def test_does_not_fit_only_if_no_shape_fits():
    args = arguments(batch=4, width=4 * 1023, hidden=4 * 1023)
    with pytest.raises(planner.DoesNotFit) as refusal:
        planned(args=args, memory_limit=1000)
    limit = int(re.search(r"memory_limit=(\d+)", str(refusal.value))[1])
    assert set(by_hand(HOSTS, args=args, memory_limit=limit)) == {(4, 4)}
    plan = planned(args=args, memory_limit=limit)
    assert plan.peak_bytes <= limit and "no plan fits" in says(plan)


def test_the_next_shape_is_taken_if_the_compiler_finds_the_best_too_large():
    cluster, args = Cluster("cpu", num_devices=4), arguments(512, 256, 512)
    best = planned(cluster, args=args)

    def peak(plan):
        return 2**40 if plan.boundary.mesh == best.mesh else plan.peak_bytes

    with mock.patch.object(plan_data, "compiled_peak", peak):
        other = planned(cluster, args=args, memory_limit=1.5 * best.peak_bytes)
    assert other.mesh != best.mesh and "no plan fits (1)" in says(other)


def test_at_the_time_limit_the_likeliest_shape_is_taken():
    with mock.patch.object(rounds, "solve", side_effect=rounds.solve) as solve:
        plan = planned(time_limit=1e-3)
    assert dict(plan.mesh.shape) == {"x": 2, "y": 8} and solve.call_count == 1
    assert "cut off by time_limit" in says(plan) and "stopped at time_limit" in says(plan)


@pytest.mark.parametrize(("batch", "dominates"), [(2**14, True), (2**20, False)])
def test_a_slow_link_that_dominates_is_named(batch, dominates):
    text = says(planned(SLICES, args=arguments(batch, 1024, 4096)))
    assert ("The slow link, dcn, dominates" in text) == dominates
    assert ("a larger batch" in text) == dominates


def test_a_step_that_takes_no_time_blames_no_link():
    assert "slow link" not in says(planner.search(lambda: 1.0, SLICES).plan())


def test_a_shard_map_gets_a_mesh_that_divides_its_arrays():
    def total(x):
        return jax.shard_map(lambda x: jax.lax.psum(x, "y"), in_specs=P("y"), out_specs=P())(x)

    assert planner.search(total, HOSTS).plan(shaped(4, 64)).mesh.shape["y"] in (2, 4)
