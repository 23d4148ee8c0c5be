"""A Linear layer is traced as one op each way and spelt out afterwards, since tracing its twelve ops is far slower."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.symbols import example_of
from autoshard.graph.ir import Value

aten = torch.ops.aten
_library = torch.library.Library("autoshard", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.define("linear_backward(Tensor grad, Tensor? x, Tensor? weight, bool bias) -> (Tensor?, Tensor?, Tensor?)")
FORWARD, BACKWARD = torch.ops.autoshard.linear.default, torch.ops.autoshard.linear_backward.default


def _backward_shapes(grad: Tensor, x: Tensor | None, weight: Tensor | None, bias: bool) -> tuple[Tensor | None, ...]:
    return (
        None if weight is None else grad.new_empty((*grad.shape[:-1], weight.shape[1])),
        None if x is None else grad.new_empty((grad.shape[-1], x.shape[-1])),
        grad.new_empty(grad.shape[-1]) if bias else None,
    )


_library.impl("linear", lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])), "Meta")
_library.impl("linear_backward", _backward_shapes, "Meta")


class _Linear(torch.autograd.Function):
    """Calls our linear op and its backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        ctx.set_materialize_grads(False)
        return FORWARD(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:  # only an unused result of a block or a loop leads here
            return None, None, None
        (x, weight), bias = ctx.saved_tensors, ctx.needs_input_grad[2]
        if not torch.is_grad_enabled():
            return BACKWARD(grad.contiguous(), x, weight, bias)
        rows = grad.reshape(-1, grad.shape[-1])  # forward takes a gradient of its own, which must be differentiable
        return (
            None if weight is None else grad @ weight,
            None if x is None else rows.T @ x.reshape(-1, x.shape[-1]),
            rows.sum(0) if bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands in for aten.linear. Whatever is unusual or wrong goes to matmul, which knows what to do or to say."""
    usual = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and x.dtype == weight.dtype and x.is_floating_point()
    if bias is not None and bias.dtype != weight.dtype:
        raise RuntimeError(f"a linear layer's weight is {weight.dtype}, but its bias is {bias.dtype}")
    if (
        usual
        and (bias is None or bias.shape == weight.shape[:1])
        and all(type(example_of(size)) is int for size in x.shape)
    ):
        return _Linear.apply(x.contiguous(), weight, bias)
    product = torch.matmul(x, weight.t())
    return product if bias is None else product + bias


def spell_out(
    target: Any, args: tuple[Any, ...], add: Callable[..., list[Value]], reshape: Callable[..., Value]
) -> Any:
    """The results of a FORWARD or BACKWARD call, made of matrix products."""
    first, lead = args[0], args[0].shape[:-1]
    rows = math.prod(lead)

    def matrix(value: Value) -> Value:
        return reshape(value, (rows, value.shape[-1]))

    def product(shape: tuple[int, int], *operands: Value, **flips: tuple[bool, bool]) -> Value:
        return add(aten.mm.default if len(operands) == 2 else aten.addmm.default, operands, flips, [first.like(shape)])[
            0
        ]

    if target is FORWARD:
        _, weight, bias = args
        operands = [value for value in (bias, matrix(first), weight) if value is not None]
        return reshape(product((rows, weight.shape[0]), *operands, transposed=(False, True)), (*lead, weight.shape[0]))
    _, x, weight, bias = args
    grad, width = matrix(first), first.shape[-1]
    return [
        weight and reshape(product((rows, weight.shape[1]), grad, weight), (*lead, weight.shape[1])),
        x and product((width, x.shape[-1]), grad, matrix(x), transposed=(True, False)),
        add(aten.sum.dim_IntList, (grad, [0]), {}, [first.like((width,))])[0] if bias else None,
    ]
