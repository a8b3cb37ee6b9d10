"""Runs equations again under the current mesh, whose axes are Auto even if theirs were Explicit."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding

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
        if name == "shard_map" and params["mesh"].abstract_mesh != mesh:
            return _shard_map(eqn, operands)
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
    manual = compat.manual_axes(eqn)
    whole = manual == frozenset(eqn.params["mesh"].axis_names)

    def body(*blocks: Any) -> tuple[Any, ...]:
        return tuple(_evaluate(eqn.params["jaxpr"], blocks, retype=not whole))

    mapped = jax.shard_map(
        body,
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=tuple(eqn.params["out_specs"]),
        axis_names=manual,
        check_vma=eqn.params["check_vma"],
    )
    return list(mapped(*operands))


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
