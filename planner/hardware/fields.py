"""Checks on the values in a profile. Each error names the field and says what it takes."""

import contextlib
import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from planner.errors import PlannerError

MAX_DEPTH = 8


class FieldError(PlannerError):
    """A mistake in one field, such as `links[1].latency`, whose line in a file can be looked up."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


def wrong(field: str, value: Any, wanted: str) -> PlannerError:
    return FieldError(f"{field} must be {wanted}, not {reprlib.repr(value)}.", field)


def choices(given: Any, valid: Iterable[str]) -> str:
    """A sentence that lists the valid names, after the nearest one if any is near."""
    names = list(valid)
    near = difflib.get_close_matches(str(given)[:100].lower(), names, n=1)
    hint = f"Did you mean {near[0]!r}? " if near else ""
    return f"{hint}Choose from: {', '.join(names) or '(none)'}."


def figure(field: str, value: Any, unit: str, *, zero: bool = False) -> float:
    """A finite number above zero, or from zero up."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if 0 < float(value) < math.inf or (zero and value == 0):
                return float(value)
    sign = "zero or a positive" if zero else "a positive"
    raise wrong(field, value, f"{sign}, finite number of {unit}")


def count(field: str, value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    raise wrong(field, value, "a whole number from 1 up")


def text(field: str, value: Any, *, empty: bool = False) -> str:
    if isinstance(value, str) and (empty or value.strip()):
        return value if empty else value.strip()
    raise wrong(field, value, "a string" if empty else "a string that is not empty")


def one_of(field: str, value: Any, valid: Iterable[str]) -> str:
    """One of the valid names, in any letter case."""
    name, names = text(field, value).lower(), list(valid)
    if name not in names:
        raise FieldError(f"{field} cannot be {reprlib.repr(value)}. {choices(name, names)}", field)
    return name


def items(field: str, value: Any, wanted: str) -> tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return tuple(value)
    raise wrong(field, value, f"a list of {wanted}")


def table(field: str, value: Any, wanted: str = "values") -> dict[str, Any]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return dict(value)
    raise wrong(field, value, f"a table of {wanted} by name")


def record(
    field: str, value: Any, required: Iterable[str], optional: Iterable[str] = ()
) -> dict[str, Any]:
    """A table that has every required key, and no keys but those and the optional ones.

    Keys may be in any letter case. `field` is empty for the outermost table.
    """
    name = field or "it"
    found = lowered(field, table(name, value))
    known = [*required, *optional]
    for key in found:
        if key not in known:
            message = f"{name} has an unknown field {reprlib.repr(key)}. {choices(key, known)}"
            raise FieldError(message, f"{field}.{key}")
    for key in required:
        if key not in found:
            raise FieldError(f"{name} lacks the field {key!r}. Add it.", field)
    return found


def lowered(field: str, values: dict[str, Any]) -> dict[str, Any]:
    """The table with its keys in lower case."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if key.lower() in found:
            message = f"{field or 'it'} has {reprlib.repr(key.lower())} twice. Remove one."
            raise FieldError(message, f"{field}.{key}")
        found[key.lower()] = value
    return found


def plain(field: str, value: Any, depth: int = 0) -> Any:
    """A copy of nested tables, lists and scalars, as TOML would give them back."""
    if depth > MAX_DEPTH:
        raise FieldError(f"{field} is nested more than {MAX_DEPTH} deep. Flatten it.", field)
    if isinstance(value, Mapping):
        return {k: plain(f"{field}.{k}", v, depth + 1) for k, v in table(field, value).items()}
    if isinstance(value, list | tuple):
        return [plain(f"{field}[{i}]", v, depth + 1) for i, v in enumerate(value)]
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        if math.isnan(value):
            raise wrong(field, value, "a number")
        return float(value)
    raise wrong(field, value, "a number, string, boolean, list or table")
