"""Keeps the analyses of the latest search, which a `what_if` would otherwise make again.

Together they can be several times as large as a plan. So they go when the next trace is planned.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from planner.frontend.request import PlanRequest

_T = TypeVar("_T")


class _Analyses:
    """Those of one trace."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Any] = {}


_all = weakref.WeakSet[_Analyses]()


def remembered(request: PlanRequest, key: Hashable, make: Callable[[], _T]) -> _T:
    """What `make` gives. It may not depend on the request's constraints or shardings, but for which
    results go to the host."""
    own = request.derived(_Analyses, _Analyses)
    _all.add(own)
    donated = tuple(place.donated for place in request.places)
    key = key, request.target, request.options.memory_limit, donated, request.results_to_host
    known = own.by_key
    if key not in known:
        known[key] = make()
    return known[key]  # type: ignore[no-any-return]


def forget_others(request: PlanRequest) -> None:
    """Frees what is kept of any other trace."""
    own = request.derived(_Analyses, _Analyses)
    for each in list(_all):
        if each is not own:
            each.by_key = {}
