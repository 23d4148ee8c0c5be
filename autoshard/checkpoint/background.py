"""Runs one save at a time on a thread of its own, and makes sure that its failure is not missed."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from autoshard import unreported

_latest: dict[Path, _SaveFuture] = {}  # the latest background save to each folder, unless it has succeeded


class _SaveFuture(Future[None]):
    """A future whose failure counts as reported once its outcome has been asked for."""

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        unreported.discard(self)
        return error


def wait_for_save() -> None:
    """Return once no save of this process is in progress. Its error, if it has one, stays with its future."""
    for folder, future in list(_latest.items()):
        if Future.exception(future) is None or not unreported.has(future):
            del _latest[folder]


def in_background(folder: Path, write: Callable[[], None]) -> Future[None]:
    """Python waits for the thread before it exits. The future cannot be cancelled, since other ranks write too."""

    def run(work: list[Callable[[], None]]) -> None:
        try:
            work.pop()()  # so that the copies are freed before the next save makes its own
        except BaseException as error:
            logging.getLogger("autoshard").error(f"autoshard.async_save failed: {error}")
            unreported.add(future, f"an async_save failed. {error}")
            future.set_exception(error)
        else:
            future.set_result(None)

    future = _SaveFuture()
    future.set_running_or_notify_cancel()
    supersede(folder)
    _latest[folder] = future
    threading.Thread(target=run, args=([write],), name="autoshard save", daemon=False).start()
    return future


def supersede(folder: Path) -> None:
    """A later save takes over the folder, so an earlier one's failure has lost nothing."""
    unreported.discard(_latest.pop(folder, None))
