"""Catches a function that changes its arguments in place, which tracing would silently undo."""

from typing import Any

import jax

from planner.api.options import Options
from planner.api.signature import Statics, argument_places, result_places
from planner.errors import PlannerError


class Watch:
    """Remembers the dynamic `(args, kwargs)` as they are before the function runs."""

    def __init__(self, options: Options, arguments: Any, statics: Statics) -> None:
        self._options, self._arguments, self._statics = options, arguments, statics
        self._before = self._by_keys()

    def check(self, result: Any) -> None:
        """Raises if an array was set or added, and is not in `result` under the same last key.

        Nothing is lost by removing one, as `batch.pop("labels")` does.
        """
        named = zip(result_places(result), jax.tree.leaves(result), strict=True)
        kept = {(place.keys[-1], id(leaf)) for place, leaf in named}
        for keys, leaf in self._by_keys().items():
            if self._before.get(keys) is not leaf and (keys[-1], id(leaf)) not in kept:
                raise PlannerError(
                    f"{self._options.name} changes {'/'.join(keys)} in place, and that change "
                    "would be lost. Return the new value, or copy the container first if the "
                    "change is only for this call. For a Flax NNX model, use planner.nnx_search."
                )

    def _by_keys(self) -> dict[tuple[str, ...], Any]:
        places = argument_places(self._options, self._arguments, self._statics)
        leaves = jax.tree.leaves(self._arguments)
        return {place.keys: leaf for place, leaf in zip(places, leaves, strict=True)}
