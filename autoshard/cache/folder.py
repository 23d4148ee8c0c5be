"""A folder of entries that any number of processes may read, write and evict at once."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import platform
import re
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import platformdirs
import torch

import autoshard_solver
from autoshard.errors import refuse

CacheOption = bool | str | os.PathLike[str] | None
MOST_BYTES = 4 * 2**30
_OURS = re.compile(r"[0-9a-f]{64}\.(plan|code)(\.\w+\.tmp)?")  # nothing else in the folder is ever removed
_LIBRARIES = ("highspy", "numpy", "pulp", "sympy")


@dataclass(frozen=True)
class CacheFolder:
    """Stores bytes by name. Each file starts with a hash of its name and contents, so a damaged one is a miss."""

    path: Path

    def get(self, name: str) -> bytes | None:
        """Entries hold pickles and machine code, so a file that belongs to another user is a miss too."""
        try:
            with open(self.path / name, "rb") as file:
                if os.fstat(file.fileno()).st_uid != os.getuid():
                    return None
                checksum, data = file.read(32), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(self.path / name)
        return data if checksum == _checksum(name, data) else None

    def put(self, name: str, data: bytes) -> None:
        """Write an entry by a rename, so that no reader sees a part of it. Training goes on if that fails."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(".tmp", f"{name}.", self.path)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(name, data) + data)
                os.replace(draft, self.path / name)
            finally:
                Path(draft).unlink(missing_ok=True)
            self._evict()
        except OSError as error:
            _say_unwritable(self.path, error.strerror)

    def _evict(self) -> None:
        """Remove the least recently used entries beyond the limit, including drafts that a killed process left."""
        entries, total = [], 0
        for path in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(path.name):
                    entries.append((path.stat(), path))
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > MOST_BYTES:
                path.unlink(missing_ok=True)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


@functools.cache
def _say_unwritable(path: Path, cause: str) -> None:
    logging.getLogger("autoshard").warning(
        f"autoshard cannot write to its cache in {path} ({cause}), so the next launch will plan and compile again. "
        "Set AUTOSHARD_CACHE_DIR to another folder, or pass cache=False."
    )


def cache_folder(option: object) -> CacheFolder | None:
    """Return the folder that the `cache` option names, or None if caching is off."""
    if option is False:
        return None
    if option is None or option is True:
        option = os.environ.get("AUTOSHARD_CACHE_DIR") or platformdirs.user_cache_dir("autoshard")
    if not isinstance(option, str | os.PathLike) or not os.fspath(option) or "\0" in os.fspath(option):
        refuse("cache", option, "the path of a folder, True for the default one, or False")
    return None if os.fspath(option) == os.devnull else CacheFolder(Path(os.path.expanduser(option)).absolute())


@functools.cache
def software_digest() -> str:
    """A hash of autoshard's own source, and of the versions of what it plans and compiles with."""
    versions = torch.__version__, torch.version.git_version, platform.python_version(), platform.machine()
    digest = hashlib.sha256(repr([*versions, *map(metadata.version, _LIBRARIES)]).encode())
    for package in (Path(__file__).parent.parent, Path(autoshard_solver.__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    """Return the key of something that depends on the software and on these parts, whose reprs must be complete."""
    return hashlib.sha256(repr((software_digest(), parts)).encode()).hexdigest()
