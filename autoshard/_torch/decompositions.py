"""Torch's own decompositions, and a dry run that tells which ops one of them would call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from autoshard._torch.symbols import example_of


def torch_decompositions() -> dict[Any, Callable[..., Any]]:
    """Those of the aten ops that return new tensors and change none."""
    return {
        op: function
        for op, function in decomposition_table.items()
        if is_overload(op) and op.namespace == "aten" and not op.is_view and not op._schema.is_mutable
        if all("Tensor" in str(result.type) for result in op._schema.returns)
    }


def is_overload(op: Any) -> TypeGuard[torch._ops.OpOverload]:
    return isinstance(op, torch._ops.OpOverload)


def overload_of(op: Any) -> Any:
    """The OpOverload behind what `torch.library.custom_op` returns, or behind a `torch.ops` name with one overload."""
    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if isinstance(op, torch._ops.OpOverloadPacket) and len(names := op.overloads()) == 1:
        return getattr(op, names[0])
    return op


class _Recorder(TorchDispatchMode):
    """Notes each op that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.add(func)
        return func(*args, **(kwargs or {}))


def _on_meta(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        shape, strides = ([example_of(size) for size in sizes] for sizes in (item.shape, item.stride()))
        return torch.empty_strided(shape, strides, dtype=item.dtype, device="meta")
    return torch.device("meta") if isinstance(item, torch.device) else example_of(item)


def ops_called(function: Callable[..., Any], args: Any, kwargs: Any) -> set[Any] | None:
    """Runs the function on meta tensors, unseen by any trace in progress. None if it fails on them."""
    with _disable_current_modes():
        try:
            args, kwargs = _pytree.tree_map(_on_meta, (args, kwargs))
            with _Recorder() as recorder:
                function(*args, **kwargs)
        except Exception:  # a decomposition may need values or refuse these arguments, in any way it likes
            return None
    return recorder.ops
