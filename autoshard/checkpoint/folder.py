"""A checkpoint's folder, which at every moment holds either the whole old checkpoint or the whole new one.

Each save writes data files under names of its own, and then replaces the index, which is one atomic rename. Whatever
goes wrong in the folder becomes an error that names the path, the cause and a remedy.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from autoshard._torch.checkpoint import INDEX, DamageError, Reading
from autoshard.errors import AutoshardError

_OURS = re.compile(r"autoshard-[0-9a-f]{12}-(\d+_\d+\.distcp|index)")
_MAKE_ROOM = "Make room or choose another path. A save needs room beside the checkpoint that it replaces."
_NOT_A_FOLDER = "Part of the path is not a folder. Choose another path."
_REMEDIES = {
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.ENOTDIR: _NOT_A_FOLDER,
    errno.EEXIST: _NOT_A_FOLDER,
    errno.ENOENT: "All ranks must see the same folder.",
}


class Draft:
    """A save in progress. The first rank makes and commits it, and every rank writes into `folder`.

    The folder stays locked until `held` closes, since two saves at once would each remove the other's files.
    """

    def __init__(self, path: Path, held: contextlib.ExitStack) -> None:
        self.path, self.prefix = path, f"autoshard-{secrets.token_hex(6)}-"
        # A new checkpoint grows beside its path, so that the path exists only once it can be loaded.
        self.folder = path if path.exists() else path.with_name(f".{path.name}.partial")
        if self.folder.exists():
            names = os.listdir(self.folder) if self.folder.is_dir() else [self.folder.name]
            if names and not any(map(_OURS.fullmatch, names)):
                raise AutoshardError(f"{self.folder} exists and is not a checkpoint. Choose a new or an empty folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock(held)
        self.index_folder = self.folder / f"{self.prefix}index"
        self.index_folder.mkdir()

    def _lock(self, held: contextlib.ExitStack) -> None:
        descriptor = os.open(self.folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AutoshardError(
                f"Another save to {self.path} is in progress. Save an ordinary model from one process only, and give "
                "each mesh a path of its own."
            ) from None
        except OSError:
            return  # the file system has no locks
        held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough if the process has forked

    def check(self, ranks: int) -> None:
        if len(list(self.folder.glob(f"{self.prefix}*.distcp"))) < ranks:
            raise AutoshardError(f"Some ranks' files did not arrive in {self.folder}. All must see the same folder.")

    def commit(self) -> None:
        _sync(self.folder)
        os.replace(self.index_folder / INDEX, self.folder / INDEX)
        _sync(self.folder)
        self.index_folder.rmdir()
        self._remove(own=False)
        if self.folder != self.path:
            os.rename(self.folder, self.path)
            _sync(self.path.parent)

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # the save's own error matters more, and the next save clears up
            self._remove(own=True)
            if self.folder != self.path and not os.listdir(self.folder):
                self.folder.rmdir()

    def _remove(self, own: bool) -> None:
        """This save's files, or those of earlier ones. Nothing else in the folder is touched."""
        for entry in list(self.folder.iterdir()):
            if _OURS.fullmatch(entry.name) and entry.name.startswith(self.prefix) == own:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems sync only files
            raise
    finally:
        os.close(descriptor)


def open_folder(path: Path) -> Reading:
    """Checks that every file is there, and as long as the index says."""
    if not (path / INDEX).is_file():
        cause = f"its index, {INDEX}, is missing" if path.is_dir() else "the folder does not exist"
        raise AutoshardError(f"There is no checkpoint at {path}: {cause}.")
    reading = Reading(path)
    for name, size in reading.file_sizes.items():
        if not (path / name).is_file():
            raise AutoshardError(f"The checkpoint at {path} is missing {name}. All ranks must see the same folder.")
        if (actual := (path / name).stat().st_size) < size:
            raise DamageError(f"{name} is truncated to {actual} of its {size} bytes, so no checksum can match")
    return reading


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
