"""Turns the tables in an nccl-tests log into timings.

Older logs name neither their collective nor their devices. Both show in the columns: nccl-tests
works out `count` and `busbw` by a formula of the collective and the number of ranks.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from planner.errors import PlannerError
from planner.hardware.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    KINDS,
    PERMUTE,
    REDUCE_SCATTER,
)
from planner.profiling import nccl, text
from planner.profiling.timings import CollectiveTiming, Ranks, Timings

_BUS: dict[str, Callable[[int], float]] = {
    ALL_REDUCE: lambda n: 2 * (n - 1) / n,
    ALL_GATHER: lambda n: (n - 1) / n,
    REDUCE_SCATTER: lambda n: (n - 1) / n,
    ALL_TO_ALL: lambda n: (n - 1) / n,
    PERMUTE: lambda n: 1.0,
}
_SHARDED = (ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL)
_ITEMSIZES = {"char": 1, "half": 2, "float": 4, "int": 4, "uint": 4, "double": 8}
_ROUNDING = 0.0051


@dataclass(frozen=True)
class Hints:
    """What the user says of logs that do not say it themselves."""

    collective: str | None = None
    devices: int | None = None
    hosts: int | None = None
    host_size: int | None = None
    """The devices that a host of the base profile has."""


def read_log(name: str, lines: Sequence[str], hints: Hints) -> Timings:
    found = Timings()
    for table in nccl.tables(name, lines):
        where = f"{name}, line {table.line}"
        rows = [row for row in table.rows if row.nbytes]
        if not table.ended:
            cut = f" in line {table.cut}" if table.cut else ""
            found.warnings.append(
                f"{where}: this test is truncated{cut}. Its {len(rows)} complete rows are used."
                if rows
                else f"{where}: this test is truncated before its first timing, and left out."
            )
        if not rows:
            continue
        _check(name, rows, found)
        kind = _kind(where, Path(name).name, table, hints, found)
        if kind not in KINDS:
            found.warnings.append(f"{where}: left out a test of {kind}, which no plan uses.")
            continue
        ranks = _ranks(where, kind, table, hints, found)
        found.collectives += [
            CollectiveTiming(kind, ranks, row.nbytes, row.seconds, f"{name}, line {row.line}")
            for row in rows
        ]
    return found


def _check(name: str, rows: Sequence[nccl.Row], found: Timings) -> None:
    for row in rows:
        rate = row.nbytes / row.seconds / 1e9
        if abs(rate - row.algbw) > 0.1 * rate + 0.02:
            raise PlannerError(
                f"{name}, line {row.line}: {row.nbytes} bytes in {row.seconds * 1e6:g} us is "
                f"{rate:.2f} GB/s, but algbw is {row.algbw}. Correct the row or remove it."
            )
    wrong = [row for row in rows if any(c.isdigit() and int(c) for c in row.checks)]
    if wrong:
        found.warnings.append(
            f"{name}, line {wrong[0].line}: the test got wrong results, so the machine may be "
            "faulty. Its timings are used all the same."
        )


def _kind(where: str, file: str, table: nccl.Table, hints: Hints, found: Timings) -> str:
    if table.name and (kind := text.kind_named(table.name)):
        return kind
    if table.rows[0].root not in (None, "-1") and not _rootless(table):
        return "broadcast, reduce, gather or scatter"
    devices = len(table.hosts) or hints.devices
    possible = [kind for kind in KINDS if _could_be(kind, table, devices)]
    if hints.collective in possible:
        return hints.collective
    likely = [kind for kind in possible if _looks_like(kind, table.rows[-1])]
    words = text.squeezed(file).replace("sendrecv", PERMUTE)
    named = [kind for kind in likely if text.squeezed(kind) in words]
    if hints.collective is None and len(named or likely) == 1:
        [kind] = named or likely
        if not named:
            found.warnings.append(
                f"{where}: the test has no name. Its columns are those of {kind}."
            )
        return kind
    if not possible:
        ranks = f" among {devices} ranks" if devices else ""
        raise PlannerError(
            f"{where}: count and busbw are not those of any collective{ranks}. Check that the "
            "list of devices is complete, or give the right --devices."
        )
    problem = f"the test is no {hints.collective}" if hints.collective else "the test has no name"
    options = " or ".join(f"--collective {kind}" for kind in likely or possible)
    raise PlannerError(f"{where}: {problem}. Going by its columns, give {options}.")


def _rootless(table: nccl.Table) -> bool:
    """Some versions print root 0 for collectives that have none, whose busbw is not algbw."""
    row = max(table.rows, key=lambda row: row.algbw)
    return row.busbw > row.algbw * 1.1 + 2 * _ROUNDING


def _looks_like(kind: str, row: nccl.Row) -> bool:
    """By the reduction that it names, and by the in-place check, which two collectives skip."""
    reduces = row.redop not in (None, "", "none")
    if kind != PERMUTE and reduces != (kind in (ALL_REDUCE, REDUCE_SCATTER)):
        return False
    if len(row.checks) == 2 and row.checks[0] != "n/a":
        return (row.checks[1] == "n/a") == (kind in (ALL_TO_ALL, PERMUTE))
    if kind in (ALL_GATHER, ALL_TO_ALL) and row.root is None:
        return (row.redop is None) == (kind == ALL_GATHER)
    return True


def _could_be(kind: str, table: nccl.Table, devices: int | None) -> bool:
    if devices is None and kind == ALL_REDUCE:
        return bool(_all_reduce_sizes(table))
    devices = devices or (_shards(table) if kind in _SHARDED else 2)
    if devices == 1:
        return len(table.hosts) == 1
    return _shards(table) == (devices if kind in _SHARDED else 1) and _fits(kind, table, devices)


def _fits(kind: str, table: nccl.Table, devices: int) -> bool:
    factor = _BUS[kind](devices)
    return all(abs(r.algbw * factor - r.busbw) <= _ROUNDING * (1 + factor) for r in table.rows)


def _shards(table: nccl.Table) -> int:
    """How many times `count` elements go into `size`."""
    row = max(table.rows, key=lambda row: row.nbytes)
    bits = re.search(r"\d+", row.dtype)
    itemsize = max(1, int(bits[0]) // 8) if bits else _ITEMSIZES[row.dtype]
    return max(1, round(row.nbytes / itemsize / max(row.count, 1)))


def _all_reduce_sizes(table: nccl.Table) -> list[int]:
    """The numbers of ranks, up to a few thousand, that give an all-reduce this busbw."""
    return [n for n in range(2, 4097) if _fits(ALL_REDUCE, table, n)] if _shards(table) == 1 else []


def _ranks(where: str, kind: str, table: nccl.Table, hints: Hints, found: Timings) -> Ranks:
    if table.hosts:
        sizes = Counter(table.hosts.values())
        devices = len(table.hosts)
        if devices > 1 and not _could_be(kind, table, devices):
            raise PlannerError(
                f"{where}: count and busbw are not those of {kind} among the {devices} ranks "
                "listed. Complete the list of devices, or remove it and give --devices and --hosts."
            )
        if len(set(sizes.values())) > 1:
            found.warnings.append(f"{where}: the hosts have unequal numbers of ranks.")
        return Ranks(devices, max(sizes.values()))
    devices = hints.devices or _devices(where, kind, table)
    if not _could_be(kind, table, devices):
        raise PlannerError(
            f"{where}: count and busbw are not those of {kind} among {devices} ranks. "
            "Give the right --devices."
        )
    if hints.hosts is not None:
        if devices % hints.hosts:
            raise PlannerError(
                f"{where}: {devices} ranks do not fill --hosts {hints.hosts} evenly."
            )
        return Ranks(devices, devices // hints.hosts)
    size = hints.host_size
    if size is None or devices <= size or devices % size:
        raise PlannerError(
            f"{where}: the log does not list its {devices} ranks' hosts, so it does not show "
            "which link was timed. Give their number with --hosts."
        )
    found.warnings.append(
        f"{where}: the log lists no devices. Its {devices} ranks are taken to fill "
        f"{devices // size} hosts of {size}; if they did not, give --hosts."
    )
    return Ranks(devices, size)


def _devices(where: str, kind: str, table: nccl.Table) -> int:
    if kind in _SHARDED:
        return _shards(table)
    if kind == ALL_REDUCE and len(sizes := _all_reduce_sizes(table)) == 1:
        return sizes[0]
    raise PlannerError(f"{where}: the log does not show how many ranks ran. Give --devices.")
