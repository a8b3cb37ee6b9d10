"""Predicted figures beside compiled ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from planner import text
from planner.hardware.collectives import KINDS, Collective

TOLERANCE = 0.1
"""The share by which one kind of collective's bytes may differ."""
_NEGLIGIBLE = 1024
"""A difference of this many bytes is no surprise: compilers merge and pad scalars."""
_REMEDIES = {
    True: "Search again with a lower memory_limit.",
    False: "Split more of the arrays, or let planner.search find a plan that fits.",
}
"""By whether the plan was searched for."""


@dataclass(frozen=True)
class Figures:
    """For one step on one device."""

    collectives: tuple[Collective, ...]
    peak_bytes: int

    @property
    def communication_bytes(self) -> int:
        return sum(each.bytes * each.trips for each in self.collectives)


def _bytes_by_source(side: Figures, kind: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for each in side.collectives:
        if each.kind == kind:
            totals[each.source] += each.bytes * each.trips
    return totals


def surprises(
    predicted: Figures, compiled: Figures, limit: int, *, searched: bool = True
) -> list[str]:
    """A sentence for each kind of collective whose bytes are off, and for a peak over `limit`.

    That is no surprise in an estimate which has said that it does not fit.
    """
    found = []
    for kind in KINDS:
        ours, theirs = _bytes_by_source(predicted, kind), _bytes_by_source(compiled, kind)
        expected, actual = ours.total(), theirs.total()
        if abs(actual - expected) > max(TOLERANCE * actual, _NEGLIGIBLE):
            more, less = (theirs, ours) if actual > expected else (ours, theirs)
            where = max(filter(None, more), key=lambda line: more[line] - less[line], default="")
            found.append(
                f"{kind}: {text.size(actual)} compiled against {text.size(expected)} "
                f"predicted. Most of the difference is at {where or 'an unknown line'}."
            )
    if compiled.peak_bytes > limit and (searched or predicted.peak_bytes <= limit):
        found.append(
            f"The compiled peak, {text.size(compiled.peak_bytes)}, is over the limit of "
            f"{text.size(limit)}. {_REMEDIES[searched]}"
        )
    return found


def refusal(needed: int, *, searched: bool = True) -> str:
    """For a step that the compiler found too large. `needed` is 0 if it did not say by how much."""
    amount = f"{text.size(needed)}, which is " * bool(needed)
    return (
        f"The compiler refused the step: it needs {amount}more memory than a device has. "
        + _REMEDIES[searched]
    )


def render(predicted: Figures, compiled: Figures, found: Sequence[str]) -> str:
    """A table of traffic and peak memory on both sides, then the surprises that were `found`."""

    def cell(side: Figures, kind: str, axes: tuple[str, ...]) -> str:
        group = [each for each in side.collectives if (each.kind, each.axes) == (kind, axes)]
        total = text.size(sum(each.bytes * each.trips for each in group))
        return f"{total} in {sum(each.trips for each in group)}" if group else "-"

    keys = sorted({(each.kind, each.axes) for each in predicted.collectives + compiled.collectives})
    rows = [("a step, on one device", "predicted", "compiled")]
    rows += [
        (f"{kind} over {', '.join(axes)}", cell(predicted, kind, axes), cell(compiled, kind, axes))
        for kind, axes in keys
    ]
    peak = text.size(compiled.peak_bytes) if compiled.peak_bytes else "-"
    rows.append(("peak memory", text.size(predicted.peak_bytes), peak))
    verdict = ["Surprises", *text.table([(each,) for each in found])] if found else ["No surprises"]
    return "\n".join([*text.table(rows), *verdict])
