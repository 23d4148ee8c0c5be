"""What it takes to put off a traced call: a tensor to stand for its result, and a way to try it unseen by the trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
_UNPREDICTABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BY_ADDRESS = {
    aten.as_strided,
    aten.as_strided_,
    aten.as_strided_copy,
    aten.as_strided_scatter,
    aten.set_,
    aten.resize_,
}


class MetadataTensor(Tensor):
    """A tensor with a shape, strides, a dtype and a device, but neither values nor a place in the traced graph."""

    @classmethod
    def make(
        cls, shape: Sequence[Any], strides: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool
    ) -> Self:
        # Torch computes the storage's size, and with symbolic sizes a tracer would record that arithmetic.
        is_symbolic = any(type(size) is not int for size in (*shape, *(strides or ())))
        with disable_proxy_modes_tracing() if is_symbolic else contextlib.nullcontext():
            return Tensor._make_wrapper_subclass(  # type: ignore[return-value]
                cls, shape, strides, dtype=dtype, device=device, requires_grad=requires_grad
            )


def is_plain_autograd() -> bool:
    """False under inference mode and torch.func's transforms, which treat tensors from outside them differently."""
    return not torch.is_inference_mode_enabled() and not torch._C._are_functorch_transforms_active()


def is_in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Inside, ops run on the trace's fake tensors and are not recorded."""
    mode = torch._guards.detect_fake_mode()
    assert mode is not None
    # Torch's cache of results costs more than it saves here, since callers keep their own.
    with _disable_current_modes(), mode, mock.patch.object(mode, "cache_enabled", False):
        yield


def _writes_unseen(func: Any, args: Sequence[Any]) -> bool:
    """Whether an op changes an argument without raising its version, as batch norm does its running statistics."""
    formals = func._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False))
    if given.get("running_mean") is not None and given.get("training", True) and "no_" not in func.__name__:
        return True
    return any(formal.is_write and not formal.is_out for formal in formals[1:])


class OnlyPredictableOps(TorchDispatchMode):
    """Raises before an op runs that is not aten's, is random, reads by address, or has a shape that values decide.

    It also raises for an op whose writes cannot be told from its arguments afterwards.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.index.Tensor:
            allowed = all(index is None or index.dtype in (torch.int32, torch.int64) for index in args[1])
        else:
            allowed = _UNPREDICTABLE.isdisjoint(func.tags) and func.overloadpacket not in _BY_ADDRESS
        allowed = allowed and not _writes_unseen(func, args)
        if not allowed or (func.namespace not in ("aten", "prim") and "autoshard.linear" not in str(func)):
            raise NotImplementedError(f"{func} is not predictable")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watched_autograd_functions(wrapper: Callable[..., Any], started: Callable[[], None]) -> Iterator[None]:
    """Torch function modes do not see `Function.apply(...)`. Inside, it calls `wrapper(apply, ...)`.

    A method that was looked up earlier escapes that. So each call also runs `started`, once autograd has its inputs.
    """
    original = vars(torch.autograd.Function)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original.__get__(None, cls), *args, **kwargs)

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)):
        BackwardCFunction.__init__ = lambda context: started()  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            del BackwardCFunction.__init__


def is_held_by_torch(tensor: Tensor) -> bool:
    """Whether C++ refers to it, as autograd does to the inputs of a call."""
    with torch._C.DisableTorchFunction():
        return tensor._use_count() > 1  # type: ignore[attr-defined]
