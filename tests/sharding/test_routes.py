"""Routes between shardings: XLA does each step as the one collective that it is priced as."""

import random

import jax.numpy as jnp
import numpy as np
import pytest

import planner
from planner.graph.ir import Type
from planner.sharding.candidates import Domain, candidates
from planner.sharding.prices import Combining, Overlap, Prices
from planner.sharding.routes import Column, Router
from planner.sharding.specs import TensorSharding
from planner.target.resolving import resolve
from tests.helpers import (
    abstract_mesh,
    array,
    assert_compiled_as_predicted,
    assert_same,
    mesh_of,
    plain,
)


def every_layout(shape, sizes):
    return [
        TensorSharding(each)
        for each in candidates(Domain(shape), sizes, [(axis,) for axis in sizes])
    ]


def test_candidates_put_axes_on_a_dimension_in_every_order_that_divides():
    found = {each.dims for each in every_layout((8, 2, 3), {"x": 2, "y": 4})}
    first = [(), ("x",), ("y",), ("x", "y"), ("y", "x")]
    assert found == {(axes, (), ()) for axes in first} | {
        (axes, ("x",), ()) for axes in first[::2][:2]
    }


def test_a_minor_factor_splits_only_once_the_major_is_used_up():
    found = candidates(Domain((2, 4), chains=((0, 1),)), {"x": 2, "y": 4}, [("x",), ("y",)])
    assert found == [((), ()), (("x",), ()), (("x",), ("y",))]


@pytest.mark.parametrize("shape", [(2, 4), (2, 2, 2)])
def test_random_changes_of_layout_compile_as_predicted(shape):
    mesh, rng = mesh_of(*shape), random.Random(0)
    shardings = every_layout((8, 8, 8), mesh.shape)
    ins, outs = ([rng.choice(shardings).spec() for _ in range(25)] for _ in range(2))
    step = planner.search(
        lambda xs: [-x for x in xs],
        mesh,
        profile=plain(x=3e9, latency=1e-9),
        in_shardings=(ins,),
        out_shardings=outs,
    )
    arrays = [array(8, 8, 8, seed=n) for n in range(25)]
    assert_same(step(arrays), [-x for x in arrays])
    assert_compiled_as_predicted(step.plan(arrays))


def test_only_the_kinds_that_overlap_are_hidden():
    mesh = abstract_mesh(2, 4)
    router = Router(
        mesh.shape,
        Prices(resolve(mesh, profile=plain()).costs, (), Combining(), Overlap(["all_gather"])),
    )
    kind = Type((8, 8), jnp.dtype("float32"), 4)
    shardings = every_layout(kind.shape, mesh.shape)
    column = Column(shardings, mesh.shape)
    table = router.table(kind, column, column, window=1.0)
    shares = {"all_gather": router.prices.model.hidden_share}
    expected = [
        [
            sum(s.seconds * shares.get(s.kind, 1) for s in router.route(kind, a, b))
            for b in shardings
        ]
        for a in shardings
    ]
    assert np.max(expected) > 0
    np.testing.assert_allclose(table, expected, atol=1e-3 * np.max(expected))
