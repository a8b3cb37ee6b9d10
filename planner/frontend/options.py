"""Checks the arguments of `search` that do not describe hardware."""

import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, get_args

from jax.sharding import Mesh
from pydantic import ByteSize, Field

from planner import files
from planner.errors import PlannerError
from planner.frontend.constraints import Constraint, IgnoreAnnotations, Microbatches, Pipeline
from planner.hardware import fields

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Selection:
    """Some of a function's arguments, whether they are passed by position or by name."""

    numbers: Collection[int] = ()
    names: frozenset[str] = frozenset()

    def has(self, position: int, count: int) -> bool:
        return position in self.numbers or position - count in self.numbers


@dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `search`, checked, with what it needs to know of the function."""

    name: str
    parameters: tuple[str, ...]
    """The names of the function's positional parameters."""
    rest: str
    """The name of its `*args`."""
    static: Selection
    donated: Selection
    in_shardings: Any
    out_shardings: Any
    constraints: tuple[Constraint, ...]
    memory_limit: int
    time_limit: float
    solver: Any
    cache_dir: Path | None
    usable_bytes: int = 0
    """If `memory_limit` is the default: what the runtime hands out. Otherwise zero."""
    host_memory_limit: int = 0
    """For what a plan itself puts in the host's memory, for one device."""
    adapter: str | None = None
    """The framework whose objects the function takes."""
    saved: tuple[dict[str, Any], str] | None = None
    """The plan to use in place of a search, and what errors call it."""
    cutoff: float | None = None
    """In a sweep: the seconds that a plan must beat. Its search ends as soon as none can."""
    as_jit: bool = False
    """Whether nothing is searched, and the plan is what `jax.jit` would run."""

    @property
    def annotations(self) -> bool:
        """Whether the function's own sharding constraints stay."""
        return not any(isinstance(each, IgnoreAnnotations) for each in self.constraints)

    @property
    def pipeline(self) -> Pipeline | None:
        """The last such constraint, which wins over any before it."""
        return next((x for x in reversed(self.constraints) if isinstance(x, Pipeline)), None)

    @property
    def microbatches(self) -> int | None:
        """The count of the last such constraint."""
        counts = (x.count for x in reversed(self.constraints) if isinstance(x, Microbatches))
        return next(counts, None)

    def within(self, limit: int) -> "Options":
        """With this memory limit, if it is the lower one."""
        if limit >= self.memory_limit:
            return self
        return replace(self, memory_limit=limit, usable_bytes=0)

    def parameter(self, position: int) -> str:
        spare = position - len(self.parameters)
        return self.parameters[position] if spare < 0 else f"{self.rest}/{spare}"


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    if not callable(fn) or isinstance(fn, Mesh):
        raise PlannerError(
            f"search takes a function first and a mesh second, but was given {type(fn).__name__} "
            "first. As a decorator, write @planner.search(mesh=mesh)."
        )
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return list(inspect.signature(lambda *args, **kwargs: None).parameters.values())


def positional_names(parameters: list[inspect.Parameter]) -> tuple[tuple[str, ...], str]:
    """The names of the positional parameters, and of `*args`."""
    rest = [each.name for each in parameters if each.kind is each.VAR_POSITIONAL]
    return tuple(each.name for each in parameters if each.kind in _POSITIONAL), [*rest, "args"][0]


def selection(
    parameters: list[inspect.Parameter], what: str, numbers_: Any, names: Any
) -> Selection:
    """As in `jax.jit`, an argument that is given by number is selected by name too, and back."""
    positions = _several(f"{what}_argnums", numbers_, numbers.Integral, "integers")
    named = _several(f"{what}_argnames", names, str, "strings")
    positional, _ = positional_names(parameters)
    kinds = {each.kind for each in parameters}
    for position in positions:
        within = -len(positional) <= position < len(positional)
        if not within and inspect.Parameter.VAR_POSITIONAL not in kinds:
            raise PlannerError(
                f"{what}_argnums has {position}, but the function has {len(positional)} positional "
                f"parameters: {', '.join(positional)}. They are numbered from 0."
            )
    known = [each.name for each in parameters]
    for name in named:
        if name not in known and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise PlannerError(
                f"{what}_argnames has {name!r}, which is not a parameter of the function. "
                f"{fields.choices(name, known)}"
            )
    return Selection(
        (*positions, *(positional.index(name) for name in named if name in positional)),
        frozenset([*named, *(positional[n] for n in positions if 0 <= n < len(positional))]),
    )


def _several(field: str, value: Any, kind: type, wanted: str) -> tuple[Any, ...]:
    values = () if value is None else (value,) if isinstance(value, kind) else value
    if isinstance(values, Iterable):
        values = tuple(values)
        if all(isinstance(each, kind) for each in values):
            return values
    raise fields.wrong(field, value, f"one or several {wanted}")


def checked_constraints(given: Any) -> tuple[Constraint, ...]:
    kinds = get_args(Constraint)
    constraints = tuple(given) if isinstance(given, Iterable) else (given,)
    for each in constraints:
        if not isinstance(each, kinds):
            names = ", ".join(kind.__name__ for kind in kinds)
            raise fields.wrong("Each of constraints", given, f"an instance of one of {names}")
    return constraints


def checked_folder(folder: Any) -> Path | None:
    if folder is None:
        return None
    path = files.as_path(folder, "cache_dir").absolute()
    if os.path.exists(path) and not os.path.isdir(path):
        raise PlannerError(f"cache_dir is {path}, which is a file. Give a folder.")
    return path


def checked_time(limit: Any) -> float:
    return math.inf if limit in (None, math.inf) else fields.figure("time_limit", limit, "seconds")


class _Size(ByteSize):
    # pydantic's own pattern has no exponents, and stops at a comma: "1,5 GB" would be one byte.
    byte_string_re = re.compile(r"\s*([\d.]{1,60}(?:e\d\d?)?)\s*([a-z]?i?b)?\s*$", re.IGNORECASE)


_LIMIT = Annotated[_Size, Field(gt=0, lt=10**30), fields.wanted('bytes, or a size such as "14GiB"')]


def parsed_bytes(limit: Any, name: str = "memory_limit") -> int:
    """A number of bytes, or a string such as "14GiB" or "1.5 GB"."""
    if isinstance(limit, str):
        return int(fields.checked(name, limit, _LIMIT))
    wanted = 'bytes, or a string such as "14GiB"'
    return int(fields.figure(name, limit, wanted, zero=name != "memory_limit"))
