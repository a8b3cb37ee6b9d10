"""Everything that differs between the JAX versions we support."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters import mlir
from jax.sharding import AxisType

_CALLS = {
    "call": ("call_jaxpr",),
    "closed_call": ("call_jaxpr",),
    "composite": ("jaxpr", "call_jaxpr"),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "custom_vmap_call": ("call",),
    "eval_jaxpr": ("jaxpr", "call_jaxpr"),
    "jit": ("jaxpr",),
    "linear_call": ("callee",),
    "remat2": ("jaxpr",),
    "remat_opt": ("fwd_jaxpr",),
}
_HIGH_LEVEL = "call_hi_primitive"
CALLS = frozenset({*_CALLS, _HIGH_LEVEL})
"""Primitives that, once differentiated, only call a jaxpr on their operands."""
_ONE_MESH = (
    "custom_partitioning",
    "dot_product_attention",
    "inspect_sharding",
    "io_callback",
    "pure_callback",
    "scaled_matmul",
)


config: Any = jax.config
"""JAX's settings, whose attributes older versions do not declare."""

PLATFORMS = ("cpu", "cuda", "tpu")
"""Those that JAX can lower for with no plugin."""
GPU_PLATFORMS = ("cuda", "oneapi", "rocm")
"""Devices of all these platforms give theirs as "gpu"."""


@contextlib.contextmanager
def without_locations() -> Iterator[None]:
    """Modules that are lowered in this block name no source file or line.

    JAX numbers each launch from a fingerprint of the module, call stacks included, and newer CPU
    collectives wait for a peer with the same number. So two processes that reach one program
    through different lines would wait for each other for ever.
    """
    before = config.jax_traceback_in_locations_limit
    config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        config.update("jax_traceback_in_locations_limit", before)


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, whether or not this version keeps them in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def with_equations(jaxpr: Any, eqns: Sequence[JaxprEqn]) -> Any:
    """A jaxpr, closed or not, with other equations."""
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=eqns)
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=eqns))


def low_level(closed: Any, arguments: Sequence[Any]) -> Any:
    """A closed jaxpr with its high-level primitives, which newer versions use more, expanded."""
    if not opened(closed)[0].is_high:
        return closed
    return jax.jit(jaxpr_as_fun(closed)).trace(*arguments).lojax.jaxpr


def callee(eqn: JaxprEqn) -> Any:
    """The jaxpr that one of `CALLS` runs."""
    if eqn.primitive.name == _HIGH_LEVEL:  # one that `low_level` could not see, in a linear solve
        avals = [var.aval for var in eqn.invars]
        with eqn.ctx.manager:
            traced = jax.make_jaxpr(lambda *args: eqn.primitive.bind(*args, **eqn.params))(*avals)
            return low_level(traced, avals)
    return next(eqn.params[name] for name in _CALLS[eqn.primitive.name] if name in eqn.params)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many constants and carries a scan has. Stacked values differ in rank from the body's."""
    body, _ = opened(eqn.params["jaxpr"])

    def unstacked(outer: Any, inner: Any) -> int:
        ranks = [[len(getattr(v.aval, "shape", ())) for v in side] for side in (outer, inner)]
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carries = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carries, carries


def is_ordered(eqn: JaxprEqn) -> bool:
    """Whether it is a print or a callback that was given `ordered=True`."""
    effect = type(eqn.params.get("effect")).__name__
    return eqn.params.get("ordered") is True or effect.startswith("Ordered")


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """All of them, however deeply nested. Each comes before those inside it."""
    for eqn in opened(jaxpr)[0].eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def contains(jaxpr: Any, test: Callable[[JaxprEqn], bool]) -> bool:
    return any(map(test, equations(jaxpr)))


def needs_one_mesh(eqn: JaxprEqn) -> bool:
    """Whether JAX will not lower it beside two views of the same mesh."""
    return eqn.primitive.name.startswith(_ONE_MESH) or is_ordered(eqn)


def manual_axes(eqn: JaxprEqn) -> frozenset[str]:
    """The mesh axes that a `shard_map` takes over."""
    return frozenset(eqn.params.get("newly_manual_axes") or eqn.params.get("manual_axes") or ())


def partition_of(device: Any) -> int | None:
    """XLA's number for a GPU's NVLink fabric, or if it is in none, for its machine.

    Every process sees it on every GPU, unlike `local_hardware_id`. `slice_index` is its older name,
    which CPUs have too. There, and on compile-only GPUs, it is 0 on every machine.
    """
    if getattr(getattr(device, "client", None), "runtime_type", "") == "compile_only_runtime":
        return None
    numbers = (getattr(device, name, None) for name in ("partition_index", "slice_index"))
    stated = (number for number in numbers if number is not None and number >= 0)
    return next(stated, None) if device.platform == "gpu" else None


def is_failed_check(eqn: JaxprEqn) -> bool:
    """Whether it is one of the callbacks by which Equinox's `error_if` raises its error."""
    function = getattr(eqn.params.get("callback"), "callback_func", None)
    name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    return name in (("equinox._errors", "raises"), ("equinox._errors", "tpu_msg"))


def varying_axes(array: Any) -> frozenset[str]:
    """The manual axes along which JAX takes an array under `shard_map` to differ."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


class LoweringSite(NamedTuple):
    """Where an operation is being lowered."""

    platform: str | None
    """`None` if it is lowered for several."""
    device: Any | None
    """One of the devices that will run it, if they are attached."""
    is_local: bool
    """Whether its arrays are one device's: there is only one, or all mesh axes are manual."""
    can_partition: bool
    """Whether a `custom_partitioning` can split it."""
    context: Any
    """The lowering rule's context, in which a `custom_partitioning` can be lowered."""


def lowering_site(ctx: Any) -> LoweringSite:
    """Reads the context that JAX gives to a lowering rule.

    `custom_partitioning` needs a list of devices, which JAX supplies only if it saw one in the
    program before lowering. But it only counts and numbers them, so any of the client's will do.
    """
    module, axes = ctx.module_context, ctx.module_context.axis_context
    platform, *others = ctx.platforms or module.platforms
    client, wanted = module.backend, "gpu" if platform in GPU_PLATFORMS else platform
    is_portable = client is None or module.lowering_parameters.for_export
    devices = [] if is_portable else [x for x in client.devices() if x.platform == wanted]
    is_attached = devices and getattr(client, "runtime_type", "") != "compile_only_runtime"
    device = client.local_devices()[0] if is_attached else None
    if hasattr(axes, "manual_axes"):
        is_local, can_partition = set(axes.manual_axes) == set(axes.mesh.axis_names), False
    else:
        is_local, can_partition = axes.num_devices == 1, len(devices) >= axes.num_devices
        if can_partition and axes.device_assignment is None:
            axes = dataclasses.replace(axes, device_assignment=tuple(devices[: axes.num_devices]))
            ctx = ctx.replace(module_context=module.replace(axis_context=axes))
    return LoweringSite(None if others else platform, device, is_local, can_partition, ctx)


def lower_untyped(function: Callable[..., Any], ctx: Any, values: Sequence[Any]) -> Any:
    """Lowers a function of arrays that have only a shape and a dtype: no sharding is in their
    types, and no manual axis."""
    ins, outs = (
        [jax.core.ShapedArray(each.shape, each.dtype) for each in side]
        for side in (ctx.avals_in, ctx.avals_out)
    )
    mesh = jax.sharding.get_abstract_mesh()
    types = [AxisType.Auto if each is AxisType.Explicit else each for each in mesh.axis_types]
    with jax.sharding.use_abstract_mesh(mesh.update(axis_types=tuple(types))):
        return mlir.lower_fun(function)(ctx.replace(avals_in=ins, avals_out=outs), *values)
