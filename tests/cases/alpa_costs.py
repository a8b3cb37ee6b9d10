"""Backends that price plans as Alpa does, so that its figures and ours can be compared.

The formulas are those of alpa-projects/alpa at b8078a9. Costs have no unit.
"""

import dataclasses
import math

import numpy as np

from planner.backend import CostModel
from planner_cpu import CpuBackend
from planner_tpu import TpuBackend

WORK = 1e-9
"""The price of a FLOP: too low to count, but a plan's `compute_seconds` tells its FLOPs."""


@dataclasses.dataclass(frozen=True)
class Links:
    """A mesh of the axes x and y. Alpha is 1 on both."""

    shape: tuple[int, int]
    beta: tuple[float, float] = (1, 1)
    flat: bool = False
    """Whether both axes may serve as one. If not, a collective over both pays for each in full."""

    def cost(self, kind, axes, nbytes):
        rings = [(self.shape["xy".index(axis)], self.beta["xy".index(axis)]) for axis in axes]
        if self.flat:
            rings = [(math.prod(n for n, _ in rings), min(beta for _, beta in rings))]
        total = 0.0
        for n, beta in rings:
            moved = beta * (n - 1) / n * nbytes
            total += (
                1
                + {
                    "all_reduce": 2 * moved + 0.01,
                    "all_gather": moved + 0.1,
                    "reduce_scatter": moved + 0.001,
                    # Alpa sizes it by all n buffers, divides by n once more, and adds a penalty.
                    "all_to_all": moved * n / 2 + 0.001,
                    "permute": math.inf,
                }[kind]
            )
        return total

    def objective(self, collectives):
        return sum(each.trips * self.cost(each.kind, each.axes, each.bytes) for each in collectives)


class Costs(CostModel):
    def __init__(self, topology, links, prefer_scatter):
        super().__init__(topology)
        self.links, self.prefer_scatter = links, prefer_scatter

    def collective_seconds(self, kind, axes, nbytes):
        """Alpa turns all-reduces into these two halves after solving. Here a discount does."""
        if self.prefer_scatter and kind in ("reduce_scatter", "all_gather"):
            return 0.49 * self.links.cost("all_reduce", axes, nbytes)
        return self.links.cost(kind, axes, nbytes)

    def compute_seconds(self, flops, nbytes, dtype):
        """Alpa has no term for compute, and no strategy that repeats a matmul on two devices."""
        return np.where(flops > flops.min(), np.inf, WORK * (flops + 1e-6 * nbytes))


class _AsAlpa:
    def __init__(self, links, prefer_scatter=False):
        self.links, self.prefer_scatter = links, prefer_scatter

    def cost_model(self, topology):
        return Costs(topology, self.links, self.prefer_scatter)


class OnCpu(_AsAlpa, CpuBackend):
    pass


class OnTpu(_AsAlpa, TpuBackend):
    pass
