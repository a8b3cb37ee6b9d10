"""Has both sides of a comparison come from one evaluation of what they share.

The gradient of a maximum asks which elements equal it. If the maximum were kept, and the elements
computed again with other rounding, none might. So a comparison gets recipes of its own for the way
from the values that its sides share, and is kept itself if one of those cannot run again.
"""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp

from planner.transforms.residuals.pair import PassPair, Recipe

_COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
_PRODUCTS = ("conv_general_dilated", "dot_general")
_NEAR = 8
"""How many operations back each side is followed."""


def tie_comparisons(pair: PassPair) -> None:
    """Changes the pair's recipes. The numbers that it adds are negative, and cannot be kept."""
    fresh = itertools.count(-1, -1)
    for number, recipe in list(pair.recipes.items()):
        sides = [each for each in recipe.reads if each is not None and each in pair.types]
        is_pair = recipe.op.primitive in _COMPARISONS and len(sides) == 2
        if is_pair and jnp.issubdtype(pair.types[sides[0]].dtype, jnp.inexact):
            _tie(pair, number, _ancestors(pair, sides[0]), _ancestors(pair, sides[1]), fresh)


def _tie(
    pair: PassPair, number: int, left: set[int], right: set[int], fresh: Iterator[int]
) -> None:
    shared, own = left & right, dict[int | None, int]()
    between: set[int] = set()
    while found := {n for n in (left ^ right) - between if _reads(pair, n) & (shared | between)}:
        between |= found
    if not between <= pair.recipes.keys():
        if number in pair.keepable:
            del pair.recipes[number]
        return
    own.update(zip(sorted(between), fresh, strict=False))
    for old in (*between, number):
        op, reads, makes = (made := pair.recipes[old]).op, made.reads, made.makes
        new = own.get(old, old)
        others = tuple(new if each == old else next(fresh) for each in makes)
        pair.recipes[new] = Recipe(op, tuple(own.get(each, each) for each in reads), others)
        pair.types[new], pair.made_at[new] = pair.types[old], pair.made_at[number]


def _reads(pair: PassPair, number: int) -> set[int]:
    recipe = pair.twins.get(number) or pair.recipes.get(number)
    if recipe is None or recipe.op.primitive in _PRODUCTS:
        return set()
    return {each for each in recipe.reads if each is not None and each in pair.types}


def _ancestors(pair: PassPair, number: int) -> set[int]:
    found = latest = {number}
    for _ in range(_NEAR):
        latest = {each for n in latest for each in _reads(pair, n)} - found
        found = found | latest
    return found
