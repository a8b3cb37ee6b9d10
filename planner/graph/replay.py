"""Runs equations again under the current mesh, whose axes are Auto even if theirs were Explicit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec

from planner import compat


def bind(eqn: JaxprEqn, operands: Sequence[Any], **overrides: Any) -> list[Any]:
    """The results of `eqn` on `operands`, with some of its parameters replaced."""
    mesh = jax.sharding.get_abstract_mesh()
    name, params = eqn.primitive.name, {**eqn.params, **overrides}
    if name == "device_put":
        params["devices"] = tuple(map(_memory_space, params["devices"]))
    elif name not in ("sharding_constraint", "pure_callback", "io_callback"):
        params.update({key: None for key in ("sharding", "out_sharding") if key in params})
    with eqn.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
        if name == "shard_map":
            if params["mesh"].abstract_mesh != mesh:
                return _shard_map(eqn, operands)
            params["mesh"] = mesh  # the devices that the code held may be stand-ins
        if name in ("debug_callback", "debug_print") and compat.is_ordered(eqn):
            # JAX keeps no debug effect in order on several devices, but it does an io_callback.
            io_callback(functools.partial(_on_host, eqn), None, *operands, ordered=True)
            return []
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _on_host(eqn: JaxprEqn, *arrays: Any) -> None:
    eqn.primitive.impl(*arrays, **eqn.params)


def _memory_space(target: Any) -> Any:
    """What remains of a `device_put` once the plan has taken over its sharding."""
    if not isinstance(target, NamedSharding):
        return target
    on_host = target.memory_kind == "pinned_host"
    return jax.memory.Space.Host if on_host else jax.memory.Space.Device


def _shard_map(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Auto axes have no `reduced` or `unreduced` arrays, so those exist only in the body."""
    manual, ins, outs = compat.manual_axes(eqn), eqn.params["in_specs"], eqn.params["out_specs"]
    whole = manual == frozenset(eqn.params["mesh"].axis_names)

    def body(*blocks: Any) -> tuple[Any, ...]:
        results = _evaluate(eqn.params["jaxpr"], list(map(_enter, blocks, ins)), retype=not whole)
        return tuple(map(_leave, results, outs))

    mapped = jax.shard_map(
        body,
        in_specs=tuple(PartitionSpec(*spec.partitions) for spec in ins),
        out_specs=tuple(PartitionSpec(*spec.partitions) for spec in outs),
        axis_names=manual,
        check_vma=eqn.params["check_vma"],
    )
    return list(mapped(*operands))


def _enter(block: Any, spec: PartitionSpec) -> Any:
    """A block that is the same along the spec's `reduced` and `unreduced` axes, with that type."""
    if axes := tuple(sorted(spec.unreduced)):
        first = jax.lax.axis_index(axes) == 0
        block = jax.lax.pcast(jnp.where(first, block, jnp.zeros_like(block)), axes, to="unreduced")
    return jax.lax.pcast(block, tuple(sorted(spec.reduced)), to="reduced")


def _leave(block: Any, spec: PartitionSpec) -> Any:
    """The reverse of `_enter`."""
    if axes := tuple(sorted(spec.reduced)):
        first, block = jax.lax.axis_index(axes) == 0, jax.lax.pcast(block, axes, to="varying")
        block = jax.lax.psum(jnp.where(first, block, jnp.zeros_like(block)), axes).astype(
            block.dtype
        )
    return jax.lax.psum(block, tuple(sorted(spec.unreduced))) if spec.unreduced else block


def _evaluate(closed: Any, arguments: Sequence[Any], *, retype: bool) -> list[Any]:
    """Runs a jaxpr. With `retype`, it goes into calls, whose types name Explicit axes."""
    jaxpr, consts = compat.opened(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else env[var]

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if retype and eqn.primitive.name in compat.CALLS:
            results = _evaluate(compat.callee(eqn), operands, retype=True)
        elif retype and eqn.primitive.name == "reshard":
            spec = eqn.params["dst_sharding"].spec
            results = [jax.lax.with_sharding_constraint(operands[0], spec)]
        else:
            results = bind(eqn, operands)
        env.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
