"""`nnx_search`: `search` for where `nnx.jit` stood."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax

from planner.api.planned import Planned
from planner.api.searching import search
from planner.api.signature import Statics
from planner.errors import PlannerError


def nnx_search(fn: Callable[..., Any], mesh: Any, **options: Any) -> Planned:
    """Like `search`, for a function that takes Flax NNX objects and updates them in place.

    The objects' variables are state: after a call they hold the new values, in the plan's layouts.
    In the plan each object stands as its `nnx.State`, and the result is a pair of what `fn`
    returns and those states.
    """
    plain = search(fn, mesh, **options)
    return _PlannedNnx(fn, plain._target, dataclasses.replace(plain._options, adapter="nnx"))


def _nnx() -> Any:
    try:
        from flax import nnx
    except ImportError as error:
        raise PlannerError(
            f"nnx_search needs Flax, which did not load ({error}). Install it with "
            f"`pip install flax`, in a version that supports jax {jax.__version__}."
        ) from None
    return nnx


def _objects(tree: Any) -> tuple[list[Any], Any, list[int]]:
    """A pytree's leaves, with each NNX object as one; its structure; where the objects are."""
    nnx = _nnx()
    kinds = (nnx.Pytree, nnx.Variable)
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda leaf: isinstance(leaf, kinds))
    return leaves, structure, [n for n, leaf in enumerate(leaves) if isinstance(leaf, kinds)]


def _split(objects: list[Any]) -> tuple[Any, list[Any]]:
    """Splits objects together, so that what they share stays shared, and stands only once."""
    nnx = _nnx()
    graphdef, state = nnx.split(objects)
    return graphdef, [state[n] if n in state else nnx.State({}) for n in range(len(objects))]


def _joined(states: list[Any]) -> Any:
    nnx = _nnx()
    return nnx.State({n: s for n, s in enumerate(states) if not isinstance(s, nnx.State) or s})


class _PlannedNnx(Planned):
    def _take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Hashable]:
        leaves, structure, where = _objects((args, kwargs))
        graphdef, states = _split([leaves[n] for n in where])
        for n, state in zip(where, states, strict=True):
            leaves[n] = state
        return structure.unflatten(leaves), (graphdef, structure, tuple(where))

    def _run(self, args: Any, kwargs: Any, statics: Statics, extra: Any) -> tuple[Any, Any]:
        graphdef, structure, where = extra
        leaves = structure.flatten_up_to((args, kwargs))
        objects = _nnx().merge(graphdef, _joined([leaves[n] for n in where]))
        for n, each in zip(where, objects, strict=True):
            leaves[n] = each
        every, named = statics.merged(*structure.unflatten(leaves))
        outputs, returned, made = _objects(self._fn(*every, **named))

        after, states = _split(objects)
        if after != graphdef:
            raise PlannerError(
                f"{self._options.name} adds, removes or changes an attribute of an NNX object, "
                "and only the values of variables can be passed back. Make the change outside the "
                "step, and take what `sow` stores with nnx.pop before returning."
            )
        given = {id(each): n for n, each in enumerate(objects)}
        passed_back = {n: given[id(outputs[n])] for n in made if id(outputs[n]) in given}
        made = [n for n in made if n not in passed_back]
        new_graphdef, new_states = _split([outputs[n] for n in made])
        replaced = dict.fromkeys(passed_back) | dict(zip(made, new_states, strict=True))
        result = returned.unflatten([replaced.get(n, leaf) for n, leaf in enumerate(outputs)])
        return (result, states), (returned, passed_back, made, new_graphdef)

    def _out_shardings(self) -> Any:
        given = self._options.out_shardings
        return None if given is None else (given, None)

    def _put_together(self, args: Any, kwargs: Any, result: Any, aside: Any) -> Any:
        (result, states), (returned, passed_back, made, graphdef) = result, aside
        leaves, _, where = _objects((args, kwargs))
        objects = [leaves[n] for n in where]
        _nnx().update(objects, _joined(states))
        if not passed_back and not made:
            return result
        outputs = returned.flatten_up_to(result)
        new = _nnx().merge(graphdef, _joined([outputs[n] for n in made]))
        replaced = {n: objects[m] for n, m in passed_back.items()} | dict(
            zip(made, new, strict=True)
        )
        return returned.unflatten([replaced.get(n, leaf) for n, leaf in enumerate(outputs)])
