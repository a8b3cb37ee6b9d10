"""Reads `in_shardings` and `out_shardings`, which are pytree prefixes as in `jax.jit`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from planner.errors import PlannerError
from planner.frontend.signature import flatten


def leaf_shardings(
    name: str, prefix: Any, tree: PyTreeDef, mesh: Mesh | AbstractMesh
) -> list[NamedSharding | PartitionSpec | None]:
    """One entry for each leaf of `tree`. `None` leaves it to the search."""
    if prefix is None:
        return [None] * tree.num_leaves
    entries, structure = flatten(prefix, is_leaf=lambda entry: entry is None)
    try:
        parts = structure.flatten_up_to(tree.unflatten(range(tree.num_leaves)))
    except ValueError as error:
        remedy = "Give one entry for each positional argument that is not static"
        if name == "out_shardings":
            remedy = "Give it the structure of what the function returns"
        raise PlannerError(
            f"{name} does not match: {str(error)[:300]} {remedy}; a single sharding, or None, "
            "stands for a whole subtree."
        ) from None
    for entry in entries:
        if entry is not None and not isinstance(entry, NamedSharding | PartitionSpec):
            raise PlannerError(
                f"{name} holds a {type(entry).__name__}. Give a NamedSharding, a PartitionSpec, or "
                "None to have the layout searched."
            )
        if isinstance(entry, NamedSharding):
            check_mesh(name, entry.mesh, mesh)
    return [
        entry for entry, part in zip(entries, parts, strict=True) for _ in jax.tree.leaves(part)
    ]


def own_shardings(leaves: Sequence[Any]) -> list[NamedSharding | None]:
    """Those that `jax.jit` would take from the arguments. It is free to place the others."""
    found = (getattr(leaf, "sharding", None) for leaf in leaves)
    return [each if isinstance(each, NamedSharding) else None for each in found]


def or_own(given: Sequence[Any], leaves: Sequence[Any], mesh: Mesh | AbstractMesh) -> list[Any]:
    """`given`, with an argument's own sharding wherever it has none."""
    found = [own if x is None else x for x, own in zip(given, own_shardings(leaves), strict=True)]
    for each in found:
        if isinstance(each, NamedSharding):
            check_mesh("An argument's sharding", each.mesh, mesh)
    return found


def spec_of(entry: NamedSharding | PartitionSpec) -> PartitionSpec:
    return entry.spec if isinstance(entry, NamedSharding) else entry


def check_mesh(what: str, theirs: Mesh | AbstractMesh, mesh: Mesh | AbstractMesh) -> None:
    if tuple(theirs.shape.items()) != tuple(mesh.shape.items()):
        raise PlannerError(
            f"{what} is on the mesh {dict(theirs.shape)}, but the search is on {dict(mesh.shape)}. "
            "Use one mesh for both. A search that is given no mesh takes that of its shardings."
        )
