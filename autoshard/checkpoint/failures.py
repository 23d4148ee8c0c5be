"""Turns whatever goes wrong in a checkpoint's folder into an error that names the path, the cause and a remedy."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import torch

from autoshard._torch.checkpoint import DamageError
from autoshard.errors import AutoshardError

_MAKE_ROOM = "Make room or choose another path. A save needs room beside the checkpoint that it replaces."
_NOT_A_FOLDER = "Part of the path is not a folder. Choose another path."
_REMEDIES = {
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.ENOTDIR: _NOT_A_FOLDER,
    errno.EEXIST: _NOT_A_FOLDER,
    errno.ENOENT: "All ranks must see the same folder.",
}


@contextlib.contextmanager
def while_writing(path: Path) -> Iterator[None]:
    try:
        yield
    except AutoshardError:
        raise
    except Exception as error:
        # torch.save hides a failed write behind an error of its own, which says "unexpected pos".
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is None:
            raise AutoshardError(f"Cannot write the checkpoint to {path}. {type(error).__name__}: {error}") from error
        remedy = _REMEDIES.get(cause.errno or 0, "Choose a path that every rank can write to.")
        raise AutoshardError(f"Cannot write the checkpoint to {path}: {cause.strerror or cause}. {remedy}") from error


@contextlib.contextmanager
def while_reading(path: Path) -> Iterator[None]:
    try:
        yield
    except AutoshardError:
        raise
    except DamageError as error:
        raise AutoshardError(
            f"The checkpoint at {path} is corrupt: {error}. Nothing was loaded. Copy it again, or load an earlier one."
        ) from error
    except (OSError, MemoryError, ImportError, torch.OutOfMemoryError) as error:  # these do not show it to be damaged
        raise AutoshardError(f"The checkpoint at {path} cannot be read. {type(error).__name__}: {error}") from error
    except Exception as error:
        raise AutoshardError(f"The checkpoint at {path} is corrupt. {type(error).__name__}: {error}") from error
