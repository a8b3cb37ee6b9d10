"""Measures what a device has of its host: its share of the memory, and the rate of copies to it."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from planner.backend.contract import host_memory
from planner.frontend.signature import HOST

_BYTES, _REPEATS = 2**27, 3


def host_figures(devices: Sequence[Any], nbytes: int = _BYTES) -> dict[str, float]:
    """For all of this process's devices copying `nbytes` each at once, since they may share links.

    The rate is that of the slower direction. It is empty if they have no pinned memory.
    """
    local = [device for device in devices if device.process_index == jax.process_index()]
    if not local or HOST not in [memory.kind for memory in local[0].addressable_memories()]:
        return {}
    on_device = NamedSharding(Mesh(np.array(local), ("x",)), PartitionSpec("x"))
    sides = on_device, on_device.with_memory_kind(HOST)
    seconds = []
    for source, target in sides, sides[::-1]:
        array = jax.block_until_ready(
            jax.device_put(np.ones((len(local), nbytes), np.uint8), source)
        )
        times = []
        for _ in range(1 + _REPEATS):  # the first copy also pins the memory
            start = time.perf_counter()
            jax.block_until_ready(jax.device_put(array, target))
            times.append(time.perf_counter() - start)
        seconds.append(statistics.median(times[1:]))
    rate = float(f"{nbytes / max(seconds):.3g}")
    return {"host_bandwidth": rate, "host_memory_bytes": host_memory() // len(local)}
