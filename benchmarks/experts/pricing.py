"""The one rule that prices both sides, from facts about a compiled module."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from jax.sharding import Mesh

from benchmarks.experts.kernels import Kernel, read_kernels
from benchmarks.experts.overlap import Steps, hidden_seconds, read_steps
from planner.backend import Collective, CostModel
from planner.backend.compiled import parse_collectives


@dataclass(frozen=True)
class Facts:
    """One step on one device, as compiled. No figure of a profile has gone into it."""

    kernels: Counter[Kernel]
    collectives: tuple[Collective, ...]
    peak: int | None
    """`None` if the compiler refused the program as too large for the device."""
    rematerialized: int = 0
    """XLA's complaints of an "involuntary full rematerialization"."""
    steps: Steps = field(default_factory=list)
    """The order of its kernels and collectives."""

    @classmethod
    def read(cls, text: str, mesh: Mesh, peak: int | None, rematerialized: int = 0) -> "Facts":
        if peak is None:
            return cls(Counter(), (), None)
        found = (dataclasses.replace(each, source="") for each in parse_collectives(text, mesh))
        return cls(read_kernels(text), tuple(found), peak, rematerialized, read_steps(text, mesh))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Facts":
        kernels = Counter({Kernel(*kernel): count for *kernel, count in data["kernels"]})
        sent = (Collective(kind, tuple(axes), *rest) for kind, axes, *rest in data["collectives"])
        return cls(kernels, tuple(sent), data["peak"], data["rematerialized"], data["steps"])

    def to_json(self) -> dict[str, Any]:
        return {
            "kernels": [[*kernel, count] for kernel, count in self.kernels.items()],
            "collectives": [dataclasses.astuple(each) for each in self.collectives],
            "peak": self.peak,
            "rematerialized": self.rematerialized,
            "steps": self.steps,
        }

    @property
    def flops(self) -> int:
        return sum(kernel.flops * count for kernel, count in self.kernels.items())

    @property
    def traffic(self) -> int:
        return sum(kernel.bytes * count for kernel, count in self.kernels.items())

    def fits(self, limit: int) -> bool:
        return self.peak is not None and self.peak <= limit


def price(facts: Facts, costs: CostModel, *, traffic: bool = True) -> Counter[str]:
    """Seconds of "compute", and of what the module's schedule leaves of each kind of collective."""

    @cache
    def time_of(kernel: Kernel) -> float:
        work = np.array([kernel.flops], float), np.array([kernel.bytes * traffic], float)
        return float(costs.compute_seconds(*work, kernel.dtype)[0])

    seconds: Any = Counter(compute=sum(n * time_of(each) for each, n in facts.kernels.items()))
    for kind, hidden in hidden_seconds(facts.steps, costs, time_of).items():
        seconds[kind] -= (1 - costs.hidden_share) * hidden
    for each in facts.collectives:
        seconds[each.kind] += each.trips * costs.collective_seconds(
            each.kind, each.axes, each.bytes
        )
    return seconds
