"""The cheapest way to have what backward passes need, at a given price of memory."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from planner.transforms.residuals.pair import PassPair, Recipe

Item = tuple[int, int]
"""A pair's index, and a value number."""
_FORWARD, _BACKWARD = 0, 1
_FINITE, _INFINITE = 2**29, 2**30
"""SciPy's capacities have 32 bits. All the finite ones add up to about the first."""


class CutNetwork:
    """A cut's far side is the backward pass. A value is two nodes, made there and needed there, and
    is kept if the cut runs between them. A recipe on the far side runs again."""

    def __init__(
        self,
        pairs: Sequence[PassPair],
        running: Callable[[int, Recipe], float],
        keeping: Callable[[Item], tuple[float, float]],
    ) -> None:
        """`running` gives a recipe's seconds, and `keeping` an item's seconds and bytes."""
        nodes: dict[object, int] = {"forward": _FORWARD, "backward": _BACKWARD}
        edges: dict[tuple[int, int], tuple[float, float]] = {}
        self.items: list[tuple[Item, int, int]] = []

        def node(*key: object) -> int:
            return nodes.setdefault(key, len(nodes))

        never = (np.inf, 0.0)
        for index, pair in enumerate(pairs):
            recipes, leaves = pair.closure(pair.needed, lambda number: False)
            ours = {n for each in recipes for n in each.makes if pair.recipes.get(n) is each}
            ours.update(number for number in leaves if number in pair.keepable)
            for number in sorted(ours):
                item, recipe = (index, number), pair.recipes.get(number)
                made, needed = node(item, "made"), node(item, "needed")
                edges[node(recipe) if recipe else _FORWARD, made] = never
                edges[made, needed] = keeping(item) if number in pair.keepable else never
                self.items += [(item, made, needed)] * (number in pair.keepable)
            for recipe in recipes:
                edges[_FORWARD, node(recipe)] = running(index, recipe), 0.0
                for number in ours.intersection(recipe.reads):
                    edges[node((index, number), "needed"), node(recipe)] = never
            for number in ours.intersection(pair.needed):
                edges[node((index, number), "needed"), _BACKWARD] = never
        self._ends, self._count = np.array(list(edges), np.int32).reshape(-1, 2).T, len(nodes)
        self._seconds, self._bytes = np.array(list(edges.values())).reshape(-1, 2).T

    def kept(self, price: float) -> frozenset[Item]:
        """At `price` seconds a byte. Of equal cuts, it takes the one that runs least again."""
        costs = self._seconds + price * self._bytes
        finite = np.isfinite(costs)
        scaled = np.ceil(np.where(finite, costs, 0) * _FINITE / (costs[finite].sum() or 1))
        capacities = np.where(finite, scaled, _INFINITE).astype(np.int32)
        network = csr_array((capacities, tuple(self._ends)), (self._count,) * 2)
        spare = network - maximum_flow(network, _FORWARD, _BACKWARD).flow
        far = set(breadth_first_order((spare > 0).T, _BACKWARD, return_predecessors=False).tolist())
        return frozenset(
            item for item, made, needed in self.items if needed in far and made not in far
        )
