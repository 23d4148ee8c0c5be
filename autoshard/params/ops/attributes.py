"""The functions that concern a `ShardedTensor` itself and not its values: its shape, `.data`, `.grad` and its hooks."""

from __future__ import annotations

import ctypes
import sys
import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoshard._torch.overrides import whole_tensors
from autoshard.errors import AutoshardError
from autoshard.params import optimizer_step
from autoshard.params.ops.gathered import is_torchs, name_of, refuse_in_trace, run_gathered
from autoshard.params.sharded_tensor import (
    GradientHook,
    Handler,
    ShardedTensor,
    as_whole,
    replaced,
    shard_like,
    shard_of,
    spec_of,
    with_spec,
)

_VIEW_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_USE_ADDRESSES = ("triton", "safetensors", "bitsandbytes")
_OF_THE_SHAPE = {"size", "nelement", "__len__", "ndimension", "stride", "dim_order"}
_OF_THE_SHARD = {
    *("element_size", "get_device", "storage", "untyped_storage", "storage_offset", "storage_type", "has_names"),
    *("is_floating_point", "is_complex", "is_signed", "is_contiguous", "is_conj", "is_neg", "is_inference"),
    *("is_pinned", "is_shared", "is_set_to", "_is_view", "_has_compatible_shallow_copy_type", "__hash__", "__dir__"),
    *("requires_grad_", "retain_grad", "detach_", "share_memory_", "record_stream"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"),
}


def rule(func: Any) -> Handler | None:
    name, access = name_of(func), getattr(func, "__name__", "")
    if access == "__set__":
        return {"data": _set_data, "grad": _set_grad, "_grad": _set_grad}.get(name, _on_shard)
    if access in ("__get__", "__delete__"):
        return None if name in _VIEW_ATTRIBUTES else _GETTERS.get(name, _on_shard) if access == "__get__" else _on_shard
    if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        return _autograd
    if not is_torchs(func):
        return None
    return _on_shard if name in _OF_THE_SHARD else _on_meta if name in _OF_THE_SHAPE else _METHODS.get(name)


def _on_shard(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    return func(torch.empty(args[0]._shard_spec.shape, device="meta"), *args[1:], **kwargs)


def _get_grad(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Autograd has left a plain shard there. It gets its type when Python first asks for it."""
    gradient = func(*args)
    if gradient is not None and "_is_gradient" not in vars(gradient) and gradient.layout == torch.strided:
        with_spec(gradient, args[0]._shard_spec)._is_gradient = True  # type: ignore[attr-defined]
    return gradient  # type: ignore[no-any-return]


def _fitted(owner: ShardedTensor, value: Tensor, attribute: str) -> Tensor:
    spec = owner._shard_spec
    if (shape := own.shape if (own := spec_of(value)) else value.shape) != spec.shape:
        raise AutoshardError(
            f"{spec.name}.{attribute} must have the whole shape {list(spec.shape)}, not {list(shape)}. Resize a model "
            "before auto_parallelize. To set this rank's shard alone, copy into to_local()."
        )
    return shard_like(spec, value).contiguous()


def _set_grad(func: Any, args: Any, kwargs: Any) -> None:
    owner, value = args
    if value is not owner.grad:  # as after `p.grad *= 2`
        func(owner, value if value is None else _fitted(owner, value, "grad"))


def _set_data(func: Any, args: Any, kwargs: Any) -> None:
    owner, value = args
    if isinstance(owner, ShardedTensor):
        shard_of(owner).data = _fitted(owner, value, "data")
    else:
        owner.data = as_whole(value)


def _get_data(func: Any, args: Any, kwargs: Any) -> Tensor:
    refuse_in_trace(args[0])
    data = with_spec(shard_of(args[0]).data, args[0]._shard_spec)
    data._is_data = True  # type: ignore[attr-defined]  # so a write to it needs no gradient
    return data


def _data_ptr(func: Any, args: Any, kwargs: Any) -> int:
    """The shard's address. A kernel that paired it with the whole size would read and write beyond the shard."""
    spec, frames = args[0]._shard_spec, [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    caller = next(frame for frame in frames if not frame.f_globals.get("__name__", "").startswith("autoshard."))
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    calls_kernels = any(caller.f_globals.get(name) is ctypes for name in caller.f_code.co_names)
    stepping = [frame.f_code.co_name for frame in frames if frame.f_globals is vars(optimizer_step)]
    if spec.is_sharded and (calls_kernels or package in _USE_ADDRESSES or stepping[:1] == ["_step"]):
        raise AutoshardError(
            f"{package} takes the address of {spec.name}, where this rank holds only a shard. Pass it full_tensor(), "
            "or to_local() if it works on each element by itself."
        )
    return shard_of(args[0]).data_ptr()


def _to_python(func: Any, args: Any, kwargs: Any) -> Any:
    """For the functions that read a tensor's memory without going through torch's ops."""
    spec, shard = args[0]._shard_spec, shard_of(args[0])
    whole = spec.gather(shard.detach(), f"{name_of(func)}()").requires_grad_(shard.requires_grad)
    result = func(whole, *args[1:], **kwargs)
    if spec.is_sharded and isinstance(result, np.ndarray):
        result.flags.writeable = False  # a write would not reach the shards
    return result


def _register_hook(func: Any, args: Any, kwargs: Any) -> Any:
    return func(args[0], GradientHook(args[0], *args[1:], **kwargs))


def _autograd(func: Any, args: Any, kwargs: Any) -> Any:
    """The outputs become whole, and the inputs become edges of the graph. So hooks run with whole tensors too."""
    is_grad = func is torch.autograd.grad
    inputs = args[1] if is_grad else () if func is Tensor.backward else kwargs["inputs"] or ()
    edges = [torch.autograd.graph.get_gradient_edge(item) if spec_of(item) else item for item in inputs]
    others = {key: value if key == "inputs" else replaced(value, as_whole) for key, value in kwargs.items()}
    outputs, materializes = replaced(args[0], as_whole), others.pop("materialize_grads", False)
    for item in inputs if not is_grad else ():
        if spec_of(item) and not item.is_leaf:
            item.retain_grad()
    with whole_tensors():
        found = func(outputs, **others | ({"inputs": edges} if edges else {}))
    if not is_grad:
        return None
    found = [torch.zeros_like(x) if g is None and materializes else g for g, x in zip(found, inputs, strict=True)]
    specs = map(spec_of, inputs)
    return tuple(with_spec(g.detach(), s) if s and g is not None else g for g, s in zip(found, specs, strict=True))


def _register_later_hook(func: Any, args: Any, kwargs: Any) -> Any:
    """For the hook that follows accumulation, which may run in a backward pass that our own code has started."""
    return func(args[0], whole_tensors()(*args[1:], *kwargs.values()))


def _view_as(func: Any, args: Any, kwargs: Any) -> Any:
    """`p.view_as(p)` is how hooks find the node that accumulates a parameter's gradient."""
    if len(args) < 2 or args[0] is not args[1]:
        return run_gathered(func, args, kwargs)
    return with_spec(func(*map(shard_of, args)), args[0]._shard_spec)


def _tensor(args: Any, kwargs: Any) -> ShardedTensor:
    return args[0] if args else kwargs["input"]  # type: ignore[no-any-return]


_GETTERS: dict[str, Handler] = {
    "shape": lambda func, args, kwargs: args[0]._shard_spec.shape,
    "ndim": lambda func, args, kwargs: len(args[0]._shard_spec.shape),
    "nbytes": lambda func, args, kwargs: args[0]._shard_spec.shape.numel() * args[0].itemsize,
    "data": _get_data,
    "grad": _get_grad,
    "_grad": _get_grad,
}
_METHODS: dict[str, Handler] = {
    "dim": _GETTERS["ndim"],
    "numel": lambda func, args, kwargs: _tensor(args, kwargs)._shard_spec.shape.numel(),
    "data_ptr": _data_ptr,
    **dict.fromkeys(("tolist", "numpy", "__array__", "__dlpack__"), _to_python),
    **dict.fromkeys(("view_as", "expand_as"), _view_as),
    "register_hook": _register_hook,
    "register_post_accumulate_grad_hook": _register_later_hook,
}
