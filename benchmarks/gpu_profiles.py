"""Fits the profiles in profiles/cuda to published timings, and writes them.

    python -m benchmarks.gpu_profiles FOLDER

FOLDER holds the tables that docs/benchmarks.md lists. Each profile starts from its specification,
so the result does not depend on the figures that were there before.
"""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

from planner import Profile
from planner.hardware import figures
from planner.hardware.provenance import EXTRAPOLATED, SPECIFICATION
from planner.profiling import reading
from planner.profiling.fitting import fit
from planner.profiling.nccl.ranks import Hints
from planner.profiling.smoothing import rounded
from planner.profiling.timings import Timings

PROFILES = Path(__file__).parents[1] / "profiles" / "cuda"

XLA = "XLA's own timings, from the performance tables in openxla/xla (Apache-2.0)."
NVIDIA = "NVIDIA's timings in ai-dynamo/aiconfigurator (Apache-2.0)."
DEEPOPS = "All-reduces on 2 and 4 DGX hosts, from nccl-tests logs in NVIDIA/deepops (BSD-3-Clause)."
CLUSTER = "nccl-tests logs of 2 and 10 hosts in xxrjun/nccl-tests-cluster (Apache-2.0)."
_OTHERS = re.compile("peak_flops|host_|step_error|_slowdown|attention_share|hidden_share")
"""The figures that these timings say nothing of."""


class Peaks(NamedTuple):
    """Dense bfloat16 FLOP/s, and bytes a second from one GPU in one direction."""

    flops: float
    inner: float
    network: float


PEAKS = {
    "a100-sxm": Peaks(312e12, 300e9, 25e9),
    "h100-sxm": Peaks(989e12, 450e9, 50e9),
    "h200-sxm": Peaks(989e12, 450e9, 50e9),
    "b200-sxm": Peaks(2250e12, 900e9, 50e9),
    "gb200": Peaks(2500e12, 900e9, 50e9),
    "l40s": Peaks(362e12, 32e9, 6e9),
}


def specified(name: str) -> Profile:
    """The shipped profile as it is before any timing: peak rates, and round latencies."""
    shipped, peaks = Profile.load(PROFILES / f"{name}.toml"), PEAKS[name]
    inner = f"links.{shipped.links[0].name}"
    published = {
        "flops.default": peaks.flops,
        "flops.float32": peaks.flops / 2,
        f"{inner}.bandwidth": peaks.inner,
        "links.network.bandwidth": peaks.network,
    }
    guessed = {
        f"{inner}.latency": 1e-6,
        "links.network.latency": 5e-6,
        "extra.launch_seconds": 1e-5,
        "extra.ramp": 0.7,
    }
    kept = tuple(each for each in shipped.provenance if all(map(_OTHERS.search, each.figures)))
    profile = dataclasses.replace(shipped, curves=(), provenance=kept, matmul_latency=0.0)
    profile = figures.changed(profile, published | guessed)
    listed = "The peak that ai-dynamo/aiconfigurator lists."
    profile = figures.credited(profile, ["memory_bandwidth", *published], SPECIFICATION, listed)
    described = listed if name == "l40s" else "XLA's description of this GPU."
    profile = figures.credited(profile, ["memory_bytes"], SPECIFICATION, described)
    if name == "l40s":
        guessed["links.network.bandwidth"] = peaks.network
    else:
        pair = "About what published timings of 2 GPUs show beside those of 4, on every NVLink."
        profile = figures.changed(profile, {"extra.pair_share": 0.8})
        profile = figures.credited(profile, ["extra.pair_share"], EXTRAPOLATED, pair)
    return figures.credited(profile, guessed, EXTRAPOLATED, "A guess.")


def fitted(folder: Path) -> dict[str, Profile]:
    tables = sorted(p for p in folder.glob("*.csv") if "vidur" not in p.name)

    def timings(system: str, least: int = 0, most: int = 2**20, across: bool = False) -> Timings:
        found = reading.read(tables, Hints(), [system])
        found.collectives = [
            each
            for each in found.collectives
            if least <= each.group.devices <= most
            and (not across or each.group.devices > each.group.per_host)
        ]
        return found

    def with_large(system: str, other: str) -> Timings:
        """XLA's matmuls are all over too soon to show the rate that a GPU keeps up."""
        found = timings(system)
        largest = max(each.flops for each in found.compute)
        found.compute += [each for each in timings(other).compute if each.flops > largest]
        return found

    both = f"{XLA} For the largest matmuls, {NVIDIA}"
    found = {
        "a100-sxm": fit(specified("a100-sxm"), timings("a100_sxm"), NVIDIA),
        "h100-sxm": fit(specified("h100-sxm"), with_large("xla_sm90", "h100_sxm"), both),
        "h200-sxm": fit(specified("h200-sxm"), timings("h200_sxm"), NVIDIA),
        "b200-sxm": fit(specified("b200-sxm"), with_large("xla_b200", "b200_sxm"), both),
        # The one machine that was timed is several times slower on 4 and 8 GPUs than on 2.
        "l40s": fit(specified("l40s"), timings("l40s", most=2), NVIDIA),
    }
    rack = timings("xla_gb200")
    rack.collectives += timings("gb200", most=2).collectives
    found["gb200"] = fit(specified("gb200"), rack, f"{XLA} For 2 GPUs, {NVIDIA}")
    found["a100-sxm"] = fit(found["a100-sxm"], timings("a100_dgx_ib"), DEEPOPS)
    found["h100-sxm"] = fit(found["h100-sxm"], timings("h100_cluster", across=True), CLUSTER)

    def lend(lender: str, name: str, values: dict[str, float], how: str) -> None:
        profile = figures.changed(found[name], values)
        found[name] = figures.credited(profile, values, EXTRAPOLATED, f"From {lender}: {how}")

    h100, b200 = figures.of(found["h100-sxm"]), figures.of(found["b200-sxm"])
    network = {key: h100[key] for key in figures.of_link("network")}
    for name in ("h200-sxm", "b200-sxm", "gb200"):
        lend("h100-sxm", name, network, "one 400 Gb/s card for each GPU.")
    ratio = PEAKS["gb200"].flops / PEAKS["b200-sxm"].flops
    rates = {key: rounded(b200[key] * ratio) for key in ("flops.default", "flops.float32")}
    rates["matmul_latency"] = b200["matmul_latency"]
    lend("b200-sxm", "gb200", rates, "the rates are scaled by the two peaks.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the published tables are")
    parser.add_argument(
        "-o", "--output", type=Path, default=PROFILES, help="default: profiles/cuda"
    )
    arguments = parser.parse_args()
    if not any(arguments.folder.glob("collectives_*.csv")):
        parser.error(f"{arguments.folder} has no files named collectives_*.csv")
    for name, profile in fitted(arguments.folder).items():
        # The fitted figures are shipped, and other people's rows are not.
        curves = [dataclasses.replace(c, timed_bytes=(), timed_seconds=()) for c in profile.curves]
        dataclasses.replace(profile, curves=tuple(curves)).save(arguments.output / f"{name}.toml")
        print(f"{name}: {len(profile.curves)} curves")


if __name__ == "__main__":
    main()
