"""How much memory a plan may take."""

import math
from dataclasses import replace

from jax.sharding import Mesh

from planner import text, tuning
from planner.backend.contract import host_memory, usable_memory
from planner.backend.optimization import OFFLOAD
from planner.frontend.options import Options
from planner.target.resolving import Target


def with_limit(options: Options, target: Target, given: int | None) -> Options:
    """The options with their memory limit: the user's `given` one, or else what the runtime hands
    out, less a margin if no compiler will check the plan. It is never more than devices report.
    """
    attached = isinstance(target.mesh, Mesh)
    reported = usable_memory(list(target.device_mesh().devices.flat)) if attached else None
    if given is not None:
        return replace(options, memory_limit=min(given, reported or given))
    usable = target.backend.usable_bytes(target.profile)
    if reported:
        own = target.backend is target.compiler
        usable = min(reported, target.profile.memory_bytes if own else usable)
    limit = usable if attached else int((1 - tuning.MARGIN) * usable)
    return replace(options, memory_limit=limit, usable_bytes=usable)


def with_host_limit(options: Options, target: Target, given: int | None) -> Options:
    """The options with the most that a plan may offload: the user's `given`, or else a share of
    the host's memory that leaves the rest to the input pipeline and to checkpoints."""
    if (offload := target.optimizations.get(OFFLOAD)) is None:
        return replace(options, host_memory_limit=0)
    if given is None:
        memory = target.profile.host_memory_bytes or 0
        if isinstance(target.mesh, Mesh):
            memory = min(memory, host_memory() / len(target.mesh.local_devices))
        given = int(min(tuning.HOST_SHARE * memory, offload.threshold_bytes or math.inf))
    return replace(options, host_memory_limit=given)


def margin_note(options: Options, peak: int) -> str:
    """For a peak that is over the default limit."""
    usable = text.size(options.usable_bytes)
    if peak > options.usable_bytes:
        return f"The peak is over the {usable} that the runtime hands out here. Search again."
    return (
        f"The peak leaves less than {tuning.MARGIN:.0%} of the {usable} that the runtime hands "
        "out, so the prediction's error could matter. verify() asks the compiler."
    )
