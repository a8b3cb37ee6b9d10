"""Splits attention under plain `jax.jit`, where XLA's propagation has chosen the shardings.

Every array follows the query: its batch, its heads and its sequence stay split as they are.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from planner.kernels.primitives import dimensions
from planner.kernels.sequences import SequenceSplit
from planner.kernels.windows import Window
from planner.sharding.specs import Axes, ways


def partitioned(
    on_device: Callable[..., list[Any]],
    shapes: Sequence[tuple[int, ...]],
    window: Window,
    backward: bool,
    segmented: bool,
) -> Callable[..., list[Any]]:
    """One pass as a `custom_partitioning`. `on_device` runs it on blocks of the operands."""
    ins, outs = dimensions(backward, segmented)
    *batch, queries, heads, _ = shapes[0]
    keys, key_heads, _ = shapes[1][-3:]

    def partition(_: Any, given: Any, __: Any) -> tuple[Any, ...]:
        mesh, (*leading, rows, head_axes, _) = _read_sharding(given[0][0])
        shared, group = _split_heads(head_axes, key_heads, mesh)
        named = {"t": rows, "n": shared + group, "k": shared, "s": (), "h": ()}
        split = SequenceSplit(queries, keys, ways(rows, mesh.shape), window)

        @_with_manual_axes
        def local(blocks: Sequence[Any]) -> list[Any]:
            results = split.run(
                on_device,
                rows,
                blocks,
                mesh_axes=mesh.axis_names,
                backward=backward,
                segmented=segmented,
            )
            if backward and rows + group:
                results[1:] = jax.lax.psum(results[1:], rows + group)
            return results

        def sharding(dims: str) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*leading, *(named[name] for name in dims)))

        return mesh, local, list(map(sharding, outs)), (list(map(sharding, ins)),)

    def term(dims: str) -> str:
        dims = dims.replace("k", "n") if heads == key_heads else dims
        return " ".join([*(f"b{d}" for d in range(len(batch))), *dims])

    function = custom_partitioning(lambda arrays: on_device(*arrays))
    rule = " -> ".join(", ".join(map(term, side)) for side in (ins, outs))
    function.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return lambda *arrays: function(list(arrays))


def _with_manual_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """XLA has it traced under the caller's mesh, whose Explicit axes would annotate each result."""

    def manual(*args: Any) -> Any:
        mesh = jax.sharding.get_abstract_mesh()
        types = (AxisType.Manual,) * len(mesh.axis_names)
        with jax.sharding.use_abstract_mesh(mesh.update(axis_types=types)):
            return function(*args)

    return manual


def _split_heads(axes: Axes, key_heads: int, mesh: Mesh) -> tuple[Axes, Axes]:
    """Of the axes that cut the query's heads: those that cut the keys' too, and those that go on
    to cut a group, which they can once each device has a single key head."""
    count = max(n for n in range(len(axes) + 1) if key_heads % ways(axes[:n], mesh.shape) == 0)
    return axes[:count], axes[count:] if ways(axes[:count], mesh.shape) == key_heads else ()


def _read_sharding(array: jax.ShapeDtypeStruct) -> tuple[Mesh, list[Axes]]:
    """A mesh of the array's devices, and the axes that cut each dimension evenly.

    XLA may split a dimension by a part of one of the user's axes, which no `PartitionSpec` can
    say. So this mesh has an axis for each prime factor of the number of devices.
    """
    # A multiple of any shape can be cut evenly, which `devices_indices_map` demands.
    count = array.sharding.num_devices
    blocks = array.sharding.devices_indices_map((count,) * array.ndim)
    starts = np.array([[part.start or 0 for part in block] for block in blocks.values()])
    for sizes in _factorings(count):
        mesh = Mesh(np.reshape(list(blocks), sizes), [f"axis{n}" for n in range(len(sizes))])
        places = np.indices(sizes).reshape(len(sizes), -1).T
        strides = starts[[math.prod(sizes[n + 1 :]) for n in range(len(sizes))]]
        if np.array_equal(places @ strides, starts):
            break
    else:
        return mesh, [()] * array.ndim
    found = []
    for length, steps in zip(array.shape, strides.T, strict=True):
        axes = tuple(mesh.axis_names[n] for n in np.argsort(-steps) if steps[n])
        even = (n for n in range(len(axes) + 1) if length % ways(axes[:n], mesh.shape) == 0)
        found.append(axes[: max(even)])
    return mesh, found


@functools.cache
def _factorings(number: int) -> list[tuple[int, ...]]:
    """Its prime factors, in every distinct order."""
    if number == 1:
        return [()]
    return [(prime, *rest) for prime in _primes(number) for rest in _factorings(number // prime)]


def _primes(number: int) -> list[int]:
    divisors = [n for n in range(2, number + 1) if number % n == 0]
    return [n for n in divisors if not any(n % smaller == 0 for smaller in divisors if smaller < n)]
