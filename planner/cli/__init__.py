"""The `planner` command.

Each subcommand is a module whose `add_parser(commands)` adds a parser with a default
`run(arguments) -> int`. A module imports JAX, if it needs it, inside `run`.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from planner.cli import backends, plan, profile, solve
from planner.errors import PlannerError

_COMMANDS = (plan, solve, profile, backends)


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="planner", description="Finds shardings for JAX.")
    commands = whole.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        module.add_parser(commands)
    return whole


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand, and returns its exit status."""
    arguments = parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except PlannerError as error:
        print(f"planner {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
