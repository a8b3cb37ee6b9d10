"""A folder of saved plans, each named for all that went into its search.

Entries are written whole and then renamed, so any number of writers may race or be killed. An entry
that cannot be used is searched for again and replaced.
"""

import dataclasses
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import jax

from planner.errors import PlannerError, PlannerWarning
from planner.frontend import shardings
from planner.frontend.boundary import Boundary
from planner.frontend.constraints import Constraint, Like
from planner.frontend.request import PlanRequest
from planner.graph.digest import digest
from planner.searching.plan_data import PlanData
from planner.storage import documents, saving


def cached(
    request: PlanRequest,
    folder: Path,
    restore: Callable[[documents.Document, str], PlanData],
    find: Callable[[], PlanData],
) -> PlanData:
    """The plan that `folder` holds for this request, or else the one that `find` gives, kept."""
    path = folder / f"{_key(request)[:32]}.json"
    try:
        return restore(documents.read(path), str(path))
    except PlannerError:
        pass
    plan = find()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        documents.write(path, saving.document_of(plan))
    except (OSError, PlannerError) as error:
        warnings.warn(
            f"The plan was not kept in cache_dir, so a restart will search again: {error}",
            PlannerWarning,
            stacklevel=2,
        )
    return plan


def _key(request: PlanRequest) -> str:
    options, target = request.options, request.target
    profile = target.profile
    return digest(
        [
            (_version(), jax.__version__, request.digest()),
            [(place.path, place.donated) for place in (*request.places, *request.traced.places)],
            [
                None if x is None else shardings.spec_of(x)
                for x in (*request.in_shardings, *request.out_shardings)
            ],
            sorted(request.earlier.items()),
            [described(each) for each in options.constraints],
            (options.memory_limit, options.usable_bytes, options.time_limit),
            options.host_memory_limit,
            (target.backend.name, target.compiler.name),
            # These hold what the flags in the environment have changed.
            [repr(each) for each in (*target.optimizations.values(), *target.compile_with)],
            # Only a plan for attached devices has had its memory checked.
            (type(target.mesh).__name__, sorted(target.compiler_options.items())),
            request.meshes is not None,
            (list(target.mesh.shape.items()), target.topology.levels, target.topology.axes),
            [getattr(profile, field.name) for field in dataclasses.fields(profile)],
        ]
    )


def _version() -> str:
    try:
        return metadata.version("jax-planner")
    except metadata.PackageNotFoundError:
        return ""


def described(constraint: Constraint) -> object:
    """Something whose `repr` tells it from every other constraint."""
    if not isinstance(constraint, Like):
        return constraint
    leaves = Boundary.of(constraint).leaves.items()
    return constraint, [(path, x.shape, x.dtype, x.sharding.spec) for path, x in leaves]
