"""The text that `print(plan)` shows."""

import itertools
from collections.abc import Sequence

from planner import text
from planner.report import folding, words
from planner.report.facts import Summary, Tensor
from planner.searching.economy.choices import Choice

_ARGUMENTS, _RESULTS, _TRAFFIC, _CHOICES, _NOTES = 18, 4, 6, 4, 10
"""The most rows of each, so that the whole fits a screen."""
_SMALL = 0.005
"""Kinds of memory under this share of the peak are added up."""


def render(plan: Summary) -> str:
    """The totals, what each mesh axis is used for, and the largest arrays' layouts."""
    comes_back = f" ({', '.join(plan.state)}: same layout in and out)" if plan.state else ""
    results = _arrays(plan.results, _RESULTS if plan.state else 2 * _RESULTS)
    notes = [(note,) for note in plan.notes]
    if len(notes) > _NOTES:
        notes[_NOTES - 1 :] = [(f"and {len(notes) - _NOTES + 1} more, which explain() lists",)]
    lead = "".join(f"{text.printable(line)}\n" for line in plan.repeated_work)
    return lead + text.sections(
        {
            f"{words.noun(plan)} for {plan.name} on mesh ({plan.mesh}), {plan.hardware}": _totals(
                plan
            ),
            words.title(plan.axes): [
                (f"{each.name}={each.size}", words.sentence(each)) for each in plan.listed_axes
            ],
            "Choice of mesh": [(line,) for line in plan.mesh_choice],
            "Time": _time(plan),
            "Memory at the peak": _memory(plan),
            words.CHOICES: _choices(plan),
            f"Arguments, with their bytes on a device{comes_back}": _arrays(
                plan.arguments, _ARGUMENTS
            ),
            "Other results" if plan.state else "Results": results,
            "Notes": notes,
        }
    )


def _totals(plan: Summary) -> list[tuple[str, str]]:
    parts = (
        f"{text.seconds(plan.compute_seconds)} compute + "
        f"{text.seconds(plan.communication_seconds)} exposed communication"
    )
    peak = f"{text.size(plan.peak_bytes)} a device at its peak, of {text.size(plan.memory_limit)}"
    peak += f"; {text.size(plan.host_bytes)} on the host" * bool(plan.host_bytes)
    time = [("predicted time", f"{text.seconds(plan.seconds)} a step: {parts}")]
    if plan.unpriced:
        time = [("predicted time", words.unpriced(plan.unpriced)), ("what is priced", time[0][1])]
    rows = [
        *time,
        ("likely range", words.likely_range(plan)),
        ("share of peak", words.share_of_peak(plan)),
    ]
    rows += [("pipeline", words.pipeline(plan))] * bool(plan.stages)
    if plan.is_estimate:
        return [
            *rows,
            ("predicted memory", peak + f": it {words.overflow(plan)}" * (not plan.fits)),
        ]
    gap = "unknown" if plan.gap is None else f"at most {plan.gap:.2%} from the best plan"
    return [*rows, ("predicted memory", peak), ("gap", gap)]


def _time(plan: Summary) -> list[tuple[str, ...]]:
    parts = [(phase, seconds, "") for phase, seconds in plan.compute.items()]
    rows = [(each.label, each) for each in plan.traffic]
    if len(rows) > _TRAFFIC:
        rows[_TRAFFIC - 1 :] = [("other collectives", folding.added(plan.traffic[_TRAFFIC - 1 :]))]
    parts += [(label, x.seconds, text.traffic(x.nbytes, x.trips)) for label, x in rows]
    return [
        (label, text.seconds(seconds), text.share(seconds, plan.seconds), amount)
        for label, seconds, amount in parts
    ]


def _memory(plan: Summary) -> list[tuple[str]]:
    least = _SMALL * sum(plan.memory.values())
    parts = [f"{role} {text.size(n)}" for role, n in plan.memory.items() if abs(n) >= least]
    if rest := sum(nbytes for nbytes in plan.memory.values() if abs(nbytes) < least):
        parts.append(f"the rest {text.size(rest)}")
    return [(", ".join(parts[start : start + 4]),) for start in range(0, len(parts), 4)]


def _choices(plan: Summary) -> list[tuple[str, str, str]]:
    """The dearest few of each fate."""
    rows = []
    for fate, group in itertools.groupby(plan.choices, lambda each: each.fate):
        own = list(group)
        if len(own) > _CHOICES:
            rest = own[_CHOICES - 1 :]
            totals = sum(each.nbytes for each in rest), sum(each.seconds for each in rest)
            own[_CHOICES - 1 :] = [Choice(fate, "others, which explain() lists", *totals)]
        rows += [each.row for each in own]
    return rows


def _arrays(tensors: Sequence[Tensor], rows: int) -> Sequence[tuple[str, ...]]:
    groups, rest = folding.fitted(tensors, rows)
    found = [
        (folding.counted(each.name, count), each.type, each.spec, text.size(each.nbytes))
        for each, count in ((folding.merged(group), len(group)) for group in groups)
    ]
    more = (f"{len(rest)} smaller ones: see report()", "", "", text.size(folding.nbytes(rest)))
    return found + [more] * bool(rest)
