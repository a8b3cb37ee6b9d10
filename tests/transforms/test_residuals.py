"""Whatever a backward pass keeps, offloads or computes again, its results stay the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import planner
from planner.graph.ir import OpKind, Phase
from planner.graph.numbering import value_numbers
from planner.transforms.residuals.halving import Halving
from planner.transforms.residuals.keeping import Keeping
from planner.transforms.residuals.segments import find_cuts
from planner.transforms.variant import Variant
from tests.helpers import array, assert_same, mesh_of
from tests.lowering.programs import random_program
from tests.transforms.running import flops_by_phase, plan_of, random_keeping, request_of, run

LAYERS, ROWS, WIDTH, HIDDEN = 6, 64, 8, 32
PRODUCT = 2 * ROWS * WIDTH * HIDDEN
ARGS = (array(LAYERS, WIDTH, HIDDEN) / 3, array(LAYERS, HIDDEN, WIDTH) / 6), array(ROWS, WIDTH)
OFFLOADING = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
CHECKPOINTS = {
    "none": lambda layer: layer,
    "full": jax.checkpoint,
    "dots": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "offloaded": functools.partial(jax.checkpoint, policy=OFFLOADING),
}


def mlp(x, up, down):
    return x + jnp.tanh(checkpoint_name(x @ up, "hidden")) @ down


def gradient_of(layer, scanned):
    def loss(weights, x):
        if scanned:
            return jnp.sin(lax.scan(lambda x, w: (layer(x, *w), None), x, weights)[0]).sum()
        for each in zip(*weights, strict=True):
            x = layer(x, *each)
        return jnp.sin(x).sum()

    return jax.value_and_grad(loss, (0, 1))


def under(fn, args, kept, offloaded=0.0, seed=0, mesh=None):
    """The plan for a random policy, once its results have been compared with `jax.jit`'s."""
    request = request_of(fn, args, mesh)
    rng = np.random.default_rng(seed)
    plan = plan_of(
        request, random_keeping(request, Variant.quickest(request), rng, kept, offloaded)
    )
    assert_same(run(plan, args), jax.jit(fn)(*args), 1e-3)
    return plan


@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize("written", CHECKPOINTS)
def test_how_a_layer_was_checkpointed_makes_no_difference(scanned, written):
    fn = gradient_of(CHECKPOINTS[written](mlp), scanned)
    lean, rich = (under(fn, ARGS, kept) for kept in (0, 1))
    # Unrolled, the last segment is used at once. No layer needs its second product again.
    again = flops_by_phase(lean)["recompute"] / PRODUCT
    assert again == LAYERS if scanned else LAYERS - 2 <= again < LAYERS
    assert flops_by_phase(rich)["recompute"] == 0
    assert lean.peak_bytes < 0.75 * rich.peak_bytes and lean.host_bytes == rich.host_bytes == 0


@pytest.mark.parametrize("scanned", [True, False])
def test_the_compiler_does_not_undo_recomputation(scanned):
    fn = gradient_of(mlp, scanned)
    plans = [under(fn, ARGS, kept) for kept in (0, 1)]
    lean, rich = (plan.executable.compiled.as_text().count(" dot(") for plan in plans)
    assert lean - rich == flops_by_phase(plans[0])["recompute"] / PRODUCT / (
        LAYERS if scanned else 1
    )


@pytest.mark.parametrize("scanned", [True, False])
def test_what_is_offloaded_is_counted_on_the_host(scanned):
    fn = gradient_of(mlp, scanned)
    request = request_of(fn, ARGS)
    variant = Variant.quickest(request)
    graph, pairs = variant.cutter(request).graph, variant.pairs(request)
    named = [op.results[0] for op in graph.ops if op.primitive == "name"][: LAYERS - 2]
    plan = plan_of(
        request, variant._replace(keeping=Keeping(find_cuts(graph, pairs), (), (*named,)))
    )
    assert_same(run(plan, ARGS), jax.jit(fn)(*ARGS))
    assert plan.host_bytes == (LAYERS if scanned else LAYERS - 2) * ROWS * HIDDEN * 4
    lowered = plan.executable.lower(lowering_platforms=("cuda",))  # on a CPU nothing would move
    assert "pinned_host" in lowered.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize("written", ["none", "full"])
@pytest.mark.parametrize("kept", [0, 1])
def test_effects_are_neither_repeated_nor_dropped(scanned, written, kept):
    calls = []

    def layer(x, *weights):
        jax.debug.callback(lambda total: calls.append(float(total)), x.sum())
        return mlp(x, *weights)

    fn = gradient_of(CHECKPOINTS[written](layer), scanned)
    under(fn, ARGS, kept)
    jax.effects_barrier()
    assert len(calls) == 2 * LAYERS * (1 + (written == "full"))  # the plan's, and as many of jit's
    assert sorted(calls[: len(calls) // 2]) == pytest.approx(
        sorted(calls[len(calls) // 2 :]), rel=1e-3
    )


@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize("written", ["none", "full"])
def test_a_maximum_is_never_compared_with_another_evaluation_of_its_operand(scanned, written):
    def layer(x, up, down):
        return x + (x @ up).max(-1, keepdims=True) * down[0]

    fn = gradient_of(CHECKPOINTS[written](layer), scanned)
    request = request_of(fn, ARGS)
    variant = Variant.quickest(request)
    graph, pairs = variant.cutter(request).graph, variant.pairs(request)
    maxima = tuple(op.results[0] for op in graph.ops if op.primitive == "reduce_max")
    graph = variant._replace(keeping=Keeping(find_cuts(graph, pairs), maxima)).rewritten(request)

    def product_behind(value):
        while (op := graph.maker(value)).primitive != "dot_general":
            assert op.kind is not OpKind.SOURCE, "it was kept, and the other side computed again"
            value = op.operands[0]
        return value

    again = [op for op in graph.ops if op.primitive == "eq" and op.phase is Phase.RECOMPUTE]
    assert again and all(len({*map(product_behind, op.operands)}) == 1 for op in again)


@pytest.mark.parametrize("written", ["none", "full"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_in_two_parts_of_which_one_keeps_its_products(written, reverse):
    def layer(x, weights):
        return lax.fori_loop(0, 2, lambda _, y: y / 2, mlp(x, *weights)), x.sum()

    def loss(weights, x):
        x, sums = lax.scan(CHECKPOINTS[written](layer), x, weights, reverse=reverse)
        return jnp.sin(x).sum() + sums @ jnp.arange(LAYERS)

    fn = jax.value_and_grad(loss, (0, 1))
    request = request_of(fn, ARGS)
    whole = Variant.quickest(request).pairs(request)[0]
    variant = Variant.quickest(request)._replace(halving=Halving(whole.forward, whole.backward, 2))
    graph, pairs = variant.cutter(request).graph, variant.pairs(request)
    (longer,) = (
        each for each in pairs if each.is_scanned and graph.scopes[each.forward].trips == 4
    )
    plan = plan_of(request, variant._replace(keeping=Keeping((), (*longer.keepable.values(),))))
    assert_same(run(plan, ARGS), jax.jit(fn)(*ARGS))
    assert flops_by_phase(plan)["recompute"] == 2 * PRODUCT


def test_offloading_with_two_gradients_in_one_step(quick_compiles):
    once = gradient_of(mlp, False)

    def twice(weights, x):
        return once(jax.tree.map(lambda w, g: w + g / 1e3, weights, once(weights, x)[1][0]), x)

    assert under(twice, ARGS, 0, offloaded=0.5).host_bytes


def test_a_ranking_is_not_repeated_unless_the_user_repeats_it():
    def layer(x, up, down):
        values, indices = lax.top_k(x @ up, 2)
        return x + jnp.einsum("rk,rkd->rd", jnp.tanh(values), down[indices])

    plan = under(gradient_of(layer, True), ARGS, 0)
    assert [op.phase for op in plan.schedule.graph.ops if op.primitive == "top_k"] == [
        Phase.FORWARD
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
def test_a_kernels_statistics_can_be_kept_although_the_checkpoint_dropped_them(mapped):
    mesh, attend = mesh_of(2), functools.partial(planner.attention, is_causal=True)
    if mapped:
        attend = jax.shard_map(attend, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))

    def layer(x, up, down):
        q = (x @ up).reshape(2, ROWS // 2, 2, -1)
        return x + attend(q, jnp.sin(q), jnp.cos(q)).reshape(ROWS, -1) @ down

    fn = gradient_of(jax.checkpoint(layer), True)
    assert flops_by_phase(under(fn, ARGS, 1, mesh=mesh))["recompute"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0.5, 1])
def test_a_kernel_is_kept_although_the_forward_pass_prepares_its_mask_outside_the_scan(kept):
    """As MaxText's splash attention does: its `shard_map` is cut in two, and not when run again."""
    mesh, rows = mesh_of(2), jax.P("x")

    def kernel(x, mask):
        return planner.attention(x * jnp.exp(mask), jnp.sin(x), jnp.cos(x), is_causal=True)

    def fn(weights, x, mask):
        def layer(x, up, down):
            q = (x @ up).reshape(2, ROWS // 2, 2, -1)
            pinned = lax.with_sharding_constraint(mask, jax.NamedSharding(mesh, rows))
            q = jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows)(q, pinned)
            return x + jnp.tanh(q.reshape(ROWS, -1) @ down)

        return gradient_of(jax.checkpoint(layer), True)(weights, x)

    plan = under(fn, (*ARGS, array(2, ROWS // 2, 2, 1) / 4), kept, mesh=mesh)
    assert kept < 1 or flops_by_phase(plan)["recompute"] == 0


def test_numbers_tell_literals_and_bodies_apart():
    mesh = mesh_of(2)

    def fn(x):
        def scaled(factor):
            return jax.shard_map(
                lambda x: x * factor, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()
            )(x)

        return x + 0.0, x + -0.0, x + 0.0, scaled(2.0), scaled(3.0), scaled(2.0)

    graph = request_of(fn, (array(4),), mesh).graph(True)
    a, b, c, d, e, f = (value_numbers(graph)[graph.at_edge(edge)] for edge in graph.results)
    assert a == c != b and d == f != e


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 30))]
)
def test_random_programs_under_random_policies(seed, quick_compiles):
    fn, args = random_program(seed, length=8, differentiated=True)
    under(fn, args, (0, 0.3, 0.7)[seed % 3], 0.2 * (seed % 2), seed, mesh_of(1 + seed % 4 // 2))
