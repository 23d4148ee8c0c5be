"""Times the phases of slow work, and reports the current one: on a terminal in place, and otherwise through logging."""

from __future__ import annotations

import logging
import sys
import threading
import time
from types import TracebackType

_QUIET_SECONDS = 2.0
_LOG_SECONDS = 10.0  # between two lines of a log
_SHOWN = {
    "trace": "tracing the model",
    "cache": "looking for a cached plan",
    "enumerate": "planning (listing strategies)",
    "solve": "planning (solving)",
    "simulate": "planning (simulating)",
    "lower": "building this rank's graphs",
}


class Progress:
    """A progress report is a context manager. Call it with the name of each phase as that begins."""

    def __init__(self, visible: bool = True, phase: str = "") -> None:
        self.timings: dict[str, float] = {}
        self._phase = self._shown = phase
        self._since = self._began = time.perf_counter()
        self._done = threading.Event()
        self._reporter = threading.Thread(target=self._report, daemon=True) if visible else None

    def __call__(self, phase: str) -> None:
        now = time.perf_counter()
        if self._phase:
            self.timings[self._phase] = self.timings.get(self._phase, 0.0) + now - self._since
        self._phase, self._shown, self._since = phase, phase or self._shown, now

    def __enter__(self) -> Progress:
        if self._reporter:
            self._reporter.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self("")
        self._done.set()
        if self._reporter:
            self._reporter.join()

    def _line(self) -> str:
        return f"autoshard: {_SHOWN.get(self._shown, self._shown)} ({time.perf_counter() - self._began:.0f} s)"

    def _report(self) -> None:
        if self._done.wait(_QUIET_SECONDS):
            return
        if sys.stderr.isatty():
            while not self._done.wait(0.25):
                print(f"\r\033[K{self._line()}", end="", file=sys.stderr, flush=True)
            print("\r\033[K", end="", file=sys.stderr, flush=True)
            return
        _log(self._line())
        while not self._done.wait(_LOG_SECONDS):
            _log(self._line())


def _log(line: str) -> None:
    """Log at level INFO. Few scripts turn that on, so it shows unless our logger has a higher level of its own."""
    logger = logging.getLogger("autoshard")
    if max(logger.level, logger.manager.disable + 1) > logging.INFO:
        return
    record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, line, (), None)
    if logger.hasHandlers():
        logger.handle(record)
    else:
        logging.StreamHandler().handle(record)
