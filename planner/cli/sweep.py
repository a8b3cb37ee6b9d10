"""`planner sweep`: tries the sizes of a step's own mesh axes, from the shell."""

import argparse
import contextlib
import itertools
import sys
import warnings

from planner import files
from planner.api.estimating import estimate
from planner.api.searching import search
from planner.api.sweeping import sweep
from planner.cli import outputs, user_code
from planner.errors import PlannerError
from planner.target.cluster import Cluster

_SIZES = ("num_hosts", "num_devices", "topology", "num_slices")
_OPTIONS = ("memory_limit", "host_memory_limit", "time_limit", "donate_argnums")


def run(arguments: argparse.Namespace) -> int:
    """Print the table, and save the quickest plan if asked to."""
    paths = {}
    if arguments.output is not None:  # absolute, since the user's code may change the folder
        paths["--output"] = files.as_path(arguments.output, "--output").absolute()
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    with (
        outputs.guarded(paths, user_code.files_named(arguments.target)) as check_outputs,
        contextlib.redirect_stdout(sys.stderr),  # What that code prints must not get into the JSON.
        warnings.catch_warnings(),
    ):
        warnings.showwarning = lambda x, *_, **__: print(f"planner sweep: warning: {x}")
        clusters, setup = _clusters(arguments), user_code.for_meshes(arguments.target)
        check_outputs()
        using = estimate if arguments.estimate else search
        with user_code.reported(arguments.target):
            found = sweep(setup, clusters, axes=arguments.axes, using=using, **options)
    try:
        print(found.as_json() if arguments.json else found, flush=True)
    finally:  # also when the output goes to `head`, which stops reading
        for path in paths.values():
            found[0].save(path)
    return 0


def _clusters(arguments: argparse.Namespace) -> list[Cluster]:
    """Each profile in each size."""
    sizes = {name: given for name in _SIZES if (given := getattr(arguments, name))}
    if not sizes:
        raise PlannerError("Say how large the cluster is, as in --devices 64,128 or --hosts 8.")
    return [
        Cluster(profile, **dict(zip(sizes, each, strict=True)))
        for profile in arguments.cluster
        for each in itertools.product(*sizes.values())
    ]
