"""Copies compiled code out of Inductor's cache and back into it, and starts Inductor's slow preparations early."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

_LOCK_SECONDS = 600
_probes: list[threading.Thread] = []


class CompiledFiles(NamedTuple):
    """Holds what Inductor has stored for one graph."""

    artifacts: bytes  # as `torch.compiler.save_cache_artifacts` gives them, with any Triton kernels
    libraries: dict[str, bytes]  # its C++ kernels, by their paths in Inductor's folder


def _folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


@contextlib.contextmanager
def host_lock(name: str) -> Iterator[None]:
    """Hold a lock among the processes that share Inductor's folder. It only saves work, so the wait is bounded."""
    lock = filelock.FileLock(_folder() / "locks" / f"{name}.lock")
    with contextlib.suppress(OSError):  # which a timeout is too
        lock.acquire(timeout=_LOCK_SECONDS)
    try:
        yield
    finally:
        lock.release()


def disabled() -> contextlib.AbstractContextManager[Any]:
    from torch._inductor import config

    return config.patch(fx_graph_cache=False)


@contextlib.contextmanager
def recording(tag: str) -> Iterator[Callable[[Any], CompiledFiles | None]]:
    """Inside, `tag` is part of Inductor's keys. This yields a function that collects a compiled graph's files."""
    from torch.compiler._cache import CacheArtifactManager

    settings: Any = torch.compiler.config
    with CacheArtifactManager.with_fresh_cache(), settings.patch(cache_key_tag=settings.cache_key_tag + tag):
        yield _collect


def _collect(compiled: Any) -> CompiledFiles | None:
    if (saved := torch.compiler.save_cache_artifacts()) is None:  # the user has turned Inductor's caches off
        return None
    wrapper = sys.modules.get(f"torch._inductor.runtime.compile_tasks.{getattr(compiled, 'cache_key', '')}")
    extensions = [getattr(item, "__self__", None) for item in getattr(wrapper, "__dict__", {}).values()]
    paths = sorted({Path(file) for module in extensions if (file := getattr(module, "__file__", None))})
    root = _folder()
    libraries = [path for path in paths if path.is_relative_to(root) and path.is_file()]
    return CompiledFiles(saved[0], {str(path.relative_to(root)): path.read_bytes() for path in libraries})


def restore(files: CompiledFiles) -> None:
    from torch._inductor.codecache import write_atomic

    for name, data in files.libraries.items():
        if not (path := _folder() / name).is_file() or path.read_bytes() != data:
            write_atomic(str(path), data, make_dirs=True)
    torch.compiler.load_cache_artifacts(files.artifacts)


@functools.cache
def start_warm_up(device_type: str) -> None:
    """Start what the first compilation would wait for, so that it overlaps with planning.

    For a GPU that is the pool of Triton workers. For an x86 CPU it is the test programs for its sets of vector
    instructions. A trace must call `finish_warm_up` first, since it patches Python for all threads.
    """
    from torch._inductor import async_compile, cpu_vec_isa

    def probe(instructions: Any) -> None:
        with contextlib.suppress(Exception):  # the compilation meets the same error, and reports it
            bool(instructions)

    if device_type != "cpu":
        async_compile.maybe_warm_pool()
        return
    present = set(cpu_vec_isa.x86_isa_checker())
    for instructions in cpu_vec_isa.supported_vec_isa_list:
        if present.issuperset(str(instructions).split()):
            _probes.append(threading.Thread(target=probe, args=(instructions,)))
            _probes[-1].start()


def finish_warm_up() -> None:
    while _probes:
        _probes.pop().join()
