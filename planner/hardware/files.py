"""Reads and writes the TOML files that hold profiles."""

import codecs
import os
import re
import tomllib
import uuid
from pathlib import Path
from typing import Any

import tomli_w

from planner.errors import PlannerError
from planner.hardware import fields

FORMAT = 1
MAX_BYTES = 4 * 2**20


def read(path: Path) -> dict[str, Any]:
    """The file's fields, less `format`, which is checked."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PlannerError(f"it cannot be read: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise PlannerError(f"it is over {MAX_BYTES // 2**20} MiB, too large to be a profile.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = re.sub("\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise PlannerError("it is not UTF-8 text. Save it as UTF-8.") from None
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise PlannerError(f"it is nested more than {fields.MAX_DEPTH} deep. Flatten it.") from None
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        # In ASCII, so that a no-break space or a curly quote shows.
        line = " in " + ascii(text.split("\n")[int(at[1]) - 1][:80]) if at else ""
        raise PlannerError(f"it is not valid TOML: {error}{line}.") from None
    if "format" not in data:
        raise PlannerError(f"it lacks the field 'format'. Make `format = {FORMAT}` its first line.")
    version = fields.count("format", data.pop("format"))
    if version > FORMAT:
        raise PlannerError(
            f"it has format {version}, and this planner reads up to format {FORMAT}. "
            "Upgrade jax-planner."
        )
    return data


def write(path: Path, data: dict[str, Any]) -> None:
    """Replaces the file in one step, so that a reader never sees half of it."""
    content = tomli_w.dumps({"format": FORMAT, **data}, multiline_strings=True).encode()
    if len(content) > MAX_BYTES:
        raise PlannerError(f"it would be over {MAX_BYTES // 2**20} MiB. Thin out its tables.")
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PlannerError(f"it cannot be written: {error.strerror}. Check the path.") from None
