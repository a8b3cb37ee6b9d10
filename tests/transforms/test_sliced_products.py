"""Matmuls of which only a part is read."""

import jax
import jax.numpy as jnp
import pytest

from planner.graph.build import build_graph
from planner.transforms.sliced_products import trim_products
from tests.helpers import FLOPS, array, check, mesh_of, plain
from tests.transforms.test_stencils import rewritten

A, B = array(4, 8, 6), array(6, 4, 12, seed=1)


def product(a, b):
    return jnp.einsum("nik,knj->nij", a, b)


@pytest.mark.parametrize(
    ("read", "shape"),
    [
        (lambda x: x[:, -1], (4, 1, 12)),
        (lambda x: x[1:3, :, 1:], (2, 8, 12)),
        (lambda x: (x[:, 2:, 3:5], x[:, 4:, 7:9]), (4, 6, 6)),
        (lambda x: jnp.split(x, 3, 2)[1:], (4, 8, 8)),
    ],
)
def test_only_the_part_that_is_read_is_computed(read, shape):
    graph = rewritten(trim_products, lambda a, b: read(product(a, b)), A, B)
    (dot,) = (op for op in graph.ops if op.primitive == "dot_general")
    assert graph.types[dot.results[0]].shape == shape


@pytest.mark.parametrize(
    "read", [lambda x: x[:, 1:], lambda x: (x[0], x.sum()), lambda x: jnp.split(x, 2, 1)]
)
def test_a_product_that_is_mostly_read_stays(read):
    graph = build_graph(jax.make_jaxpr(lambda a, b: read(product(a, b)))(A, B))
    assert trim_products(graph) is graph


def test_a_gradient_that_is_not_needed_costs_no_flops():
    def loss(learned, given, w):
        return (jnp.concatenate([given, learned], 1) @ w).sum()

    args = array(64, 4), array(64, 12), array(16, 8)
    plan = check(jax.grad(loss), *args, mesh=mesh_of(8), profile=plain())
    assert plan.compute_seconds == pytest.approx(2 * 64 * 4 * 8 / 8 / FLOPS, rel=1e-2)
