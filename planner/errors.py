"""Every error and warning that the planner raises on purpose."""


class PlannerError(Exception):
    """Base of every error raised on purpose. The message names the mistake and the fix."""


class DoesNotFit(PlannerError):
    """No plan keeps a device's memory within the limit."""


class PlannerWarning(UserWarning):
    """The plan is correct, but something makes it slower than it could be."""
