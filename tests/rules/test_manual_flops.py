"""A `shard_map`'s FLOPs are its body's on each device, however its specs group the axes."""

import jax
from jax.sharding import PartitionSpec as P

import planner
from tests.helpers import EAGER, abstract_mesh, shaped


def test_axes_that_are_named_alone_and_together_count_once():
    specs = {"in_specs": (P("x"), P(None, "y")), "out_specs": P(("x", "y"))}
    step = planner.search(
        jax.shard_map(jax.numpy.matmul, **specs), abstract_mesh(4, 2), profile=EAGER
    )
    assert step.plan(shaped(64, 32), shaped(32, 16))._data.model_flops == 2 * 64 * 32 * 16
