"""Shorthands that the tables share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from autoshard.graph.ir import Node, Value
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.rule import Factor, Labels, einsum, labelled

aten = torch.ops.aten


def described(node: Node, equation: str, **options: Any) -> tuple[Factor, ...]:
    """`einsum` with a term for each tensor in the op's schema. Terms of tensors that this call lacks are dropped."""
    left, right = (side.split(",") for side in equation.split("->"))
    names = [formal.name for formal in node.target._schema.arguments if "Tensor" in str(formal.type)]
    operands = [term for term, name in zip(left, names, strict=True) if isinstance(node.argument(name), Value)]
    return einsum(node, ",".join(operands) + "->" + ",".join(right[slot] for slot in node.slots or (0,)), **options)


def dimensions(dims: int | Iterable[int] | None, ndim: int) -> set[int]:
    """A `dim` argument as non-negative numbers. None and () mean all."""
    listed = [dims] if isinstance(dims, int) else list(dims or range(ndim))
    return {dim % ndim for dim in listed} if ndim else set()


def hiding(ndim: int, hidden: Collection[int]) -> Labels:
    """Each dimension's number as its label, but for those that stay whole."""
    return [None if dim in hidden else dim for dim in range(ndim)]


def without(ndim: int, dropped: Collection[int]) -> Labels:
    """The labels of a tensor that has lost some of `ndim` dimensions."""
    return [dim for dim in range(ndim) if dim not in dropped]


def apart_from(node: Node, dims: Collection[int]) -> tuple[Factor, ...]:
    """For an op that works along `dims` of tensors of one rank, and treats their other dimensions as a batch."""
    tensors = [*node.operands, *node.results]
    resized = {dim for dim in dims if len({value.shape[dim] for value in tensors}) > 1}
    labels = hiding(tensors[0].ndim, resized)
    return labelled(node, [labels] * len(node.operands), [labels] * len(node.results), whole=dims)


def can_be_pending(value: Value) -> bool:
    """Whether ranks can add up tensors of this type. Collectives do not add booleans or short integers."""
    return value.dtype.itemsize >= (2 if value.dtype.is_floating_point else 4)


def sized(name: str) -> Callable[[EmitContext], list[Value]]:
    """An `emit` for ops whose named argument is the shape of their result."""
    return lambda ctx: ctx.call(**{name: list(ctx.results[0].shape)})


def contiguous_operands(ctx: EmitContext) -> list[Value]:
    """An `emit` for kernels that want all their operands contiguous."""
    ctx.operands = [ctx.contiguous(operand) for operand in ctx.operands]
    return ctx.call()
