"""No route is quicker than the bound between its ends' outlines."""

import jax.numpy as jnp
import numpy as np
import pytest

import planner
from planner.graph.ir import Type
from planner.sharding.candidates import PARTIAL, Domain, candidates
from planner.sharding.outlines import OutlineRouter, outline_of
from planner.sharding.prices import Combining, Overlap, Prices
from planner.sharding.routes import Column, Router
from planner.sharding.specs import TensorSharding
from planner.target.resolving import resolve

CLUSTERS = {
    "gpu": planner.Cluster("h100-sxm", num_hosts=8).with_mesh(x=2, y=4, z=8),
    "gpu with like axes": planner.Cluster("h100-sxm", num_hosts=16).with_mesh(x=2, y=8, z=8),
    "tpu": planner.Cluster("tpu-v5p", topology="4x4x4").with_mesh(x=4, y=4, z=4),
}


def tables(hardware, counted, window, forbidden=()):
    target, kind = resolve(CLUSTERS[hardware]), Type((8192, 4096), jnp.dtype("bfloat16"), 2)
    sizes, overlap = target.sizes, Overlap(["all_gather", "reduce_scatter"])
    prices = Prices(target.costs, forbidden, Combining(), overlap)
    every = candidates(Domain((*kind.shape, PARTIAL)), sizes, [(axis,) for axis in sizes])
    column = Column([TensorSharding(each[:2], each[2]) for each in every], sizes)
    codes = {axis: sizes[axis] * (3 if axis == "z" else 1) for axis in counted}
    router = OutlineRouter(sizes, codes, prices)
    rows = np.array([outline_of(each, codes) for each in every])
    real = Router(sizes, prices).table(kind, column, column, window=window)
    return router.table(kind, rows, rows, False, window, False), real


@pytest.mark.parametrize("window", [0.0, 1e-4])
@pytest.mark.parametrize("counted", ["x", "xy", "xyz"])
@pytest.mark.parametrize("hardware", CLUSTERS)
def test_no_route_is_quicker(hardware, counted, window):
    bounds, real = tables(hardware, counted, window)
    assert (bounds <= real * (1 + 1e-6)).all()
    assert bounds.sum() > {"x": 0.02, "xy": 0.15, "xyz": 0.3}[counted] * real.sum()


def test_a_forbidden_collective_raises_the_bound():
    free, _ = tables("gpu", "xy", 0.0)
    bounds, real = tables("gpu", "xy", 0.0, ["all_to_all"])
    assert (bounds <= real * (1 + 1e-6)).all() and bounds.sum() > free.sum()
