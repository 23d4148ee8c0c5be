"""Makes the process fail at its exit if it has lost data and no error has told the user."""

import atexit
import os
import sys
from collections.abc import Hashable

_messages: dict[Hashable, str] = {}


def add(failure: Hashable, message: str) -> None:
    """Make the process fail with this message when it ends, unless `discard` is called first."""
    _messages[failure] = message


def discard(failure: Hashable) -> None:
    _messages.pop(failure, None)


def has(failure: Hashable) -> bool:
    return failure in _messages


@atexit.register
def exit_if_any() -> None:
    for message in _messages.values():
        sys.stdout.flush()
        print(f"AutoshardError: {message}", file=sys.stderr, flush=True)
        os._exit(1)  # Python ignores an exception at this point
