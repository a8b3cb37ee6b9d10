"""Every error and warning that the planner raises on purpose."""

import contextlib
from collections.abc import Iterator


class PlannerError(Exception):
    """Base of every error raised on purpose. The message names the mistake and the fix."""


class DoesNotFit(PlannerError):
    """No plan keeps a device's memory within the limit."""


class PlannerWarning(UserWarning):
    """The plan is correct, but something makes it slower than it could be."""


@contextlib.contextmanager
def prefixed(where: str) -> Iterator[None]:
    """Puts `where` before the message of a `PlannerError` that the block raises."""
    try:
        yield
    except PlannerError as error:
        raise PlannerError(f"{where}: {error}") from None
