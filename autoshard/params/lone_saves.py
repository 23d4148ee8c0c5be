"""Tracks whether a rank has saved its shards alone, until an error has told the user."""

from __future__ import annotations

import atexit
import os
import sys

_unreported: dict[SaveRecord, str] = {}  # with the error message


class SaveRecord:
    """A save record says whether this rank has pickled one model's shards since that model's last call."""

    def __init__(self) -> None:
        self.has_pickled = False

    def fail_at_exit(self, message: str) -> None:
        """Make the process fail when it ends, unless `clear` is called first."""
        _unreported[self] = message

    def clear(self) -> None:
        self.has_pickled = False
        _unreported.pop(self, None)


@atexit.register
def exit_if_unreported() -> None:
    """Fail a job that ends with a file of one rank's shards that no later call has reported."""
    for message in _unreported.values():
        sys.stdout.flush()
        print(f"AutoshardError: {message}", file=sys.stderr, flush=True)
        os._exit(1)  # Python ignores an exception at this point
