"""Estimates beside what XLA compiles under plain `jax.jit`, for CPU devices."""

import random
import statistics

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from planner.backend.compiled import read_collectives, read_peak
from tests.estimating.programs import MESHES, random_spec, random_step
from tests.helpers import assert_same, bytes_by_kind, mesh_of, shaped
from tests.lowering.programs import random_program

QUICK = {"xla_backend_optimization_level": 0}


def both(fn, args, mesh, specs, outs=None):
    """The estimate, and the module of a `jax.jit` that the planner has no part in."""

    def placed(tree):
        return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), tree)

    plan = planner.estimate(fn, mesh, in_shardings=specs, out_shardings=outs).plan(*args)
    jitted = jax.jit(fn, in_shardings=placed(specs), out_shardings=placed(outs))
    return plan, jitted.lower(*args).compile(QUICK)


def sent(plan, module):
    sides = plan.collectives, read_collectives(module, plan.mesh)
    return [bytes_by_kind(each) for each in sides]


def same_layouts(plan, module):
    trees = plan.out_shardings, module.output_shardings, module.out_info
    rows = zip(*map(jax.tree.leaves, trees), strict=True)
    return all(ours.is_equivalent_to(theirs, len(info.shape)) for ours, theirs, info in rows)


def lookup_gradient(table, ids):
    return jax.grad(lambda table: jnp.sin(table[ids]).sum())(table)


def in_groups(x):
    return jax.nn.softmax(x.reshape(16, 2, 4, 8), axis=2).sum(1)


def scanned(weights, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]


def manual(x, w):
    specs = {"in_specs": (P("x", "y"), P("y")), "out_specs": P("x")}
    return 2 * jax.shard_map(lambda x, w: jax.lax.psum(x @ w, "y"), mesh=mesh_of(2, 4), **specs)(
        x, w
    )


MATRIX, IDS = shaped(64, 64), shaped(256, dtype=jnp.int32)
EXACT = {
    "FSDP": (jnp.dot, (shaped(256, 64), MATRIX), (P("y"), P("y")), None),
    "both on the contraction": (jnp.dot, (MATRIX, MATRIX), (P(None, "y"), P("y")), None),
    "two dimensions": (jnp.dot, (shaped(256, 64), MATRIX), (P("x", "y"), P("x", "y")), None),
    "a sum that is sliced": (jnp.dot, (MATRIX, MATRIX), (P(None, ("x", "y")),) * 2, P("y")),
    "with itself": (lambda x: x @ x.T, (MATRIX,), (P("y"),), None),
    "all-to-all": (lambda x: x, (MATRIX,), (P("y"),), P(None, "y")),
    "permute": (lambda x: x, (MATRIX,), (P(("x", "y")),), P(("y", "x"))),
    "rematerialization": (lambda x: x, (MATRIX,), (P("x"),), P(None, "y")),
    "look-up": (lookup_gradient, (shaped(1024, 64), IDS), (P(None, "y"), P("x")), None),
    "sub-axes": (in_groups, (shaped(16, 8, 8),), (P(None, "y"),), None),
    "scan": (scanned, (shaped(3, 64, 64), shaped(256, 64)), (P(None, "y"), P("y")), None),
    "shard_map": (manual, (MATRIX, MATRIX), (P(), P(None, "x")), None),
    "maximum": (lambda x: x.max(1), (MATRIX,), (P(None, "y"),), None),
    "sort": (jnp.sort, (MATRIX,), (P(None, "y"),), None),
    "cumsum": (lambda x: x.cumsum(1), (MATRIX,), (P(None, "y"),), None),
    "top_k": (lambda x: jax.lax.top_k(x, 2), (MATRIX,), (P(None, "y"),), None),
    "FFT": (lambda x: abs(jnp.fft.rfft2(x)), (MATRIX,), (P("y"),), None),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_collectives_and_layouts_are_the_compilers(name):
    fn, args, specs, outs = EXACT[name]
    plan, module = both(fn, args, mesh_of(2, 4), specs, outs)
    predicted, compiled = sent(plan, module)
    assert predicted == compiled != {}
    assert same_layouts(plan, module)


def test_a_full_rematerialization_gets_a_note():
    today = planner.estimate(
        lambda x: x, mesh_of(2, 4), in_shardings=P("x"), out_shardings=P(None, "y")
    )
    assert "gathers all 4 MiB of an array" in str(today.plan(shaped(1024, 1024)))


@pytest.mark.slow
def test_random_training_steps():
    """Random shardings conflict far more than real ones, so a few steps may be off by more."""
    errors, agreeing = [], 0
    for seed in range(100, 114):
        plan, module = both(*random_step(seed))
        predicted, compiled = (sum(each.values()) + 256 for each in sent(plan, module))
        errors.append(abs(predicted / compiled - 1))
        agreeing += same_layouts(plan, module)
    assert agreeing >= 13
    assert statistics.median(errors) < 0.05
    assert sum(error <= 0.1 for error in errors) >= 11
    assert max(errors) < 0.25


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_any_program_is_estimated_saved_and_run(seed, tmp_path):
    rng, (fn, args) = random.Random(seed), random_program(seed)
    mesh = mesh_of(*rng.choice(MESHES))

    def dividing(array):
        pairs = zip(random_spec(rng, array.ndim, mesh.axis_names), array.shape, strict=True)
        return P(*(axis if axis and n % mesh.shape[axis] == 0 else None for axis, n in pairs))

    plan = planner.estimate(fn, mesh, in_shardings=tuple(map(dividing, args))).plan(*args)
    plan.save(tmp_path / "plan.json")
    loaded = planner.load(tmp_path / "plan.json", fn, mesh)
    assert loaded.plan(*args).collectives == plan.collectives
    assert loaded.plan(*args).peak_bytes == plan.peak_bytes > 0
    assert_same(loaded(*args), jax.jit(fn)(*args), 1e-3)


def test_the_cpus_scheduler_gathers_every_weight_first():
    def layers(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    args = [shaped(1024, 1024)] * 6, shaped(2048, 1024)
    plan, module = both(layers, args, mesh_of(8), ([P("x")] * 6, P("x")))
    assert plan.peak_bytes > 6 * 4 * 2**20
    assert plan.peak_bytes == pytest.approx(read_peak(module), rel=0.05)
