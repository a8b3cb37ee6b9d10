"""The deadline, and a count of work done.

The deadline only ever ends a search. What to do next depends on the work alone, so a search that
ends in time takes the same steps on every machine.
"""

import time

SECOND = 1e6
"""About a second's work. The numbers that stages pass to `spend` estimate their microseconds."""


class OutOfTime(Exception):
    """Unwinds the search to the entry point, which returns the best answer so far."""


class Clock:
    """A deadline, `seconds` from now, and the `work` that has been counted against it."""

    def __init__(self, seconds: float, overtime: float = 0.0) -> None:
        self._end = time.monotonic() + seconds
        self.overtime = overtime
        """Seconds that are added to the deadline, for as long as the search needs them."""
        self.work = 0.0

    @property
    def left(self) -> float:
        return self._end + self.overtime - time.monotonic()

    def spend(self, work: float) -> None:
        """Counts work that is about to be done, or raises `OutOfTime`."""
        if self.left <= 0:
            raise OutOfTime
        self.work += work
