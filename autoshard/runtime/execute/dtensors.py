"""Under `dtensor_params`, hands the compiled graphs plain shards, and the parameters DTensor gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from autoshard._torch.tensors import dtensor_like, local_of, versioned_like
from autoshard.graph.sizes import Shape
from autoshard.params.redistribute import trim
from autoshard.runtime.execute.grad_accumulator import GradAccumulator

# A graph keeps its inputs for as long as the user keeps its loss, so all of a parameter's calls share one padded copy.
_padded_copies = WeakIdKeyDictionary()
_unwrapped = WeakIdKeyDictionary()  # its keys are the shards that graphs still hold


def unwrap_parameters(tensors: list[Tensor], shapes: Sequence[Shape]) -> None:
    """Replace the parameters, which come first, by their shards padded to `shapes`."""
    for index, shape in enumerate(shapes):
        parameter = tensors[index]
        shard = tensors[index] = versioned_like(parameter, _padded(parameter, shape))
        shard.owner = _Owner(parameter)  # type: ignore[attr-defined]
        _unwrapped[shard] = None


def aliases_in_graphs(local: Tensor) -> int:
    """How many of the tensors that `unwrap_parameters` has made are alive, and share this one's memory."""
    return sum(shard.untyped_storage() is local.untyped_storage() for shard in list(_unwrapped))


def parameter_of(shard: Any) -> Tensor:
    """For a shard that `unwrap_parameters` has made."""
    return shard.owner.parameter


def stored_in(tensor: Any) -> Tensor:
    """The plain tensor that holds a parameter's values, given the parameter or what `unwrap_parameters` made of it."""
    tensor = tensor.owner.parameter if isinstance(vars(tensor).get("owner"), _Owner) else tensor
    return local_of(tensor) if isinstance(tensor, DTensor) else tensor


def gradient_for(parameter: Tensor, padded: Tensor) -> Tensor:
    return dtensor_like(parameter, trim(padded, local_of(parameter).shape).contiguous())


def _padded(parameter: Tensor, shape: Shape) -> Tensor:
    local = local_of(parameter)
    if local.shape == shape:
        return local
    padded = _padded_copies.get(parameter)
    if padded is None or (padded.shape, padded.dtype) != (shape, local.dtype):
        with torch.inference_mode(False):
            padded = _padded_copies[parameter] = local.new_zeros(shape)
    padded[tuple(map(slice, local.shape))] = local
    return padded


def drop_padded_copies(parameters: Sequence[Tensor]) -> None:
    """For parameters whose layouts change."""
    for parameter in parameters:
        _padded_copies.pop(parameter, None)


@dataclass(frozen=True)
class _Owner:
    """Stands for a DTensor parameter where a plain one is expected."""

    parameter: Tensor

    @property
    def grad(self) -> Tensor | None:
        return None if self.parameter.grad is None else local_of(self.parameter.grad)


class DTensorGradAccumulator(GradAccumulator):
    """This accumulator is given plain shards, and finishes the gradients of their DTensor parameters."""

    def add(self, parameter: Any, axes: tuple[int, ...]) -> None:
        super().add(parameter.owner, axes)
