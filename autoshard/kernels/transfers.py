"""Copies between a device and pinned host memory, which run beside compute until they are waited for.

Whoever starts a copy keeps both tensors alive until the wait. On a CPU mesh the device's memory is the host's, and a
copy is finished at once.
"""

from __future__ import annotations

import functools
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Wait = Callable[[bool], None]  # orders later kernels after the copy. Given True, it blocks the host until then
_pinned: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages that `pinned_like` has made


class _PinnedMemory(mmap.mmap):
    """Holds host memory that is registered with CUDA. Torch's own pinned tensors round up to a power of two."""

    unregister: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.unregister is not None:
            self.unregister()


def pinned_like(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty contiguous host tensor of exactly that size, for one that stays on the host for long."""
    if device.type != "cuda" or not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory, runtime = _PinnedMemory(-1, tensor.nbytes, mmap.MAP_PRIVATE), torch.cuda.cudart()
    host = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).data
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), tensor.nbytes, 0))
    memory.unregister = functools.partial(runtime.cudaHostUnregister, host.data_ptr())
    _pinned.add(host.untyped_storage())
    return host


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor itself if that device can copy it asynchronously, and otherwise a copy that it can."""
    if device.type != "cuda" or tensor.untyped_storage() in _pinned:
        return tensor
    return pinned_like(tensor, device).copy_(tensor)


@functools.cache
def _stream(device: torch.device, to_host: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_copy(target: Tensor, source: Tensor) -> Wait:
    """The copy follows all that the device has been given so far. Each direction has a stream of its own."""
    if target.is_cpu and source.is_cpu:
        target.copy_(source)
        return lambda on_host: None
    device = source.device if target.is_cpu else target.device
    stream = _stream(device, target.is_cpu)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    done = stream.record_event()
    return lambda on_host: done.synchronize() if on_host else torch.cuda.current_stream(device).wait_event(done)


def finish_loads(device: torch.device) -> None:
    """Block until the device has read all that it was to load, so that the host may change that again."""
    if device.type == "cuda":
        _stream(device, False).synchronize()


def _started(target: Tensor, source: Tensor) -> Tensor:
    vars(target)["_wait"] = start_copy(target, source)
    return target


def load(host: Tensor, device: torch.device) -> Tensor:
    """Start copying to the device. `wait` must get the result before anything reads it."""
    return _started(torch.empty_like(host, device=device), host)


def offload(tensor: Tensor) -> Tensor:
    """Start copying to memory from torch's pinned pool, for a tensor that stays there for less than a step."""
    return _started(torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda), tensor)


def wait(result: Tensor, source: Tensor, on_host: bool) -> Tensor:
    """Return the result of `load` or `offload`. It takes the source too, so that a graph keeps that alive."""
    vars(result).pop("_wait")(on_host)
    return result
