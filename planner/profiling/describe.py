"""A profile as text: its figures, where each came from, and how well it was predicted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from planner.hardware import figures
from planner.hardware.profile import Profile
from planner.hardware.provenance import ORIGINS, Accuracy
from planner.text import printable, size, table

EDITED = "edited"
UNRECORDED = "not recorded"


def origins(profile: Profile) -> dict[str, tuple[str, int | None]]:
    """By figure: its origin, such as `measured`, and its index in `profile.provenance` if any.
    Counts, and a `matmul_latency` of zero, are left out unless the provenance lists them."""
    found: dict[str, tuple[str, int | None]] = {}
    for name, value in figures.of(profile).items():
        for i, each in enumerate(profile.provenance):
            if name in each.figures:
                found[name] = (each.origin, i) if each.figures[name] == value else (EDITED, None)
        is_count = name.startswith("extra.") and isinstance(value, int)
        if name not in found and not is_count and (value or name != "matmul_latency"):
            found[name] = (UNRECORDED, None)
    return found


def listing(profiles: Iterable[tuple[str, Profile]]) -> str:
    """The table that `planner profile list` prints, of profiles and their backends' names."""
    rows = [["Profile", "Backend", "Figures", "Curves", "Held-out error", "Device kinds"]]
    for backend, profile in profiles:
        counts = Counter(origin for origin, _ in origins(profile).values())
        said = [f"{counts[o]} {o}" for o in (*ORIGINS, EDITED, UNRECORDED) if counts[o]]
        errors = [
            f"{error.median:.1%} {name.split('.')[1]}"
            for each in profile.provenance
            for name in each.figures
            if name.startswith("links.") and name.endswith(".bandwidth")
            for error in each.errors[:1]
        ]
        curves, kinds = str(len(profile.curves)), ", ".join(profile.device_kinds)
        rows.append(
            [profile.name, backend, ", ".join(said), curves, ", ".join(errors) or "-", kinds]
        )
    return "\n".join(_aligned(rows))


def describe(profile: Profile, *, curves: bool = True) -> str:
    """What `planner profile show` prints: the figures, their sources, and the curves."""
    lines = [f"Profile {profile.name}"]
    about = {
        "backend": profile.backend,
        "platform": profile.platform,
        "device kinds": ", ".join(profile.device_kinds),
    }
    lines += [f"  {key}: {value}" for key, value in about.items() if value]
    lines += [f"  {line}" for line in profile.source.splitlines()]
    values = figures.of(profile)
    rows = [["Figure", "Value", "Origin"]]
    for name, (origin, note) in origins(profile).items():
        rows.append(
            [name, _value(name, values[name]), origin + ("" if note is None else f" [{note + 1}]")]
        )
    lines += ["", *_aligned(rows)]
    if profile.provenance:
        lines.append("")
    for i, each in enumerate(profile.provenance, 1):
        lines.append(f"[{i}] {' '.join(each.source.split())}")
        lines += [f"    {_error(error)}" for error in each.errors]
    if curves and profile.curves:
        lines += ["", *_aligned(list(_curves(profile)))]
    return "\n".join(map(printable, lines))


def _curves(profile: Profile) -> Iterator[list[str]]:
    yield ["Curve", "Group", "Sizes", "Latency", "Bandwidth", "Origin", "Held-out error"]
    for curve in sorted(profile.curves, key=lambda curve: (curve.collective, curve.group)):
        yield [
            curve.collective,
            str(curve.group),
            f"{size(curve.bytes[0])} to {size(curve.bytes[-1])}",
            _value("latency", curve.latency),
            _value("bandwidth", curve.bandwidth),
            curve.origin,
            "-" if curve.error is None else f"{curve.error:.1%}",
        ]


def _error(error: Accuracy) -> str:
    return (
        f"Error on held-out {error.held_out}: median {error.median:.1%}, "
        f"90th percentile {error.p90:.0%}, of {error.count} timings"
    )


def _value(name: str, value: float) -> str:
    if name.endswith("memory_bytes"):
        return size(value)
    if name.startswith("flops.") or name == "peak_flops":
        return f"{value / 1e12:.4g} TFLOP/s"
    if name.endswith("bandwidth"):
        return f"{value / 1e9:.4g} GB/s"
    if name.endswith(("latency", "seconds")):
        return f"{value * 1e6:.4g} us"
    return f"{value:.4g}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    return [line.removeprefix("  ") for line in table(rows)]
