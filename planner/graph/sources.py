"""Finds the user's own lines behind an operation, past those of Flax, Optax and the like."""

import itertools
import os
import re
from pathlib import Path

from jax.extend import source_info_util

from planner import text
from planner.graph.ir import Op

_DEPTH = 64
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_LIBRARY = re.compile(rf"{_INSTALLED.pattern}|[/\\]lib[/\\]python3[.\d]*[/\\]|^<frozen")
_PLANNER = f"{Path(__file__).parents[1]}{os.sep}"


def is_users(file: str) -> bool:
    return not file.startswith(_PLANNER) and not _LIBRARY.search(file)


def lines(op: Op) -> list[str]:
    """`file:line`s, innermost first. If the model is installed too, they are any package's."""
    eqns = [eqn for eqn in (op.eqn, *op.context.callers) if eqn is not None]
    for is_wanted, eqn in itertools.product((is_users, _INSTALLED.search), eqns):
        frames = reversed(source_info_util.summarize(eqn.source_info, _DEPTH).splitlines())
        traced = itertools.takewhile(lambda frame: not frame.startswith(_PLANNER), frames)
        found = [x.rpartition(" (")[0].rpartition(":")[0] for x in traced if is_wanted(x)]
        if found:
            return list(dict.fromkeys(found))
    return [op.source() or "an unknown line"]


def located(op: Op) -> str:
    """The line and the one that called it, since many products share a helper's line."""
    first, *callers = lines(op)
    return f"{first}, called from {text.short(callers[0])}" if callers else first
