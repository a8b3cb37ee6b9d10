"""Which keys a query may see, by their positions alone."""

from typing import Any, NamedTuple

import numpy as np


class Window(NamedTuple):
    """The query at position `i` sees the keys from `i - left` to `i + right`, both included.

    `None` is no bound, so causal attention is `Window(None, 0)`.
    """

    left: int | None = None
    right: int | None = None

    def within(self, queries: int, keys: int) -> "Window":
        """The same window without the bounds that mask nothing at these lengths."""
        left = self.left if self.left is not None and self.left < queries - 1 else None
        right = self.right if self.right is not None and self.right < keys - 1 else None
        return Window(left, right)

    def mirrored(self) -> "Window":
        """The window of queries that see a key."""
        return Window(self.right, self.left)

    def allows(self, query: Any, key: Any) -> Any:
        """Whether the query at one position sees the key at another. Both may be arrays."""
        allowed = True if self.left is None else key >= query - self.left
        return allowed if self.right is None else allowed & (key <= query + self.right)

    def scores(self, start: int, stop: int, keys: int) -> int:
        """How many scores it leaves to the queries from `start` up to `stop`, among `keys` keys."""
        if self == Window():
            return (stop - start) * keys
        rows = np.arange(start, stop, dtype=np.int64)
        first = 0 if self.left is None else np.maximum(rows - self.left, 0)
        end = keys if self.right is None else np.minimum(rows + self.right + 1, keys)
        return int(np.sum(np.maximum(end - first, 0)))
