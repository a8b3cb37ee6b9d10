"""The text of `plan.as_python()`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planner.report import text
from planner.report.facts import Tensor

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


@dataclass(frozen=True)
class Call:
    name: str
    mesh: Mapping[str, int]
    axis_types: Sequence[str]
    tensors: Sequence[Tensor]
    """All arguments and results."""
    state: Mapping[str, str]
    """By a result's path, that of the argument which it replaces."""
    literals: Mapping[str, Any]
    """Variables to define, as dicts, lists and tuples of tensors. Empty if other classes occur."""
    usage: Sequence[str]
    """Lines that use those variables, or else the function `shardings`."""


def render(call: Call) -> str:
    types = "".join(f"AxisType.{kind}, " for kind in call.axis_types).rstrip()
    types = types.rstrip(",") if len(call.mesh) > 1 else types
    lines = [
        f"# Layouts for {text.printable(call.name)}. Between its arguments and its results, the",
        "# compiler is left to choose, so the step may be slower or larger than the plan's.",
        "import functools",
        *["import re"] * (not call.literals),
        "",
        "import jax",
        "from jax.sharding import AxisType, NamedSharding, PartitionSpec as P",
        "",
        f"mesh = jax.make_mesh({tuple(call.mesh.values())}, {tuple(call.mesh)}, ({types}))",
        "on = functools.partial(NamedSharding, mesh)",
    ]
    replaces = {} if call.literals else _replaces(call)
    own = [x for x in call.tensors if not any(_is_under(x.name, each) for each in replaces)]
    for name, tree in (call.literals or {"layouts": _by_path(own)}).items():
        lines.append(f"{name} = {_literal(tree, '', len(name) + 3)}")
    lines += [""] if call.literals else [f"replaces = {replaces!r}", _BY_PATH]
    return "\n".join([*lines, *(f"# {text.printable(line)}" for line in call.usage)])


def _is_under(path: str, container: str) -> bool:
    return f"{path}/".startswith(f"{container}/")


def _replaces(call: Call) -> dict[str, str]:
    """The containers in the result that are laid out as one in the arguments is."""
    layouts = {tensor.name: _sharding(tensor) for tensor in call.tensors}
    found: dict[str, str] = {}
    for pair in call.state.items():
        result, argument = (path.split("/") for path in pair)
        while min(len(result), len(argument)) > 1 and result[-1] == argument[-1]:
            del result[-1], argument[-1]
        found.setdefault("/".join(result), "/".join(argument))
    return {
        result: argument
        for result, argument in found.items()
        if all(
            layouts.get(argument + path.removeprefix(result)) == layout
            for path, layout in layouts.items()
            if _is_under(path, result)
        )
        and not any(_is_under(argument, other) for other in found)
    }


def _by_path(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Paths that differ in numbers alone share an entry, and exceptions have their own."""
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[re.sub(r"\d+", "*", tensor.name)].append(tensor)
    found = {}
    for pattern, group in groups.items():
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
