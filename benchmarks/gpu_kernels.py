"""Times single kernels on one attached GPU, and writes a CSV table of them.

    python -m benchmarks.gpu_kernels OUT.csv [--shrunk]

The kernels are matmuls of the shapes that steps have, cuDNN's attention in both directions, passes
over memory, and copies to and from the host. Each runs back to back for a tenth of a second, on
noise, and the median of three such bursts counts. `--shrunk` suits a CPU, and leaves out cuDNN.
"""

import argparse
import csv
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BURST_SECONDS = 0.1
_LEAST_CALL_SECONDS = 2e-4
"""Shorter kernels are called several at a time, so that the host keeps ahead of the device."""


class Kernel(NamedTuple):
    what: str
    sizes: dict[str, int]
    dtype: str
    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    flops: float = 0.0
    nbytes: float = 0.0


def matmuls() -> Iterator[Kernel]:
    shapes = [(1, n, n, n) for n in (512, 1024, 2048, 4096, 8192)]
    for short in (16, 64, 128, 256, 512, 1024, 2048):
        shapes += [(1, short, 8192, 8192), (1, 8192, 8192, short), (1, short, short, 16_384)]
    for tokens, (width, hidden) in itertools.product(
        (2048, 8192, 32_768), ((768, 3072), (1024, 384), (2048, 8192), (4096, 14_336))
    ):
        shapes += [(1, tokens, hidden, width), (1, width, hidden, tokens)]
    for batch, length, width in ((64, 1024, 64), (64, 2048, 128), (512, 512, 64), (16, 4096, 128)):
        shapes += [(batch, length, length, width), (batch, length, width, length)]
    typed = [("bfloat16", shape) for shape in shapes]
    typed += itertools.product(
        ("float32", "float8_e4m3fn", "int8"), [(1, n, n, n) for n in (2048, 8192)]
    )
    for dtype, (batch, m, n, k) in typed:
        result = {"float8_e4m3fn": "bfloat16", "int8": "int32"}.get(dtype, dtype)

        def product(x: jax.Array, y: jax.Array, result: str = result) -> jax.Array:
            return jnp.einsum("...mk,...nk->...mn", x, y, preferred_element_type=result)

        lead = (batch,) * (batch > 1)
        nbytes = (m + n) * k * jnp.dtype(dtype).itemsize + m * n * jnp.dtype(result).itemsize
        sizes, operands = {"batch": batch, "m": m, "n": n, "k": k}, [(*lead, m, k), (*lead, n, k)]
        yield Kernel(
            "matmul", sizes, dtype, product, operands, 2 * batch * m * n * k, batch * nbytes
        )


def attentions() -> Iterator[Kernel]:
    """`m` is the length, `n` the heads, and `k` their width. A gradient runs both passes."""
    cases = [(n, width, True) for n in (512, 1024, 2048, 4096, 8192, 32_768) for width in (64, 128)]
    for length, width, causal in [*cases, (2048, 128, False), (8192, 128, False)]:

        def attend(*arrays: jax.Array, causal: bool = causal) -> jax.Array:
            return jax.nn.dot_product_attention(*arrays, is_causal=causal, implementation="cudnn")

        def gradient(*arrays: jax.Array, attend: Any = attend) -> Any:
            return jax.vjp(attend, *arrays[:3])[1](arrays[3])

        batch, heads = 32_768 // length, 32
        query, key = (batch, length, heads, width), (batch, length, 8, width)
        flops = 4 * batch * heads * width * length**2 / (1 + causal)
        sizes = {"batch": batch, "m": length, "n": heads, "k": width}
        name = "causal attention" if causal else "attention"
        yield Kernel(name, sizes, "bfloat16", attend, [query, key, key], flops)
        shapes = [query, key, key, query]
        yield Kernel(f"{name} gradient", sizes, "bfloat16", gradient, shapes, 3.5 * flops)


def passes() -> Iterator[Kernel]:
    """Kernels that memory bounds. The bytes are those of each operand and result, once."""

    def norm(x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        return (y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True))).astype(x.dtype)

    functions: dict[str, tuple[Callable[..., Any], int, int]] = {
        "add": (jnp.add, 2, 1),
        "swiglu": (lambda x, y: jax.nn.silu(x) * y, 2, 1),
        "norm": (norm, 1, 1),
        "softmax": (jax.nn.softmax, 1, 1),
        "transpose": (jnp.transpose, 1, 1),
        "column sums": (lambda x: x.sum(0), 1, 0),
    }
    for (name, (function, reads, writes)), rows in itertools.product(
        functions.items(), (64, 4096, 65_536)
    ):
        shape, nbytes = (rows, 4096), (reads + writes) * rows * 4096 * 2
        yield Kernel(name, {"m": rows, "n": 4096}, "bfloat16", function, [shape] * reads, 0, nbytes)


def compiled(kernel: Kernel) -> tuple[int, Any]:
    """How many copies of the kernel one call runs, and the function that takes their operands."""
    roughly = max(kernel.flops / 7e14, kernel.nbytes / 3e12, 1e-5)
    copies = math.ceil(_LEAST_CALL_SECONDS / roughly)
    operands = [jax.ShapeDtypeStruct(shape, kernel.dtype) for shape in kernel.shapes]

    def in_turn(all_operands: Sequence[Any]) -> list[Any]:
        results: list[Any] = [None]
        for each in all_operands:  # The barrier keeps the compiler from joining the copies.
            each, results[-1] = jax.lax.optimization_barrier((each, results[-1]))
            results.append(kernel.function(*each))
        return results[1:]

    return copies, jax.jit(in_turn).lower([operands] * copies).compile()


def seconds_of(call: Callable[[], Any]) -> float:
    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    burst(1)
    count = math.ceil(BURST_SECONDS / burst(2))
    return statistics.median(burst(count) for _ in range(3))


def host_copies(nbytes: int) -> Iterator[tuple[Kernel, float]]:
    """Copies inside a compiled function, as an offloading step makes them."""
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    host = device.with_memory_kind("pinned_host")
    for name, source, target in (("to host", device, host), ("from host", host, device)):
        array = jax.device_put(np.ones(nbytes // 4, np.float32), source)
        copy = jax.jit(lambda x, target=target: jax.device_put(x, target), out_shardings=target)
        seconds = seconds_of(lambda: jax.block_until_ready(copy(array)))  # noqa: B023
        yield Kernel(name, {}, "float32", copy, [], 0, nbytes), seconds


def timed(kernels: Sequence[Kernel]) -> Iterator[tuple[Kernel, float]]:
    with ThreadPoolExecutor() as pool:
        functions = list(pool.map(compiled, kernels))
    most = max(math.prod(shape) for kernel in kernels for shape in kernel.shapes)
    noise = jax.random.normal(jax.random.key(0), (most,), jnp.bfloat16)
    for kernel, (copies, function) in zip(kernels, functions, strict=True):
        scale = 40 if kernel.dtype == "int8" else 1
        arrays = [(noise[: math.prod(s)] * scale).astype(kernel.dtype) for s in kernel.shapes]
        shaped = [array.reshape(s) for array, s in zip(arrays, kernel.shapes, strict=True)]
        operands = [[jnp.copy(array) for array in shaped] for _ in range(copies)]
        yield kernel, seconds_of(lambda: function(operands)) / copies  # noqa: B023


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--shrunk", action="store_true", help="only the smallest kernels")
    arguments = parser.parse_args(argv)
    kernels = [*matmuls(), *attentions(), *passes()]
    copies = [host_copies(2**size) for size in (20, 26, 30)]
    if arguments.shrunk:
        kernels, copies = [k for k in kernels if 0 < k.nbytes < 2**21][:3], []
    columns = ["what", "dtype", "batch", "m", "n", "k", "flops", "bytes", "seconds"]
    with arguments.output.open("w", newline="", buffering=1) as file:
        table = csv.DictWriter(file, columns)
        table.writeheader()
        for kernel, seconds in itertools.chain(timed(kernels), *copies):
            work = {"flops": kernel.flops, "bytes": kernel.nbytes, "seconds": seconds}
            table.writerow({"what": kernel.what, "dtype": kernel.dtype} | kernel.sizes | work)


if __name__ == "__main__":
    main()
