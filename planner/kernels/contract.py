"""What a backend's attention kernel is asked, and what it must give.

Shapes are one device's. Queries are `(batch, queries, heads, width)`, and keys and values are
`(batch, keys, key heads, width)`. Query head `n` reads key head `n // (heads // key heads)`.
"""

from typing import Any, NamedTuple, Protocol

import jax

from planner.kernels.windows import Window


class AttentionCase(NamedTuple):
    """All that is known of one pass of attention before it runs."""

    query: jax.ShapeDtypeStruct
    key: jax.ShapeDtypeStruct
    """The values have the same shape and type."""
    scale: float
    window: Window
    backward: bool = False
    segmented: bool = False
    """Whether the kernel will be given segment ids."""
    end: int | None = None
    """If set, the queries are a part of a sequence of this length, and come with an offset."""
    precision: str | None = None
    """The caller's `jax.default_matmul_precision`."""


class Positions(NamedTuple):
    """The arrays that, along with the window, say which keys each query sees."""

    offset: Any = None
    """The position of the first query, as an int32 scalar. `None` means 0."""
    query_ids: Any = None
    """`(batch, queries)`, in int32. A query sees only keys with its own id."""
    key_ids: Any = None


class AttentionKernel(Protocol):
    """Computes attention on one device. It is traced by JAX, but never differentiated.

    A row's *statistic* is the logarithm of the sum of the exponentials of its scaled, unmasked
    scores. They are held as `(batch, heads, queries)`, in at least float32. A row that sees no key
    has an output of zero and a statistic of `-inf`. One kernel's backward pass may be given
    another's statistics.
    """

    def forward(
        self, case: AttentionCase, query: Any, key: Any, value: Any, positions: Positions
    ) -> tuple[Any, Any]:
        """The output and the statistics."""

    def backward(
        self,
        case: AttentionCase,
        query: Any,
        key: Any,
        value: Any,
        output: Any,
        statistics: Any,
        cotangent: Any,
        positions: Positions,
    ) -> tuple[Any, Any, Any]:
        """The gradients of the query, the key and the value, given that of the output."""
