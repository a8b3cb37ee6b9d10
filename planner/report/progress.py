"""One line that shows a long search's progress on a terminal, and nothing anywhere else."""

import sys
import threading
import time
from types import TracebackType

from planner.report import text

_QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.25


class Progress:
    """A context manager. Call it with the best step time so far, if any, and a bound on it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._status = ""
        self._done = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __call__(self, best: float | None, bound: float) -> None:
        if best is not None:
            self._status = f", best so far {text.seconds(best)} a step"

    def __enter__(self) -> "Progress":
        if sys.stderr is not None and sys.stderr.isatty():
            self._ticker.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._done.set()
        if self._ticker.ident is not None:
            self._ticker.join()

    def _tick(self) -> None:
        start = time.monotonic()
        if self._done.wait(_QUIET_SECONDS):
            return
        while True:
            line = f"Planning {self._name}: {time.monotonic() - start:.0f} s{self._status}"
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            if self._done.wait(_TICK_SECONDS):
                break
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
