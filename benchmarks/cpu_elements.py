"""Times single operations on one CPU core, for the figures per element in `planner_cpu.costs`.

    python -m benchmarks.cpu_elements

Each figure is the time for an element of the largest array, less that of adding a number to it.
A convolution's is also less its FLOPs at the rate of a large matmul.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_ELEMENTWISE = ("erf", "erf_inv", "exp", "log", "log1p", "logistic", "rsqrt", "sqrt", "tanh")
_IMAGES = ((2, 16, 16, 32), (4, 8, 8, 64), (8, 32, 32, 64), (8, 16, 16, 256))


def seconds(fn: Callable[..., Any], *args: Any) -> float:
    compiled, times = jax.jit(fn).lower(*args).compile(), []
    for _ in range(15):
        start = time.process_time()
        jax.block_until_ready(compiled(*args))
        times.append(time.process_time() - start)
    return statistics.median(times)


def pooled(x: jax.Array) -> jax.Array:
    window = (1, 2, 2, 1)
    return lax.reduce_window(x.reshape(8, 32, 32, -1), -jnp.inf, lax.max, window, window, "SAME")


def convolved_thrice(image: jax.Array, window: jax.Array) -> Any:
    """A convolution and its two gradients."""
    conv = partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    result, backward = jax.vjp(conv, image, window)
    return backward(result)


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    jax.config.update("jax_platforms", "cpu")
    key = jax.random.key(0)
    x = jax.random.uniform(key, (512, 1024))
    operations = {name: getattr(lax, name) for name in _ELEMENTWISE} | {
        "argmax": lambda x: x.argmax(1),
        "cumsum": lambda x: x.cumsum(1),
        "pow": lambda x: x**x,
        "random_bits": lambda x: jax.random.bits(jax.random.key(x[0, 0].astype(int)), x.shape),
        "select_and_scatter_add": jax.grad(lambda x: pooled(x).sum()),
        "sort": lambda x: x.sort(1),
        "top_k": lambda x: lax.top_k(x, 2),
    }
    plain = seconds(lambda x: x + 1, x)
    print("| Primitive | Nanoseconds an element |\n|---|--:|")
    for name, fn in operations.items():
        print(f"| {name} | {(seconds(fn, x) - plain) / x.size * 1e9:.1f} |")
    flop = seconds(lambda x: x.T @ x, x) / (2 * x.size * x.shape[1])
    for shape in _IMAGES:
        image, window = jnp.ones(shape), jnp.ones((3, 3, shape[-1], shape[-1]))
        extra = seconds(convolved_thrice, image, window) / 3 - 18 * image.size * shape[-1] * flop
        print(
            f"| conv_general_dilated {shape} | {extra / max(image.size, window.size) * 1e9:.1f} |"
        )


if __name__ == "__main__":
    main()
