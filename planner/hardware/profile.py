"""What one kind of device can do, and how its devices are joined."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from planner.errors import PlannerError
from planner.hardware import fields, files

_REQUIRED = ("name", "flops", "memory_bandwidth", "memory_bytes")


@dataclass(frozen=True)
class Link:
    """A kind of connection: seconds a hop, and bytes a second from one device in one direction.

    `devices` is how many devices such links join before the next kind is needed. `None` is all
    of them, except that the first of several kinds then joins the devices of one host.
    """

    name: str
    latency: float
    bandwidth: float
    devices: int | None = None


@dataclass(frozen=True)
class Profile:
    """The figures that price a plan on one kind of hardware, in seconds and bytes."""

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
    """Whatever else the backend wants to know. Entries that it does not know are kept unread."""

    _find: ClassVar[Callable[[str], "Profile"] | None] = None
    """Look-up by name. The registry of backends sets it: this layer knows of none."""

    def __post_init__(self) -> None:
        links = fields.items("links", self.links, "links")
        kinds = fields.items("device_kinds", self.device_kinds, "strings")
        axes = fields.table("axes", self.axes, "links")
        checked = {
            "name": fields.text("name", self.name),
            "flops": _rates(self.flops),
            "memory_bandwidth": fields.figure(
                "memory_bandwidth", self.memory_bandwidth, "bytes a second"
            ),
            "memory_bytes": max(1, int(fields.figure("memory_bytes", self.memory_bytes, "bytes"))),
            "links": tuple(_link(f"links[{i}]", link) for i, link in enumerate(links)),
            "axes": {
                name: dataclasses.replace(_link(f"axes.{name}", link), name=name, devices=None)
                for name, link in axes.items()
            },
            "backend": None if self.backend is None else fields.text("backend", self.backend),
            "platform": None if self.platform is None else fields.text("platform", self.platform),
            "device_kinds": tuple(fields.text("device_kinds", kind) for kind in kinds),
            "source": fields.text("source", self.source, empty=True),
            "extra": fields.plain("extra", fields.table("extra", self.extra)),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.links and self.axes:
            raise PlannerError("a profile has either links or axes, not both. Remove one.")
        _check_nesting(self.links)

    def __hash__(self) -> int:
        return hash((self.name, self.memory_bandwidth, self.memory_bytes, self.links))

    def extra_figure(self, name: str, default: float = 0.0) -> float:
        """A number from `extra`, checked to be zero or more, for backends to read theirs with."""
        value = self.extra.get(name, default)
        return fields.figure(f"Profile {self.name}: extra.{name}", value, "its unit", zero=True)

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
        pair = "a pair (seconds a hop, bytes a second)"
        with _blame("Profile.from_axes"):
            links = {}
            for name, figures in fields.table("axes", axes, "pairs").items():
                if not isinstance(figures, list | tuple) or len(figures) != 2:
                    raise fields.wrong(f"axes.{name}", figures, pair)
                links[name] = Link(name, *figures)
            if not links:
                raise PlannerError(f"axes is empty. Give each mesh axis {pair}.")
            return cls("plain", _rates(flops), memory_bandwidth, memory_bytes, axes=links)

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Profile":
        """Reads a TOML file, or finds an installed backend's profile by its name.

        A string is a path if it ends in `.toml` or has a folder in it. Any other string is a
        name, and a file only if no backend has such a profile.
        """
        if not isinstance(name_or_path, str | os.PathLike):
            raise fields.wrong("profile", name_or_path, "a name, a path or a Profile")
        path = Path(os.path.expanduser(name_or_path))
        is_name = path.name == name_or_path and path.suffix.lower() != ".toml"
        if is_name and Profile._find is not None:
            try:
                return Profile._find(path.name)
            except PlannerError:
                if not os.path.isfile(path):
                    raise
        with _blame(f"Profile {path}"):
            return cls._from_data(files.read(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a TOML file that `load` reads back as an equal profile."""
        if not isinstance(path, str | os.PathLike):
            raise fields.wrong("path", path, "a string or a Path")
        data = dataclasses.asdict(self)
        data["links"] = [_present(link) for link in data["links"]]
        data["axes"] = {
            name: {"latency": link.latency, "bandwidth": link.bandwidth}
            for name, link in self.axes.items()
        }
        with _blame(f"Profile {path}"):
            files.write(Path(os.path.expanduser(path)), _present(data))

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> "Profile":
        optional = [each.name for each in dataclasses.fields(cls) if each.name not in _REQUIRED]
        data = fields.record("it", data, _REQUIRED, optional)
        figures = ("latency", "bandwidth")
        data["links"] = [
            Link(**fields.record(f"links[{i}]", link, ("name", *figures), ("devices",)))
            for i, link in enumerate(fields.items("links", data.get("links", []), "[[links]]"))
        ]
        data["axes"] = fields.table("axes", data.get("axes", {}), "links")
        for name, link in data["axes"].items():
            link = fields.record(f"axes.{name}", link, figures)
            data["axes"][name] = Link(name, **link)
        return cls(**data)


@contextmanager
def _blame(where: str) -> Iterator[None]:
    try:
        yield
    except PlannerError as error:
        raise PlannerError(f"{where}: {error}") from None


def _present(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value not in (None, "", (), [], {})}


def _rates(flops: Any) -> dict[str, float]:
    if not isinstance(flops, Mapping):
        return {"default": fields.figure("flops", flops, "FLOP/s")}
    rates = fields.table("flops", flops, "rates")
    if "default" not in rates:
        raise PlannerError("flops lacks 'default', the rate for dtypes that it omits. Add it.")
    for name in rates:
        if name != "default" and not _is_dtype(name):
            raise PlannerError(
                f"flops has a rate for {name[:40]!r}, which is not a dtype. "
                "Spell it as JAX does, such as bfloat16 or float32."
            )
    return {name: fields.figure(f"flops.{name}", rate, "FLOP/s") for name, rate in rates.items()}


def _is_dtype(name: str) -> bool:
    scalar = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    return isinstance(scalar, type) and np.dtype(scalar).name == name


def _link(where: str, link: Any) -> Link:
    if not isinstance(link, Link):
        raise fields.wrong(where, link, "a Link")
    return Link(
        fields.text(f"{where}.name", link.name),
        fields.figure(f"{where}.latency", link.latency, "seconds", zero=True),
        fields.figure(f"{where}.bandwidth", link.bandwidth, "bytes a second"),
        None if link.devices is None else fields.count(f"{where}.devices", link.devices),
    )


def _check_nesting(links: tuple[Link, ...]) -> None:
    inner = None
    for i, link in enumerate(links):
        if link.devices is None:
            continue
        if inner is not None and link.devices % inner:
            raise PlannerError(
                f"links[{i}].devices is {link.devices}, which is not a multiple of the {inner} "
                "that an earlier link joins. List the links from the innermost outwards."
            )
        inner = link.devices
