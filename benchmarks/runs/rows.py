"""One published run: its row of the table, and the cluster that the row describes."""

import csv
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import planner
from planner.hardware import figures

PROFILES = {
    "a100": "a100-sxm",
    "a100-40gb": "a100-sxm-40gb",
    "a100-80gb": "a100-sxm",
    "b200": "b200-sxm",
    "h100-80gb": "h100-sxm",
    "h200": "h200-sxm",
    "v100-16gb": "v100-sxm-16gb",
    **{name: name for name in ("tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu7x")},
}
_NETWORKS = {"GCP A3": 12.5e9, "800 Gb/s a node": 12.5e9}
"""Bytes a second for each GPU, where a site has less than the profile: 800 Gb/s for eight."""
_AXES = {"data": "dp", "fsdp": "fsdp", "context": "cp", "expert": "ep", "tensor": "tp"}


@dataclass(frozen=True, eq=False)
class Run:
    """`run["column"]` is a cell's text, and `run.count("column")` its number."""

    cells: Mapping[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def count(self, column: str, default: int = 1) -> int:
        return int(float(self[column])) if self[column] else default

    def noted(self, setting: str) -> str:
        """The value of a `setting=value` among the notes, or an empty string."""
        found = re.search(rf"\b{setting}=([\w.]+)", self["notes"])
        return found[1] if found else ""

    @property
    def seconds(self) -> float:
        return float(self["step_seconds"])

    @property
    def is_rebuilt(self) -> bool:
        """Whether it has no pipeline, and ran on a chip that has a profile."""
        return self["hardware"] in PROFILES and self.count("pp") == 1

    @property
    def is_fitted_to(self) -> bool:
        """Not if its configuration is doubtful, nor if newer software has run the same again."""
        return self["config_basis"] != "inferred" and self["set"] != "jax-toolbox-pax-2023"

    @property
    def has_attention_kernel(self) -> bool:
        """Where the row is silent, its date decides. Pax had none until 2024, and then advised
        against it for the smallest model."""
        if self["set"].startswith("jax-toolbox"):
            is_new = self["set"].endswith("2025") and self["model"] != "gpt-126m"
            return is_new and "Transformer Engine" in self["notes"]
        return not self["set"].startswith(("alpa", "maxtext-v4", "vtrain"))

    @property
    def loss_tiles(self) -> int:
        """Into how many parts the loss is cut. The Llama of `v6e8-notes` has a chunked kernel."""
        is_chunked = self["set"] == "v6e8-notes" and self["model"].startswith("llama")
        return int(self.noted("num_vocab_tiling") or (8 if is_chunked else 1))

    @property
    def disabled(self) -> list[str]:
        """What its compiler did not do. Alpa's had no scheduler that hides latency, and the
        recipes for v6e turn collective matmuls off."""
        if self["framework"] == "alpa":
            return ["overlap"]
        return ["collective_matmul"] * (self.chip == "tpu-v6e")

    @property
    def family(self) -> str:
        if self["kind"] == "decode":
            return "decoding"
        if self["experts"]:
            return "mixtures"
        return "8-bit" if self["dtype"] in ("fp8", "int8") else "dense"

    @property
    def axes(self) -> dict[str, int]:
        """The mesh, slowest links first. A row that states no layout splits the model."""
        sizes = {axis: self.count(column) for axis, column in _AXES.items()}
        sizes["tensor"] *= self.count("devices") // math.prod(sizes.values())
        return {axis: size for axis, size in sizes.items() if size > 1} or {"data": 1}

    @property
    def chip(self) -> str:
        return PROFILES[self["hardware"]]

    @property
    def profile(self) -> planner.Profile:
        return _profile(self.chip, _NETWORKS.get(self["network"]))

    def cluster(self) -> planner.Cluster:
        return self.hardware().with_mesh(**self.axes)

    def hardware(self) -> planner.Cluster:
        """With no mesh."""
        devices, slices = self.count("devices"), self.count("slices")
        if not self.chip.startswith("tpu"):
            found = planner.Cluster(self.profile, num_devices=devices, num_hosts=-(-devices // 8))
        elif re.fullmatch(r"[\dx]+", self["network"]):
            found = planner.Cluster(self.profile, topology=self["network"], num_slices=slices)
        else:
            found = planner.Cluster(self.profile, num_devices=devices, num_slices=slices)
        return found


@functools.cache
def _profile(chip: str, network: float | None) -> planner.Profile:
    shipped = planner.Profile.load(chip)
    return figures.changed(shipped, {"links.network.bandwidth": network}) if network else shipped


def read(path: Path) -> list[Run]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [Run(row) for row in csv.DictReader(file)]
