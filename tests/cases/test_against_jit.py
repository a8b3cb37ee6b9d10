"""Programs on which a plan could lose to `jit` with one obvious spec, and what mends each."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import planner
from planner.backend.compiled import read_peak
from tests.helpers import (
    EAGER,
    FLOPS,
    abstract_mesh,
    array,
    assert_compiled_as_predicted,
    assert_same,
    at_random,
    bytes_by_kind,
    check,
    mesh_of,
    plain,
    shaped,
)
from tests.storage.steps import no_solve

GPUS = planner.Cluster("h100-sxm").with_mesh(x=8)


def share_of_work(plan, fn, *args):
    alone = planner.search(fn, abstract_mesh(1), profile=EAGER).plan(*args)
    return plan.compute_seconds / alone.compute_seconds


def primitives(plan):
    return [op.primitive for op in plan._data.schedule.graph.ops]


def test_a_roll_sends_one_row_to_one_neighbour():
    def heat(u):
        return u + 0.1 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) - 2 * u)

    plan = check(heat, array(64, 5), mesh=mesh_of(8), in_shardings=P("x"))
    assert [(each.kind, each.bytes) for each in plan.collectives] == [("permute", 20)] * 2
    assert_compiled_as_predicted(plan)


def test_a_stencil_cannot_write_over_the_grid_that_it_reads():
    def run(u):
        return lax.fori_loop(0, 10, lambda _, u: u + jnp.roll(u, 1, 0), u)

    plan = planner.search(run, GPUS, donate_argnums=0).plan(grid := shaped(2**14, 2**14))
    assert 2 <= plan.peak_bytes / (grid.size * 4 / 8) < 2.3


@pytest.mark.parametrize("kind", ["set", "add", "subtract", "multiply"])
def test_an_update_of_the_interior_is_split_with_its_array(kind):
    def smooth(u):
        return getattr(u.at[1:-1, 1:], kind)(u[2:, 1:] + u[:-2, :-1])

    plan = check(smooth, array(64, 5), mesh=mesh_of(8), in_shardings=P("x"))
    assert set(bytes_by_kind(plan.collectives)) == {"permute"}


def test_a_function_that_is_applied_to_the_interior_is_no_plain_update():
    check(lambda u: u.at[1:-1].apply(jnp.negative), array(8, 4))


@pytest.mark.parametrize("kind", ["set", "add"])
def test_a_few_rows_at_the_boundary_leave_the_array_split(kind):
    def run(u):
        return lax.fori_loop(0, 3, lambda _, u: getattr(jnp.sin(u).at[:2], kind)(1.0), u)

    assert share_of_work(check(run, u := array(256), mesh=mesh_of(8)), run, u) < 0.2


def test_a_padded_stencil_costs_its_reads_and_its_plan_can_be_saved_and_shown(tmp_path):
    def stencil(u):
        p = jnp.pad(u, 1)
        return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:]

    plan = check(stencil, array(64, 64), in_shardings=P("x", "y"))
    plan.save(tmp_path / "plan.json")
    plan.report(tmp_path / "plan.html")
    half = planner.search(lambda u: u[:32].sum(), abstract_mesh(1), profile=EAGER)
    assert half.plan(array(64, 64)).seconds >= 32 * 64 * 4 / 1e9


def test_a_plan_with_an_fft_is_exported():
    assert check(jnp.fft.fft, array(8, 4)).export().nr_devices == 8


def test_a_constant_that_repeats_one_number_takes_no_memory():
    nans = np.broadcast_to(np.float32("nan"), (2**14, 2**14))
    plan = planner.search(lambda x: jnp.where(x > 0, x, nans), GPUS).plan(shaped(*nans.shape))
    assert plan.peak_bytes < nans.nbytes / 2


def test_a_window_that_moves_with_the_loop_is_left_as_it_is():
    def run(u):
        def trip(n, u):
            return lax.dynamic_update_slice(
                u, lax.dynamic_slice(u, (n, 0), (12, 4)) * 2, (2 - n, 0)
            )

        return lax.fori_loop(0, 3, trip, u)

    assert "dynamic_update_slice" in primitives(check(run, array(16, 4)))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_causal_convolution_and_its_gradients_fetch_one_halo_each(stride):
    def loss(x, w):
        return jnp.sin(lax.conv(jnp.pad(x, ((0, 0), (0, 0), (3, 0))), w, (stride,), "VALID")).sum()

    fn, args = jax.value_and_grad(loss, (0, 1)), (array(1, 1, 256), array(1, 1, 4))
    plan = check(fn, *args, mesh=mesh_of(8))
    assert "pad" not in primitives(plan) and share_of_work(plan, fn, *args) < 0.15


def test_shifted_logits_of_one_sequence_are_never_whole():
    def loss(table, tokens):
        logits = jax.nn.log_softmax((table[tokens] @ table.T)[:, :-1])
        return -jnp.take_along_axis(logits, tokens[:, 1:, None], -1).mean()

    plan = planner.search(jax.grad(loss), GPUS).plan(
        shaped(50_257, 512), shaped(1, 2**15, dtype=int)
    )
    assert plan.peak_bytes < 4 * 2**15 * 50_257 * 4 / 8
    check(jax.grad(loss), array(61, 4), np.arange(64).reshape(1, 64) % 61)


def test_twelve_heads_on_eight_devices_cost_two_heads_each():
    attend = planner.shardable(lambda x: x @ x, "h i j -> h i j", whole="i j")
    plan = check(attend, array(12, 32, 32), mesh=mesh_of(8), profile=plain(bandwidth=1e15))
    assert plan.compute_seconds == pytest.approx(2 * 2 * 32**3 / FLOPS, rel=1e-3)
    assert plan.in_shardings[0].shard_shape((12, 32, 32))[0] == 12


@pytest.mark.parametrize("sizes", [(8,), (2, 4)])
@pytest.mark.parametrize("rows", [5, 61])
def test_a_constraint_that_does_not_divide_is_kept_and_costs_what_jit_does(sizes, rows):
    mesh, x = mesh_of(*sizes), array(rows, 7) / 4

    def kernel_sum(x):
        pinned = lax.with_sharding_constraint(x @ x.T, NamedSharding(mesh, P(mesh.axis_names)))
        return jnp.exp(pinned) @ x

    plan = check(kernel_sum, x, mesh=mesh)
    assert share_of_work(plan, lambda x: jnp.exp(x @ x.T) @ x, x) < 0.4
    assert_compiled_as_predicted(plan)


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_an_fft_goes_axis_by_axis(name):
    fn, x = getattr(jnp.fft, name), array(8, 12, 10)
    plan = check(fn, x, in_shardings=P("x", "y"))
    assert "all_to_all" in bytes_by_kind(plan.collectives) and share_of_work(plan, fn, x) < 0.25
    with at_random(0):
        check(fn, x)


def test_an_fft_with_a_batch_stays_one_kernel():
    assert primitives(check(jnp.fft.fft2, array(8, 4, 4))).count("fft") == 1


def test_top_k_gathers_only_each_shards_best():
    plan = check(
        lambda x: lax.top_k(x, 3), array(3, 256), mesh=mesh_of(8), in_shardings=P(None, "x")
    )
    assert bytes_by_kind(plan.collectives) == {"all_gather": 2 * 3 * 3 * 8 * 4}


@pytest.mark.parametrize("left", [True, False])
def test_a_triangular_solve_splits_its_right_hand_sides(left):
    def solve(a, b):
        return lax.linalg.triangular_solve(a + 9 * jnp.eye(5), b, left_side=left)

    plan = check(solve, array(5, 5), array(5, 64) if left else array(64, 5), mesh=mesh_of(8))
    assert plan.out_shardings.spec == (P(None, "x") if left else P("x")) and not plan.collectives


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [jax.random.gamma, jax.random.poisson])
def test_one_keys_rejected_draws_are_split_and_stay_the_same(sampler):
    plan = check(
        lambda a: sampler(jax.random.key(0), a), np.linspace(0.1, 50, 256, dtype=np.float32)
    )
    assert plan.out_shardings.shard_shape((256,)) == (32,)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize("form", [sparse.BCOO, sparse.BCSR])
def test_sparse_products_are_right_in_any_split(form, batch):
    dense = array(*[8] * batch, 8, 16) * (array(*[8] * batch, 8, 16, seed=1) > 0.5)
    matrix = form.fromdense(dense, nse=64, n_batch=batch)

    def loss(data, x):
        parts = (matrix.indices,) if form is sparse.BCOO else (matrix.indices, matrix.indptr)
        return jnp.sin(form((data, *parts), shape=matrix.shape) @ x).sum()

    fn = jax.value_and_grad(loss, 1)
    assert share_of_work(check(fn, matrix.data, array(16, 8)), fn, matrix.data, array(16, 8)) < 0.6
    with at_random(batch):
        check(fn, matrix.data, array(16, 8))


def test_what_a_callback_gives_back_is_sent_to_every_device():
    def doubled(x):
        return jax.pure_callback(lambda a: np.asarray(a) * 2, shaped(64, 16), jnp.sin(x))

    plan = check(doubled, array(64, 16), mesh=mesh_of(8))
    assert bytes_by_kind(plan.collectives)["all_reduce"] == 64 * 16 * 4 and plan.verify().ok
    assert plan.compute_seconds > 1e-4 and "Python code" in str(plan)


def test_a_check_neither_gathers_what_it_guards_nor_holds_it_whole_and_still_raises():
    def checked(x):
        return jnp.tanh(eqx.error_if(2 * x, jnp.isnan(x).any(), "found a NaN"))

    plan = check(checked, x := array(4096, 16), mesh=mesh_of(8), in_shardings=P("x"))
    assert max(plan.peak_bytes, read_peak(plan.compile())) < x.nbytes * 0.6
    assert plan.verify().compiled.communication_bytes < 100 and "uncertain" not in str(plan)
    with pytest.raises(Exception, match="found a NaN"):
        jax.block_until_ready(planner.search(checked, mesh_of(1), profile=EAGER)(x * np.nan))


def test_a_short_sum_between_all_pairs_is_not_held_but_a_costly_value_that_is_spread_is():
    def density(x):
        return jnp.exp(-((x[:, None] - x) ** 2).sum(-1)).sum(1)

    def forces(x):
        gaps = x[:, None] - x
        return (gaps / (1 + (gaps**2).sum(-1, keepdims=True)) ** 1.5).sum(1)

    pairs = 2**28 * 4 / 8
    fused, held = (planner.search(f, GPUS).plan(shaped(2**14, 3)) for f in (density, forces))
    assert fused.peak_bytes < pairs / 100 and pairs <= held.peak_bytes < 1.2 * pairs


def sorted_row(x, w):
    return jnp.sort((x @ w).ravel())


def test_work_that_could_not_be_split_is_said_first_with_its_line_and_cause(tmp_path):
    args, line = (shaped(2**14, 64), shaped(64, 1024)), sorted_row.__code__.co_firstlineno + 1
    said = rf"\d+% of this step is repeated work .* sort at .*test_against_jit.py:{line} runs repl"
    plan = planner.search(sorted_row, GPUS).plan(*args)
    plan.report(page := tmp_path / "plan.html")
    assert re.match(said, str(plan)) and "repeated work" in page.read_text()
    with pytest.raises(planner.DoesNotFit, match=f"^{said}"):
        planner.search(sorted_row, GPUS, memory_limit="20MiB").plan(*args)
    assert str(planner.search(jnp.matmul, GPUS).plan(*args)).startswith("Plan for")


def test_the_neighbours_that_it_keeps_whole_are_counted_with_it():
    def fn(x):
        return jnp.tanh(lax.cummax(jnp.exp(x) * x)) + x

    plan = planner.search(fn, GPUS).plan(shaped(2**26))
    # Half of the replicated traffic is that of the product before it.
    assert re.match(r"8\d% of this step is repeated work .*: cummax at ", str(plan))
    assert str(plan).count("replicated") == 1


def test_the_branch_of_a_check_that_passes_is_the_one_that_is_priced():
    def checked(x):
        return eqx.error_if(x, x[0, 0] > 0, "positive")

    plan = planner.search(checked, GPUS).plan(shaped(2**14, 2**10))
    graph, events = plan._data.schedule.graph, plan._data.timeline.events
    runs = {
        each.runs for each in events if graph.ops[each.instruction.op].primitive == "pure_callback"
    }
    assert runs == {0}


def test_a_batch_of_checks_takes_one_all_reduce_while_it_passes():
    @jax.vmap
    def checked(x, code):
        return eqx.branched_error_if(x, code > 0, code, ["fine", "first", "second"])

    x, codes = array(64, 16), np.zeros(64, np.int32)
    plan = check(checked, x, codes, mesh=mesh_of(8), in_shardings=P("x"))
    assert [each.kind for each in plan.collectives] == ["all_reduce"]
    graph = plan._data.schedule.graph
    assert [graph.runs[op.scope] for op in graph.ops if op.primitive == "reduce_max"] == [0]


def test_a_plan_with_halos_and_padding_is_saved_and_loaded(tmp_path):
    def fn(x):
        return jnp.fft.rfft2(jnp.roll(x, 1, 0)[1:]).real

    check(fn, x := array(64, 16)).save(tmp_path / "plan.json")
    with no_solve():
        assert_same(planner.load(tmp_path / "plan.json", fn, mesh_of(2, 4))(x), fn(x))
