"""Finds the shardings for a JAX function: `planner.search(fn, mesh)` stands where `jax.jit` did.

Names are exported lazily, so that the solver and the command line start without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers, which cannot follow `_HOMES`
    from planner.api.attention import attention as attention
    from planner.api.equinox import filter_search as filter_search
    from planner.api.estimating import estimate as estimate
    from planner.api.loading import load as load
    from planner.api.nnx import nnx_search as nnx_search
    from planner.api.plan import Plan as Plan
    from planner.api.planned import Planned as Planned
    from planner.api.searching import search as search
    from planner.api.sweeping import sweep as sweep
    from planner.backend.contract import Backend as Backend
    from planner.backend.optimization import Optimization as Optimization
    from planner.backend.registry import backends as backends
    from planner.backend.registry import register_backend as register_backend
    from planner.errors import DoesNotFit as DoesNotFit
    from planner.errors import PlannerError as PlannerError
    from planner.errors import PlannerWarning as PlannerWarning
    from planner.frontend.constraints import BatchOn as BatchOn
    from planner.frontend.constraints import DataParallel as DataParallel
    from planner.frontend.constraints import Forbid as Forbid
    from planner.frontend.constraints import IgnoreAnnotations as IgnoreAnnotations
    from planner.frontend.constraints import Like as Like
    from planner.frontend.constraints import Microbatches as Microbatches
    from planner.frontend.constraints import Pin as Pin
    from planner.frontend.constraints import Pipeline as Pipeline
    from planner.frontend.constraints import Trips as Trips
    from planner.hardware.profile import Profile as Profile
    from planner.rules.registry import register_rule as register_rule
    from planner.rules.rule import Rule as Rule
    from planner.rules.shardable import shardable as shardable
    from planner.target.cluster import Cluster as Cluster

_HOMES = {
    "Backend": "backend.contract",
    "BatchOn": "frontend.constraints",
    "Cluster": "target.cluster",
    "DataParallel": "frontend.constraints",
    "DoesNotFit": "errors",
    "Forbid": "frontend.constraints",
    "IgnoreAnnotations": "frontend.constraints",
    "Like": "frontend.constraints",
    "Microbatches": "frontend.constraints",
    "Optimization": "backend.optimization",
    "Pin": "frontend.constraints",
    "Pipeline": "frontend.constraints",
    "Plan": "api.plan",
    "Planned": "api.planned",
    "PlannerError": "errors",
    "PlannerWarning": "errors",
    "Profile": "hardware.profile",
    "Rule": "rules.rule",
    "Trips": "frontend.constraints",
    "attention": "api.attention",
    "backends": "backend.registry",
    "estimate": "api.estimating",
    "filter_search": "api.equinox",
    "load": "api.loading",
    "nnx_search": "api.nnx",
    "register_backend": "backend.registry",
    "register_rule": "rules.registry",
    "search": "api.searching",
    "shardable": "rules.shardable",
    "sweep": "api.sweeping",
}

_PACKAGES = ("backend", "ray", "testing")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"planner.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'planner' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"planner.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
