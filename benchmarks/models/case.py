"""What every model builds: a step and the arguments to call it with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
AS_WRITTEN = ("recomputation", "microbatching", "offload", "pipelining")
"""With these disabled, a search chooses only shardings."""


@dataclass(frozen=True)
class Case:
    """A pure `step(state, batch, *read_only) -> (state, metrics)`, ready for `jax.jit`.

    The state comes back with the structure, shapes and dtypes it went in with, so it can be
    donated and fed to the next call.
    """

    step: Callable[..., tuple[PyTree, dict[str, jax.Array]]]
    args: tuple[PyTree, ...]
    donate_argnums: tuple[int, ...] = (0,)


def make_args(init: Callable[[], tuple[PyTree, ...]], *, abstract: bool) -> tuple[PyTree, ...]:
    """Runs `init`, or only finds the shapes it would return, without allocating them."""
    return jax.eval_shape(init) if abstract else init()
