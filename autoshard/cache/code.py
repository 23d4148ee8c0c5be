"""Keeps the code that Inductor has compiled, since its own cache lies in the temporary folder and has no checksums.

An entry is only ever copied back into Inductor's cache. Inductor's own key then decides whether the code is used. That
key covers the graph, the compiler's settings and the hardware, and `compile_cached` adds what it leaves out.
"""

from __future__ import annotations

import contextlib
import contextvars
import pickle
from collections.abc import Callable, Sequence

import torch

from autoshard._torch import inductor_cache
from autoshard._torch.inductor import Compiled
from autoshard.cache.folder import CacheFolder, key_of

# The running model's cache. It cannot be an argument, since loop bodies and experts are compiled from inside an op.
current_cache: contextvars.ContextVar[CacheFolder | None] = contextvars.ContextVar("current_cache", default=None)


def compile_cached(run_inductor: Callable[[], Compiled], description: str, examples: Sequence[int]) -> Compiled:
    """Compile a graph, or load an earlier launch's code. `examples` are the values of its symbols, if it has any."""
    tag = key_of(description)
    if (cache := current_cache.get()) is None:
        with inductor_cache.disabled():
            return run_inductor()
    processor = sorted(torch.cpu.get_capabilities().items())  # C++ kernels are built for it, and nodes may share a home
    name = f"{key_of(tag, examples, processor)}.code"
    with contextlib.ExitStack() as stack:
        # One rank of a host compiles, with all cores. The others that need the same code wait, and then load it.
        if (entry := cache.get(name)) is None:
            stack.enter_context(inductor_cache.host_lock(name))
            entry = cache.get(name)
        stored = None if entry is None else pickle.loads(entry)
        if stored is not None:
            stack.close()
            inductor_cache.restore(stored)
        with inductor_cache.recording(tag) as collect_files:
            compiled = run_inductor()
            files = collect_files(compiled)
        if files is not None and files != stored:  # Inductor's key may have missed, so a hit can be out of date
            cache.put(name, pickle.dumps(files))
    return compiled
