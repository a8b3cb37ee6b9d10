"""The rewrites of a graph change no result, and save what they are meant to."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import planner
from planner.graph.build import build_graph
from planner.transforms.casts import hoist_casts
from planner.transforms.scatters import fold_scatters
from tests.helpers import AS_WRITTEN, abstract_mesh, array, bytes_by_kind, check, plain, shaped

LAYERS, WIDTH = 4, 64


def scanned_step(checkpoint, microbatches=1):
    def layer(x, w):
        return jnp.tanh(x @ w.astype(x.dtype)), None

    def loss(weights, x):
        body = jax.checkpoint(layer) if checkpoint else layer
        return jnp.sum(jax.lax.scan(body, x, weights)[0].astype(jnp.float32) ** 2)

    def step(weights, batch):
        def add(total, x):
            return total + jax.grad(loss)(weights, x), None

        parts = batch.astype(jnp.bfloat16).reshape(microbatches, -1, WIDTH)
        if microbatches == 1:
            return weights - 0.01 * jax.grad(loss)(weights, parts[0])
        return weights - 0.01 * jax.lax.scan(add, jnp.zeros_like(weights), parts)[0]

    return step


def names(graph):
    return [op.eqn.primitive.name for op in graph.ops if op.eqn]


@pytest.mark.parametrize(("checkpoint", "microbatches"), [(False, 1), (True, 1), (True, 2)])
def test_casts_leave_every_loop_and_results_stay(checkpoint, microbatches):
    step, args = (
        scanned_step(checkpoint, microbatches),
        (array(LAYERS, WIDTH, WIDTH) / 8, array(32, WIDTH)),
    )
    graph = hoist_casts(build_graph(jax.make_jaxpr(step)(*args)))
    casts = [
        op
        for op in graph.ops
        if op.eqn
        and op.eqn.primitive.name == "convert_element_type"
        and graph.types[op.results[0]][:2]
        in [(s, jnp.bfloat16) for s in (args[0].shape, (WIDTH, WIDTH))]
    ]
    assert [op.scope for op in casts] == [0]
    check(step, *args, tolerance=2e-2)


def gathered_for_each_weight(batch, share_of_peak):
    """In bytes, with no limit and then under a share of the memory that that plan takes."""
    weights = shaped(64, WIDTH, WIDTH)

    def plan(limit):
        step = planner.search(
            scanned_step(True),
            abstract_mesh(8),
            profile=plain(flops=1e14),
            donate_argnums=0,
            memory_limit=limit,
            constraints=[planner.BatchOn("batch", "x")],
            disable=AS_WRITTEN,
        )
        return step.plan(weights, shaped(batch, WIDTH))

    roomy = plan(None)
    plans = roomy, plan(int(share_of_peak * roomy.peak_bytes))
    return [bytes_by_kind(each.collectives)["all_gather"] / weights.size for each in plans]


def test_scanned_weights_are_gathered_once_in_bfloat16_unless_memory_is_short():
    assert gathered_for_each_weight(64, 0.5) == [2, 4]


def test_they_are_gathered_once_under_a_near_limit_too_if_that_fits():
    assert gathered_for_each_weight(8192, 1.02) == [2, 2]


def test_a_cross_entropys_gradient_scatters_into_the_softmax():
    def gradient(logits, labels):
        loss = optax.softmax_cross_entropy_with_integer_labels
        return jax.grad(lambda logits: loss(logits, labels).sum())(logits)

    args = array(4, 8, 16), np.arange(32).reshape(4, 8) % 16
    graph = build_graph(jax.make_jaxpr(gradient)(*args))
    assert names(fold_scatters(graph)).count("add_any") == names(graph).count("add_any") - 1
    check(gradient, *args)


def test_a_tied_embeddings_scatter_stays_apart():
    """Its updates may be split, and its sum is then reduced together with the other term."""

    def gradient(table, tokens):
        return jax.grad(lambda table: jnp.sum((table[tokens] @ table.T) ** 2))(table)

    graph = build_graph(jax.make_jaxpr(gradient)(array(16, 8), np.arange(8)))
    assert fold_scatters(graph) is graph


def test_a_mask_that_is_broadcast_before_a_scan_is_not_stored():
    """Up to jax 0.12.1, differentiation hoists such a broadcast out of the layers."""

    def loss(weights, x):
        mask = jnp.broadcast_to(jnp.arange(8) < 5, x.shape)

        def layer(x, w):
            return jnp.where(mask, jnp.tanh(x @ w), -1.0), None

        return jax.lax.scan(layer, x, weights)[0].sum()

    graph = check(jax.grad(loss), array(3, 8, 8), array(64, 8))._data.schedule.graph
    shared = [
        e.type for n, e in enumerate(graph.edges) if e.kind.name == "SHARED" and graph.edge_ops[n]
    ]
    assert shared and all(kind.size <= 8 for kind in shared)
