"""Reads and writes the text files that users name."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from autoshard.errors import AutoshardError
from autoshard.limits import MOST_FILE_MIB, TOO_DEEP, is_too_deep

FilePath = str | os.PathLike[str]


def _checked(path: FilePath, what: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise AutoshardError(f"The path of the {what} must name a file, and {path!r} does not.")
    return Path(os.path.expanduser(path))


def read_bytes(path: FilePath, what: str) -> bytes:
    """Refuses a file beyond the limit for its kind, such as weights that were passed for a config."""
    target, most = _checked(path, what), MOST_FILE_MIB[what]
    if target.stat().st_size <= most * 2**20:
        with target.open("rb") as file:
            if len(data := file.read(most * 2**20 + 1)) <= most * 2**20:  # a pipe has no size
                return data
    raise AutoshardError(f"The {what} {path} is too large: the limit is {most} MiB. Check that it is the right file.")


def read_json(path: FilePath, what: str, remedy: str) -> Any:
    """Reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark."""
    try:
        data = json.loads(read_bytes(path, what))
        if is_too_deep(data):
            raise RecursionError
        return data
    except RecursionError:
        raise AutoshardError(f"The {what} {path} is not JSON that can be read: it is {TOO_DEEP}. {remedy}") from None
    except OSError as error:
        raise AutoshardError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise AutoshardError(f"The {what} {path} is cut short or is not JSON ({error}). {remedy}") from error


def write_text(path: FilePath, what: str, text: str) -> None:
    with replacing(path, what) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


@contextlib.contextmanager
def replacing(path: FilePath, what: str) -> Iterator[BinaryIO]:
    """Write a file whole or not at all, so that a failure leaves an older one as it was."""
    target = _checked(path, what)
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            with target.open("wb") as file:
                yield file
            return
        target = target.resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                with contextlib.suppress(OSError):  # not every file system has permissions
                    shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise AutoshardError(f"Cannot write the {what} to {path}: {error.strerror}. Choose another path.") from error
