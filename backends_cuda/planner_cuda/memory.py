"""How much of a GPU's memory JAX's allocator hands out, by the environment that configures it."""

import math
import os

from planner import PlannerError

DEFAULT_SHARE = 0.75

_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
_PINNED = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_POOLED = ("default", "bfc", "cuda_async", "vmm", "address")


def share() -> float:
    """The allocator's limit, as a multiple of the GPU's memory.

    XLA_PYTHON_CLIENT_PREALLOCATE says only when the memory is taken, and leaves the limit as it
    is. The allocator "platform" keeps no pool, and so has no limit. Unified memory gives the
    default allocator the whole GPU, and with a fraction above 1 some of the host's memory too.
    """
    fraction = _fraction()
    allocator = os.environ.get(_ALLOCATOR, "default").lower()
    if allocator == "platform":
        return 1.0
    if allocator not in _POOLED:
        raise PlannerError(
            f"{_ALLOCATOR} is {allocator[:40]!r}, which JAX does not know. Unset it, or choose "
            f"from: {', '.join(_POOLED)}, platform."
        )
    unified = os.environ.get("TF_FORCE_UNIFIED_MEMORY", "").lower() in ("1", "true")
    return max(1.0, fraction) if unified and allocator in ("default", "bfc") else min(1.0, fraction)


def pinned_bytes() -> int:
    """The most of the host's memory that XLA pins, which all the GPUs of a process may share."""
    text = os.environ.get(_PINNED, "")
    return (int(text) if text.isdecimal() else 64) * 2**30  # XLA, too, passes over any other text


def _fraction() -> float:
    given = {name: text for name in (_FRACTION, _OLD_FRACTION) if (text := os.environ.get(name))}
    if not given:
        return DEFAULT_SHARE
    if len(given) > 1:
        raise PlannerError(
            f"{_FRACTION} and {_OLD_FRACTION} are both set, which JAX refuses on a GPU. "
            f"Unset {_OLD_FRACTION}."
        )
    ((name, text),) = given.items()
    try:
        fraction = float(text)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction < math.inf:
        raise PlannerError(
            f"{name} is {text[:40]!r}. It is the share of a GPU's memory that JAX takes: "
            "set it to a number such as 0.9, or unset it."
        )
    return fraction
