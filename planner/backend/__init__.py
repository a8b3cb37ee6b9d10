"""The plugin contract, the registry of backends, and the reader of compiled modules.

A plugin imports all that it needs from here.
"""

from planner.backend.contract import Backend
from planner.backend.fusion import Fusion
from planner.backend.optimization import Optimization
from planner.hardware.collectives import Collective
from planner.hardware.costs import CostModel, Slowdowns
from planner.hardware.profile import Link
from planner.hardware.topology import Level, Request, Span, Topology

__all__ = [
    "Backend",
    "Collective",
    "CostModel",
    "Fusion",
    "Level",
    "Link",
    "Optimization",
    "Request",
    "Slowdowns",
    "Span",
    "Topology",
]
