"""Applies a hand layout to a model, with nothing but `jax.jit` and sharding constraints."""

import math
import re
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from benchmarks.experts.layouts import DIMENSIONS, Layout, layouts_for
from benchmarks.models import MODELS, Case
from benchmarks.models.case import PyTree
from benchmarks.models.hints import Rules, following


@dataclass(frozen=True)
class ByHand:
    step: Any
    """The jitted step. It donates its state, and returns it in the layout that it came in."""
    in_shardings: tuple[PyTree, ...]
    """For `jax.device_put(case.args, in_shardings)`."""
    argument_bytes: int
    """On one device."""


def hand_layouts(
    model: str, config: Any, mesh: Mesh, case: Case | None = None
) -> dict[str, ByHand]:
    """Every hand layout of a model of any size, by name. The mesh's last axis is its fastest.

    `case` is `MODELS[model].build(config)`, if that is at hand.
    """
    case = case or MODELS[model].build(config, abstract=True)
    mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)
    layouts = layouts_for(model, config, mesh.shape)
    return {name: _apply(case, DIMENSIONS[model], each, mesh) for name, each in layouts.items()}


def _apply(case: Case, dimensions: dict[str, str], layout: Layout, mesh: Mesh) -> ByHand:
    rules = Rules(mesh, layout)

    def by_path(keys: Any, leaf: Any) -> NamedSharding:
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        names = next((names for key, names in dimensions.items() if re.search(key, path)), "")
        if len(names.split()) > leaf.ndim or "/v_" in path:  # Adafactor's factors stay whole.
            names = ""
        return rules.sharding(leaf.shape, names)

    def by_batch(leaf: Any) -> NamedSharding:
        return rules.sharding(leaf.shape, "batch" + " _" * (leaf.ndim - 1))

    def step(*args: PyTree) -> PyTree:
        with following(rules):
            return case.step(*args)

    state, _, *read_only = jax.tree.map_with_path(by_path, case.args)
    shardings = (state, jax.tree.map(by_batch, case.args[1]), *read_only)
    jitted = jax.jit(
        step,
        in_shardings=shardings,
        out_shardings=(state, None),
        donate_argnums=case.donate_argnums,
        keep_unused=True,
    )
    held = sum(
        math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for sharding, leaf in zip(*map(jax.tree.leaves, (shardings, case.args)), strict=True)
    )
    return ByHand(jitted, shardings, held)
