"""Which links each axis of a mesh runs over."""

from collections.abc import Mapping
from dataclasses import dataclass

from planner.hardware.profile import Link, Profile


@dataclass(frozen=True)
class Span:
    """`size` devices of a mesh axis, joined by one kind of link."""

    size: int
    link: Link


@dataclass(frozen=True)
class Topology:
    """A mesh laid on hardware."""

    profile: Profile
    axes: Mapping[str, tuple[Span, ...]]
    """Each axis's spans, outermost first. Their sizes multiply to the axis's size."""
