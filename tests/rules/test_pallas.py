"""The prices of Pallas kernels, against closed forms. Nothing here runs a kernel."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
from jax.sharding import PartitionSpec as P

import planner
from planner.graph.build import build_graph
from planner.rules.registry import RuleBook
from tests.helpers import FLOPS, abstract_mesh, plain, shaped

TILE = 128


def plan(body, *args, specs=P(), outs=P(), profile=None):  # noqa: B008
    fn = jax.shard_map(body, in_specs=specs, out_specs=outs, check_vma=False)
    return planner.search(fn, abstract_mesh(4), profile=profile or plain()).plan(*args)


def flops(*args, **options):
    found = plan(*args, **options)
    assert "uncertain" not in str(found)
    return found.compute_seconds * FLOPS


def product(a, b, out):
    out[...] = a[...] @ b[...]


def matmul(a, b, kernel=product, rows=None, **options):
    (m, k), n = a.shape, b.shape[1]
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // TILE if rows is None else rows, n // TILE),
        in_specs=[
            pl.BlockSpec((TILE, k), lambda i, j: (i, 0)),
            pl.BlockSpec((k, TILE), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((TILE, TILE), lambda i, j: (i, j)),
        **options,
    )(a, b)


A, B, WHOLE = shaped(1024, 256), shaped(256, 512), 2 * 1024 * 256 * 512


def test_a_kernel_costs_its_body_times_its_grid():
    assert flops(matmul, A, B) == pytest.approx(WHOLE)
    assert flops(jax.vmap(matmul, (0, None)), shaped(3, 1024, 256), B) == pytest.approx(3 * WHOLE)
    assert flops(matmul, A, B, specs=(P("x"), P()), outs=P("x")) == pytest.approx(WHOLE / 4)


def test_a_block_moves_whenever_the_next_cell_has_another():
    found = plan(matmul, A, B, profile=plain(flops=1e20, memory_bandwidth=1.0))
    assert found.seconds == pytest.approx(4 * (1024 * 256 + 8 * 256 * 512 + 1024 * 512))


def test_an_estimate_comes_first():
    estimate = pl.CostEstimate(flops=7 * WHOLE, transcendentals=0, bytes_accessed=0)
    assert flops(lambda a, b: matmul(a, b, cost_estimate=estimate), A, B) == pytest.approx(
        7 * WHOLE
    )


def test_branches_and_loops_count_in_the_cells_that_take_them():
    def diagonal(a, b, out):
        pl.when(pl.program_id(0) // 2 == pl.program_id(1))(lambda: product(a, b, out))

    def triangle(a, b, out):
        jax.lax.fori_loop(0, pl.program_id(0) + 1, lambda *_: product(a, b, out), None)

    assert flops(lambda a, b: matmul(a, b, diagonal), A, B) == pytest.approx(WHOLE / 4)
    assert flops(lambda a, b: matmul(a, b, triangle), A, B) == pytest.approx(WHOLE * 4.5)


def test_a_grid_of_unknown_size_is_named_by_its_line():
    line = inspect.getsourcelines(matmul)[1] + 2
    found = plan(lambda a, b, n: matmul(a, b, rows=n), A, B, shaped(dtype=jnp.int32))
    assert "uncertain" in str(found) and f"test_pallas.py:{line} has a grid whose" in str(found)


def test_a_kernel_that_sends_to_another_device_is_in_doubt():
    def kernel(source, target, sent, received):
        copy = pltpu.make_async_remote_copy(source, target, sent, received, device_id=(1,))
        copy.start()
        copy.wait()

    semaphores = [pltpu.SemaphoreType.DMA] * 2
    assert "sends to other devices" in str(
        plan(pl.pallas_call(kernel, A, scratch_shapes=semaphores), A)
    )


def test_a_kernel_outside_a_shard_map_is_priced_too():
    with pytest.warns(planner.errors.PlannerWarning, match="pallas_call at"):
        found = planner.search(matmul, abstract_mesh(4), profile=plain()).plan(A, B)
    assert found.compute_seconds * FLOPS == pytest.approx(WHOLE)


LENGTH, HEADS = 8 * TILE, 2
QKV = [shaped(HEADS, LENGTH, 128)] * 3
BLOCK = HEADS * 4 * TILE * TILE * 128
"""The forward FLOPs of one block of the mask."""


def attention(mask, **options):
    return splash.make_splash_mha(
        splash.MultiHeadMask([mask] * HEADS), **{"head_shards": 1, "q_seq_shards": 1, **options}
    )


MASKS = {
    64: splash.FullMask((LENGTH, LENGTH)),
    36: splash.CausalMask((LENGTH, LENGTH)),
    15: splash.LocalMask((LENGTH, LENGTH), (TILE, 0), 0),
}


@pytest.mark.parametrize("blocks", MASKS)
def test_splash_attention_skips_masked_blocks(blocks):
    kernel = attention(MASKS[blocks])
    assert flops(kernel, *QKV) == pytest.approx(blocks * BLOCK)
    # The backward kernels have four products and three, where the forward one has two.
    gradient = jax.grad(lambda *qkv: kernel(*qkv).sum(), (0, 1, 2))
    assert flops(gradient, *QKV) == pytest.approx(4.5 * blocks * BLOCK, rel=0.01)


def described(fn, *args):
    """What each kernel in a function says of itself as attention."""
    graph, book = build_graph(jax.make_jaxpr(fn)(*args)), RuleBook()
    kernels = (op for op in graph.ops if op.primitive == "pallas_call")
    return [book.rule(graph, op).kernel.attention for op in kernels]


@pytest.mark.parametrize("fused", [False, True])
def test_splash_kernels_are_known_as_attention(fused):
    names = ["q", "kv", "q_dkv", "kv_dkv", *["q_dq", "kv_dq"] * (not fused)]
    sizes = splash.BlockSizes(**{f"block_{x}": TILE for x in names}, use_fused_bwd_kernel=fused)
    kernel = attention(MASKS[36], block_sizes=sizes)
    found = described(jax.grad(lambda *qkv: kernel(*qkv).sum(), (0, 1, 2)), *QKV)
    assert found == [(n > 0, 128, 36 * TILE / 8) for n in range(3 - fused)]


def test_flash_kernels_are_known_as_attention_and_a_matmul_is_not():
    gradient = jax.grad(lambda *qkv: flash_attention(*qkv).sum(), (0, 1, 2))
    found = described(gradient, *[shaped(1, HEADS, LENGTH, 64)] * 3)
    assert found == [(n > 0, 64, LENGTH) for n in range(3)]
    assert described(matmul, A, B) == [None]


def test_layers_with_different_masks_have_different_prices():
    @jax.jit
    def layer(kernel, q):
        return jax.shard_map(lambda f, q: f(q, q, q), in_specs=P(), out_specs=P(), check_vma=False)(
            kernel, q
        )

    dense = np.ones((LENGTH, LENGTH), bool)
    kernels = [attention(splash.NumpyMask(each)) for each in (np.tril(dense), np.tril(dense, TILE))]

    def model(q):
        return jax.lax.scan(lambda q, _: (layer(kernels[1], layer(kernels[0], q)), ()), q, None, 3)

    found = planner.search(model, abstract_mesh(4), profile=plain()).plan(QKV[0])
    assert found.compute_seconds * FLOPS == pytest.approx(3 * (36 + 43) * BLOCK)


def test_a_mask_that_is_split_costs_what_its_busiest_device_does():
    kernel = attention(MASKS[36], q_seq_shards=4)
    spec = kernel.manual_sharding_spec(jax.NamedSharding(abstract_mesh(4), P(None, "x")))
    specs = {"in_specs": (spec, P(None, "x"), P(), P()), "out_specs": P(None, "x")}
    fn = jax.shard_map(lambda f, *qkv: f(*qkv), check_vma=False, **specs)
    step = planner.search(lambda *qkv: fn(kernel, *qkv), abstract_mesh(4), profile=plain())
    assert step.plan(*QKV).compute_seconds * FLOPS == pytest.approx((7 + 8) * BLOCK)


def test_a_mask_that_is_an_argument_is_in_doubt():
    kernel = attention(MASKS[36])
    found = plan(lambda f, *qkv: f(*qkv), kernel, *QKV)
    assert found.compute_seconds * FLOPS == pytest.approx(64 * BLOCK)
    assert "priced with none skipped" in str(found)


ROWS, EXPERTS = shaped(16 * TILE, 256), shaped(4, 256, 256)
ROW_TILE = 2 * TILE * 256 * 256


@pytest.mark.parametrize(
    ("sizes", "tiles"),
    [([512] * 4, 16), ([128, 0, 128, 0], 2), ([500, 500, 500, 548], 19)],
)
def test_megablox_runs_the_tiles_that_its_groups_touch(sizes, tiles):
    found = flops(lambda x, w: megablox.gmm(x, w, jnp.array(sizes)), ROWS, EXPERTS)
    assert found == pytest.approx(tiles * ROW_TILE)


def test_megablox_with_some_of_the_experts_does_their_share():
    def mine(x, w, sizes):
        return megablox.gmm(x, w, sizes, group_offset=4 * jax.lax.axis_index("x"))

    def routed(x, w, scores):
        return mine(x, w, jnp.bincount(jax.lax.top_k(scores, 2)[1].ravel(), length=16))

    given = flops(mine, ROWS, EXPERTS, shaped(16, dtype=jnp.int32))
    assert given == pytest.approx(4 * ROW_TILE)
    # Each group but the first starts in the tile that the one before it ends in.
    assert flops(routed, ROWS, EXPERTS, shaped(8 * TILE, 16)) == pytest.approx(8 * ROW_TILE, 1e-3)
