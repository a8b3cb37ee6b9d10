"""Makes and shows the profiles that price plans."""

import argparse
import math
import time
from pathlib import Path
from typing import Any

from planner.hardware.collectives import KINDS


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "profile", help="measure, import, list and show hardware profiles", description=__doc__
    )
    parser.set_defaults(run=run)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    about = "time the attached devices, and fit a profile to them"
    action = actions.add_parser("measure", help=about, description=about)
    action.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("measured.toml"),
        metavar="OUT",
        help="default: measured.toml; the raw measurements go beside it, and a rerun resumes",
    )
    action.add_argument(
        "--budget", type=_seconds, default=120, metavar="SECONDS", help="default: 120"
    )
    action.add_argument("--name", help="the new profile's name (default: OUT's)")
    action.add_argument(
        "--base", metavar="PROFILE", help="for whatever is not timed (default: the devices' own)"
    )
    action.add_argument(
        "--cpu-devices", type=_count, metavar="N", help="time so many CPU devices in each process"
    )
    others = action.add_argument_group("on several processes, each of which runs this command")
    others.add_argument(
        "--distributed", action="store_true", help="find them by Slurm, MPI, Kubernetes or the TPU"
    )
    others.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 is to listen")
    others.add_argument("--processes", type=_count, metavar="N")
    others.add_argument("--process-id", type=int, metavar="I", help="from 0 to N - 1")

    about = "fit a profile to nccl-tests logs, CSV tables or raw measurements"
    action = actions.add_parser("import", help=about, description=about)
    action.add_argument("files", nargs="+", type=Path, metavar="FILE")
    action.add_argument(
        "--base",
        metavar="PROFILE",
        help="a name, a path or 'generic', for whatever the files do not time; "
        "raw measurements bring their own",
    )
    action.add_argument("-o", "--output", type=Path, required=True, metavar="OUT")
    action.add_argument("--name", help="the new profile's name (default: OUT's)")
    action.add_argument(
        "--devices-per-host", type=_count, metavar="N", help="of a full host, if not the base's"
    )
    _add_hints(action)

    about = "list the installed profiles, with their origins and errors"
    actions.add_parser("list", help=about, description=about)

    about = "print a profile's figures, where each came from, and its held-out errors"
    action = actions.add_parser("show", help=about, description=about)
    action.add_argument("profile", nargs="?", metavar="PROFILE", help="a name or a path")
    action.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="PICTURE",
        help="draw the fit against the timings, as .png, .svg or .pdf (default: NAME.png)",
    )
    action.add_argument(
        "--timings",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="the timings to draw, if not the profile's own",
    )
    _add_hints(action)


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    # Imported here, so that the other commands start without JAX.
    from planner.cli import profile_actions, profile_measure

    if arguments.action == "measure":
        profile_measure.run_measure(arguments, started)
    else:
        getattr(profile_actions, f"run_{arguments.action}")(arguments)
    return 0


def _add_hints(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--system",
        action="append",
        default=[],
        help="whose rows to take from tables of several systems; may be repeated",
    )
    hints = parser.add_argument_group("for logs that do not say")
    hints.add_argument("--collective", type=_kind, choices=KINDS, help="what was timed")
    hints.add_argument("--devices", type=_count, metavar="N", help="how many ranks ran")
    hints.add_argument("--hosts", type=_count, metavar="N", help="on how many hosts")


def _kind(name: str) -> str:
    from planner.profiling.text import kind_named

    return kind_named(name) or name


def _count(value: str) -> int:
    if not value.isdecimal() or not 0 < int(value) <= 2**20:
        raise argparse.ArgumentTypeError(f"{value!r} is not a whole number from 1 to {2**20}")
    return int(value)


def _seconds(value: str) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{value!r} is not a positive number of seconds")
