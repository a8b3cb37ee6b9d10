"""Finds the tables of timings in the output of nccl-tests, of any version."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from planner.errors import PlannerError
from planner.profiling import cells, text
from planner.profiling.timings import MAX_BYTES, SECONDS

# What mpirun, srun, torchrun, kubectl and loggers put before a line.
_PREFIX = re.compile(r"^(\s*(\[[^\]]*\](<\w+>)?:?|\d+:(?=\s)|\d{4}-\d\d-\d\d[T ][\d:.,]+\S*|>))*")
_CHATTER = re.compile(r"(\[[^\]]*\]\s*)?[A-Za-z][\w.-]*:\d+:\d+ \[\d+\] .*NCCL (INFO|WARN).*", re.I)
_HEADER = re.compile(r"#?\s*size\s+count\s+type\b.*\btime\b.*\bbusbw\b", re.I)
_NAME = re.compile(r"test starting:\s*(\w+)|\b(\w+_perf)(?:_mpi)?\s+-", re.I)
_RANK = re.compile(r"#\s*rank\s+(\d+)\s+(?:group\s+(\d+)\s+)?pid\s+\d+\s+on\s+(\S+)", re.I)
_END = re.compile(r"#\s*(out of bounds|avg bus bandwidth)", re.I)
_START = re.compile(r"#\s*(nthread\b|using devices)", re.I)
_SIGN = re.compile(r"\balgbw\s+busbw\b|# ?nthread \d|# ?nccl-tests version", re.I)
_TYPE = re.compile(r"(u?int|b?float|f)\d+\w*|float|half|double|u?int|char", re.I)
_UNITS = {"(us)": 1e-6, "(ms)": 1e-3}


@dataclass(frozen=True)
class Row:
    line: int
    nbytes: int
    count: int
    dtype: str
    redop: str | None
    """Empty if the column is blank, and `None` if there is no such column."""
    root: str | None
    seconds: float
    """Out of place."""
    algbw: float
    busbw: float
    checks: tuple[str, ...]
    """What the check of the results says, out of place and in place."""


@dataclass
class Table:
    line: int = 0
    name: str = ""
    """The test's name, if the log says it."""
    columns: list[str] = field(default_factory=list)
    hosts: dict[int, str] = field(default_factory=dict)
    """By rank, for the first of the groups that ran side by side."""
    rows: list[Row] = field(default_factory=list)
    unit: float = 1e-6
    ended: bool = False
    cut: int = 0
    """The line of a row that stops part of the way."""


def is_log(lines: Sequence[str]) -> bool:
    return any(_SIGN.search(line) for line in lines)


def tables(name: str, lines: Sequence[str]) -> Iterator[Table]:
    """Every test that was started, even if the log ends before its first row."""
    table = Table()
    for number, line in _cleaned(lines):
        named, is_header = _NAME.search(line), _HEADER.match(line)
        if table.columns and (named or is_header or _START.match(line)):
            yield table
            # A second header straight after the first is the same test, on another dtype.
            same = is_header and not table.ended
            table = Table(name=table.name, hosts=table.hosts) if same else Table()
        if named:
            table.name, table.line = named[1] or named[2], number
        elif rank := _RANK.match(line):
            if int(rank[2] or 0) == 0:
                table.hosts[int(rank[1])] = rank[3].lower()
        elif is_header:
            table.line, table.columns = number, line.lstrip("#").lower().split()
        elif _START.match(line):
            table.line = number
        elif _END.match(line):
            if table.cut:
                raise _missing(name, table.cut)
            table.ended = True
        elif table.columns and not table.ended:
            _add(table, name, number, line.lower().split())
    if table.columns or table.hosts or (table.line and text.kind_named(table.name)):
        yield table


def _cleaned(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Without prefixes and NCCL's own messages, which may break into a row before its times."""
    begun = (0, "")
    for number, raw in enumerate(lines, 1):
        line = _PREFIX.sub("", raw)
        broken = "nccl" in line.lower() and _CHATTER.search(line)
        line = (line[: broken.start()] if broken else line).strip()
        if begun[0] and line:
            words = line.split()
            if cells.number(words[0], ".") is not None and not any(map(_TYPE.fullmatch, words)):
                number, line = begun[0], f"{begun[1]} {line}"
            else:
                yield begun
            begun = (0, "")
        if broken and line[:1].isdigit():
            begun = (number, line)
        elif line:
            yield number, line
    if begun[0]:
        yield begun


def _add(table: Table, name: str, number: int, words: list[str]) -> None:
    if words[0].startswith("#"):
        table.unit = next((_UNITS[word] for word in words if word in _UNITS), table.unit)
        return
    is_row = any(map(_TYPE.fullmatch, words[1:3])) and any(map(_is_figure, words[:2]))
    if not is_row and not (len(words) <= 3 and all(word.isdigit() for word in words[:2])):
        return
    row = _row(table, name, number, words) if is_row else None
    if row is None:
        table.cut = table.cut or number
    elif table.cut:
        raise _missing(name, table.cut)
    else:
        table.rows.append(row)


def _is_figure(word: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.,]+|-?nan", word))


def _row(table: Table, name: str, number: int, words: list[str]) -> Row | None:
    """`None` if it has too few cells."""
    columns = table.columns
    if "redop" in columns and _is_figure("".join(words[columns.index("redop") :][:1])):
        words.insert(columns.index("redop"), "")
    if len(words) < len([column for column in columns if column != "timestamp"]):
        return None

    def cell(column: str) -> str | None:
        return words[columns.index(column)] if column in columns else None

    def figure(column: str, least: float, most: float) -> float:
        word = cell(column) or ""
        is_whole = column in ("size", "count")
        value = cells.number(word, "." if is_whole or "." in word else ",")
        if value is None or not least <= value <= most:
            wanted = "a positive number" if least else "zero or a positive number"
            raise PlannerError(
                f"{name}, line {number}: {column} must be {wanted}, not {word[:40]!r}. "
                "Correct the row or remove it."
            )
        return value

    nbytes = int(figure("size", 0, MAX_BYTES))
    least, most = (limit / table.unit for limit in SECONDS)
    return Row(
        line=number,
        nbytes=nbytes,
        count=int(figure("count", 0, MAX_BYTES)),
        dtype=cell("type") or "",
        redop=cell("redop"),
        root=cell("root"),
        seconds=figure("time", least if nbytes else 0, most) * table.unit,
        algbw=figure("algbw", 0, 1e9) if nbytes else 0.0,
        busbw=figure("busbw", 0, 1e9) if nbytes else 0.0,
        checks=tuple(w for c, w in zip(columns, words, strict=False) if c in ("#wrong", "error")),
    )


def _missing(name: str, number: int) -> PlannerError:
    return PlannerError(
        f"{name}, line {number}: a figure is missing from this row. Complete it or remove it."
    )
