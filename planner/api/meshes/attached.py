"""Finds a cluster's devices among those that are attached, and puts them in a mesh's order."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from numpy.typing import NDArray

from planner.backend.contract import Backend
from planner.errors import PlannerError
from planner.hardware.topology import Topology


def attached_devices(backend: Backend, topology: Topology) -> Sequence[Any]:
    """In the grid's order, or none unless JAX has just this hardware, or one host with more."""
    profile, wanted = topology.profile, topology.num_devices
    if not (profile.platform or profile.device_kinds) or not backend.may_be_attached():
        return ()
    try:
        present = jax.devices(profile.platform)
    except RuntimeError:
        return ()
    one_host = topology.num_workers == 1 and len({each.process_index for each in present}) == 1
    enough = len(present) == wanted or (one_host and len(present) > wanted)
    if not enough or (profile.device_kinds and present[0].device_kind not in profile.device_kinds):
        return ()
    try:
        found = backend.devices(topology)
    except PlannerError:
        return ()
    return found if set(found) <= set(present) else ()


def as_priced(devices: Sequence[Any], topology: Topology) -> NDArray[Any]:
    """Devices that are in the grid's order, in the shape of the mesh that is laid on it."""
    grid = np.array(devices, object).reshape(topology.grid)
    return grid[tuple(np.transpose(topology.places))].reshape(_shape(topology))


def arranged(devices: Sequence[Any], topology: Topology, backend: Backend) -> NDArray[Any]:
    """In the order of `mesh_utils`, which makes rings of neighbours, wherever that leaves each axis
    on the links that it was priced for."""
    priced = as_priced(devices, topology)
    try:
        offered = _by_mesh_utils(devices, _shape(topology))
    except (AssertionError, NotImplementedError, ValueError):  # shapes that it cannot lay out
        return priced

    def links(order: NDArray[Any]) -> list[list[str]]:
        shape = dict(zip(topology.axes, order.shape, strict=True))
        laid = backend.topology(topology.profile, list(order.flat)).with_mesh(shape)
        return [
            sorted(repr((each.size, each.stride, laid.levels[each.level])) for each in spans)
            for spans in laid.axes.values()
        ]

    return offered if links(offered) == links(priced) else priced


def _shape(topology: Topology) -> list[int]:
    return [math.prod(span.size for span in spans) for spans in topology.axes.values()]


def _by_mesh_utils(devices: Sequence[Any], shape: Sequence[int]) -> NDArray[Any]:
    devices = sorted(devices, key=lambda device: device.id)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // part for size, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )
