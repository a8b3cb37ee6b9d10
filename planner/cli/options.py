"""The subcommands of `planner` and their options, which are parsed without importing JAX.

Each sets `run` to the function that carries it out, as "module:function" within this package.
"""

import argparse
import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from planner.hardware.collectives import KINDS
from planner.profiling.text import kind_named

SURPRISED = 3
"""The exit status when --verify finds a surprise."""


def _number(
    wanted: str, is_valid: Callable[[float], bool], parse: Callable[[str], float] = float
) -> Callable[[str], float]:
    """A function that parses an option's value, or else says that it is not `wanted`."""

    def parsed(text: str) -> float:
        with contextlib.suppress(ValueError):
            if is_valid(value := parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parsed


_count = _number(f"a whole number from 1 to {2**20}", lambda n: 0 < n <= 2**20, int)
_budget = _number("a positive number of seconds", lambda n: 0 < n < math.inf)
_limit = _number("a number of seconds above 0", lambda n: n > 0)
_share = _number("a fraction from 0 up to 1, such as 0.01", lambda n: 0 <= n < 1)


def _axes(text: str) -> dict[str, int]:
    pairs = [part.strip().partition("=")[::2] for part in text.split(",")]
    valid = all(name and size.isdecimal() and int(size) for name, size in pairs)
    if not valid or len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of different axes and their sizes, such as data=4,model=8"
        )
    return {name: int(size) for name, size in pairs}


def _open_axes(text: str) -> dict[str, list[float] | None]:
    pairs = [part.strip().partition("=") for part in text.split(",")]
    if not all(name for name, _, _ in pairs) or len({name for name, _, _ in pairs}) < len(pairs):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of different axes, such as data,fsdp,tensor=1/2/4"
        )
    return {name: [*map(_count, sizes.split("/"))] if sign else None for name, sign, sizes in pairs}


def _several(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(each.strip()) for each in text.split(",")]


def _kind(name: str) -> str:
    return kind_named(name) or name


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="planner", description="Finds shardings for JAX.")
    commands = whole.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_search(commands)
    _add_sweep(commands)
    _add_solve(commands)
    _add_profile(commands)
    commands.add_parser(
        "backends",
        help="list the installed backends, with their profiles and optimizations",
        description="Lists the installed backends, with their profiles and optimizations.",
    ).set_defaults(run="backends:run")
    return whole


def _add_search(commands: Any) -> None:
    """Declare `planner search` and its options."""
    parser = commands.add_parser(
        "search",
        help="plan a step, and print the plan",
        description="Plans a step, and prints the plan. FUNCTION returns `step, args` or "
        "`step, args, options`. `args` is a tuple of arrays or ShapeDtypeStructs, in pytrees, and "
        "`options` is a dict of planner.search's keywords. If FUNCTION has a parameter `mesh`, it "
        "gets the jax.sharding.Mesh to plan for.",
        epilog="example: planner search train:setup --cluster tpu-v5e --topology 4x4 --explain",
    )
    parser.set_defaults(run="plan:run")
    parser.add_argument("target", metavar="MODULE:FUNCTION", help="or FILE.py:FUNCTION")
    add = parser.add_argument_group("hardware (default: the attached devices)").add_argument
    add("--cluster", metavar="PROFILE", help="a name from `planner backends`, or a file")
    add("--hosts", dest="num_hosts", type=int, metavar="N", help="the cluster's hosts")
    about = "its devices (default: as many as --mesh has)"
    add("--devices", dest="num_devices", type=int, metavar="N", help=about)
    add("--topology", metavar="AxB", help="the shape of each of its slices")
    add("--slices", dest="num_slices", type=int, metavar="N", help="its slices")
    add("--mesh", type=_axes, metavar="NAME=N,...", help="the mesh's axes, outermost first")
    add("--profile", help="the profile for the attached devices")
    _add_limits(parser, "of search (default: 60)")
    add = parser.add_argument_group("output").add_argument
    add("--estimate", action="store_true", help="also price the step under jax.jit, and the gain")
    add("--explain", action="store_true", help="also say what costs most, and what is replicated")
    add(
        "--verify", action="store_true", help=f"compile and compare; exit {SURPRISED} on a surprise"
    )
    add("--report", metavar="FILE", help="write the HTML report")
    add("-o", "--output", metavar="FILE", help="save the plan, for planner.load")
    add("--json", action="store_true", help="print one JSON object instead of text")


def _add_limits(parser: argparse.ArgumentParser, time_limit: str) -> None:
    add = parser.add_argument_group("search").add_argument
    add("--memory-limit", metavar="SIZE", help="for one device, such as 14GiB")
    add("--host-memory-limit", metavar="SIZE", help="the most to offload from one device")
    add("--time-limit", type=float, metavar="SECONDS", help=time_limit)
    about = "an argument to donate, from 0"
    add("--donate", dest="donate_argnums", type=int, action="append", metavar="N", help=about)


def _add_sweep(commands: Any) -> None:
    """Declare `planner sweep` and its options."""
    parser = commands.add_parser(
        "sweep",
        help="try the sizes of a step's own mesh axes, on one cluster or several",
        description="Plans a step for each way to size its mesh's axes, and prints a table. "
        "FUNCTION takes `mesh`, and returns what it does for `planner search`.",
        epilog="example: planner sweep train:setup --axes data,fsdp,tensor --cluster tpu-v6e "
        "--devices 128,256 --estimate",
    )
    parser.set_defaults(run="sweep:run")
    parser.add_argument("target", metavar="MODULE:FUNCTION", help="or FILE.py:FUNCTION")
    about = "the mesh's axes, outermost first, each with any size or as in tensor=1/2/4"
    parser.add_argument("--axes", type=_open_axes, required=True, metavar="NAME,...", help=about)
    add = parser.add_argument_group("hardware: each profile in each size").add_argument
    about = "a name from `planner backends`, or a file; may be repeated"
    add("--cluster", action="append", required=True, metavar="PROFILE", help=about)
    for flag in "hosts", "devices", "slices":
        add(f"--{flag}", dest=f"num_{flag}", type=_several(_count), metavar="N,...")
    add("--topology", type=_several(str), metavar="AxB,...", help="the shape of each slice")
    _add_limits(parser, "for the whole sweep, tracing included (default: 60)")
    add = parser.add_argument_group("output").add_argument
    add("--estimate", action="store_true", help="price the step under jax.jit, and search nothing")
    add("-o", "--output", metavar="FILE", help="save the quickest plan, for planner.load")
    add("--json", action="store_true", help="print one JSON object instead of text")


def _add_solve(commands: Any) -> None:
    """Declare `planner solve` and its options."""
    parser = commands.add_parser(
        "solve",
        help="solve a problem in the IOPDDL contest's JSON",
        description="Solves a problem in the IOPDDL contest's JSON, gzipped or not. Prints its "
        "cost, a proven bound and, last, the answer.",
    )
    parser.set_defaults(run="solve:run")
    add = parser.add_argument
    add("file", metavar="FILE", help="the problem")
    about = "when to give the best answer so far, reading included (default: 60)"
    add("--time-limit", type=_limit, default=60.0, metavar="SECONDS", help=about)
    about = "stop at this relative gap, or when the gap stalls (default: 0, never)"
    add("--tolerance", type=_share, default=0.0, metavar="GAP", help=about)
    about = "what runs the ILPs (default: highs)"
    add("--solver", choices=["highs", "pulp"], default="highs", help=about)


def _add_profile(commands: Any) -> None:
    """Declare `planner profile` and its four actions."""
    parser = commands.add_parser(
        "profile",
        help="measure, import, list and show hardware profiles",
        description="Makes and shows the profiles that price plans.",
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, about: str, module: str = "profile_actions") -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=about, description=about)
        added.set_defaults(run=f"{module}:run_{name}")
        return added

    about = "time the attached devices, and fit a profile to them"
    _add_measure(action("measure", about, "profile_measure"))
    about = "fit a profile to nccl-tests logs, CSV tables or raw measurements"
    _add_import(action("import", about))
    action("list", "list the installed profiles, with their origins and errors")
    about = "print a profile's figures, where each came from, and its held-out errors"
    _add_show(action("show", about))


def _add_measure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(started=time.monotonic())  # Importing JAX comes out of the budget.
    add = parser.add_argument
    about = "default: measured.toml; the raw measurements go beside it, and a rerun resumes"
    add("-o", "--output", type=Path, default=Path("measured.toml"), metavar="OUT", help=about)
    add("--budget", type=_budget, default=120, metavar="SECONDS", help="default: 120")
    add("--name", help="the new profile's name (default: OUT's)")
    add("--base", metavar="PROFILE", help="for whatever is not timed (default: the devices' own)")
    add("--cpu-devices", type=_count, metavar="N", help="time so many CPU devices in each process")
    others = parser.add_argument_group("on several processes, each of which runs this command")
    add = others.add_argument
    add("--distributed", action="store_true", help="find them by Slurm, MPI, Kubernetes or the TPU")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 is to listen")
    add("--processes", type=_count, metavar="N")
    add("--process-id", type=int, metavar="I", help="from 0 to N - 1")


def _add_import(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE")
    about = "a name, a path or 'generic', for whatever the files do not time"
    add("--base", metavar="PROFILE", help=f"{about}; raw measurements bring their own")
    add("-o", "--output", type=Path, required=True, metavar="OUT")
    add("--name", help="the new profile's name (default: OUT's)")
    add("--devices-per-host", type=_count, metavar="N", help="of a full host, if not the base's")
    _add_hints(parser)


def _add_show(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", nargs="?", metavar="PROFILE", help="a name or a path")
    about = "draw the fit against the timings, as .png, .svg or .pdf (default: NAME.png)"
    add("--plot", nargs="?", const="", metavar="PICTURE", help=about)
    about = "the timings to draw, if not the profile's own"
    add("--timings", nargs="+", type=Path, default=[], metavar="FILE", help=about)
    _add_hints(parser)


def _add_hints(parser: argparse.ArgumentParser) -> None:
    about = "whose rows to take from tables of several systems; may be repeated"
    parser.add_argument("--system", action="append", default=[], help=about)
    hints = parser.add_argument_group("for logs that do not say")
    hints.add_argument("--collective", type=_kind, choices=KINDS, help="what was timed")
    hints.add_argument("--devices", type=_count, metavar="N", help="how many ranks ran")
    hints.add_argument("--hosts", type=_count, metavar="N", help="on how many hosts")
