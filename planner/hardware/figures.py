"""A profile's numbers by name, such as `flops.default` and `links.nvlink.latency`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from planner.hardware.profile import Profile
from planner.hardware.provenance import MEASURED, Accuracy, Provenance

_OWN = (
    *("memory_bytes", "memory_bandwidth", "matmul_latency"),
    *("peak_flops", "step_error", "host_bandwidth", "host_memory_bytes"),
)
_OF_LINK = ("latency", "bandwidth")
_READ = "Read from the devices."


def of(profile: Profile) -> dict[str, float]:
    """Every figure of the profile, by name."""
    found = {name: value for name in _OWN if (value := getattr(profile, name)) is not None}
    found |= {f"flops.{dtype}": rate for dtype, rate in profile.flops.items()}
    for table, links in (("links", profile.links), ("axes", profile.axes.values())):
        found |= {f"{table}.{k.name}.{name}": getattr(k, name) for k in links for name in _OF_LINK}
    numbers = {key: value for key, value in profile.extra.items() if type(value) in (int, float)}
    return found | {f"extra.{key}": value for key, value in numbers.items()}


def of_link(name: str) -> list[str]:
    """The names of one link's figures."""
    return [f"links.{name}.{figure}" for figure in _OF_LINK]


def changed(profile: Profile, values: Mapping[str, float]) -> Profile:
    """The profile with other values for these figures."""

    def under(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

    own: dict[str, Any] = {name: values[name] for name in _OWN if name in values}
    links = [
        dataclasses.replace(
            link, **{k: v for k, v in under(f"links.{link.name}.").items() if k in _OF_LINK}
        )
        for link in profile.links
    ]
    # The provenance holds every figure as a float, and a count must stay whole.
    extra = {
        key: int(value) if type(profile.extra.get(key)) is int and value % 1 == 0 else value
        for key, value in under("extra.").items()
    }
    return dataclasses.replace(
        profile,
        flops={**profile.flops, **under("flops.")},
        links=tuple(links),
        extra={**profile.extra, **extra},
        **own,
    )


def as_recorded(profile: Profile) -> Profile:
    """The profile before anybody edited the figures that its provenance lists."""
    now = of(profile)
    recorded = {name: value for each in profile.provenance for name, value in each.figures.items()}
    edited = {name: value for name, value in recorded.items() if now.get(name, value) != value}
    return changed(profile, edited) if edited else profile


def credited(
    profile: Profile,
    names: Iterable[str],
    origin: str,
    source: str,
    errors: Iterable[Accuracy] = (),
) -> Profile:
    """The profile with the named figures' provenance replaced by this origin and source."""
    now = of(profile)
    new = Provenance(origin, source, {name: float(now[name]) for name in names}, tuple(errors))
    kept = [
        dataclasses.replace(
            each, figures={k: v for k, v in each.figures.items() if k not in new.figures}
        )
        for each in profile.provenance
    ]
    return dataclasses.replace(profile, provenance=tuple(p for p in (*kept, new) if p.figures))


def as_read(profile: Profile, values: Mapping[str, float]) -> Profile:
    """The profile with figures that attached devices have reported, and marked so."""
    return credited(changed(profile, values), values, MEASURED, _READ)


def has_allocators_limit(profile: Profile) -> bool:
    """Whether `memory_bytes` is the limit that devices reported, rather than all their memory."""
    return any(
        each.source == _READ and each.figures.get("memory_bytes") == profile.memory_bytes
        for each in profile.provenance
    )
