"""What one kind of device can do, and how its devices are joined."""

import dataclasses
import importlib
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import numpy as np
from pydantic import AfterValidator, BeforeValidator, StrictStr

from planner import files
from planner.errors import PlannerError, prefixed
from planner.hardware import fields, toml
from planner.hardware.curves import Curve
from planner.hardware.provenance import Provenance


@dataclass(frozen=True)
class Link(fields.Table):
    """A kind of connection: seconds a hop, and bytes a second from one device in one direction.

    `devices` is how many devices such links join before the next kind is needed. `None` is all
    of them, except that the first of several kinds then joins the devices of one host.
    """

    name: fields.Text
    latency: fields.Delay
    bandwidth: fields.Bandwidth
    devices: fields.Count | None = None


@dataclass(frozen=True)
class _Axis(fields.Table):
    """A link as a file's `axes` give it."""

    latency: fields.Delay
    bandwidth: fields.Bandwidth


# Users make links too, so an instance is checked as a table is.
_Link = Annotated[Link, BeforeValidator(lambda x: vars(x) if isinstance(x, Link) else x)]
_IN_ORDER = BeforeValidator(lambda links: fields.items("links", links, "links"))  # not a set


@dataclass(frozen=True)
class Profile(fields.Table):
    """The figures that price a plan on one kind of hardware, in seconds and bytes."""

    name: fields.Text
    flops: Annotated[Mapping[str, float], BeforeValidator(lambda given: _rates(given))]
    """Matmul FLOP/s of one device by dtype name, with "default" for the rest."""
    memory_bandwidth: fields.Bandwidth
    memory_bytes: Annotated[int, fields.number_of("bytes"), AfterValidator(lambda n: int(n) or 1)]
    links: Annotated[tuple[_Link, ...], _IN_ORDER] = ()
    """From the innermost kind of link outwards."""
    axes: Mapping[StrictStr, _Link] = field(default_factory=dict)
    """A link for each mesh axis by name. A profile that has these is priced by the plain model."""
    backend: fields.Text | None = None
    platform: Annotated[fields.Text, AfterValidator(str.lower)] | None = None
    """JAX's name for the platform to lower for."""
    device_kinds: tuple[fields.Text, ...] = ()
    source: StrictStr = ""
    """Where the figures come from."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the backend wants to know. Entries that it does not know are kept unread."""
    matmul_latency: fields.Delay = 0.0
    """Seconds that every matmul takes besides its work."""
    curves: tuple[Curve, ...] = field(default=(), repr=False)
    """Collectives' seconds by size, as fitted to timings. They correct the backend's model."""
    provenance: tuple[Provenance, ...] = field(default=(), repr=False)
    """Where each figure came from."""
    peak_flops: Annotated[float, fields.number_of("FLOP/s")] | None = None
    """What its maker specifies for one device, on dense bfloat16. Only reports use it."""
    step_error: Annotated[float, fields.number_of("parts of a step")] | None = None
    """Four in five timed steps were predicted within this relative error, each by a fit that left
    its model out."""
    host_bandwidth: fields.Bandwidth | None = None
    """Between a device and its host's memory, in each direction."""
    host_memory_bytes: Annotated[float, fields.number_of("bytes")] | None = None
    """One device's even share of its host's memory."""

    def __post_init__(self) -> None:
        for each in dataclasses.fields(Profile):
            value = fields.checked(each.name, getattr(self, each.name), each.type)
            object.__setattr__(self, each.name, value)
        axes = {name: Link(name, link.latency, link.bandwidth) for name, link in self.axes.items()}
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "extra", fields.plain("extra", self.extra))
        if self.links and self.axes:
            raise PlannerError("a profile has either links or axes, not both. Remove one.")
        _check_nesting(self.links)
        _check_curves(self)

    def __hash__(self) -> int:
        return hash((self.name, self.memory_bandwidth, self.memory_bytes, self.links))

    def extra_figure(self, name: str, default: float = 0.0, *, table: str = "") -> float:
        """A number from `extra`, checked to be zero or more, for backends to read theirs with.

        `table` names a table within `extra`, with dots between the names of nested ones.
        """
        found: Any = self.extra
        for key in filter(None, table.split(".")):
            found = inner if isinstance(inner := found.get(key), dict) else {}
        where = f"Profile {self.name}: {'.'.join(filter(None, ('extra', table, name)))}"
        return fields.figure(where, found.get(name, default), "its unit", zero=True)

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
        with prefixed("Profile.from_axes"):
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
        path = files.as_path(name_or_path, "profile")
        is_name = path.name == name_or_path and path.suffix.lower() != ".toml"
        # Plugins build on this class, so their registry is loaded on demand, as they are.
        registry = importlib.import_module("planner.backend.registry")
        if is_name:
            try:
                return registry.find_profile(path.name)
            except PlannerError:
                if not os.path.isfile(path):
                    raise
        with prefixed(f"Profile {path}"):
            text = toml.read(path)
        return cls._from_text(path, text, registry.check_extra)

    @classmethod
    def _from_text(
        cls, path: Path, text: str, check: Callable[["Profile"], None] | None = None
    ) -> "Profile":
        with prefixed(f"Profile {path}"):
            data = toml.parse(text)
        try:
            profile = fields.checked("", data, cls)
            if check:
                check(profile)
        except PlannerError as error:
            line = toml.line_of(text, getattr(error, "field", ""))
            at = f"line {line}: " if line else ""
            raise PlannerError(f"Profile {path}: {at}{error}") from None
        return profile

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a TOML file that `load` reads back as an equal profile."""
        file = files.as_path(path)
        with prefixed(f"Profile {file}"):
            toml.write(file, self._to_data())

    def _to_data(self) -> dict[str, Any]:
        data = fields.written(self)
        data["axes"] = {name: vars(_Axis(x.latency, x.bandwidth)) for name, x in self.axes.items()}
        data.pop("curves", None)  # They are long, and so go last.
        data["curves"] = [each.to_data() for each in self.curves]
        return {key: value for key, value in data.items() if value not in ([], {})}

    @classmethod
    def _arranged(cls, data: dict[str, Any]) -> dict[str, Any]:
        axes = fields.checked("axes", data.get("axes", {}), dict[str, _Axis])
        return data | {"axes": {name: Link(name, **vars(axis)) for name, axis in axes.items()}}


def _rates(flops: Any) -> dict[str, float]:
    if not isinstance(flops, Mapping):
        return {"default": fields.figure("flops", flops, "FLOP/s")}
    rates = fields.checked("flops", flops, fields.AnyCase)
    for name in rates:
        if name != "default" and not is_dtype(name):
            raise fields.FieldError(
                f"flops has a rate for {name[:40]!r}, which is not a dtype. "
                "Spell it as JAX does, such as bfloat16 or float32, or write 'default'.",
                f"flops.{name}",
            )
    if "default" not in rates:
        message = "flops lacks 'default', the rate for dtypes that it omits. Add it."
        raise fields.FieldError(message, "flops")
    return {name: fields.figure(f"flops.{name}", rate, "FLOP/s") for name, rate in rates.items()}


def is_dtype(name: str) -> bool:
    scalar = getattr(ml_dtypes, name, None) or np.sctypeDict.get(name)
    return isinstance(scalar, type) and np.dtype(scalar).name == name


def _check_nesting(links: tuple[Link, ...]) -> None:
    bounded = [(i, link.devices) for i, link in enumerate(links) if link.devices]
    for (_, inner), (i, outer) in itertools.pairwise(bounded):
        if outer % inner:
            raise fields.FieldError(
                f"links[{i}].devices is {outer}, which is not a multiple of the {inner} "
                "that an earlier link joins. List the links from the innermost outwards.",
                f"links[{i}].devices",
            )


def _check_curves(profile: Profile) -> None:
    names = [link.name for link in profile.links]
    for i, curve in enumerate(profile.curves):
        for j, level in enumerate(curve.group.levels):
            if names.count(level.link) != 1:
                raise fields.FieldError(
                    f"curves[{i}] was timed over the link {level.link!r}, and the profile has "
                    f"{names.count(level.link)} links of that name. Name one so, or remove the "
                    "curves.",
                    f"curves[{i}].levels[{j}].link",
                )
