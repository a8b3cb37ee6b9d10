"""One row of the benchmark: a step, on one target, with given shardings or with a search."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

CPU_DEVICES = 16
"""More than a cluster has, so that its devices count as absent and a search compiles nothing."""
MEMORY_LIMIT = 64 * 2**30


class Step(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    mesh: Any
    options: dict[str, Any]
    """What `jax.jit` would be given."""


class Case(NamedTuple):
    target: str
    model: str
    layout: str
    """Empty for a search that is given no shardings."""
    step: Callable[[], contextlib.AbstractContextManager[Step]]
    """The step must be traced inside the block that this opens."""

    @property
    def name(self) -> str:
        return f"{self.target}/{self.model}/{self.layout or 'searched'}"
