"""The cells as Markdown."""

import math
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.experts.cells import Cell, Priced
from planner.hardware.collectives import KINDS

COLUMNS = (
    *("Model", "Hardware", "Batch", "Limit", "GiB", "Best hand layout", "Its ms", "Our ms"),
    *("Ratio", "Predicted ms", "Predicted GiB", "Compiled GiB", "Fits", "Search s"),
)
_DETAILS = ("Side", "ms", "Compute", *KINDS, "TFLOP", "Traffic GB", "Peak GiB", "Rematerialized")


def line(entries: Iterable[str]) -> str:
    return f"| {' | '.join(entries)} |"


def header(columns: Sequence[str]) -> str:
    return f"{line(columns)}\n{'|---' * len(columns)}|"


def row(cell: Cell) -> str:
    best, ours = cell.best, cell.ours
    entries = [*cell.labels, _gib(cell.limit)]
    entries += [best.name, _ms(best.seconds)] if best else ["none fits", "-"]
    entries += [_ms(ours.priced.seconds) if ours else "-"]
    entries += ["-" if cell.ratio is None else f"{cell.ratio:.3f}" if cell.ratio else "LOSS"]
    if ours:
        entries += [_ms(ours.predicted_seconds), _gib(ours.predicted_peak)]
        fits = "yes" if ours.tries == 1 else f"at try {ours.tries}"
        entries += [_gib(ours.priced.facts.peak), fits if cell.fits else "NO"]
    else:
        entries += ["-", "-", "-", cell.error.partition(":")[0] or "-"]
    return line([*entries, "-" if cell.search_seconds is None else f"{cell.search_seconds:.1f}"])


def details(cells: Sequence[Cell]) -> str:
    """Every hand layout of one program, then our plan under each limit."""
    rows = [_detail(each.name, each) for each in cells[0].rivals]
    rows += [_detail(f"ours, {c.labels[-1]}", c.ours.priced) for c in cells if c.ours]
    title = f"{', '.join(cells[0].labels[:-1])}; collectives in ms (MB):"
    return "\n".join([title, "", header(_DETAILS), *rows])


def summary(cells: Sequence[Cell]) -> str:
    ratios = {cell.labels: cell.ratio for cell in cells if cell.ratio is not None}
    timed = {labels: ratio for labels, ratio in ratios.items() if ratio}
    lines = []
    if timed:
        worst = min(timed, key=timed.__getitem__)
        slower = sum(1 / ratio > 1.02 for ratio in timed.values())
        lines += [
            f"Both sides fit in {len(timed)} of {len(cells)} cells. Of those:",
            f"- Worst ratio: {timed[worst]:.3f} ({', '.join(worst)}).",
            f"- Geometric mean: {statistics.geometric_mean(timed.values()):.3f}.",
            f"- Over 2% slower than the best hand layout: {slower}.",
        ]
    if ratios:
        lines += [f"Losses, where a hand layout fits and we do not: {len(ratios) - len(timed)}."]
    errors = {
        cell.labels: cell.ours.predicted_peak / cell.ours.priced.facts.peak - 1
        for cell in cells
        if cell.ours and cell.ours.priced.facts.peak
    }
    if errors:
        worst = max(errors, key=lambda labels: abs(errors[labels]))
        median = statistics.median(map(abs, errors.values()))
        lines += [
            f"Predicted against compiled peak: median error {median:.1%}, "
            f"worst {errors[worst]:+.1%} ({', '.join(worst)})."
        ]
    lines += [f"{', '.join(cell.labels)}: {cell.error}" for cell in cells if cell.error]
    return "\n".join(lines)


def _detail(name: str, priced: Priced) -> str:
    facts = priced.facts
    entries = [name, _ms(priced.seconds), _ms(priced.parts["compute"])]
    for kind in KINDS:
        sent = sum(each.bytes * each.trips for each in facts.collectives if each.kind == kind)
        entries += [f"{_ms(priced.parts[kind])} ({sent / 1e6:.1f})" if sent else "-"]
    entries += [f"{facts.flops / 1e12:.4g}", f"{facts.traffic / 1e9:.2f}", _gib(facts.peak)]
    return line([*entries, str(facts.rematerialized)])


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f}" if math.isfinite(seconds) else "-"


def _gib(nbytes: int | None) -> str:
    return "refused" if nbytes is None else f"{nbytes / 2**30:.2f}"
