"""Names for the dimensions of activations, which a hand layout turns into sharding constraints.

Outside `following`, a hint adds nothing to the traced program.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.models.case import PyTree

Axes: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Rules:
    """The mesh axes that split each named dimension. Other dimensions stay whole."""

    mesh: Mesh
    axes: Mapping[str, Axes]

    def sharding(self, shape: tuple[int, ...], names: str) -> NamedSharding:
        """`names` are those of the last dimensions, so that they serve a stack of layers too.

        An axis goes to the first dimension that asks for it. A dimension that its axes do not
        divide gives them up, from the first on.
        """
        named = names.split()
        entries: list[Axes | None] = [None] * (len(shape) - len(named))
        taken: set[str] = set()
        for size, name in zip(shape[len(entries) :], named, strict=True):
            axes = tuple(axis for axis in self.axes.get(name, ()) if axis not in taken)
            while size % math.prod(self.mesh.shape[axis] for axis in axes):
                axes = axes[1:]
            taken.update(axes)
            entries.append(axes or None)
        return NamedSharding(self.mesh, PartitionSpec(*entries))


_RULES: ContextVar[Rules | None] = ContextVar("rules", default=None)


@contextmanager
def following(rules: Rules) -> Iterator[None]:
    """Makes constraints of the hints in whatever is traced inside."""
    token = _RULES.set(rules)
    try:
        yield
    finally:
        _RULES.reset(token)


def hint(x: jax.Array, *steps: str) -> jax.Array:
    """Names the dimensions of `x`. Given several lists of names, it passes through each in turn."""
    if rules := _RULES.get():
        for names in steps:
            x = jax.lax.with_sharding_constraint(x, rules.sharding(x.shape, names))
    return x


def gathered(params: PyTree) -> PyTree:
    """Under FSDP, makes every weight whole, once for both passes. For models with small weights."""
    if not axes_of("embed"):
        return params

    # A constraint's transpose would make the gradient whole too, and rule out a reduce-scatter.
    whole = jax.custom_vjp(lambda x: hint(x, ""))
    whole.defvjp(lambda x: (hint(x, ""), None), lambda _, gradient: (gradient,))
    return jax.tree.map(lambda x: whole(x) if isinstance(x, jax.Array) else x, params)


def axes_of(name: str) -> Axes | None:
    """The `spmd_axis_name` for a `vmap` over this dimension."""
    rules = _RULES.get()
    return (rules and rules.axes.get(name)) or None
