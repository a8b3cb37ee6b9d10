"""What one kind of device can do, and how its devices are joined."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Link:
    """A kind of connection: seconds a hop, and bytes a second from one device in one direction.

    `devices` is how many devices such links join before the next kind is needed; `None` is all.
    """

    name: str
    latency: float
    bandwidth: float
    devices: int | None = None


@dataclass(frozen=True)
class Profile:
    """The figures that price a plan on one kind of hardware."""

    name: str
    flops: Mapping[str, float]
    """Matmul FLOP/s of one device by dtype name, with "default" for the rest."""
    memory_bandwidth: float
    memory_bytes: int
    links: tuple[Link, ...] = ()
    """From the innermost kind of link outwards."""
    axes: Mapping[str, Link] = field(default_factory=dict)
    """A link for each mesh axis by name. A profile that has these is priced by the plain model."""
    backend: str | None = None
    platform: str | None = None
    """JAX's name for the platform to lower for."""
    device_kinds: tuple[str, ...] = ()
    source: str = ""
    """Where the figures come from."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the backend wants to know."""

    @classmethod
    def from_axes(
        cls,
        *,
        flops: float,
        memory_bandwidth: float,
        memory_bytes: int,
        axes: Mapping[str, tuple[float, float]],
    ) -> "Profile":
        """The plain model: each mesh axis is a ring of `(seconds a hop, bytes a second)`."""
        links = {name: Link(name, *figures) for name, figures in axes.items()}
        return cls("plain", {"default": flops}, memory_bandwidth, int(memory_bytes), axes=links)
