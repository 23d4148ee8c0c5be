"""Functions that a trace calls in place of those that it could not follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshard import kernels as kernels
from autoshard._torch.tracing import first_order_only
from autoshard.capture.patterns.resampling import RESAMPLING_FUNCTIONS


class _GroupedProduct(torch.autograd.Function):
    """Replaces Transformers' grouped matrix product by one whose backward is a single op."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, offs)
        return torch.ops.transformers.grouped_mm_fallback.default(rows, weight, offs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only("a grouped matrix product")
        return *torch.ops.autoshard.grouped_mm_backward.default(*ctx.saved_tensors, grad), None


def _grouped_product(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return _GroupedProduct.apply(input, weight, offs)


def substitutes() -> dict[Any, Callable[..., Any]]:
    """By the function that they replace. They depend on which libraries are loaded."""
    table: dict[Any, Callable[..., Any]] = dict(RESAMPLING_FUNCTIONS)
    theirs = torch.ops.transformers
    if hasattr(theirs, "grouped_mm_fallback") and not hasattr(theirs, "grouped_mm_fallback_backward"):
        table |= dict.fromkeys((theirs.grouped_mm_fallback, theirs.grouped_mm_fallback.default), _grouped_product)
    return table
