"""What a call of the model is, apart from its tensors' sizes and the Python values that forward reads."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autoshard._torch.attention_choice import allowed_kernels
from autoshard._torch.autograd import any_autocast
from autoshard.capture.tree import Structure
from autoshard.graph.sizes import Shape

_requires_grad, _dtype = operator.attrgetter("requires_grad"), operator.attrgetter("dtype")


class Signature(NamedTuple):
    """A signature is a call without its tensors' sizes. Calls with the same one can share a trace."""

    structure: Structure
    tensors: list[tuple[Any, ...]]
    training: bool
    grad: bool
    autocast: torch.dtype | bool
    trainable: bytes
    dtypes: list[torch.dtype]  # of the parameters
    attention_kernels: str
    whole_step: bool = False  # whether it is `forward_backward`, with microbatches or stages

    def show_modes(self) -> str:
        """Text for people, the same in every process."""
        modes = ["train" if self.training else "eval"]
        if not self.grad:
            modes.append("no_grad")
        if self.whole_step:
            modes.append("forward_backward")
        if self.autocast:
            modes.append(f"autocast {self.autocast}")
        modes.append(f"{sum(self.trainable)} trainable [{hashlib.sha1(self.trainable).hexdigest()[:6]}]")
        return ", ".join(modes)


class Request(NamedTuple):
    """A request is one rank's call of the model."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    given: list[Tensor]  # the tensors among those
    signature: Signature
    shapes: tuple[Shape, ...]  # of the tensors


def signature_of(
    model: nn.Module, device: torch.device, structure: Structure, given: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Signature:
    return Signature(
        structure,
        [(t.ndim, t.dtype, t.requires_grad, t.layout, type(t) is DTensor and t.placements) for t in given],
        model.training,
        torch.is_grad_enabled(),
        any_autocast() and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        bytes(map(_requires_grad, parameters)),
        list(map(_dtype, parameters)),
        allowed_kernels(device),
    )
