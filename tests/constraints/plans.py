"""One small training step, and ways to read its plans."""

import functools

import jax
from jax.sharding import PartitionSpec as P

import planner
from benchmarks.models import mlp
from planner import Pin
from tests.helpers import (
    abstract_mesh,
    bytes_by_kind,
    plain,
)

WIDE = mlp.build(mlp.Config(width=1024, batch=32, optimizer="adamw"), abstract=True)
KERNEL = 4 * 1024 * 1024
FREE = P.UNCONSTRAINED


def plan_of(fn, args, *constraints, mesh=(8,), **options):
    mesh = abstract_mesh(*mesh) if isinstance(mesh, tuple) else mesh
    options = {"profile": plain(), "constraints": constraints, **options}
    return planner.search(fn, mesh, **options).plan(*args)


def plan(*constraints, **options):
    return plan_of(WIDE.step, WIDE.args, *constraints, **options)


def by_path(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


def specs(plan, ending):
    found = by_path(plan.in_shardings[0])
    return [sharding.spec for path, sharding in found.items() if path.endswith(ending)]


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def sent(collectives):
    """Bytes by kind, without scalars such as the loss."""
    return bytes_by_kind(each for each in collectives if each.bytes > 16)


@functools.cache
def trained(mesh=(8,)):
    return plan(Pin("*/kernel", P("x")), Pin("batch", P(None, "x")), mesh=mesh)
