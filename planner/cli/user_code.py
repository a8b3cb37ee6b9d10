"""Imports and runs the code that a command is pointed at. Its failures are one message."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from planner.api.setups import Setup, taken_apart
from planner.errors import PlannerError
from planner.graph.sources import is_users
from planner.hardware import fields

_LONGEST = 600  # Characters of an exception's message: JAX's can hold a whole jaxpr.


@contextlib.contextmanager
def reported(doing: str) -> Iterator[None]:
    """Turn an exception in the block into a `PlannerError` that names the user's own line."""
    try:
        yield
    except (PlannerError, BrokenPipeError):
        raise
    except SystemExit as error:
        raise PlannerError(
            f"{doing} exited{_where(error)}. Put what a script does under "
            '`if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        message = " ".join(str(error).strip().partition("\n\n")[0].split())[:_LONGEST]
        raise PlannerError(
            f"{doing} raised {type(error).__name__}{_where(error)}" + f": {message}" * bool(message)
        ) from None


def _where(error: BaseException) -> str:
    """The innermost line that is the user's own."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if is_users(x.filename)]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def load(target: str, mesh: Callable[[], Any]) -> Setup:
    """Call the function that `MODULE:FUNCTION` names, with `mesh()` if it has such a parameter."""
    wanted = "takes no arguments or only `mesh`, and returns `step, args`, with `args` a tuple"
    function, named = _function(target, wanted)
    given = {each: mesh() for each in named}
    with reported(target):
        made = function(**given)
    return taken_apart(made, target, wanted)


def for_meshes(target: str) -> Callable[[Any], Any]:
    """That function, as a sweep calls it."""
    function, named = _function(target, "takes only `mesh`, and returns `step, args, options`")
    return lambda mesh: function(**dict.fromkeys(named, mesh))


def _function(target: str, wanted: str) -> tuple[Callable[..., Any], set[str]]:
    """With the name of its parameter `mesh`, if it has one."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise PlannerError(f"{target!r} is not MODULE:FUNCTION. Write it like train:setup.")
    module = _imported(place)
    try:
        function: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise PlannerError(f"{place} has no {name!r}. {fields.choices(name, names)}") from None
    try:
        signature = inspect.signature(function)
        named = {"mesh"}.intersection(signature.parameters)
        signature.bind(**dict.fromkeys(named))
    except (TypeError, ValueError):
        raise PlannerError(
            f"{target} cannot be called alone. Give a function that {wanted}."
        ) from None
    return function, named


def files_named(target: str) -> list[str]:
    """The target's file, if it names one and not a module."""
    place = target.rpartition(":")[0]
    return [place] if _is_file(place) else []


def _is_file(place: str) -> bool:
    return place.endswith(".py") or os.sep in place


def _imported(place: str) -> Any:
    """Import a module or a file, with the current folder and the file's own on `sys.path`."""
    is_file = _is_file(place)
    if is_file and not os.path.isfile(place):
        raise PlannerError(f"There is no file {place}. Check the path.")
    sys.path[:0] = [str(Path(place).absolute().parent)] * is_file + [os.getcwd()]
    with reported(f"Importing {place}"):
        if is_file:
            loader = SourceFileLoader(f"_planned_{Path(place).stem}", place)
            module = sys.modules[loader.name] = types.ModuleType(loader.name)
            module.__file__ = place
            loader.exec_module(module)
            return module
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
    raise PlannerError(
        f"There is no module {place!r}, installed or in {os.getcwd()}. Run the command from its "
        "folder, or give its file, as in path/to/train.py:setup."
    )
