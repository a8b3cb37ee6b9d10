"""Finds the shardings for a JAX function: `planner.search(fn, mesh)` stands where `jax.jit` did.

Names are exported lazily, so that the solver and the command line start without JAX.
"""

import importlib
from typing import Any

_HOMES = {
    "Backend": "backend.contract",
    "BatchOn": "formulation.constraints",
    "Cluster": "api.cluster",
    "DataParallel": "formulation.constraints",
    "DoesNotFit": "errors",
    "Forbid": "formulation.constraints",
    "IgnoreAnnotations": "formulation.constraints",
    "Like": "formulation.constraints",
    "Optimization": "backend.optimization",
    "Pin": "formulation.constraints",
    "Plan": "api.plan",
    "Planned": "api.planned",
    "PlannerError": "errors",
    "PlannerWarning": "errors",
    "Profile": "api.lookup",
    "Rule": "rules.rule",
    "backends": "backend.registry",
    "filter_search": "api.equinox",
    "load": "api.saved.loading",
    "nnx_search": "api.nnx",
    "register_backend": "backend.registry",
    "register_rule": "rules.registry",
    "search": "api.searching",
    "shardable": "rules.shardable",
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
