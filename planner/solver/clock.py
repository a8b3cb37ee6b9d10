"""The deadline. It only ever ends a search: what to do next never depends on the time."""

import time


class OutOfTime(Exception):
    """Unwinds the search to the entry point, which returns the best answer so far."""


class Clock:
    """A moment, `seconds` from now, at which to stop."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime
