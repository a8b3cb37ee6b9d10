"""A step that runs in parts gives the results of the whole batch, random numbers included."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import planner
from planner import Microbatches, PlannerError
from planner.graph.ir import EdgeKind
from planner.transforms.microbatches import resizing
from planner.transforms.microbatches.cuts import TimeCut
from planner.transforms.microbatches.marks import Mark
from planner.transforms.variant import Variant
from tests.helpers import EAGER, array, assert_same, check, mesh_of, plain, shaped
from tests.lowering.programs import random_program
from tests.transforms.running import forcing, plan_of, random_keeping, request_of, run

BATCH, WIDTH = 16, 8
WEIGHTS, X = {"a": array(WIDTH, 32) / 3, "b": array(32, WIDTH) / 6}, array(BATCH, 4, WIDTH)


def model(w, x):
    return jnp.tanh(x @ w["a"]) @ w["b"]


def in_parts(plan):
    """The primitives of the operations in the plan's loops over parts."""
    graph, found = plan._data.schedule.graph, []
    for op in graph.ops:
        scope = op.scope
        while scope and not graph.scopes[scope].parts:
            scope = graph.scopes[scope].parent
        found += [op.primitive] * bool(scope and op.primitive)
    return found


def masked_mean(w, x):
    mask = x[..., 0] > 0
    return (jnp.square(model(w, x)).sum(-1) * mask).sum() / mask.sum()


def with_dropout(w, x):
    def layer(x, key):
        return x + model(w, x) * jax.random.bernoulli(key, 0.5, x.shape), None

    return jnp.square(lax.scan(layer, x, jax.random.split(jax.random.key(0), 3))[0]).mean()


def flattened(w, x):
    rows = model(w, x.reshape(-1, WIDTH))
    return (
        rows * jnp.arange(len(rows))[:, None] * jax.random.normal(jax.random.key(1), rows.shape)
    ).mean()


def tied(w, x):
    return jnp.square(model(w, model(w, x)) @ w["b"].T).mean() + jnp.square(w["a"]).sum()


def branching(w, x):
    return lax.cond(
        w["a"][0, 0] > 0, lambda: jnp.sin(model(w, x)), lambda: jnp.cos(model(w, x))
    ).mean()


def trimmed(w, x):
    return jnp.square(model(w, x[:8])).mean()


def pooled(w, x):
    hidden = lax.reduce_window(x @ w["a"], -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")
    return jnp.square(hidden @ w["b"]).mean()


@pytest.mark.parametrize(
    "loss", [masked_mean, with_dropout, flattened, tied, branching, pooled, trimmed]
)
def test_all_products_run_in_parts(loss, quick_compiles):
    plan = check(
        jax.value_and_grad(loss), WEIGHTS, X, mesh=mesh_of(2), constraints=[Microbatches(4)]
    )
    products = sum(op.primitive == "dot_general" for op in plan._data.schedule.graph.ops)
    assert plan.microbatches == 4 and in_parts(plan).count("dot_general") == products
    assert "4 microbatches" in str(plan)


def batch_norm(w, x):
    hidden = x @ w["a"]
    return jnp.square(jnp.tanh((hidden - hidden.mean(0)) / hidden.std(0)) @ w["b"]).mean()


def contrastive(w, x):
    left, right = model(w, x[:, 0]), model(w, x[:, 1])
    return -jnp.diag(jax.nn.log_softmax(left @ right.T)).mean()


def balanced(w, x):
    def layer(x, _):
        return x + model(w, x), jnp.square(x.mean(0)).sum()

    x, penalties = lax.scan(layer, x, length=2)
    return jnp.square(x).mean() + penalties.sum()


def root_of_the_mean(w, x):
    return jnp.sqrt(jnp.square(model(w, x)).mean())


@pytest.mark.parametrize("loss", [batch_norm, contrastive, balanced, root_of_the_mean])
def test_where_examples_are_mixed_only_the_safe_part_is_cut(loss, quick_compiles):
    plan = check(
        jax.value_and_grad(loss), WEIGHTS, X, mesh=mesh_of(2), constraints=[Microbatches(2)]
    )
    products = sum(op.primitive == "dot_general" for op in plan._data.schedule.graph.ops)
    assert in_parts(plan) and in_parts(plan).count("dot_general") < products


def test_results_for_each_example_keep_their_order_and_effects_happen_once():
    calls = []

    def fn(w, x):
        y = model(w, x)
        jax.debug.callback(lambda y: calls.append(y.shape), y)
        return y, y.argmax(-1)

    check(fn, WEIGHTS, X, mesh=mesh_of(2), constraints=[Microbatches(4)])
    jax.effects_barrier()
    assert calls == [X.shape] * 2  # the plan's, and jit's


def test_narrow_gradients_are_added_up_in_float32():
    def fn(w, x):
        return jax.grad(lambda w: (x @ w).astype(jnp.float32).sum())(w)

    w, x = np.ones((2, 2), jnp.bfloat16), np.ones((512, 2), jnp.bfloat16)
    step = planner.search(fn, mesh_of(1), constraints=[Microbatches(512)], profile=EAGER)
    assert (step(w, x) == 512).all()  # bfloat16 cannot count past 256


def test_a_gradient_is_quantized_whole():
    @jax.custom_vjp
    def quantized(w):
        return w

    quantized.defvjp(lambda w: (w, None), lambda _, g: (lax.reduce_precision(g, 4, 3),))
    args, options = (array(4, 4), abs(array(64, 4)) / 4), {"constraints": [Microbatches(8)]}
    check(jax.grad(lambda w, x: (x @ quantized(w)).mean()), *args, mesh=mesh_of(1), **options)


def test_chunks_of_a_loss_inside_microbatches_beside_a_masked_scan(quick_compiles):
    def loss(w, x, labels):
        def layer(x, w):
            return x + jnp.tanh(x @ w) * (labels > 3)[..., None], None

        logits = lax.scan(layer, x, w[0])[0] @ w[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    args = (array(2, 8, 8), array(8, 128)), array(2, 32, 8), np.arange(64).reshape(2, 32)
    with forcing(0):
        plan = check(jax.grad(loss), *args, mesh=mesh_of(1), constraints=[Microbatches(2)])
    assert len(plan._data.variant.cuts) == 2


def test_gradients_are_reduced_once_and_no_example_moves():
    fn = jax.grad(lambda w, x: jnp.square(model(w, x)).mean())
    constraints = [Microbatches(4), planner.DataParallel("x")]
    step = planner.search(fn, mesh_of(4), constraints=constraints, profile=plain())
    sent = step.plan(WEIGHTS, shaped(64, 4, WIDTH)).collectives
    assert {(each.kind, each.trips) for each in sent} == {("all_reduce", 1)}


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("mark", [Mark(1), Mark(2, 3), Mark(3)])
def test_a_part_of_the_random_bits(bits, mark):
    keys, shape = jax.random.split(jax.random.key(3), 2), (4, 12, 6)
    with jax.enable_x64(bits == 64):
        whole = jax.vmap(lambda key: jax.random.bits(key, shape, f"uint{bits}"))(keys)
        own = {"mark": mark, "count": 2}
        part = resizing.random_bits(keys, np.int32(1), shape=shape, bit_width=bits, **own)
        np.testing.assert_array_equal(part, resizing.take(whole, np.int32(1), **own))


def test_places_past_32_bits():
    rng = np.random.default_rng(0)
    words, factor = rng.integers(0, 2**32, 1000, np.uint64), 3_987_654_321
    found = resizing._high_word(jnp.asarray(words.astype(np.uint32)), factor)
    np.testing.assert_array_equal(found, words * np.uint64(factor) >> np.uint64(32))


def test_a_large_loss_is_computed_in_chunks():
    def loss(w, x, labels):
        logits = jnp.tanh(x @ w["a"]) @ w["out"]
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return (each * (labels > 9)).sum() / (labels > 9).sum()

    fn, labels = jax.value_and_grad(loss), np.arange(2 * 128).reshape(2, 128)
    args = {"a": WEIGHTS["a"], "out": array(32, 512)}, array(2, 128, WIDTH), labels
    request = request_of(fn, args)
    variant = Variant.quickest(request)
    whole = plan_of(request, variant)
    plan = plan_of(request, variant._replace(cuts=(variant.cutter(request).loss(1),)))
    assert_same(run(plan, args), jax.jit(fn)(*args))
    graph = plan.schedule.graph
    assert max(kind.size for v, kind in enumerate(graph.types) if graph.uses[v]) == 2 * 32 * 512
    assert plan.peak_bytes < 0.6 * whole.peak_bytes
    assert any(
        edge.kind is EdgeKind.CARRIED and edge.type.shape == (32, 512) for edge in graph.edges
    )


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (3, {}, "Microbatches.count=3. does not divide the batch of x, which is 16"),
        (2, {"disable": ["microbatching"]}, "needs the optimization 'microbatching'"),
    ],
)
def test_a_count_that_cannot_be_met(count, options, message):
    step = planner.search(model, mesh_of(2), constraints=[Microbatches(count)], **options)
    with pytest.raises(PlannerError, match=message):
        step.plan(WEIGHTS, X)


def test_other_mistakes():
    for count in 0, 2.0, True, "2":
        with pytest.raises(PlannerError, match="a whole number of at least 1"):
            Microbatches(count)
    with pytest.raises(PlannerError, match="finds no batch"):
        planner.search(jnp.sort, mesh_of(2), constraints=[Microbatches(2)]).plan(array(8))
    with pytest.raises(PlannerError, match="only a search can meet"):
        planner.estimate(model, mesh_of(2), constraints=[Microbatches(2)])


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))]
)
def test_random_programs_cut_along_any_dimension(seed, quick_compiles):
    fn, args = random_program(2000 + seed)
    request = request_of(fn, args, mesh_of(1 + seed % 2))
    variant = Variant.quickest(request)
    cutter = variant.cutter(request)
    arrays = [v for op in cutter.graph.ops if not op.scope for v in op.results]
    cuts = [TimeCut(v, d, 2) for v in arrays for d in range(len(cutter.graph.types[v].shape))]
    random.Random(seed).shuffle(cuts)
    loops = {cut: found[1] for cut in cuts[:20] if (found := cutter.loop(cut))}
    variant = variant._replace(cuts=(max(loops, key=lambda cut: len(loops[cut].inside)),))
    plan = plan_of(request, random_keeping(request, variant, np.random.default_rng(seed)))
    assert_same(run(plan, args), jax.jit(fn)(*args), 1e-3)
