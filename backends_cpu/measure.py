"""Times this machine's matmuls, memory and collectives, for the figures in profiles/cpu/cpu.toml.

    python backends_cpu/measure.py

Each figure comes from the fastest of several runs, which other work on the machine disturbs least.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from planner_cpu.costs import work
from planner_cpu.host import cores

DEVICES = 8
REPEATS = 8
COLLECTIVES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "all_reduce": lambda x: lax.psum(x, "group"),
    "all_gather": lambda x: lax.all_gather(x, "group", tiled=True),
    "reduce_scatter": lambda x: lax.psum_scatter(x, "group", tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "group", 0, 0, tiled=True),
}


def seconds_each(body: Callable[..., Any], group: int, shape: tuple[int, ...], dtype: str) -> float:
    """Seconds for every device to run `body` at once on an array of its own."""
    auto = (jax.sharding.AxisType.Auto,) * 2
    mesh = jax.make_mesh((DEVICES // group, group), ("rest", "group"), auto)
    spec = PartitionSpec(("rest", "group"))
    x = jax.device_put(jnp.ones((DEVICES * shape[0], *shape[1:]), dtype), NamedSharding(mesh, spec))

    def best(trips: int) -> float:
        @jax.jit
        @functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        def loop(x: jax.Array) -> jax.Array:
            return lax.fori_loop(0, trips, lambda _, x: body(x), x)

        times = []
        for _ in range(15):
            start = time.perf_counter()
            loop(x).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    return (best(2 + REPEATS) - best(2)) / REPEATS


def collective_seconds(kind: str, group: int, nbytes: int) -> float:
    def body(x: jax.Array) -> jax.Array:
        return x.at[0].set(COLLECTIVES[kind](x)[-1])

    elements = nbytes // 4 // (group if kind == "all_gather" else 1)
    return seconds_each(body, group, (elements,), "float32")


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_enable_x64", True)
    turns = DEVICES / min(cores(), DEVICES)
    for dtype in ("float32", "bfloat16", "float64"):
        seconds = seconds_each(lambda x: x @ x, 1, (384, 384), dtype)
        print(f"flops.{dtype} = {2 * 384**3 * turns / seconds:.2g}")
    seconds = seconds_each(lambda x: x * 0.5 + 1, 1, (2**22,), "float32")
    print(f"memory_bandwidth = {2 * 4 * 2**22 * turns / seconds:.2g}")

    cases = [(k, n, 2**e) for k in COLLECTIVES for n in (2, 8) for e in (8, 14, 18, 20, 22)]
    timed = np.array([collective_seconds(*case) for case in cases])
    terms = turns * np.array([work(*case) for case in cases])
    latency, per_byte = np.linalg.lstsq(terms / timed[:, None], np.ones(len(cases)))[0]
    errors = abs(terms @ (latency, per_byte) / timed - 1)
    print(f"latency = {latency:.2g}\nbandwidth = {1 / per_byte:.2g}")
    print(f"error of that fit: median {np.median(errors):.0%}, largest {errors.max():.0%}")


if __name__ == "__main__":
    main()
