import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh

import planner
from planner import Backend, Cluster, Optimization, PlannerError, Profile
from planner.backend import CostModel, registry
from planner.errors import PlannerWarning
from planner.target.resolving import resolve

MESH = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
PLAIN = Profile.from_axes(
    flops=1e12, memory_bandwidth=1e11, memory_bytes=2**30, axes={"x": (0, 1e9), "y": (0, 1e10)}
)


class Recorder(Backend):
    name = "recorder"

    def optimizations(self, topology):
        return [
            Optimization("overlap", compiler_options={"a": 1}, disabled_options={"a": 0}),
            Optimization("special", compiler_options={"b": 1}),
        ]

    def compile(self, lowered, optimizations):
        return [(each.name, dict(each.compiler_options)) for each in optimizations]


@pytest.mark.parametrize(
    ("mesh", "arguments", "message"),
    [
        (jax.devices(), {}, "mesh must be a jax.sharding.Mesh.*not list"),
        (AbstractMesh((), ()), {"profile": "cpu"}, "no axes"),
        (Mesh(jax.devices(), ("x",), axis_types=(AxisType.Manual,)), {}, r"\['x'\] are Manual"),
        (MESH.abstract_mesh, {}, "Pass `profile`.*h100-sxm"),
        (AbstractMesh((2, 2), ("x", "z")), {"profile": PLAIN}, r"no figures.*\['z'\]"),
        (AbstractMesh((6,), ("x",)), {"profile": "tpu-v5e"}, "6 devices.*2x4"),
        (MESH, {"backend": "cude"}, "Did you mean 'cuda'.*cpu, cuda, generic, tpu"),
        (MESH, {"backend": object()}, "must be a planner.Backend"),
        (MESH, {"backend": "tpu"}, "devices are 'cpu'.*pass `profile`.*tpu-v5e"),
        (MESH, {"profile": "v5e"}, "No installed.*tpu-v5e"),
        (MESH, {"profile": dataclasses.replace(PLAIN, backend="gone")}, "'gone'.*'generic'"),
        (MESH, {"disable": "overlap"}, r"Write disable=\['overlap'\]"),
        (MESH, {"disable": None}, "disable must be a list"),
        (MESH, {"disable": ["overlaps"]}, "Did you mean 'overlap'.*low_memory_schedule"),
        (MESH, {"compiler_options": "--xla_dump_to=x"}, "compiler_options must be a table"),
        (Cluster("h100-sxm"), {"profile": "a100-sxm"}, "has a profile already"),
    ],
)
def test_a_bad_argument_says_what_to_do(mesh, arguments, message):
    with pytest.raises(PlannerError, match=message):
        resolve(mesh, **arguments)


def test_the_devices_choose_the_backend_and_the_profile():
    target = resolve(MESH)
    assert (target.backend.name, target.profile.name, target.platform) == ("cpu", "cpu", "cpu")
    assert target.mesh is target.device_mesh() is MESH


def test_the_core_alone_warns_once_and_runs(no_plugins):
    with pytest.warns(PlannerWarning, match="plugin would price it better"):
        assert resolve(MESH).backend.name == "generic"
    x = np.arange(64.0, dtype=np.float32).reshape(8, 8)
    np.testing.assert_array_equal(planner.search(lambda x: x @ x, MESH)(x), x @ x)


def test_a_given_profile_or_the_generic_backend_by_name_is_no_cause_to_warn(no_plugins):
    assert resolve(MESH, profile=PLAIN).backend.name == "generic"
    assert resolve(MESH, backend="generic").profile.name == "generic"
    assert not registry.registry().warned


def test_a_kind_that_its_backend_lacks_is_guessed_at_and_still_compiled_by_it():
    class Partial(Recorder):
        device_types = ("cpu",)

        def profiles(self):
            return [dataclasses.replace(Profile.load("cpu"), name="other", device_kinds=["other"])]

    with pytest.warns(PlannerWarning, match=r"guessed figures.*only the profiles \['other'\]"):
        target = resolve(MESH, backend=Partial())
    assert (target.profile.name, target.compiler.name) == ("generic", "recorder")


@pytest.mark.parametrize("backend", [None, "cpu", "cuda", "tpu"])
def test_a_profile_of_axes_gets_the_plain_model_whatever_the_backend(backend):
    target = resolve(MESH, profile=PLAIN, backend=backend)
    assert type(target.costs) is CostModel
    assert set(target.optimizations) == {
        "reduce_scatter",
        "deferred_reduction",
        "recomputation",
        "microbatching",
        "pipelining",
    }
    assert "low_memory_schedule" in [each.name for each in target.compile_with]


def test_an_axis_of_one_needs_no_figures():
    costs = resolve(AbstractMesh((2, 1), ("x", "other")), profile=PLAIN).costs
    assert costs.collective_seconds("all_gather", ("x", "other"), 2e9) == 1


def test_an_abstract_mesh_compiles_on_local_devices_if_there_are_enough():
    assert resolve(MESH.abstract_mesh, profile=PLAIN).device_mesh() == MESH
    with pytest.raises(PlannerError, match=r"takes 16 cpu devices.*has 8.*plan\.lower"):
        resolve(AbstractMesh((4, 4), ("x", "y")), profile=PLAIN).device_mesh()


def test_a_plan_for_other_hardware_compiles_with_the_devices_backend():
    target = resolve(MESH, profile="tpu-v5e")
    assert (target.backend.name, target.compiler.name) == ("tpu", "cpu")
    assert "overlap" in target.optimizations and target.optimizations["reduce_scatter"].explicit
    assert target.compile(jax.jit(jnp.negative).lower(1.0))(1.0) == -1


def test_the_hook_gets_what_is_on_then_what_turns_off_then_the_users_options():
    def passed(**arguments):
        return resolve(MESH, backend=Recorder(), profile="cpu", **arguments).compile(None)

    assert passed() == [("overlap", {"a": 1}), ("special", {"b": 1})]
    assert passed(disable=["special", "collective_combining"]) == [("overlap", {"a": 1})]
    assert passed(disable={"overlap"}, compiler_options={"b": 2}) == [
        ("special", {"b": 1}),
        ("no_overlap", {"a": 0}),
        ("compiler_options", {"b": 2}),
    ]


def test_an_option_that_the_compiler_lacks():
    lowered = jax.jit(jnp.negative).lower(1.0)
    retired = Optimization("old", compiler_options={"xla_retired": True})
    with pytest.warns(PlannerWarning, match="no option 'xla_retired'.*'old'"):
        assert Backend().compile(lowered, [retired])(1.0) == -1
    with pytest.raises(PlannerError, match="compiler_options has 'xla_typo'"):
        resolve(MESH, compiler_options={"xla_typo": True}).compile(lowered)
