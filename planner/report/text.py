"""Units and tables."""

from collections.abc import Iterable, Sequence


def seconds(value: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if value >= scale:
            return f"{_figures(value / scale)} {unit}"
    return f"{_figures(value / 1e-9)} ns" if value else "0 s"


def size(value: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if value >= 2**power:
            return f"{_figures(value / 2**power)} {unit}"
    return f"{value:.0f} B"


def spec(entries: Iterable[object]) -> str:
    return f"P({', '.join(map(repr, entries))})"


def _figures(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines with the columns aligned. Control characters in users' names are escaped."""
    cells = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
