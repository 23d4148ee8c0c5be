"""Times the phases of planning, and shows the current one on a terminal once the work has taken a while."""

from __future__ import annotations

import sys
import threading
import time
from types import TracebackType

_QUIET_SECONDS = 2.0


class Progress:
    """A progress display times the phases of planning. Call it with the name of each phase as that begins."""

    def __init__(self, visible: bool = True) -> None:
        self.timings: dict[str, float] = {}
        self._phase, self._began = "", time.perf_counter()
        self._since = self._began
        self._done = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True) if visible and sys.stderr.isatty() else None

    def __call__(self, phase: str) -> None:
        now = time.perf_counter()
        if self._phase:
            self.timings[self._phase] = self.timings.get(self._phase, 0.0) + now - self._since
        self._phase, self._since = phase, now

    def __enter__(self) -> Progress:
        if self._painter:
            self._painter.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self("")
        self._done.set()
        if self._painter:
            self._painter.join()

    def _paint(self) -> None:
        if self._done.wait(_QUIET_SECONDS):
            return
        while not self._done.wait(0.25):
            print(
                f"\r\033[Kautoshard: {self._phase} ({time.perf_counter() - self._began:.0f} s)",
                end="",
                file=sys.stderr,
                flush=True,
            )
        print("\r\033[K", end="", file=sys.stderr, flush=True)
