"""The text that `print(plan)` shows."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.hardware.collectives import Collective
from planner.report import text

_LONG = 40


class Array(NamedTuple):
    path: str
    type: str
    spec: str


@dataclass(frozen=True)
class Summary:
    name: str
    mesh: Mapping[str, int]
    hardware: str
    compute_seconds: float
    communication_seconds: float
    peak_bytes: int
    memory_limit: int
    gap: float | None
    collectives: Sequence[Collective]
    arguments: Sequence[Array]
    results: Sequence[Array]
    """Those that are not state."""
    state: Sequence[str]
    """The names of the arguments that are or hold state."""
    notes: Sequence[str]


def render(plan: Summary) -> str:
    mesh = ", ".join(f"{name}={size}" for name, size in plan.mesh.items())
    total = text.seconds(plan.compute_seconds + plan.communication_seconds)
    parts = (
        f"{text.seconds(plan.compute_seconds)} compute + "
        f"{text.seconds(plan.communication_seconds)} exposed communication"
    )
    lines = [f"Plan for {plan.name} on mesh ({mesh}), {plan.hardware}"]
    lines += text.table(
        [
            ("predicted time", f"{total} a step: {parts}"),
            (
                "predicted memory",
                f"{text.size(plan.peak_bytes)} a device at its peak, "
                f"of {text.size(plan.memory_limit)}",
            ),
            (
                "gap",
                "unknown" if plan.gap is None else f"at most {plan.gap:.2%} from the best plan",
            ),
        ]
    )
    comes_back = f" ({', '.join(plan.state)}: same layout in and out)" if plan.state else ""
    sections: dict[str, Sequence[Sequence[str]]] = {
        "Collectives": _collectives(plan.collectives) or [("none",)],
        f"Arguments{comes_back}": _folded(plan.arguments),
        "Other results" if plan.state else "Results": _folded(plan.results),
        "Notes": [(note,) for note in plan.notes],
    }
    for title, rows in sections.items():
        if rows:
            lines += [title, *text.table(rows)]
    return "\n".join(lines)


def _collectives(collectives: Sequence[Collective]) -> list[tuple[str, ...]]:
    groups: dict[tuple[str, tuple[str, ...]], list[Collective]] = defaultdict(list)
    for each in collectives:
        groups[each.kind, each.axes].append(each)
    return [
        (
            kind,
            f"over {', '.join(axes)}",
            f"{sum(each.trips for each in group)} a step",
            text.size(sum(each.bytes * each.trips for each in group)),
        )
        for (kind, axes), group in sorted(groups.items())
    ]


def _folded(arrays: Sequence[Array]) -> list[tuple[str, ...]]:
    """In a long list, one row for the arrays that differ only by a number in their paths."""
    if len(arrays) <= _LONG:
        return list(arrays)
    groups: dict[Array, list[Array]] = defaultdict(list)
    for array in arrays:
        groups[array._replace(path=re.sub(r"(?<=[/_])\d+(?=/|$)", "*", array.path))].append(array)
    return [
        group[0] if len(group) == 1 else pattern._replace(path=f"{pattern.path} (x{len(group)})")
        for pattern, group in groups.items()
    ]
