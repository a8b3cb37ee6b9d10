"""`verify` passes what rounding explains, and nothing more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import planner
from planner.graph.rounding import coarsest_roundings
from planner.lowering.executable import Executable
from planner_cpu import CpuBackend
from planner_cuda import CudaBackend
from planner_tpu import TpuBackend
from tests.helpers import EAGER, mesh_of

MESH = mesh_of(8)
RNG = np.random.default_rng(0)
WEIGHTS = [RNG.standard_normal((256, 256), np.float32) / 16 for _ in range(8)]
X = RNG.standard_normal((64, 256), np.float32)
BITS = {
    "cpu": CpuBackend.matmul_bits,
    "gpu": CudaBackend.matmul_bits,
    "tpu": TpuBackend.matmul_bits,
}
TF32, BFLOAT16 = 2.0**-10, 2.0**-7


def planned(bits):
    """A step whose matmuls round their operands to so many bits, as an accelerator's do."""

    def step(weights, x):
        y = x
        for w in weights:
            y += jnp.tanh(lax.reduce_precision(y, 8, bits) @ lax.reduce_precision(w, 8, bits))
        return {"rounded": y, "exact": x * 2}

    shardings = ([P("x")] * len(WEIGHTS), P(None, "x"))
    return planner.search(step, MESH, in_shardings=shardings).plan(WEIGHTS, X)


def wrong_results(plan, monkeypatch, *args, **changes):
    run = Executable.run

    def changed(self, leaves):
        return {k: changes.get(k, lambda x: x)(v) for k, v in run(self, leaves).items()}

    with monkeypatch.context() as patch:
        patch.setattr(Executable, "run", changed)
        return [each.split()[0] for each in plan.verify(*args).surprises if "differs" in each]


@pytest.mark.parametrize(("bits", "error"), [(23, 0.001), (10, 0.01), (7, 0.05)])
def test_rounding_passes_and_a_small_error_does_not(bits, error, monkeypatch):
    plan = planned(bits)
    assert wrong_results(plan, monkeypatch, WEIGHTS, X) == []
    changes = {"rounded": lambda y: y * (1 + error), "exact": lambda y: y * 1.001}
    found = wrong_results(plan, monkeypatch, WEIGHTS, X, **changes)
    assert found == ["result/exact", "result/rounded"]
    for change in (lambda y: y.at[3].set(0), lambda y: y.at[0, 0].set(jnp.nan)):
        assert wrong_results(plan, monkeypatch, WEIGHTS, X, rounded=change) == ["result/rounded"]


def test_a_result_may_differ_as_much_as_rounding_moves_it(monkeypatch):
    def step(w, x):
        y = lax.reduce_precision(x, 8, 7) @ w
        return {"calm": y, "touchy": jnp.sin(20 * y), "chaotic": jnp.sin(1e4 * y)}

    def found(factor):
        changes = dict.fromkeys(["calm", "touchy", "chaotic"], lambda y: y * factor)
        return wrong_results(plan, monkeypatch, WEIGHTS[0], X, **changes)

    plan = planner.search(step, MESH).plan(WEIGHTS[0], X)
    assert found(1.03) == ["result/calm"]
    assert found(1.3) == ["result/calm", "result/chaotic", "result/touchy"]


@pytest.mark.parametrize(
    ("platform", "precision", "passes"),
    [("cpu", None, False), ("gpu", None, False), ("tpu", None, True), ("tpu", "highest", False)],
)
def test_a_plain_matmul_may_round_as_its_platform_does(platform, precision, passes, monkeypatch):
    def step(w, x):
        return {"y": jnp.dot(x, w, precision=precision)}

    plan = planner.search(step, MESH).plan(WEIGHTS[0], X)
    monkeypatch.setattr(CpuBackend, "matmul_bits", BITS[platform])
    found = wrong_results(plan, monkeypatch, WEIGHTS[0], X, y=lambda y: y * 1.004)
    assert found == ([] if passes else ["result/y"])


def test_which_results_a_rounding_reaches():
    @jax.jit
    def step(x):
        looped = lax.fori_loop(0, 2, lambda _, y: jax.nn.relu(y @ y), x)
        return (
            x + 1,
            jax.checkpoint(jnp.sin)(looped),
            jnp.dot(x, x, precision="high"),
            jnp.dot(x, x, precision="highest"),
            jnp.dot(x, x, precision="BF16_BF16_F32"),
            lax.conv(x[None, None], x[None, None], (1, 1), "SAME"),
            x.astype(int) @ x.astype(int),
        )

    jaxpr = jax.make_jaxpr(step)(X[:4, :4]).jaxpr
    assert coarsest_roundings(jaxpr, BITS["cpu"]) == [0, 0, 0, 0, BFLOAT16, 0, 0]
    assert coarsest_roundings(jaxpr, BITS["gpu"]) == [0, TF32, TF32, 0, BFLOAT16, TF32, 0]
    assert coarsest_roundings(jaxpr, BITS["tpu"]) == [0, BFLOAT16, 2**-15, 0, BFLOAT16, BFLOAT16, 0]


@pytest.mark.parametrize(
    ("message", "peak"),
    [
        ("Ran out of memory in memory space hbm. Used 33.10G of 31.25G hbm.", 33.10),
        (
            "Ran out of memory on HBM, HLO temporaries (98.58G) exceeds available HBM (94.74G).",
            98.58,
        ),
    ],
)
def test_a_compilers_refusal_is_a_surprise(message, peak):
    class Refusing(CpuBackend):
        def compile(self, lowered, optimizations):
            raise jax.errors.JaxRuntimeError(self.message)

    backend = Refusing()
    search = planner.search(lambda x: x * 2, MESH.abstract_mesh, backend=backend, profile="cpu")
    plan = search.plan(X)
    backend.message = "INTERNAL: something else"
    with pytest.raises(jax.errors.JaxRuntimeError, match="something else"):
        plan.verify()
    backend.message = f"RESOURCE_EXHAUSTED: {message}"
    found = plan.verify()
    assert not found.ok
    assert found.compiled.peak_bytes >= int(peak * 2**30)
    assert "The compiler refused the step" in str(found)


@pytest.mark.parametrize("constraints", [[], [planner.Trips(7)]])
def test_a_loop_that_may_stop_early_is_no_surprise(constraints):
    def fn(x):
        return lax.while_loop(lambda x: x[0, 0] < 1e6, lambda x: x + x.sum(axis=0), x)

    rows = {"in_shardings": (P("x"),), "constraints": constraints, "profile": EAGER}
    plan = planner.search(fn, MESH, **rows).plan(np.ones((512, 1024), np.float32))
    assert max(each.trips for each in plan.collectives) >= 7 and plan.verify().ok


def test_a_stated_count_leaves_another_loop_s_own_count_in_the_comparison():
    def grow(x):
        return lax.with_sharding_constraint(x + x.sum(axis=0), P("x"))

    def fn(x):
        with jax.named_scope("open"):
            x = lax.while_loop(lambda x: x[0, 0] < 1e6, grow, x)
        return lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, grow(c[1])), (0, x))[1]

    rows = {"in_shardings": (P("x"),), "constraints": [planner.Trips(7, "*open*")]}
    plan = planner.search(fn, MESH, **rows, profile=EAGER).plan(np.ones((512, 1024), np.float32))
    assert {5, 7} <= {each.trips for each in plan.collectives} and plan.verify().ok
