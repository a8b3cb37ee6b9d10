"""Figures for devices that no plugin knows."""

from collections.abc import Sequence
from typing import Any

from planner.backend.contract import usable_memory
from planner.hardware import figures
from planner.hardware.profile import Link, Profile
from planner.hardware.provenance import EXTRAPOLATED


def guessed_profile(devices: Sequence[Any]) -> Profile:
    """Round numbers for a middling accelerator. Only their ratios steer the search."""
    guess = Profile(
        name="generic",
        flops={"default": 1e14},
        memory_bandwidth=1e12,
        memory_bytes=usable_memory(devices) or 16 * 2**30,
        links=(Link("host", 2e-6, 1e11), Link("network", 1e-5, 1e10)),
        backend="generic",
        source="A guess: nothing was measured.",
    )
    names = [name for name, value in figures.of(guess).items() if value]
    return figures.credited(guess, names, EXTRAPOLATED, "A guess.")
