"""A sweep finds what trying each mesh by hand does, and says what became of the other meshes."""

import json
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner import Cluster, DoesNotFit, PlannerError
from planner.cli import main
from planner.target.lattice import Lattice, checked_axes
from tests.helpers import shaped

POD, AXES = Cluster("tpu-v5e", topology="4x4"), ["data", "fsdp", "tensor"]


def setup(mesh):
    """As in a trainer that holds its mesh, and has a kernel whose specs are fixed when traced."""
    if mesh.shape["tensor"] > 8:
        raise ValueError("8 heads cannot be split so far")
    rows, hidden = P(("data", "fsdp")), P(("data", "fsdp"), "tensor")
    kernel = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=hidden, out_specs=hidden)

    def step(w, x):
        grads = jax.grad(lambda w: jnp.square(kernel(x @ w[0]) @ w[1]).sum())(w)
        return jax.tree.map(jnp.subtract, w, grads)

    weights = [NamedSharding(mesh, each) for each in (P("fsdp", "tensor"), P("tensor", "fsdp"))]
    options = {"in_shardings": (weights, NamedSharding(mesh, rows)), "donate_argnums": 0}
    return step, ([shaped(8192, 32768), shaped(32768, 8192)], shaped(4096, 8192)), options


def by_hand(using, cluster=POD, **options):
    found = {}
    for shape in Lattice(checked_axes(AXES), cluster.num_devices).untried:
        if shape[2] <= 8:
            mesh = cluster.with_mesh(**dict(zip(AXES, shape, strict=True))).jax_mesh()
            step, args, own = setup(mesh)
            found[shape] = using(step, mesh, **own, **options).plan(*args)
    return found


@pytest.mark.parametrize(
    "using", [planner.estimate, pytest.param(planner.search, marks=pytest.mark.slow)]
)
def test_the_winner_is_that_of_trying_every_mesh(using):
    found, every = (
        planner.sweep(setup, POD, axes=AXES, using=using, time_limit=None),
        by_hand(using),
    )
    times = sorted(plan.seconds for plan in every.values())
    assert [plan.seconds for plan in found[:3]] == pytest.approx(times[:3], rel=0.01)
    assert times[-1] > 1.2 * times[0] and len(found) + len(found.skipped) == 15
    assert tuple(found[0].mesh.shape) == tuple(AXES)
    (failed,) = (each for each in found.skipped if each.why == "failed")
    assert failed.mesh["tensor"] == 16 and "ValueError: 8 heads" in str(found)
    beaten = [tuple(x.mesh.values()) for x in found.skipped if x.why == "ruled out by a bound"]
    assert bool(beaten) == (using is planner.search)
    assert all(every[shape].seconds >= 0.99 * times[2] for shape in beaten)


@pytest.mark.parametrize("using", [planner.estimate, planner.search])
def test_what_does_not_fit_is_listed_and_never_wins(using):
    axes = {"data": [1, 16], "fsdp": None, "tensor": 1}
    found = planner.sweep(setup, POD, axes=axes, using=using, memory_limit="1.99GiB")
    assert [dict(plan.mesh.shape) for plan in found] == [{"data": 1, "fsdp": 16, "tensor": 1}]
    assert [each.why for each in found.skipped] == ["does not fit"]
    with pytest.raises(DoesNotFit, match=r"(?s)No mesh has a plan.*data=16"):
        planner.sweep(setup, POD, axes=axes, using=using, memory_limit="1MiB")


def test_several_clusters_as_a_table_and_as_json():
    clusters = [Cluster("tpu-v5e", num_devices=4), Cluster("h100-sxm")]
    found = planner.sweep(
        setup, clusters, axes=dict.fromkeys(AXES) | {"data": 1}, using=planner.estimate
    )
    rows = json.loads(found.as_json())["plans"]
    assert [row["seconds"] for row in rows] == sorted(plan.seconds for plan in found)
    assert {(row["profile"], row["devices"]) for row in rows} == {("tpu-v5e", 4), ("h100-sxm", 8)}
    for row, plan in zip(rows, found, strict=True):
        assert row["device_seconds"] == pytest.approx(row["seconds"] * row["devices"])
        assert row["share_of_peak"] == pytest.approx(plan._reader.summary.share_of_peak)
    assert all(x in str(found) for x in ("8 h100-sxm", "4 tpu-v5e", "Device-seconds", "fsdp=4"))


def test_the_table_says_when_the_batch_grows_with_the_devices():
    def per_device(mesh):
        step, (weights, _), options = setup(mesh)
        return step, (weights, shaped(1024 * mesh.size, 8192)), options

    clusters = [Cluster("tpu-v5e", num_devices=count) for count in (4, 16)]
    options = {"axes": {"data": 1, "fsdp": None, "tensor": 1}, "using": planner.estimate}
    _, heads, *rows, _, advice = str(planner.sweep(per_device, clusters, **options)).splitlines()
    assert heads.endswith("Work") and "by Work" in advice
    assert {row.split()[0]: row.split()[-1] for row in rows} == {"4": "1x", "16": "4x"}
    assert "Work" not in str(planner.sweep(setup, clusters, **options))


def test_one_time_limit_covers_all_clusters_and_the_users_own_code():
    clock = [0.0]

    def slow(mesh):
        clock[0] += 10
        return setup(mesh)

    clusters = [POD, Cluster("tpu-v5p", num_devices=16)]
    with mock.patch("planner.api.sweeping.time", mock.Mock(monotonic=lambda: clock[0])):
        found = planner.sweep(slow, clusters, axes=AXES, using=planner.estimate, time_limit=45)
    assert clock[0] == 40 and len({plan._data.profile for plan in found}) == 2
    assert "not tried within time_limit: 26" in str(found)


def test_the_meshes_near_the_best_come_first():
    lattice, tried = Lattice(checked_axes(AXES), 1024), []
    while (4, 32, 8) not in tried:
        tried.append(shape := lattice.next())
        lattice.score(
            shape, sum((jnp.log2(a / b) ** 2 for a, b in zip(shape, (4, 32, 8), strict=True)))
        )
    assert len(tried) < 22 and len(tried) + len(lattice.untried) == 66


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"axes": "data"}, "axes"),
        ({"axes": ["data", "data"]}, "different names"),
        ({"axes": {"data": 0}}, "A size of the axis 'data'"),
        ({"axes": {"data": 3, "fsdp": 2}}, "multiply to 16 devices"),
        ({"axes": [f"a{n}" for n in range(60)]}, "over 10,000 meshes"),
        ({"cluster": "tpu-v5e"}, "a planner.Cluster"),
        ({"memory": 3}, "no option 'memory'"),
        ({"setup": lambda mesh: None}, "setup returned NoneType"),
        ({"setup": lambda mesh: 1 / 0}, r"(?s)No mesh has a plan.*ZeroDivisionError"),
    ],
)
def test_mistakes(changes, words):
    with pytest.raises(PlannerError, match=words):
        planner.sweep(**{"setup": setup, "cluster": POD, "axes": AXES} | changes)


def test_from_the_shell(tmp_path, capsys):
    command = (
        f"sweep {__name__}:setup --cluster tpu-v5e --devices 4,8 --axes data=1,fsdp,tensor=1/2"
    )
    with mock.patch("planner.cli.user_code._imported", lambda place: mock.Mock(setup=setup)):
        assert main([*command.split(), "--json", "-o", str(tmp_path / "plan.json")]) == 0
    rows = json.loads(capsys.readouterr().out)["plans"]
    assert len(rows) == 4 and rows[0]["devices"] == 8
    mesh = Cluster("tpu-v5e", num_devices=8).with_mesh(**rows[0]["mesh"]).jax_mesh()
    step, args, options = setup(mesh)
    loaded = planner.load(tmp_path / "plan.json", step, mesh, **options).plan(*args)
    assert loaded.seconds == pytest.approx(rows[0]["seconds"])


@pytest.mark.parametrize("using", [planner.estimate, planner.search])
def test_a_mesh_whose_arguments_cannot_fit_is_not_traced(using):
    traced = []

    def spying(mesh):
        step, args, options = setup(mesh)
        return lambda *args: traced.append(mesh.shape["fsdp"]) or step(*args), args, options

    axes = {"data": None, "fsdp": [1, 16], "tensor": 1}
    found = planner.sweep(spying, POD, axes=axes, using=using, memory_limit="1.9GiB")
    assert set(traced) == {16} and "arguments alone take 2.01 GiB" in found.skipped[0].detail
