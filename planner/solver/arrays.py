"""Helpers for ragged arrays, which are stored flat beside the offsets of their segments."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def offsets_of(lengths: Any) -> Ints:
    """Returns where each segment starts and, last, the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenates `range(start, start + length)` for every pair."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def join(arrays: Sequence[Any], dtype: type) -> Any:
    """Flattens and concatenates any number of arrays, even none."""
    if not len(arrays):
        return np.zeros(0, dtype)
    return np.concatenate(arrays, axis=None).astype(dtype, copy=False)


def segment_min(values: Any, offsets: Ints) -> Any:
    """Returns the least value of each segment. No segment may be empty."""
    return np.minimum.reduceat(values, offsets[:-1])


def segment_argmin(values: Floats, offsets: Ints) -> Ints:
    """Returns the first position, within each segment, of its least value."""
    least = np.repeat(segment_min(values, offsets), offsets[1:] - offsets[:-1])
    hits = np.flatnonzero(values == least)
    return hits[np.searchsorted(hits, offsets[:-1])] - offsets[:-1]


def sum_by(index: Ints, values: Any, length: int) -> Floats:
    """Adds up the values that share an index."""
    return np.bincount(index, values, length).astype(np.float64, copy=False)


class Interner:
    """Numbers arrays by their contents, reading each object only once."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.elements = 0
        self._by_identity: dict[int, tuple[int, Any]] = {}
        self._by_hash: dict[tuple[Any, ...], list[int]] = {}

    def number(self, array: Any) -> int:
        """Returns the number of an array that is likely to be seen again as the same object."""
        known = self._by_identity.get(id(array))
        if known is None:
            # Holding the array stops its id from being reused.
            known = self._by_identity[id(array)] = (self.add(array), array)
        return known[0]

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

    def keep_only(self, live: Iterable[int]) -> None:
        """Frees every array but those numbered `live`. Numbers are never reused."""
        wanted = set(live)
        self._by_identity.clear()
        for alike in self._by_hash.values():
            alike[:] = [number for number in alike if number in wanted]
        self.arrays[:] = [a if number in wanted else None for number, a in enumerate(self.arrays)]
        self.elements = sum(self.arrays[number].size for number in wanted)
