"""Lowers the primitives of `planner.attention` to the kernel that the backend supplies."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from planner import compat
from planner.backend import registry
from planner.backend.contract import Backend
from planner.kernels.contract import AttentionCase, Positions
from planner.kernels.primitives import BACKWARD, FORWARD
from planner.lowering.attention_partition import partitioned

_chosen = contextvars.ContextVar[Backend | None]("backend", default=None)


@contextlib.contextmanager
def kernels_from(backend: Backend) -> Iterator[None]:
    """What is lowered in this block gets this backend's kernel, and not its platform's default."""
    token = _chosen.set(backend)
    try:
        yield
    finally:
        _chosen.reset(token)


def _lower(ctx: Any, *values: Any, backward: bool, **params: Any) -> Any:
    site = compat.lowering_site(ctx)
    # XLA can split only plain JAX by itself, and only that serves several platforms.
    if site.platform is None or not (site.is_local or site.can_partition):
        backend: Backend = registry.GENERIC
    elif site.device is None:
        backend = _chosen.get() or registry.default_backend(site.platform)
    else:
        backend = _chosen.get() or registry.backend_of(site.device)

    def on_device(*arrays: Any, **changes: Any) -> list[Any]:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return _run_kernel(backend, site.device, arrays, backward, **params | changes)

    function = on_device
    if site.can_partition and not site.is_local:
        shapes = [each.shape for each in ctx.avals_in]
        function = partitioned(on_device, shapes, params["window"], backward, params["segmented"])
    return compat.lower_untyped(function, site.context, values)


def _run_kernel(
    backend: Backend,
    device: Any,
    arrays: Sequence[Any],
    backward: bool,
    *,
    segmented: bool,
    end: int | None,
    **settings: Any,
) -> list[Any]:
    """A primitive's results from its operands. Kernels take exactly one batch dimension."""
    arrays, offset = (arrays, None) if end is None else (arrays[:-1], arrays[-1])
    batch = arrays[0].shape[:-3]
    flat = [each.reshape(-1, *each.shape[len(batch) :]) for each in arrays]
    flat, ids = (flat[:-2], flat[-2:]) if segmented else (flat, [])
    query, key = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in flat[:2])
    case = AttentionCase(query, key, backward=backward, segmented=segmented, end=end, **settings)
    kernel = backend.attention_kernel(case, device)
    run: Any = kernel.backward if backward else kernel.forward
    results = run(case, *flat, Positions(offset, *ids))
    return [each.reshape(*batch, *each.shape[1:]) for each in results]


mlir.register_lowering(FORWARD, functools.partial(_lower, backward=False))
mlir.register_lowering(BACKWARD, functools.partial(_lower, backward=True))
