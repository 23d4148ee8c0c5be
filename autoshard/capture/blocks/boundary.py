"""The op that marks where a traced block begins and ends, and that stands for the whole of a block that is not traced.

None of these ops outlives the conversion of the graph.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard._torch.inspection import is_recording, spelling, unwatched

_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("block_boundary(Tensor[] tensors, int block, str side, bool backward) -> Tensor[]")
BOUNDARY = torch.ops.autoshard.block_boundary.default
ENTER, EXIT, WHOLE = "enter", "exit", "whole"  # the sides
Pattern = tuple[bool, ...]  # which of some tensors have a gradient


class TensorMeta(NamedTuple):
    """Holds all that Python can learn of a traced tensor: its shape, strides, dtype and device."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...] | None  # None for a contiguous one
    offset: Any
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> TensorMeta:
        about = tensor.dtype, tensor.device, tensor.requires_grad
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), *about)

    def key(self) -> Hashable:
        return *map(spelling, (*self.shape, *(self.strides or ()), self.offset)), *self[3:]

    def empty(self) -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        if spelling(self.offset) == 0:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        room = self.offset + 1 + sum(size * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return torch.empty(room, dtype=self.dtype, device=self.device).as_strided(self.shape, self.strides, self.offset)


_results: contextvars.ContextVar[Sequence[TensorMeta]] = contextvars.ContextVar("results")  # of the op being called
torch.library.register_fake(BOUNDARY, lambda *args: [form.empty() for form in _results.get()], lib=_library)


@dataclass(eq=False)
class BlockBoundary:
    """A boundary marks a traced block's entry or exit, or stands for a copy, and notes which gradients cross it."""

    block: int
    side: str
    inputs: Sequence[TensorMeta]
    results: Sequence[TensorMeta]
    route: Callable[[Pattern], Pattern] = tuple  # from the results that get a gradient to the inputs that do
    received: Pattern = ()  # stays empty if no gradient arrives
    sent: Pattern = ()

    def apply(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        with unwatched(), torch.enable_grad():
            return _BoundaryFunction.apply(self, *tensors)

    def emit(self, tensors: Sequence[Tensor], results: Sequence[TensorMeta], backward: bool) -> list[Tensor]:
        token = _results.set(results)
        try:
            return BOUNDARY(list(tensors), self.block, self.side, backward)
        finally:
            _results.reset(token)


class _BoundaryFunction(torch.autograd.Function):
    """Emits a block's boundary op in forward, and its mirror image in backward."""

    @staticmethod
    def forward(ctx: Any, boundary: BlockBoundary, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = boundary.emit(tensors, boundary.results, backward=False)
        ctx.boundary = boundary
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for t, form in zip(results, boundary.results, strict=True) if not form.requires_grad)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        boundary, given = ctx.boundary, [grad for grad in grads if grad is not None]
        if boundary.received or not is_recording():
            raise RuntimeError("forward takes a gradient through a block that is not traced in line")
        if not given:
            return (None,) * (1 + len(boundary.inputs))
        boundary.received = tuple(grad is not None for grad in grads)
        boundary.sent = boundary.route(boundary.received)
        with unwatched():
            if boundary.side == WHOLE:
                pairs = zip(boundary.inputs, boundary.sent, strict=True)
                forms = [form._replace(strides=None) for form, sent in pairs if sent]
            else:
                forms = [TensorMeta.of(grad) for grad in given]
            made = iter(boundary.emit(given, forms, backward=True))
        return None, *(next(made) if sent else None for sent in boundary.sent)
