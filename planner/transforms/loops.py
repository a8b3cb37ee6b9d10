"""Finds the loops that `Trips` constraints name, in the function and in the bodies within it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from planner import compat, text
from planner.errors import PlannerError
from planner.frontend.constraints import Constraint, Trips
from planner.graph import sources
from planner.graph.ir import Graph, Op
from planner.graph.trips import StatedTrips, loops
from planner.rules.factors import OpShardingRule
from planner.rules.registry import RuleBook

_WITH_BODIES = ("custom_partitioning", "shard_map", "shardable")


class _Loop(NamedTuple):
    path: tuple[int, ...]
    """As in `StatedTrips`."""
    op: Op
    around: tuple[Op, ...]
    """The operations in whose bodies it lies."""


def stated_trips(graph: Graph, constraints: Iterable[Constraint]) -> StatedTrips:
    """A loop that several constraints match takes the one that matches fewest, then the last."""
    given = [each for each in constraints if isinstance(each, Trips)]
    every, matches = list(_all_loops(graph, RuleBook())) if given else [], []
    for each in given:
        found = [loop.path for loop in every if _matches(loop, each.where)]
        if not found:
            raise PlannerError(f"{each!r} matches no while loop. {_choices(every)}")
        matches.append((found, each.count))
    matches.sort(key=lambda pair: -len(pair[0]))
    counts = {path: count for found, count in matches for path in found}
    return tuple(sorted((*path, count) for path, count in counts.items()))


def _all_loops(graph: Graph, book: RuleBook) -> Iterator[_Loop]:
    def within(graph: Graph, rules: Sequence[OpShardingRule | None]) -> Iterator[_Loop]:
        yield from (_Loop(op.detail[:1], op, ()) for op in loops(graph))
        for index, (op, rule) in enumerate(zip(graph.ops, rules, strict=True)):
            if rule and rule.body and op.primitive in _WITH_BODIES:
                for path, loop, around in within(rule.body.graph, rule.body.rules):
                    yield _Loop((index, *path), loop, (op, *around))

    rules = [book.rule(graph, op) if op.primitive in _WITH_BODIES else None for op in graph.ops]
    return within(graph, rules)


def _matches(loop: _Loop, pattern: str) -> bool:
    lines = [
        loop.op.source(),
        *(line for op in (loop.op, *loop.around) for line in sources.lines(op)),
    ]
    places = [*lines, *(line.rpartition(":")[0] for line in lines)]
    by_place = any(fnmatchcase(each, glob) for each in places for glob in (pattern, f"*/{pattern}"))
    return by_place or any(fnmatchcase(name, pattern) for name in _names(loop))


def _names(loop: _Loop) -> Iterator[str]:
    for key in "cond_jaxpr", "body_jaxpr":
        yield compat.opened(loop.op.eqn.params[key])[0].debug_info.func_name
    for op in loop.op, *loop.around:
        callers = (eqn.params.get("name") for eqn in op.context.callers)
        yield from (name for name in callers if isinstance(name, str))
        own = op.eqn.source_info.name_stack
        scopes = str(op.context.names if op is loop.op else op.context.names + own)
        yield from filter(None, [scopes, *re.split(r"[/()]", scopes)])


def _choices(every: Iterable[_Loop]) -> str:
    found = dict.fromkeys(text.short(sources.lines(loop.op)[0]) for loop in every)
    if not found:
        return "The function has none. A scan, or a fori_loop with fixed bounds, has its own count."
    return f"The function has them at {', '.join(found)}."
