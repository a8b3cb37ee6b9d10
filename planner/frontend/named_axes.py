"""What the arguments of `search` say about a mesh that is still to be chosen."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from planner.errors import PlannerError
from planner.frontend.constraints import BatchOn, Constraint, Like, Pin, Pipeline
from planner.graph.ir import spec_axes
from planner.target.cluster import Cluster
from planner.target.shapes import NAMES

NAMING = (
    "The planner names the axes of a Cluster's mesh x, y, z and w, from the slowest links to the "
    "fastest. To name your own, give a Mesh, or cluster.with_mesh(data=4, model=8)."
)


def settled(cluster: Cluster, constraints: Sequence[Constraint], shardings: Any) -> Cluster:
    """With the mesh of a `Like`'s plan or of a `NamedSharding`, which leave no choice.

    The axes are Explicit where that mesh's are, since the function then sees specs in its types.
    """
    holders = [each.plan for each in constraints if isinstance(each, Like)]
    holders += [each for each in jax.tree.leaves(shardings) if isinstance(each, NamedSharding)]
    if not holders:
        return cluster
    axes = dict(holders[0].mesh.shape)
    if cluster._axes and list(axes.items()) != list(cluster._axes.items()):
        return cluster
    if holders[0].mesh.size != cluster.num_devices:
        raise PlannerError(
            f"{holders[0]!r} is on the mesh {axes}, but {cluster!r} has {cluster.num_devices} "
            "devices. Use one mesh for both."
        )
    return cluster._with_axes_of(holders[0].mesh)


def named_rank(constraints: Sequence[Constraint], shardings: Any) -> int:
    """How many axes a mesh needs, to have all that are named."""
    specs = [(repr(each), each.spec) for each in constraints if isinstance(each, Pin)]
    specs += [(repr(each), jax.P(each.axes)) for each in constraints if isinstance(each, BatchOn)]
    specs += [(repr(each), jax.P(each.axis)) for each in constraints if isinstance(each, Pipeline)]
    given = [each for each in jax.tree.leaves(shardings) if isinstance(each, PartitionSpec)]
    specs += [(f"The sharding {each}", each) for each in given]
    rank = 0
    for who, spec in specs:
        entries = [entry for entry in spec if entry is not PartitionSpec.UNCONSTRAINED]
        for axis in (axis for entry in entries for axis in spec_axes(entry)):
            if axis not in tuple(NAMES):
                raise PlannerError(f"{who} names the axis {axis!r}. {NAMING}")
            rank = max(rank, NAMES.index(axis) + 1)
    return rank
