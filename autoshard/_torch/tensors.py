"""Changing what a tensor holds while it keeps its identity, and looking inside a DTensor and its placements."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.placement_types import Placement, _StridedShard

local_of = operator.attrgetter("_local_tensor")
norms_of = torch._foreach_norm  # of each tensor in a list, given the order and the dtype to compute in


def become(tensor: Tensor, content: Tensor) -> None:
    """Like `tensor.data = content`, but also from meta, and between DTensors. Attributes and hooks stay.

    `torch.utils.swap_tensors` would drop both, and it refuses the weights of an RNN, which has weak references to them.
    """
    if type(content) is Tensor and not tensor.is_meta:
        tensor.data = content
        return
    other = content.detach().requires_grad_(tensor.requires_grad)
    if type(other) is not Tensor:
        for name in ("_local_tensor", "_spec"):
            setattr(tensor, name, getattr(other, name))
    torch._C._swap_tensor_impl(tensor, other)
    inherit(tensor, tensor)


def inherit(replacement: Tensor, tensor: Tensor) -> None:
    """Give `replacement` the tensor's attributes and gradient hooks."""
    vars(replacement).update(vars(tensor))
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(replacement, name, hooks)


def versioned_like(owner: Tensor, content: Tensor) -> Tensor:
    """A plain alias of `content` whose version moves whenever that of `owner`, a DTensor, does."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        alias = owner.detach()
        alias.data = content
    return alias


def dtensor_like(model: Tensor, local: Tensor) -> Tensor:
    return type(model)(local, model._spec, requires_grad=False)  # type: ignore[attr-defined, call-overload]


def leave_earlier_graphs(parameter: Tensor) -> None:
    """While a loss is alive, autograd reuses its node for the parameter, which checks gradients against the old shape.

    It lets go of that node only when the parameter's dtype changes.
    """
    content = parameter.data
    parameter.data = content.new_empty(0, dtype=torch.float32 if content.dtype == torch.float64 else torch.float64)
    parameter.data = content


def assert_on_device(condition: Tensor, message: str) -> None:
    """Queue an assertion that a boolean scalar is true. The host does not wait, and fails in some later CUDA call."""
    torch._assert_async(condition, message)


def strided_shard(dim: int, pieces: int) -> Any:
    return _StridedShard(dim, split_factor=pieces)


def is_strided(placement: object) -> bool:
    return isinstance(placement, _StridedShard)


def split_factor(placement: Placement) -> int:
    return int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
