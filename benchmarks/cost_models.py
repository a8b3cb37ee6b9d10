"""Sets the backends' predicted collective times beside published timings.

    python -m benchmarks.cost_models FOLDER [--fit]

FOLDER holds files `collectives_*.csv` with the columns system, collective, devices,
devices_per_node, bytes and seconds; docs/profiles.md names their sources. `--fit` prints the link
figures of the GPU profiles, fitted to every other size. Errors are reported on the sizes between.
"""

import argparse
import csv
import dataclasses
import itertools
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from planner import Profile, backends
from planner.backend import Request

# For each profile, the systems that it is fitted to, then those that it is only checked against.
GPUS = {
    "a100-sxm": (["a100_sxm", "a100_dgx_ib"], ["a100_40gb_superbench"]),
    "h100-sxm": (["xla_sm90", "h100_cluster"], ["h100_sxm"]),
    "h200-sxm": ([], ["h200_sxm"]),
    "b200-sxm": (["xla_b200"], ["b200_sxm"]),
    "gb200": (["xla_gb200"], ["gb200"]),
    "l40s": (["l40s"], ["l40s on 4 and 8"]),
}
# Each TPU system's profile and slice, and a mesh whose axis "group" is the group that was timed.
TPUS = {
    "tpu_v5e_8x4": ("tpu-v5e", "4x8", {"group": 4, "rest": 8}),
    "tpu_v6e_16x16": ("tpu-v6e", "16x16", {"group": 256}),
    "tpu7x_2x2x1": ("tpu7x", "2x2x1", {"group": 4, "rest": 2}),
    "tpu7x_2x2x2": ("tpu7x", "2x2x2", {"other": 2, "group": 4, "rest": 2}),
}
LINE_RATES = {"a100-sxm": 25e9, "h100-sxm": 50e9}
LARGE = 16 * 2**20


class Timing(NamedTuple):
    kind: str
    devices: int
    per_host: int
    nbytes: int
    seconds: float


def read(folder: Path) -> dict[str, list[Timing]]:
    timings = defaultdict(list)
    for path in sorted(folder.glob("collectives_*.csv")):
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                system, devices = row["system"], int(row["devices"])
                if int(row["bytes"]) < 1024:
                    continue
                if system == "l40s" and devices > 2:
                    system = "l40s on 4 and 8"
                kind = row["collective"].replace("send_recv", "permute")
                sizes = devices, int(row["devices_per_node"] or 0), int(row["bytes"])
                timings[system].append(Timing(kind, *sizes, float(row["seconds"])))
    return timings


def every_other(timings: list[Timing], start: int) -> list[Timing]:
    series = itertools.groupby(sorted(timings), key=lambda timing: timing[:3])
    return [timing for _, sizes in series for timing in list(sizes)[start::2]]


def gpu_ratios(profile: Profile, timings: list[Timing]) -> np.ndarray:
    """Predicted over timed."""
    backend, models = backends()["cuda"], {}
    for devices, per_host in {timing[1:3] for timing in timings}:
        request = Request(num_devices=devices, num_hosts=devices // math.gcd(devices, per_host))
        topology = backend.topology(profile, request).with_mesh({"x": devices})
        models[devices, per_host] = backend.cost_model(topology)
    return np.array(
        [models[t[1:3]].collective_seconds(t.kind, ("x",), t.nbytes) / t.seconds for t in timings]
    )


def fit(profile: Profile, timings: list[Timing]) -> dict[str, float]:
    """Least squares on the logarithm of predicted over timed, within the cards' line rate."""
    inner, outer = profile.links
    start = {"launch_seconds": 1e-5, "ramp": 0.5, "latency": 1e-6, "bandwidth": 1e11}
    if any(t.devices > max(t.per_host, inner.devices or 0) for t in timings):
        start |= {"network latency": 1e-5, "network bandwidth": 2e10}

    def residuals(logs: np.ndarray) -> np.ndarray:
        launch, ramp, latency, bandwidth, *network = np.exp(logs)
        links = (
            dataclasses.replace(inner, latency=latency, bandwidth=bandwidth),
            dataclasses.replace(
                outer, **dict(zip(("latency", "bandwidth"), network, strict=False))
            ),
        )
        extra = {**profile.extra, "launch_seconds": launch, "ramp": ramp}
        return np.log(gpu_ratios(dataclasses.replace(profile, links=links, extra=extra), timings))

    most = [LINE_RATES[profile.name] if key == "network bandwidth" else np.inf for key in start]
    guess, bounds = np.log(list(start.values())), (-np.inf, np.log(most))
    logs = least_squares(residuals, guess, bounds=bounds, loss="soft_l1", f_scale=0.1).x
    return dict(zip(start, np.exp(logs).tolist(), strict=True))


def report_gpus(timings: dict[str, list[Timing]]) -> None:
    print(
        "| Profile | Timings | Fitted to | Sizes | Median error | 90th percentile | From 16 MiB |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, (fitted, checked) in GPUS.items():
        for system in filter(timings.get, fitted + checked):
            held_out = every_other(timings[system], 1) if system in fitted else timings[system]
            errors = abs(gpu_ratios(Profile.load(name), held_out) - 1)
            large = errors[[timing.nbytes >= LARGE for timing in held_out]]
            print(
                f"| {name} | {system} | {'other sizes' if system in fitted else 'no'} "
                f"| {len(errors)} | {np.median(errors):.0%} | {np.percentile(errors, 90):.0%} "
                f"| {np.median(large):.0%} |"
            )


def report_tpus(timings: dict[str, list[Timing]]) -> None:
    print("\n| Timings | Collective | Bytes | Timed, us | Predicted, us | Error |")
    print("|---|---|---|---|---|---|")
    backend = backends()["tpu"]
    for system, (name, shape, mesh) in TPUS.items():
        topology = backend.topology(Profile.load(name), Request(topology=shape))
        costs = backend.cost_model(topology.with_mesh(mesh))
        for timing in timings.get(system, []):
            seconds = costs.collective_seconds(timing.kind, ("group",), timing.nbytes)
            print(
                f"| {system} | {timing.kind} | {timing.nbytes} | {timing.seconds * 1e6:.0f} "
                f"| {seconds * 1e6:.0f} | {seconds / timing.seconds - 1:+.0%} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the files collectives_*.csv are")
    parser.add_argument("--fit", action="store_true", help="print fitted figures instead")
    arguments = parser.parse_args()
    timings = read(arguments.folder)
    if not timings:
        parser.error(f"{arguments.folder} has no files named collectives_*.csv")
    if not arguments.fit:
        report_gpus(timings)
        report_tpus(timings)
        return
    for name, (fitted, _) in GPUS.items():
        if sample := [t for system in fitted for t in every_other(timings[system], 0)]:
            figures = fit(Profile.load(name), sample)
            print(name, *(f"{key} = {value:.3g}" for key, value in figures.items()), sep=", ")


if __name__ == "__main__":
    main()
