"""Reads files of timings, whichever of the three forms each has."""

from collections.abc import Sequence
from pathlib import Path

from planner.errors import PlannerError
from planner.hardware import fields
from planner.profiling import journal, nccl, tables, text
from planner.profiling.logs import Hints, read_log
from planner.profiling.timings import Timings


def read(paths: Sequence[Path], hints: Hints, systems: Sequence[str] = ()) -> Timings:
    """`systems` chooses among the tables' rows. Without it, they must all be of one system."""
    found = Timings()
    by_system: dict[str, Timings] = {}
    for path in paths:
        name, lines = str(path), text.lines(path)
        if journal.is_journal(lines):
            found.extend(journal.parse(name, lines).timings(name))
        elif tables.header_of(lines) is not None:
            for system, timings in tables.read_table(name, lines).items():
                (by_system.setdefault(system, Timings()) if system else found).extend(timings)
        elif nccl.is_log(lines):
            found.extend(read_log(name, lines, hints))
        else:
            raise PlannerError(
                f"{name} is {'not a file of timings' if any(lines) else 'empty'}. It must be "
                "the output of nccl-tests with its header, raw measurements, or a CSV table with "
                f"the columns {', '.join(tables.COLLECTIVES)}, or {', '.join(tables.MATMULS)}."
            )
    wanted = list(dict.fromkeys(system.strip().lower() for system in systems))
    if not wanted and len(by_system) > 1:
        raise PlannerError(
            f"The tables hold {len(by_system)} systems, and a profile describes one. Name it "
            f"with --system, or several that are one machine. {fields.choices('', by_system)}"
        )
    for system in wanted or by_system:
        if system not in by_system:
            valid = fields.choices(system, by_system)
            raise PlannerError(f"No table has rows of the system {system!r}. {valid}")
        found.extend(by_system[system])
    return found


def journal_in(paths: Sequence[Path]) -> journal.Journal | None:
    """The first of the files that holds raw measurements."""
    for path in paths:
        if path.is_file() and journal.is_journal(lines := text.lines(path)):
            return journal.parse(str(path), lines)
    return None
