"""Keeps users from reading a gradient that lacks a part.

If forward computes one output from another, as a loss from logits, the gradient that flows between the two exists only
inside the compiled backward graph. So autograd gets an edge between them, along which a stand-in for that part travels.
Autograd can add to the stand-in. A hook, `retain_grad` or the caller of `autograd.grad` gets an error on using it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.inspection import OutputSources
from autoshard._torch.overrides import is_below_dispatch, local_shards
from autoshard.errors import AutoshardError

aten = torch.ops.aten


class PartialGradient(Tensor):
    """The gradient of an output, of which only the part that has come from outside the model is `known`."""

    known: Tensor | None
    about: tuple[str, torch.Size, torch.dtype, torch.device]  # the output's name and metadata

    @staticmethod
    def __new__(cls: Any, about: Any, known: Tensor | None) -> Any:
        return Tensor._make_wrapper_subclass(cls, about[1], dtype=about[2], device=about[3])

    def __init__(self, about: Any, known: Tensor | None) -> None:
        self.about, self.known = about, known

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of the {self.about[0]}, which autoshard does not have>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.add, Tensor.add_, torch.add) and not is_below_dispatch():  # not autograd's own addition
            raise _refusal(args)
        with local_shards():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.add.Tensor, aten.add_.Tensor):
            parts = [part for part in map(_known, args) if part is not None]
            return cls(_first(args).about, sum(parts[1:], parts[0]) if parts else None)
        if func is aten.isnan.default and torch.is_anomaly_enabled():
            return torch.zeros((), dtype=torch.bool)
        if func is aten.record_stream.default:
            return None
        raise _refusal(args)


def _first(args: Any) -> PartialGradient:
    return next(item for item in torch.utils._pytree.tree_leaves(args) if isinstance(item, PartialGradient))


def _known(gradient: Any) -> Tensor | None:
    return gradient.known if isinstance(gradient, PartialGradient) else gradient  # type: ignore[no-any-return]


def _refusal(args: Any) -> AutoshardError:
    return AutoshardError(
        f"The gradient of the {_first(args).about[0]} cannot be read, since forward computes another output from it "
        "and that part of the gradient exists only inside the compiled backward pass. Pass in a tensor of zeros that "
        "requires grad, add it to that activation in forward, and read its gradient. To change the gradient, register "
        "the hook inside forward."
    )


class _Link(torch.autograd.Function):
    """Passes an output on, with an edge to each output that it was computed from."""

    @staticmethod
    def forward(ctx: Any, names: Sequence[str], output: Tensor, *sources: Tensor) -> Tensor:
        ctx.abouts = [(name, t.shape, t.dtype, t.device) for name, t in zip(names, sources, strict=True)]
        ctx.source = output.grad_fn
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        parts = [None if gradient is None else PartialGradient(about, None) for about in ctx.abouts]
        return None, _known(gradient), *parts


def linked(outputs: Sequence[Tensor], relations: Sequence[OutputSources], names: Sequence[str]) -> list[Tensor]:
    """The outputs, related in autograd's graph as they are in one process."""
    tensors = list(outputs)
    for position, sources, is_same in relations:
        if is_same:
            tensors[position] = tensors[sources[0]]
        elif tensors[position].requires_grad:
            sources = tuple([source for source in sources if tensors[source].requires_grad])
            labels = [names[source] for source in sources]
            tensors[position] = _Link.apply(labels, tensors[position], *map(tensors.__getitem__, sources))
    return tensors
