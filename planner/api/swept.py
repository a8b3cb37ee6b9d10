"""`Sweep`: the plans that `sweep` found, and the table that it prints."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, overload

from planner import text
from planner.api.plan import Plan
from planner.target.cluster import Cluster

_ROWS, _SKIPPED = 12, 4
"""The most that are printed: of the plans, beside each cluster's best, and for each reason."""
_UNEQUAL = 1.05
"""Steps are told apart by their work if one has this many times the FLOPs of another."""
_UNEQUAL_NOTE = (
    "The steps differ in their work (FLOPs), as when the batch grows with the devices.\n"
    "To compare them, divide Step and Device-seconds by Work."
)


class Why(StrEnum):
    BEATEN = "ruled out by a bound"
    TOO_LARGE = "does not fit"
    FAILED = "failed"
    UNTRIED = "not tried within time_limit"


class Row(NamedTuple):
    cluster: Cluster
    mesh: dict[str, int]
    plan: Plan

    def figures(self) -> dict[str, Any]:
        data = self.plan._data
        peak, devices = data.request.target.profile.peak_flops, self.cluster.num_devices
        seconds = data.seconds * devices
        return {
            "seconds": data.seconds,
            "share_of_peak": data.model_flops / seconds / peak if peak and seconds else None,
            "peak_bytes": data.peak_bytes,
            "memory_limit": data.memory_limit,
            "device_seconds": seconds,
        }


class Skipped(NamedTuple):
    """A mesh that has no plan in the result."""

    cluster: Cluster
    mesh: dict[str, int]
    why: Why
    detail: str = ""


class Sweep(Sequence[Plan]):
    """Plans, the quickest first. All figures are predicted. `skipped` has the other meshes."""

    def __init__(self, rows: Sequence[Row], skipped: Sequence[Skipped]) -> None:
        self._rows, self.skipped = tuple(rows), tuple(skipped)

    @overload
    def __getitem__(self, index: int) -> Plan: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Plan]: ...
    def __getitem__(self, index: int | slice) -> Plan | Sequence[Plan]:
        return [row.plan for row in self._rows][index]

    def __len__(self) -> int:
        return len(self._rows)

    def as_json(self) -> str:
        """One object, with a list of `plans` and one of the `skipped` meshes."""

        def place(each: Row | Skipped) -> dict[str, Any]:
            hardware = {"profile": each.cluster._profile.name, "devices": each.cluster.num_devices}
            return {"cluster": repr(each.cluster), **hardware, "mesh": each.mesh}

        plans = [place(row) | row.figures() for row in self._rows]
        skipped = [place(x) | {"why": x.why.value, "detail": x.detail} for x in self.skipped]
        return json.dumps({"plans": plans, "skipped": skipped}, indent=1)

    def __repr__(self) -> str:
        firsts = {row.cluster: number for number, row in reversed(list(enumerate(self._rows)))}
        shown = sorted({*range(min(len(self), _ROWS)), *firsts.values()})
        heads = "Cluster", "Mesh", "Step", "Share of peak", "Memory", "Device-seconds"
        rows = [heads, *(_cells(self._rows[number]) for number in shown)] * bool(shown)
        flops = [row.plan._data.model_flops for row in self._rows]
        if unequal := bool(flops) and max(flops) > _UNEQUAL * min(flops) > 0:
            work = ["Work", *(f"{flops[number] / min(flops):.3g}x" for number in shown)]
            rows = [(*row, cell) for row, cell in zip(rows, work, strict=True)]
        if rest := len(self) - len(shown):
            rows.append((f"and {rest} slower", *[""] * (len(rows[0]) - 1)))
        groups = defaultdict[Why, list[tuple[str, ...]]](list)
        for each in self.skipped:
            groups[each.why].append((_hardware(each.cluster), _sizes(each.mesh), each.detail))
        count = len(self) + len(self.skipped)
        tables = {f"Predicted steps on {len(self)} of {count} meshes, the quickest first": rows}
        for why in Why:
            more = [(f"and {len(groups[why]) - _SKIPPED} more", "", "")]
            own = groups[why][:_SKIPPED] + more * (len(groups[why]) > _SKIPPED)
            tables[f"Skipped, {why}: {len(groups[why])}"] = own
        return text.sections(tables) + f"\n{_UNEQUAL_NOTE}" * unequal


def _cells(row: Row) -> tuple[str, ...]:
    figures = row.figures()
    return (
        _hardware(row.cluster),
        _sizes(row.mesh) + ", pipelined" * bool(row.plan.pipeline_axis),
        text.seconds(figures["seconds"]) + " (uncertain)" * bool(row.plan._data.unpriced),
        "unknown" if figures["share_of_peak"] is None else text.share(figures["share_of_peak"], 1),
        f"{text.size(figures['peak_bytes'])} of {text.size(figures['memory_limit'])}",
        f"{figures['device_seconds']:,.{0 if figures['device_seconds'] >= 100 else 3}f}",
    )


def _hardware(cluster: Cluster) -> str:
    request = cluster._request
    shape = [f"{request.num_slices} slices"] * ((request.num_slices or 1) > 1)
    shape += [request.topology] if request.topology else []
    return f"{cluster.num_devices} {cluster._profile.name}" + f" ({' of '.join(shape)})" * bool(
        shape
    )


def _sizes(mesh: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in mesh.items() if size > 1) or "one device"
