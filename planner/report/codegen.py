"""Works out how to make a plan's call with `jax.jit` or a framework's own, for `as_python`."""

import keyword
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from planner.backend.contract import devices_of
from planner.report import code
from planner.report.facts import Tensor
from planner.searching.plan_data import PlanData
from planner.target.resolving import Target


class _NoLiteral(Exception):
    """The pytree has a class of its own, or keys that cannot be written down."""


def as_python(plan: PlanData, tensors: Sequence[Tensor], policy: Sequence[str]) -> str:
    """`tensors` are the plan's arguments, then its results. `policy` has further lines."""
    request = plan.request
    names = [request.options.parameter(position) for position in request.signature.positions]
    keywords = list(request.signature.tree.children()[1].node_data()[1])  # type: ignore[index]
    literals: dict[str, Any] = {}
    if request.options.adapter is not None:
        usage = _with_framework(plan, [*names, *keywords])
    else:
        try:
            leaves = iter(tensors)
            args, kwargs = _literal(request.signature.tree, leaves)
            results = _literal(request.traced.results, leaves)
            literals = {"in_shardings": args, "kwarg_shardings": kwargs, "out_shardings": results}
        except _NoLiteral:
            pass
        if not keywords:
            literals.pop("kwarg_shardings", None)
        usage = _with_jit(plan, names, keywords, literal=bool(literals))
    return code.render(plan, tensors, _devices(plan.executable.target), literals, usage, policy)


def _devices(target: Target) -> list[str]:
    """The mesh's own devices if it has any, and else the places on the hardware that were priced.

    Sorted by how they are wired, a cluster's devices are in the order of its topology's grid.
    """
    mesh, topology, wiring = target.mesh, target.topology, target.compiler.device_order
    if not isinstance(mesh, Mesh):
        order = np.ravel_multi_index(tuple(np.transpose(topology.places)), topology.grid).tolist()
        return code.devices(None, wiring, order, may_be_more=topology.num_workers == 1)
    own = list(mesh.devices.flat)
    platform = None if own[0].platform == jax.default_backend() else own[0].platform
    attached = devices_of(platform)
    if not set(own) <= set(attached):  # They are compile-only.
        platform, attached = None, own
    ranked = sorted(attached, key=lambda device: [getattr(device, name, 0) for name in wiring])
    position = {device: number for number, device in enumerate(ranked)}
    order = [position[device] for device in own]
    return code.devices(platform, wiring, order, may_be_more=len(own) < len(attached))


def _literal(tree: PyTreeDef, leaves: Iterator[Tensor]) -> Any:
    if (node := tree.node_data()) is None:
        return next(leaves)
    kind, keys = node
    children = [_literal(child, leaves) for child in tree.children()]
    if kind is dict and all(type(key) in (str, int) for key in keys):
        return dict(zip(keys, children, strict=True))
    if kind in (list, tuple):
        return kind(children)
    if kind is not type(None):
        raise _NoLiteral
    return None


def _variable(name: str, otherwise: str = "value") -> str:
    """What the user's own code probably calls a parameter. One of `*args` is `args/0`."""
    rest, _, index = name.partition("/")
    if not rest.isidentifier() or keyword.iskeyword(rest):
        return otherwise
    return f"{rest}[{index}]" if index.isdigit() else rest


def _with_jit(plan: PlanData, names: list[str], keywords: list[str], *, literal: bool) -> list[str]:
    request, statics = plan.request, plan.request.signature.statics
    function, count = _variable(request.options.name, "fn"), len(names) + len(statics.positional)
    options: dict[str, tuple[Any, ...]] = {
        "static_argnums": tuple(position for position, _, _ in statics.positional),
        "static_argnames": tuple(name for name, _, _ in statics.named),
        "donate_argnums": request.donated_positions,
        "donate_argnames": tuple(sorted(request.options.donated.names.intersection(keywords))),
    }
    settings = "".join(f", {name}={value}" for name, value in options.items() if value)
    arguments = [_variable(request.options.parameter(position)) for position in range(count)]
    arguments += [f"{k}={_variable(k)}" for k in (*keywords, *options["static_argnames"])]
    call = ", ".join(arguments)

    lines = ["jax.set_mesh(mesh)"]
    if not literal:
        static = "".join(f", {k}={v}" for k, v in options.items() if v and k.startswith("static"))
        shapes = f"jax.jit({function}{static}).eval_shape({call})"
        trees = "".join(f"shardings({name!r}, {_variable(name)}), " for name in names)
        lines += [f"in_shardings = ({trees.rstrip()})"]
        lines += [f"out_shardings = shardings('result', {shapes})"]
    for name in keywords:
        tree = (
            f"kwarg_shardings[{name!r}]" if literal else f"shardings({name!r}, {_variable(name)})"
        )
        lines.append(f"{_variable(name)} = jax.device_put({_variable(name)}, {tree})")
    if keywords or statics.named:  # jit takes no keyword arguments together with in_shardings
        placed = "".join(f"{_variable(name)}, " for name in names).rstrip()
        lines += [f"({placed}) = jax.device_put(({placed}), in_shardings)"] * bool(names)
    else:
        settings = f", in_shardings=in_shardings{settings}"
    return [*lines, f"step = jax.jit({function}{settings}, out_shardings=out_shardings)"]


def _with_framework(plan: PlanData, names: list[str]) -> list[str]:
    """A framework's own jit follows the layouts that its objects' arrays have."""
    request = plan.request
    function, lines = _variable(request.options.name, "fn"), ["jax.set_mesh(mesh)"]
    if request.options.adapter == "equinox":
        for name, value in zip(names, map(_variable, names), strict=True):
            arrays = f"eqx.filter({value}, eqx.is_array)"
            placed = f"jax.device_put({arrays}, shardings({name!r}, {arrays}))"
            lines.append(f"{value} = eqx.combine({placed}, {value})")
        return [*lines, f"step = eqx.filter_jit({function})"]

    skeleton: Any = request.signature.extra
    trees = [tree for side in skeleton.structure.children() for tree in side.children()]
    owners = [name for name, tree in zip(names, trees, strict=True) for _ in range(tree.num_leaves)]
    objects = list(dict.fromkeys(owners[number] for number in skeleton.where))
    lines += [f"states = nnx.state([{', '.join(map(_variable, objects))}])"] * bool(objects)
    for name, value in zip(names, map(_variable, names), strict=True):
        if name in objects:
            state = f"states[{objects.index(name)}]"
            lines.append(
                f"nnx.update({value}, jax.device_put({state}, shardings({name!r}, {state})))"
            )
        else:
            lines.append(f"{value} = jax.device_put({value}, shardings({name!r}, {value}))")
    return [*lines, f"step = nnx.jit({function})"]
