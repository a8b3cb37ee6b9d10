"""What a user's `setup` function returns, for `sweep` and for the shell."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from planner.api.equinox import filter_search
from planner.api.nnx import nnx_search
from planner.api.searching import search
from planner.errors import PlannerError
from planner.hardware import fields

OPTIONS = (*list(inspect.signature(search).parameters)[2:], "donate")


class Setup(NamedTuple):
    step: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]


def taken_apart(made: Any, name: str, wanted: str) -> Setup:
    """`step, args` or `step, args, options`. `wanted` says what the function `name` should do."""
    parts = made if isinstance(made, tuple | list) else [made]
    if len(parts) > 1 and callable(parts[0]):
        step, args, options = parts[0], parts[1], parts[2] if parts[2:] else {}
        if len(parts) > 3 or type(args) not in (tuple, list) or not isinstance(options, dict):
            return Setup(step, tuple(parts[1:]), {})
        for option in options:
            mistake = f"{name} returned the option {option!r}, which search does not have."
            fields.check_known(option, OPTIONS, mistake)
        return Setup(step, tuple(args), dict(options))
    returned = ", ".join(type(each).__name__ for each in parts[:6])
    raise PlannerError(f"{name} returned {returned or 'nothing'}. Give a function that {wanted}.")


def search_for(args: tuple[Any, ...]) -> Callable[..., Any]:
    """`nnx_search` or `filter_search` if the arguments hold such a model, or else `search`."""
    for module, kind, own in (
        ("flax.nnx", "Pytree", nnx_search),
        ("equinox", "Module", filter_search),
    ):
        if (base := getattr(sys.modules.get(module), kind, None)) is not None:
            found = jax.tree.leaves(args, is_leaf=lambda x, base=base: isinstance(x, base))  # type: ignore[misc]
            if any(isinstance(each, base) for each in found):
                return own
    return search


def own_mesh(given: jax.sharding.Mesh, options: dict[str, Any]) -> jax.sharding.Mesh:
    """The mesh of the returned shardings, if the function has arranged the same devices anew."""
    for each in jax.tree.leaves((options.get("in_shardings"), options.get("out_shardings"))):
        mesh = getattr(each, "mesh", None)
        if isinstance(mesh, jax.sharding.Mesh) and {*mesh.devices.flat} == {*given.devices.flat}:
            return mesh
    return given
