"""Presolve's arithmetic, on arrays that are numbered by their contents.

Repeated layers have equal arrays, so each operation is computed for one and looked up for the rest.
"""

from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from planner.solver.arrays import Floats, Ints

_BLOCK = 1 << 18
"""The most elements in a temporary array: 2 MiB, small enough to stay in the cache."""

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _cached(method: _Method) -> _Method:
    @wraps(method)
    def remembered(self: "Algebra", *arguments: Any) -> Any:
        key = (method, arguments)
        try:
            return self.results[key]
        except KeyError:
            result = self.results[key] = method(self, *arguments)
            return result

    return cast(_Method, remembered)


class Algebra:
    """A pool of distinct `arrays`. Its methods take and return their numbers, and cache results."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.elements = 0
        self.results: dict[Any, Any] = {}
        self._by_hash: dict[tuple[Any, ...], list[int]] = {}

    def add(self, array: Any) -> int:
        """Returns the number of an array, keeping it only if its contents are new."""
        data = array.tobytes()
        alike = self._by_hash.setdefault((array.shape, array.dtype, hash(data)), [])
        for number in alike:
            if self.arrays[number].tobytes() == data:
                return number
        alike.append(len(self.arrays))
        self.arrays.append(array)
        self.elements += array.size
        return alike[-1]

    def keep_only(self, live: set[int]) -> None:
        """Frees every array but those numbered `live`. Numbers are never reused."""
        self.results.clear()
        for alike in self._by_hash.values():
            alike[:] = [number for number in alike if number in live]
        self.arrays[:] = [a if number in live else None for number, a in enumerate(self.arrays)]
        self.elements = sum(self.arrays[number].size for number in live)

    @_cached
    def plus(self, left: int, right: int) -> int:
        return self.add(self.arrays[left] + self.arrays[right])

    @_cached
    def transpose(self, table: int) -> int:
        number = self.add(self.arrays[table].T)
        self.results[Algebra.transpose.__wrapped__, (number,)] = table  # type: ignore[attr-defined]
        return number

    @_cached
    def rows(self, array: int, index: int) -> int:
        return self.add(self.arrays[array][self.arrays[index]])

    @_cached
    def message(self, costs: int, table: int) -> int:
        """Minimises out a node with one neighbour: `min_i costs[i] + table[i, j]`."""
        return self.add((self.arrays[costs][:, None] + self.arrays[table]).min(axis=0))

    @_cached
    def bridge(self, costs: int, left: int, right: int) -> int:
        """Minimises out a node with two neighbours: `min_i costs[i] + left[i, j] + right[i, k]`."""
        near, far = self.arrays[costs][:, None] + self.arrays[left], self.arrays[right]
        result = np.full((near.shape[1], far.shape[1]), np.inf)
        step = max(1, _BLOCK // result.size)
        for i in range(0, len(near), step):
            sums = near[i : i + step, :, None] + far[i : i + step, None, :]
            np.minimum(result, sums[0] if step == 1 else sums.min(axis=0), out=result)
        return self.add(result)

    @_cached
    def as_function(self, table: int) -> tuple[int, int] | None:
        """If no row allows two columns, returns each row's column and what it costs."""
        array = self.arrays[table]
        if np.isfinite(array).sum(axis=1).max() > 1:
            return None
        return self.add(array.argmin(axis=1)), self.add(array.min(axis=1))

    @_cached
    def row_costs(self, table: int) -> int | None:
        """If the column makes no difference, returns the cost of each row."""
        array = self.arrays[table]
        return self.add(array[:, 0].copy()) if (array == array[:, :1]).all() else None

    @_cached
    def varies(self, sizes: int) -> bool:
        array = self.arrays[sizes]
        return bool((array != array[0]).any())

    @_cached
    def allowed(self, costs: int, tables: tuple[int, ...]) -> tuple[int, int] | None:
        """As `survivors`, for the choices that have an allowed partner on every edge."""
        alive = self.arrays[costs] < np.inf
        for table in tables:
            alive &= self.arrays[table].min(axis=1) < np.inf
        if alive.all():
            return None
        return self.add(np.flatnonzero(alive)), self.add((np.cumsum(alive) - 1).clip(0))

    @_cached
    def survivors(
        self, costs: int, tables: tuple[int, ...], usages: tuple[int, ...]
    ) -> tuple[int, int] | None:
        """Finds the choices of a node that some best answer may need, unless that is all of them.

        Choice `b` dominates `a` if it holds no more memory and, whatever the neighbours take,
        costs no more: `costs[a] - costs[b] + sum_e min_j (table_e[a, j] - table_e[b, j]) >= 0`.
        Returns the survivors and, for every choice, the position of one that is as good.
        """
        weighted = [(self.arrays[table], count) for table, count in Counter(tables).items()]
        own = self.arrays[costs]
        alive = own < np.inf
        with np.errstate(invalid="ignore"):
            # Trying only each row's cheapest column overestimates the sum, and rules out most.
            margin = own[:, None] - own
            for array, count in weighted:
                rivals = array[:, array.argmin(axis=1)]
                alive &= rivals.diagonal() < np.inf
                margin += count * (rivals.diagonal() - rivals).T
            possible = (margin >= 0) & alive & alive[:, None]
            for sizes in usages:
                possible &= self.arrays[sizes][:, None] >= self.arrays[sizes]
            np.fill_diagonal(possible, False)
            worse, better = _dominated(own, weighted, *np.nonzero(possible))
        if not len(worse) and alive.all():
            return None
        target = np.arange(len(own))
        for a, b in zip(worse[::-1].tolist(), better[::-1].tolist(), strict=True):
            if alive[a] and alive[b]:
                alive[a] = False
                target[target == a] = b
        return self.add(np.flatnonzero(alive)), self.add((np.cumsum(alive) - 1).clip(0)[target])


def _dominated(
    costs: Floats, tables: list[tuple[Floats, int]], worse: Ints, better: Ints
) -> tuple[Ints, Ints]:
    """Keeps the pairs in which `better` dominates `worse`. Each table comes with its count."""
    margin = costs[worse] - costs[better]
    for table, count in tables if len(worse) else ():
        step = max(1, _BLOCK // table.shape[1])
        for i in range(0, len(worse), step):
            differences = table[worse[i : i + step]] - table[better[i : i + step]]
            margin[i : i + step] += count * np.fmin.reduce(differences, axis=1)
    return worse[margin >= 0], better[margin >= 0]
