"""The plugin contract, the registry of backends, and the reader of compiled modules.

A plugin imports all that it needs from here.
"""

from planner.backend import flags
from planner.backend.contract import Backend
from planner.backend.fusion import Fusion, Operation, Scratch
from planner.backend.optimization import REWRITES, Optimization
from planner.hardware.collectives import KINDS, Collective
from planner.hardware.costs import CostModel, Slowdowns
from planner.hardware.figures import has_allocators_limit
from planner.hardware.matmuls import Arithmetic, Attention, MatmulShape
from planner.hardware.profile import Link
from planner.hardware.topology import Level, Request, Span, Topology
from planner.kernels.blockwise import BlockwiseAttention
from planner.kernels.contract import AttentionCase, AttentionKernel, Positions
from planner.kernels.windows import Window

__all__ = [
    "KINDS",
    "REWRITES",
    "Arithmetic",
    "Attention",
    "AttentionCase",
    "AttentionKernel",
    "Backend",
    "BlockwiseAttention",
    "Collective",
    "CostModel",
    "Fusion",
    "Level",
    "Link",
    "MatmulShape",
    "Operation",
    "Optimization",
    "Positions",
    "Request",
    "Scratch",
    "Slowdowns",
    "Span",
    "Topology",
    "Window",
    "flags",
    "has_allocators_limit",
]
