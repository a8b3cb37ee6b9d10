"""The text of `plan.as_python()`."""

import itertools
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner import text
from planner.frontend.boundary import Boundary
from planner.report.facts import Tensor
from planner.report.folding import grouped
from planner.searching.plan_data import PlanData

_WIDTH = 96
_BY_PATH = '''
def shardings(name, tree):
    """A pytree like `tree`, which is the argument `name` or the "result". A * is any number."""

    def of(keys, _):
        path = "/".join([name, *(jax.tree_util.keystr([key], simple=True) for key in keys)])
        for result, argument in replaces.items():
            if f"{path}/".startswith(f"{result}/"):
                path = argument + path.removeprefix(result)
                break
        return layouts[path if path in layouts else re.sub(r"\\d+", "*", path)]

    return jax.tree.map_with_path(of, tree)
'''


def render(
    plan: PlanData,
    tensors: Sequence[Tensor],
    devices: Sequence[str],
    literals: Mapping[str, Any],
    usage: Sequence[str],
    policy: Sequence[str],
) -> str:
    """A Python program that builds the mesh and the shardings, and needs only JAX.

    `literals` are variables to define, as dicts, lists and tuples of `tensors`, and are empty if
    other classes occur. The lines of `usage` use them, or else the function `shardings`.
    """
    mesh = plan.boundary.mesh.shape
    types = "".join(f"AxisType.{x.name}, " for x in plan.request.traced.mesh.axis_types).rstrip()
    types = types.rstrip(",") if len(mesh) > 1 else types
    lines = [
        f"# Layouts for {text.printable(plan.name)}. Between its arguments and its results, the",
        "# compiler is left to choose, so the step may be slower or larger than the plan's.",
        "import functools",
        *["import re"] * (not literals),
        "",
        "import jax",
        "import numpy as np",
        "from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P",
        "",
        *devices,
        f"mesh = Mesh(devices.reshape{_arguments(mesh.values())}, {tuple(mesh)}, ({types}))",
        "on = functools.partial(NamedSharding, mesh)",
    ]
    replaces = {} if literals else _replaces(plan.boundary, tensors)
    own = [x for x in tensors if replaces.keys().isdisjoint(_containers(x.name))]
    for name, tree in (literals or {"layouts": _by_path(own)}).items():
        lines.append(f"{name} = {_literal(tree, '', len(name) + 3)}")
    lines += policy
    lines += [""] if literals else [f"replaces = {replaces!r}", _BY_PATH]
    return "\n".join([*lines, *(f"# {text.printable(line)}" for line in usage)])


def devices(
    platform: str | None, wiring: Sequence[str], order: Sequence[int], *, may_be_more: bool
) -> list[str]:
    """Lines that define `devices`, an array in the mesh's order.

    They sort the platform's devices by those attributes in `wiring` that they have, and take the
    positions in `order`. With `may_be_more`, JAX may have devices that the mesh leaves out.
    """
    every = f"jax.devices({repr(platform) if platform else ''})"
    lines = [
        f"wiring = {tuple(wiring)}  # the priced order, unlike jax.make_mesh's",
        f"devices = np.array(sorted({every}, key=lambda d: [getattr(d, a, 0) for a in wiring]))",
    ]
    first = min(order)
    transpose = _as_transpose(np.array(order) - first)
    if transpose is None:
        numbers = textwrap.fill(", ".join(map(str, order)), _WIDTH - 4)
        listed = f"\n{textwrap.indent(numbers, '    ')}\n" if len(numbers) > 72 else numbers
        return [*lines, f"devices = devices[[{listed}]]"]
    steps = f"[{first or ''}:{first + len(order)}]" * may_be_more
    shape, axes = transpose
    if len(shape) > 1:
        steps += f".reshape{_arguments(shape)}.transpose{_arguments(axes)}"
    return lines + [f"devices = devices{steps}"] * bool(steps)


def _as_transpose(order: NDArray[np.int64]) -> tuple[list[int], list[int]] | None:
    """A shape and axes for which `arange(n).reshape(shape).transpose(axes)` holds `order`."""
    runs: list[tuple[int, int]] = []  # a stride and a length for each axis, outermost first
    starts = order
    while len(starts) > 1:
        steps = np.diff(starts)
        length = 1 + int(np.argmax([*(steps != steps[0]), True]))
        runs.insert(0, (int(steps[0]), length))
        starts = starts[::length]
    by_stride = sorted(runs, reverse=True)
    shape, axes = [length for _, length in by_stride], [by_stride.index(run) for run in runs]
    if math.prod(shape) != len(order) or len(set(axes)) < len(axes):
        return None
    made = np.arange(len(order)).reshape(shape).transpose(axes).ravel()
    return (shape, axes) if np.array_equal(made, order) else None


def _arguments(numbers: Iterable[int]) -> str:
    return f"({', '.join(map(str, numbers))})"


def _containers(path: str) -> Iterable[str]:
    """Those that it is in, and itself."""
    return itertools.accumulate(path.split("/"), "{}/{}".format)


def _replaces(boundary: Boundary, tensors: Sequence[Tensor]) -> dict[str, str]:
    """The containers in the result that are laid out as one in the arguments is."""
    layouts = {tensor.name: _sharding(tensor) for tensor in tensors}
    inside: dict[str, list[str]] = defaultdict(list)
    for path in layouts:
        for container in _containers(path):
            inside[container].append(path)
    found: dict[str, str] = {}
    for old, new in boundary.state.items():
        result = boundary.paths[len(boundary.arguments) + new].split("/")
        argument = boundary.paths[old].split("/")
        while min(len(result), len(argument)) > 1 and result[-1] == argument[-1]:
            del result[-1], argument[-1]
        found.setdefault("/".join(result), "/".join(argument))
    return {
        result: argument
        for result, argument in found.items()
        if all(
            layouts.get(argument + path.removeprefix(result)) == layouts[path]
            for path in inside[result]
        )
        and found.keys().isdisjoint(_containers(argument))
    }


def _by_path(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Paths that differ in numbers alone share an entry, and exceptions have their own."""
    found = {}
    for pattern, group in grouped(tensors, lambda x: re.sub(r"\d+", "*", x.name)).items():
        usual, count = Counter(map(_sharding, group)).most_common(1)[0]
        shared = count > 1 and all(each.name != pattern for each in group)
        for each in group:
            found[pattern if shared and _sharding(each) == usual else each.name] = each
    return found


def _sharding(tensor: Tensor) -> str:
    return f"on({tensor.spec}" + ", memory_kind='pinned_host'" * tensor.host + ")"


def _literal(tree: Any, indent: str, before: int) -> str:
    """`before` characters stand between the indent and the literal."""
    if tree is None or isinstance(tree, Tensor):
        return "None" if tree is None else _sharding(tree)
    inner = indent + "    "
    if isinstance(tree, dict):
        items = [f"{k!r}: {_literal(v, inner, len(repr(k)) + 2)}" for k, v in tree.items()]
        start, end = "{", "}"
    else:
        items = [_literal(each, inner, 0) for each in tree]
        start, end = ("[", "]") if isinstance(tree, list) else ("(", ")")
        if len(items) > 2 and len(set(items)) == 1:
            items, end = items[:1], f"{end} * {len(items)}"
    line = start + ", ".join(items) + "," * (start == "(" and len(items) == 1) + end
    if len(indent) + before + len(line) <= _WIDTH and "\n" not in line:
        return line
    return "".join([start, *(f"\n{inner}{item}," for item in items), f"\n{indent}{end}"])
