"""`Cluster.jax_mesh`, and code that holds a mesh while it is planned for absent devices."""

import copy
import dataclasses
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental import mesh_utils
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType, Mesh

import planner
from planner import Cluster, PlannerError
from planner.backend.registry import installed_profiles
from tests.helpers import SLOW_CPU, abstract_mesh, array, assert_same, mesh_of, shaped
from tests.storage.steps import no_solve

TPUS = Cluster("tpu-v5e", topology="2x4").with_mesh(x=2, y=4)
ARGS = array(64, 64) / 8, array(32, 64)
SHAPES = jax.eval_shape(lambda: ARGS)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def holding(mesh, *, mapped=True):
    """A gradient whose model names `mesh` itself."""
    place = jax.reshard if "x" in mesh.explicit_axes else with_sharding_constraint
    squash = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=P("x"), out_specs=P("x"))

    def loss(w, x):
        h = place(x @ w, NamedSharding(mesh, P("x")))
        return ((squash if mapped else jnp.tanh)(h) * h * jnp.ones(h.shape)).sum() + (x @ w).sum()

    def gradient(w, x):
        if "x" in mesh.explicit_axes:
            w, x = jax.reshard((w, x), NamedSharding(mesh, P()))
        return jax.grad(loss)(w, x)

    return gradient


def expected():
    return jax.grad(lambda w, x: (jnp.tanh(x @ w) * (x @ w) + x @ w).sum())(*ARGS)


def test_the_mesh_has_the_axes_and_is_the_same_each_time():
    mesh = TPUS.jax_mesh()
    assert isinstance(mesh, Mesh)
    assert (mesh.shape, mesh.axis_types) == ({"x": 2, "y": 4}, (AUTO, AUTO))
    assert mesh == Cluster("tpu-v5e", num_devices=8).with_mesh(x=2, y=4).jax_mesh()
    assert mesh == copy.deepcopy(mesh)
    assert mesh != Cluster("tpu-v6e", topology="2x4").with_mesh(x=2, y=4).jax_mesh()
    assert TPUS.jax_mesh(EXPLICIT).axis_types == (EXPLICIT, EXPLICIT)
    assert TPUS.jax_mesh([AUTO, EXPLICIT]).explicit_axes == ("y",)
    assert Cluster("h100-sxm", num_hosts=2).jax_mesh().shape == {"x": 2, "y": 8}


@pytest.mark.parametrize("types", ["explicit", (AUTO,), (AUTO, "Auto"), 2])
def test_wrong_axis_types_are_refused(types):
    with pytest.raises(PlannerError, match=r"axis_types.*\['x', 'y'\]"):
        TPUS.jax_mesh(types)


def test_clusters_that_differ_only_in_their_figures_keep_their_own_prices():
    profile = planner.Profile.load("h100-sxm")
    slow = dataclasses.replace(profile, flops={"default": 1e9})
    meshes = [Cluster(each).jax_mesh() for each in (profile, slow)]
    quick, slower = (planner.search(lambda w, x: x @ w, m).plan(*SHAPES).seconds for m in meshes)
    assert slower > 2 * quick


def test_attached_devices_are_used_and_run():
    cluster = Cluster(SLOW_CPU, num_devices=8).with_mesh(x=2, y=4)
    mesh = cluster.jax_mesh()
    assert set(mesh.devices.flat) == set(jax.devices())
    step = planner.search(holding(mesh), cluster)
    assert step.plan(*ARGS).mesh == mesh
    assert_same(step(*ARGS), expected())


def test_a_plan_s_shardings_are_on_the_mesh_that_was_given():
    mesh = TPUS.jax_mesh()
    plan = planner.search(jnp.sin, mesh, in_shardings=P("x"), memory_limit=20000).plan(ARGS[0])
    assert plan.mesh == plan.out_shardings.mesh == mesh
    assert plan.in_shardings == (NamedSharding(mesh, P("x")),)


def test_a_step_for_stand_ins_cannot_be_called():
    with pytest.raises(PlannerError, match="without devices"):
        planner.search(jnp.sin, TPUS.jax_mesh())(ARGS[0])


def test_the_first_axis_spans_the_slices():
    mesh = Cluster("tpu-v5e", topology="4x4", num_slices=2).with_mesh(dcn=2, ici=16).jax_mesh()
    assert [{device.slice_index for device in row} for row in mesh.devices] == [{0}, {1}]
    assert len({tuple(device.coords) for device in mesh.devices[0]}) == 16
    assert len({device.process_index for device in mesh.devices.flat}) == 8


def test_stand_ins_in_another_order_are_priced_in_that_order():
    mesh = Cluster("h100-sxm", num_hosts=2).with_mesh(hosts=2, gpus=8).jax_mesh()
    crossed = Mesh(mesh.devices.reshape(8, 2).T, mesh.axis_names)

    def gather(on):
        step = planner.search(lambda x: x, on, in_shardings=P("gpus"), out_shardings=P())
        return step.plan(shaped(4096, 4096)).seconds

    assert gather(crossed) > 1.1 * gather(mesh)
    rings = mesh_utils.create_device_mesh((8,), list(TPUS.jax_mesh().devices.flat))
    assert planner.search(jnp.sin, Mesh(rings, ("all",))).plan(ARGS[0]).mesh.shape == {"all": 8}
    with pytest.raises(PlannerError, match="each of the 16 devices"):
        planner.search(jnp.sin, Mesh(mesh.devices[0], ("gpus",)))


@pytest.mark.parametrize("name", sorted({p.name for _, p in installed_profiles()} - {"cpu"}))
def test_code_that_asks_for_the_chip_is_told(name):
    profile, seen = planner.Profile.load(name), set()
    cluster = Cluster(profile, num_devices=8)
    device = cluster.jax_mesh().devices.flat[0]
    assert device.platform == {"cuda": "gpu", "tpu": "tpu"}[profile.platform]
    assert device.device_kind in profile.device_kinds

    def asks(x):
        chip = jax.sharding.get_abstract_mesh().abstract_device
        seen.add((chip.platform, chip.device_kind))
        if device.platform == "tpu":
            assert pltpu.get_tpu_info().num_cores == (2 if name in ("tpu-v4", "tpu-v5p") else 1)
        return x + 1

    planner.search(asks, cluster).plan(shaped(8))
    assert seen == {(device.platform, device.device_kind)}


@pytest.mark.parametrize("types", [AUTO, EXPLICIT, (EXPLICIT, AUTO)])
@pytest.mark.parametrize("mapped", [False, True])
def test_the_cluster_and_its_mesh_give_one_plan_which_loads_on_devices(types, mapped, tmp_path):
    mesh = TPUS.jax_mesh(types)
    for name, target in ("mesh", mesh), ("cluster", TPUS):
        plan = planner.search(holding(mesh, mapped=mapped), target).plan(*SHAPES)
        plan.save(tmp_path / name)
        assert "sdy.mesh" in plan.lower().as_text()
        assert plan.export().platforms == ("tpu",)
    assert (tmp_path / "mesh").read_text() == (tmp_path / "cluster").read_text()
    real = mesh_of(2, 4).update(axis_types=mesh.axis_types)
    with no_solve():
        step = planner.load(tmp_path / "mesh", holding(real, mapped=mapped), real)
        assert_same(step(*ARGS), expected())
        assert_same(step(*jax.device_put(ARGS, step.plan(*ARGS).in_shardings)), expected())


@pytest.mark.parametrize("held", [mesh_of(2, 4), mesh_of(2, 4, explicit=True), abstract_mesh(2, 4)])
@pytest.mark.parametrize("mapped", [False, True])
def test_code_may_hold_a_mesh_of_other_devices(held, mapped, tmp_path):
    fn = holding(held, mapped=mapped)
    plan = planner.search(fn, TPUS).plan(*SHAPES)
    plan.save(tmp_path / "plan.json")
    assert plan.export().platforms == ("tpu",)
    with no_solve():
        assert_same(planner.load(tmp_path / "plan.json", fn, mesh_of(2, 4))(*ARGS), expected())


def test_a_constraint_on_a_mesh_of_cpus_does_not_hide_the_chip():
    def fn(x):
        on_tpu = jax.sharding.get_abstract_mesh().abstract_device.platform == "tpu"
        x = with_sharding_constraint(x, NamedSharding(mesh_of(2, 4), P("x")))
        return jnp.sin(x) if on_tpu else jnp.cos(x)

    assert "stablehlo.sine" in planner.search(fn, TPUS).plan(ARGS[0]).lower().as_text()


@pytest.mark.parametrize("mapped", [False, True])
def test_the_mesh_that_the_code_holds_leaves_no_choice(mapped):
    held = Cluster("tpu-v5e", topology="2x4").with_mesh(model=4, x=2).jax_mesh()
    step = planner.search(holding(held, mapped=mapped), Cluster("tpu-v5e", topology="2x4"))
    assert step.plan(*SHAPES).mesh == held.abstract_mesh


def test_the_module_compiles_for_devices_that_the_backend_brings():
    class Absent(planner.Backend):
        name = "absent"

        def may_be_attached(self):
            return False

    mesh = Cluster(SLOW_CPU, num_devices=8, backend=Absent()).with_mesh(x=2, y=4).jax_mesh()
    assert set(mesh.devices.flat).isdisjoint(jax.devices())
    compiled = planner.search(holding(mesh), mesh).plan(*SHAPES).compile()
    assert_same(compiled(*jax.device_put(ARGS, compiled.input_shardings[0])), expected())


def test_shardings_on_stand_ins_keep_their_memory_through_a_file(tmp_path):
    mesh = TPUS.jax_mesh()
    host = NamedSharding(mesh, P("x"), memory_kind="pinned_host")

    def update(moments, w):
        moments = jax.device_put(moments, host.with_memory_kind("device")) + w
        return jax.device_put(moments, host), w - moments

    args = jax.ShapeDtypeStruct((64, 64), jnp.float32, sharding=host), shaped(64, 64)
    layouts = host, NamedSharding(mesh, P(None, "y"))
    with jax.set_mesh(mesh):
        step = planner.search(update, mesh, in_shardings=layouts, out_shardings=layouts)
        step.plan(*args).save(tmp_path / "plan.json")
    with no_solve():
        plan = planner.load(tmp_path / "plan.json", update, TPUS).plan(*args)
    for side in plan.in_shardings, plan.out_shardings:
        found = [(each.spec, each.memory_kind == "pinned_host") for each in side]
        assert found == [(P("x"), True), (P(None, "y"), False)]


def test_bare_specs_work_where_jax_wants_devices_for_them():
    def fn(x):
        return jax.jit(jnp.sin, out_shardings=P("y"))(jax.device_put(x, P("x")))

    assert planner.search(fn, TPUS).plan(ARGS[0]).out_shardings.spec == P("y")


def with_a_kernel():
    """The step, and a mesh of twelve axes for it."""
    axes = {f"unused{n}": 1 for n in range(11)} | {"fsdp": 8}
    mesh = TPUS.with_mesh(**axes).jax_mesh()

    def double(x, out):
        out[...] = 2 * x[...]

    def local(x):
        block = pl.BlockSpec((8, pltpu.get_tpu_info().num_lanes), lambda i: (i, 0))
        shape, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (x.shape[0] // 8,)
        return pl.pallas_call(double, shape, grid=grid, in_specs=[block], out_specs=block)(x)

    spec = P(("unused3", "fsdp", "unused0"))
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), mesh


@pytest.mark.slow
def test_a_plan_with_a_kernel_lowers_and_loads_in_another_process(tmp_path):
    plan = planner.search(*with_a_kernel()).plan(shaped(256, 128))
    assert "tpu_custom_call" in plan.lower().as_text()
    plan.save(tmp_path / "plan.json")
    code = (
        "import sys, warnings; from tests.target.test_jax_mesh import *\n"
        "warnings.simplefilter('error', planner.PlannerWarning)\n"
        "with no_solve(): print(planner.load(sys.argv[1], *with_a_kernel()).plan(shaped(256, 128)))"
    )
    code = "import tests.conftest; " + code
    command = [sys.executable, "-c", code, str(tmp_path / "plan.json")]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root, check=False)
    assert done.stdout.strip() == str(plan).strip(), done.stderr


def foreign(w, x):
    h = with_sharding_constraint(x @ w, P("fsdp", ("tensor", "x")))
    return jax.grad(lambda h: jnp.tanh(with_sharding_constraint(h, P("data"))).sum())(h)


@pytest.mark.parametrize(
    "target", [mesh_of(2, 4), mesh_of(8, explicit=True), Cluster(SLOW_CPU, num_devices=8)]
)
def test_ignored_annotations_may_name_any_axes(target, tmp_path):
    step = planner.search(foreign, target, constraints=[planner.IgnoreAnnotations()])
    wanted = 1 - np.tanh(ARGS[1] @ ARGS[0]) ** 2
    assert_same(step(*ARGS), wanted)
    plan = step.plan(*ARGS)
    assert set(plan.mesh.axis_names) <= set("xyzw")
    assert not [each for each in plan.verify(*ARGS).surprises if "differs" in each]
    assert plan.what_if(planner.Pin("w", P())).in_shardings[0].is_fully_replicated
    plan.save(tmp_path / "plan.json")
    with no_solve():
        assert_same(planner.load(tmp_path / "plan.json", foreign, target)(*ARGS), wanted)


@pytest.mark.parametrize("target", [mesh_of(2, 4), Cluster("h100-sxm")])
def test_annotations_that_stay_must_name_the_mesh_s_axes(target):
    with pytest.raises(ValueError, match=r"fsdp.*IgnoreAnnotations"):
        planner.search(foreign, target).plan(*ARGS)
