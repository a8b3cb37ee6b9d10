"""The text of `plan.diff(other)`."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from planner import text
from planner.report import folding, words
from planner.report.facts import Summary, Tensor

_LAYOUTS = 24

Row = tuple[str, ...]


def render(this: Summary, other: Summary) -> str:
    """What differs between two plans: their settings, their totals and their arrays' layouts."""

    def compute(plan: Summary) -> dict[str, float]:
        phases = {f"    {phase}": seconds for phase, seconds in plan.compute.items()}
        return {"predicted time": plan.seconds, "  compute": plan.compute_seconds, **phases}

    def communication(plan: Summary) -> dict[str, float]:
        return {
            "  exposed communication": plan.communication_seconds,
            **{f"    {each.label}": each.seconds for each in plan.traffic},
        }

    def memory(plan: Summary) -> dict[str, float]:
        parts = {f"  {role}": nbytes for role, nbytes in plan.memory.items()}
        return {"predicted memory": plan.peak_bytes, **parts}

    settings = [
        ("kind", words.noun(this), words.noun(other)),
        ("function", this.name, other.name),
        ("mesh", this.mesh, other.mesh),
        ("hardware", this.hardware, other.hardware),
        ("memory limit", text.size(this.memory_limit), text.size(other.memory_limit)),
        ("microbatches", str(this.microbatches), str(other.microbatches)),
        ("pipeline", *(f"along {x.stages.axis}" if x.stages else "none" for x in (this, other))),
        ("on the host", text.size(this.host_bytes), text.size(other.host_bytes)),
    ]
    figures: list[Row] = [
        ("", "this", "other", "change"),
        *[(*s, "") for s in settings if s[1] != s[2]],
    ]
    for part in compute, communication:
        figures += _beside(part(this), part(other), text.seconds)
    figures += _beside(memory(this), memory(other), text.size)
    layouts = _layouts(this, other)
    sides = {"this": this.unpriced, "other": other.unpriced}
    gain = []
    if this.is_estimate != other.is_estimate:
        gain = [(words.gain(*((this, other) if this.is_estimate else (other, this))),)]
    return text.sections(
        {
            "Gain": gain,
            "Figures": figures,
            "Doubts": [(side, words.unpriced(lines)) for side, lines in sides.items() if lines],
            "Mesh axes": _axes(this, other),
            "Layouts that differ": [("", "this", "other"), *layouts] if layouts else [("none",)],
        }
    )


def _beside(
    this: Mapping[str, float], other: Mapping[str, float], unit: Callable[[float], str]
) -> list[Row]:
    return [
        (
            label,
            *(unit(side[label]) if label in side else "-" for side in (this, other)),
            text.change(this[label], other[label]) if label in this and label in other else "",
        )
        for label in {**this, **other}
    ]


def _axes(this: Summary, other: Summary) -> list[Row]:
    ours, theirs = (
        {f"{axis.name}={axis.size}": words.sentence(axis) for axis in plan.listed_axes}
        for plan in (this, other)
    )
    rows: list[Row] = []
    for axis in {**ours, **theirs}:
        if ours.get(axis) == theirs.get(axis):
            rows.append((axis, "both", ours[axis]))
        else:
            sides = ("this", ours), ("other", theirs)
            rows += [(axis, whose, side[axis]) for whose, side in sides if axis in side]
    return rows


def _layouts(this: Summary, other: Summary) -> list[Row]:
    ours, theirs = ({x.name: x for x in (*p.arguments, *p.results)} for p in (this, other))
    changes: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    for name, tensor in {**theirs, **ours}.items():
        pair = ours.get(name), theirs.get(name)
        typed = len({each.type for each in pair if each}) > 1
        cells = tuple(f"{x.type} " * typed + x.spec if x else "-" for x in pair)
        if cells[0] != cells[1]:
            changes[cells].append(tensor)
    few = sum(map(len, changes.values())) <= _LAYOUTS
    groups = [
        (group, cells)
        for cells, tensors in changes.items()
        for group in ([[x] for x in tensors] if few else folding.alike(tensors, across=True))
    ]
    groups.sort(key=lambda each: -folding.nbytes(each[0]))
    rows: list[Row] = [
        (folding.counted(folding.merged(group).name, len(group)), *cells)
        for group, cells in groups[:_LAYOUTS]
    ]
    rest = sum(len(group) for group, _ in groups[_LAYOUTS:])
    return rows + [(f"{rest} smaller ones", "", "")] * bool(rest)
