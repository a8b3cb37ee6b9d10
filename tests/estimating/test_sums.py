"""What the GPU compiler does to all-reduces and the CPU's does not. benchmarks/estimates compiles
such steps."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import planner
from planner.backend import Fusion
from tests.helpers import abstract_mesh, bytes_by_kind, shaped

MESH, SQUARE, BYTES = abstract_mesh(4), shaped(64, 64), 64 * 64 * 4


def sent(fn, args, specs, profile, outs=None):
    today = planner.estimate(fn, MESH, profile=profile, in_shardings=specs, out_shardings=outs)
    return bytes_by_kind(today.plan(*args).collectives)


@pytest.mark.parametrize(("profile", "reductions"), [("h100-sxm", 1), ("cpu", 3)])
def test_sums_that_are_added(profile, reductions):
    def fn(x, a, b, c):
        return x @ a + x @ b + x @ c

    specs = P(None, "x"), P("x"), P("x"), P("x")
    assert sent(fn, [SQUARE] * 4, specs, profile) == {"all_reduce": reductions * BYTES}


@pytest.mark.parametrize(("profile", "reductions"), [("h100-sxm", 1), ("cpu", 5)])
def test_a_sum_that_a_loop_accumulates(profile, reductions):
    def fn(xs):
        return jax.lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((64, 64)), xs)[0]

    found = sent(fn, [shaped(5, 256, 64)], (P(None, "x"),), profile)
    assert found == {"all_reduce": reductions * BYTES}


@pytest.mark.parametrize(
    ("profile", "kind"), [("h100-sxm", "reduce_scatter"), ("cpu", "all_reduce")]
)
def test_a_sum_that_is_only_sliced(profile, kind):
    def fn(x, w):
        whole = jax.lax.with_sharding_constraint(x @ w, P())
        return jax.lax.with_sharding_constraint(whole.T, P("x"))

    assert sent(fn, [SQUARE] * 2, (P(None, "x"), P("x")), profile) == {kind: BYTES}


def test_a_gathered_weight_is_cast_first_on_gpus():
    def fn(w):
        return jax.lax.with_sharding_constraint(w.astype(jnp.float16), P())

    assert sent(fn, [SQUARE], (P("x"),), "h100-sxm") == {"all_gather": BYTES // 2}
    assert sent(fn, [SQUARE], (P("x"),), "cpu") == {"all_gather": BYTES}


def test_an_unknown_scheduler_is_refused():
    with pytest.raises(planner.PlannerError, match="breadth_first"):
        Fusion(scheduler="breadth first")
