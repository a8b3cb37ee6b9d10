"""Logs and tables of a machine whose times are known."""

import dataclasses

from planner import Cluster, Profile
from planner.backend import Link
from planner.profiling.timings import CollectiveTiming, Ranks

SIZES = [2**n for n in range(10, 31, 2)]
BASE = Profile(
    "base",
    {"default": 3e14, "float32": 1e14},
    2e12,
    2**36,
    links=(Link("nvlink", 1e-6, 4e11, 8), Link("network", 5e-6, 5e10)),
    backend="cuda",
    platform="cuda",
    extra={"launch_seconds": 1e-5, "ramp": 0.7},
)
TRUE = dataclasses.replace(
    BASE,
    links=(Link("nvlink", 2e-6, 1.5e11, 8), Link("network", 1.2e-5, 1e10)),
    extra={"launch_seconds": 6e-6, "ramp": 1.1},
)


def seconds(profile, kind, devices, hosts, nbytes):
    return Cluster(profile, num_devices=devices, num_hosts=hosts).collective_seconds(kind, nbytes)


def timed(groups, kinds=("all_reduce", "all_gather"), sizes=SIZES, noise=lambda: 1.0):
    return [
        CollectiveTiming(kind, Ranks(n, n // h), size, seconds(TRUE, kind, n, h, size) * noise())
        for n, h in groups
        for kind in kinds
        for size in sizes
    ]


def table(timings, system="ours"):
    rows = [(system, t.kind, *t.group, t.nbytes, f"{t.seconds:.6g}") for t in timings]
    header = "system,collective,devices,devices_per_node,bytes,seconds\n"
    return header + "".join(",".join(map(str, row)) + "\n" for row in rows)


def log(test="all_reduce", ranks=16, hosts=2, *, named=True, listed=True, columns="redop root"):
    """What nccl-tests prints, for times of 20 us and 100 GB/s."""
    sharded = test in ("all_gather", "reduce_scatter", "alltoall")
    bus = (ranks - 1) / ranks * (1 + (test == "all_reduce"))
    bus = 1 if test in ("sendrecv", "broadcast") else bus
    cells = {
        "redop": "sum" if "reduce" in test or test == "sendrecv" else "none",
        "root": "0" if test == "broadcast" else "-1",
    }
    if columns == "redop" and test == "alltoall":
        cells["redop"] = ""
    middle = "".join(f"{cells[column]:>8}" for column in columns.split())
    in_place = "N/A" if test in ("alltoall", "sendrecv") else "0"
    lines = [f"# Collective test starting: {test}_perf"] * named
    lines += ["# nThread 1 nGpus 1 minBytes 0 maxBytes 1073741824", "# Using devices"]
    lines += [
        f"#  Rank {r:2} Group  0 Pid 7{r} on box{r * hosts // ranks} device  0 [0x1b] Some GPU"
        for r in range(ranks * listed)
    ]
    lines += [f"#  size  count  type  {columns}" + "  time  algbw  busbw #wrong" * 2]
    lines += ["#  (B)  (elements)" + "  (us)  (GB/s)  (GB/s)" * 2]
    for size in [0, *SIZES]:
        us = 20 + size / 1e5
        figures = f"{us:9.2f} {size / us / 1e3:7.2f} {size / us / 1e3 * bus:7.2f}"
        count = size // 4 // (ranks if sharded else 1)
        lines += [f"{size:12} {count:12}  float{middle} {figures}  0 {figures}  {in_place}"]
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 9", "#", ""])
