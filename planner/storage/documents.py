"""The file that holds a saved plan: JSON with one line for each array and each operation."""

import hashlib
import json
from pathlib import Path
from typing import Any

from planner import files
from planner.errors import PlannerError, prefixed
from planner.hardware import fields

FORMAT = 1
MAX_BYTES = 256 * 2**20
_LISTED = ("mesh_choice", "choices", "arguments", "results", "operations")

Document = dict[str, Any]


def sealed(content: Document) -> Document:
    """With its format, and a checksum that layout, key order and encoding make no difference to."""
    document = {"format": FORMAT, **content}
    return {"format": FORMAT, "checksum": _checksum(document), **document}


def _checksum(document: Document) -> str:
    content = {key: value for key, value in document.items() if key != "checksum"}
    if isinstance(figures := content.get("predicted"), dict):  # some tools write 1.0 as 1
        content["predicted"] = {k: float(v) if type(v) is int else v for k, v in figures.items()}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def dumps(document: Document) -> str:
    lines = []
    for key, value in document.items():
        text = json.dumps(value)
        if key in _LISTED and value:
            compact = (",", ":") if key == "operations" else None
            rows = (json.dumps(row, separators=compact) for row in value)
            text = "[\n  " + ",\n  ".join(rows) + "\n ]"
        lines.append(f" {json.dumps(key)}: {text}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


def write(path: Path, document: Document) -> None:
    content = dumps(document).encode()
    with prefixed(f"The plan cannot be saved as {path}"):
        if len(content) > MAX_BYTES:
            raise PlannerError(f"it would be over {MAX_BYTES >> 20} MiB. Scan over the layers.")
        files.replace(path, content)


def read(path: Path) -> Document:
    with prefixed(f"The plan {path} cannot be loaded"):
        return _checked(_parsed(path))


def _parsed(path: Path) -> Any:
    text = files.decoded(files.bounded(path, MAX_BYTES, ", too large to be a plan"))
    if text is None:
        raise PlannerError("it is not text. Give a file that `plan.save` wrote.")
    if not text.strip():
        raise PlannerError("it is empty. Save the plan again.")
    try:
        return json.loads(text)
    except RecursionError:
        raise PlannerError("it is nested too deeply. Give a file that `plan.save` wrote.") from None
    except ValueError as error:
        cause = "has a merge conflict" if "\n<<<<<<< " in text else "was edited or cut short"
        raise PlannerError(
            f"it is not valid JSON ({str(error)[:200]}), so it {cause}. Save the plan again."
        ) from None


def _checked(document: Any) -> Document:
    if not isinstance(document, dict) or "format" not in document:
        raise PlannerError("it has no field 'format'. Give a file that `plan.save` wrote.")
    fields.check_format("its format", document["format"], FORMAT)
    try:
        intact = document.get("checksum") == _checksum(document)
    except (RecursionError, OverflowError):
        intact = False
    if not intact:
        raise PlannerError(
            "it does not match its checksum, so it was damaged or edited. An edited plan could "
            "give wrong results: to change a layout, search again with planner.Pin."
        )
    return document
