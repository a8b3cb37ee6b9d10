"""Reads numbers as spreadsheets in any country write them."""

import re
from collections.abc import Iterable

_SPACES = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the first cell which can be read in only one way has, if any can."""
    for cell in cells:
        marks = [mark for mark in ".," if mark in cell and number(cell, mark) is not None]
        if len(marks) == 1 and number(cell, "," if marks == ["."] else ".") is None:
            return marks[0]
    return None


def mark_of_wholes(cells: Iterable[str], usual: str) -> str:
    """For a column of whole numbers, the other mark if only that makes one of them whole."""
    other = "," if usual == "." else "."
    for cell in cells:
        first, second = (number(cell, mark) for mark in (usual, other))
        if (first is None or first % 1) and second is not None and not second % 1:
            return other
    return usual


def number(cell: str, mark: str) -> float | None:
    """The cell's value with this decimal mark. The other mark may set off thousands."""
    text = _SPACES.sub("", cell.strip().replace("\u2212", "-"))
    other = "," if mark == "." else "."
    if other in text:
        whole, _, fraction = text.partition(mark)
        if other in fraction or not re.fullmatch(rf"[-+]?[1-9]\d?\d?(\{other}\d{{3}})+", whole):
            return None
        text = text.replace(other, "")
    text = text.replace(mark, ".")
    return float(text) if _NUMBER.fullmatch(text) else None
