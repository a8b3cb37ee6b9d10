"""Catches a function that changes its arguments in place, which tracing would silently undo."""

import operator
from collections.abc import Iterator
from typing import Any

from planner.api.options import Options
from planner.api.signature import Statics, argument_places, flatten, result_places
from planner.errors import PlannerError


class Watch:
    """Remembers the dynamic `(args, kwargs)` as they are before the function runs."""

    def __init__(self, options: Options, arguments: Any, statics: Statics) -> None:
        self._options, self._arguments, self._statics = options, arguments, statics
        self._leaves, self._tree = flatten(arguments)

    def check(self, result: Any) -> None:
        """Raises if an array was set or added, and is not in `result` under the same last key.

        Nothing is lost by removing one, as `batch.pop("labels")` does.
        """
        leaves, tree = flatten(self._arguments)
        if tree == self._tree and all(map(operator.is_, leaves, self._leaves)):
            return
        outputs, returned = flatten(result)
        named = zip(result_places(returned), outputs, strict=True)
        kept = {(place.keys[-1], id(leaf)) for place, leaf in named}
        before = dict(self._by_keys(self._leaves, self._tree))
        for keys, leaf in self._by_keys(leaves, tree):
            if before.get(keys) is not leaf and (keys[-1], id(leaf)) not in kept:
                raise PlannerError(
                    f"{self._options.name} changes {'/'.join(keys)} in place, and that change "
                    "would be lost. Return the new value, or copy the container first if the "
                    "change is only for this call. For a Flax NNX model, use planner.nnx_search."
                )

    def _by_keys(self, leaves: list[Any], tree: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
        places = argument_places(self._options, tree, self._statics)
        return zip((place.keys for place in places), leaves, strict=True)
