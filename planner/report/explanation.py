"""The text of `plan.explain()`."""

from planner import text
from planner.report import folding, words
from planner.report.facts import Details, Summary, Traffic

_LISTED = 10
PRICES = "Each price is for one array, with the rest of the plan as it is. what_if plans anew."


def render(plan: Summary, details: Details) -> str:
    """The costliest collectives, then what stays replicated or is computed twice, and why."""
    ranked = details.sent
    lines = [
        f"Costliest collectives: {text.seconds(plan.communication_seconds)} exposed in all, "
        f"of a step of {text.seconds(plan.seconds)}"
        + (f" ({words.unpriced(plan.unpriced)})" if plan.unpriced else "")
        if ranked
        else "Costliest collectives: none"
    ]
    heads = text.table([cells(each) for each in ranked[:_LISTED]])
    for head, each in zip(heads, ranked, strict=False):
        lines += [head, _under(f"at {each.source}")]
    if rest := ranked[_LISTED:]:
        trips, seconds = sum(x.trips for x in rest), sum(x.seconds for x in rest)
        lines.append(f"  {text.seconds(seconds)} in {trips} others")

    lines.append("Large tensors left replicated" + ": none" * (not details.replicated))
    rows = [
        (text.size(tensor.nbytes), folding.counted(tensor.name, count), tensor.type, tensor.spec)
        for tensor, count, _, _ in details.replicated
    ]
    for head, (_, _, axes, reason) in zip(text.table(rows), details.replicated, strict=True):
        lines += [head, _under(f"replicated over {', '.join(axes)}: {reason}")]

    lines += ["Work that several devices repeat"] * bool(details.repeated)
    work = [(text.seconds(x.seconds), folding.counted(x.what, x.number)) for x in details.repeated]
    for head, repeated in zip(text.table(work), details.repeated, strict=True):
        lines += [head, _under(f"repeated over {', '.join(repeated.axes)}: {repeated.reason}")]
    reasons = [x.reason for x in details.replicated] + [x.reason for x in details.repeated]
    lines += [PRICES] * any(" would " in reason for reason in reasons)
    lines += map(text.printable, details.advice)
    notes = text.sections(
        {
            words.CHOICES: [each.row for each in plan.choices],
            "Notes": [(note,) for note in plan.notes],
        }
    )
    return "\n".join(lines + [notes] * bool(notes))


def cells(row: Traffic) -> tuple[str, ...]:
    """The exposed time, the collective, its size, and what it sends."""
    size = f"{row.trips} x " * (row.trips > 1) + text.size(min(row.call_bytes))
    if len(row.call_bytes) > 1:
        size = text.traffic(row.nbytes, row.trips)
    return text.seconds(row.seconds), row.label, size, row.what


def _under(line: str) -> str:
    return f"      {text.printable(line)}"
