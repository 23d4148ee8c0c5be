"""Grouped matrix products, in which a tensor of offsets cuts one dimension into a ragged group for each expert."""

from __future__ import annotations

import dataclasses
import math
from functools import partial

import torch

from autoshard.graph.ir import KernelCost, Node, Value
from autoshard.graph.layout import Layout
from autoshard.graph.mixture import is_grouped_product, with_expert_loop
from autoshard.graph.sizes import concrete, gcd
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Role, Rule, einsum

aten = torch.ops.aten

# By the ranks of the two matrices: the equation, and the operand and dimension that the offsets cut.
_FORMS = {
    (2, 3): ("mk,_kn,_->mn", 0, 0),
    (2, 2): ("mk,kn,_->_mn", 1, 0),
    (3, 2): ("_mk,kn,_->mn", 1, 1),
    (3, 3): ("gmk,gkn->gmn", 0, 0),
}
_ALIGNMENT = 16  # bytes, of the strides that torch's kernels accept


def _local_offsets(ctx: EmitContext, layout: Layout, dim: int) -> Value:
    """How many of this rank's positions lie before each offset. Its positions are in order, so groups stay together."""
    offsets = ctx.argument("offs")
    for block, axis in ctx.digits(layout, dim):
        period = block * ctx.builder.mesh[axis]
        coordinate = ctx.builder.cast(ctx.builder.coordinate(axis, offsets), offsets.dtype)
        within = ctx.op(aten.sub.Tensor, ctx.op(aten.remainder.Scalar, offsets, period), coordinate, alpha=block)
        periods = ctx.op(aten.div.Tensor_mode, offsets, period, rounding_mode="floor")
        offsets = ctx.op(aten.add.Tensor, ctx.op(aten.clamp.default, within, 0, block), periods, alpha=block)
    return offsets


def _coarser(factor: Factor, unit: int) -> Factor:
    """The factor, split only in multiples of `unit`."""
    unit = gcd(unit, factor.size)

    def scaled(roles: tuple[Role, ...]) -> tuple[Role, ...]:
        return tuple(Dim(role.dim, role.scale * unit) if isinstance(role, Dim) else role for role in roles)

    return dataclasses.replace(
        factor, size=factor.size // unit, operands=scaled(factor.operands), results=scaled(factor.results)
    )


def _in_traced_order(ctx: EmitContext, index: int) -> Value:
    """The matrix without gaps: column-major if the model transposed it, and otherwise row-major."""
    matrix, producer = ctx.operands[index], ctx.node.operands[index].node
    order = list(range(matrix.ndim))
    if producer is not None and producer.target is aten.permute.default and producer.args[1][-1] != order[-1]:
        order[-2:] = order[-1], order[-2]
    return ctx.builder.permute(ctx.contiguous(ctx.builder.permute(matrix, order)), order)


def _cost(flops: int, ctx: EmitContext) -> KernelCost:
    """`flops` are those of the whole product. Every rank goes through all the experts."""
    ranks = math.prod(ctx.builder.mesh[axis] for axis in ctx.strategy.split_axes)
    return with_expert_loop(KernelCost(concrete(flops) // ranks), [ctx.node], concrete(ctx.argument("offs").numel))


@rule(aten._grouped_mm.default)
def grouped_product(node: Node) -> Rule | None:
    if node.argument("bias") is not None:
        return None
    left, right = node.operands[:2]
    equation, cut, dim = _FORMS[left.ndim, right.ndim]

    def emit(ctx: EmitContext) -> list[Value]:
        ctx.operands[:2] = _in_traced_order(ctx, 0), _in_traced_order(ctx, 1)
        if node.argument("offs") is None:
            return ctx.call()
        return ctx.call(offs=ctx.contiguous(_local_offsets(ctx, ctx.strategy.operands[cut], dim)))

    factors = tuple(_coarser(factor, _ALIGNMENT // left.dtype.itemsize) for factor in einsum(node, equation))
    groups = left.shape[0] if left.ndim == right.ndim == 3 else 1
    flops = 2 * groups * math.prod(left.shape[-2:]) * right.shape[-1]
    return Rule(factors, emit, "matmul", flops, cost=partial(_cost, flops) if is_grouped_product(node) else None)


def _emit_by_rows(ctx: EmitContext) -> list[Value]:
    return ctx.call(offs=_local_offsets(ctx, ctx.strategy.operands[0], 0))


@rule("transformers.grouped_mm_fallback.default")
def looped_product(node: Node) -> Rule:
    flops = 2 * node.operands[0].numel * node.operands[1].shape[-1]
    return Rule(einsum(node, "mk,_kn,_->mn"), _emit_by_rows, "matmul", flops, cost=partial(_cost, flops))


@rule("transformers.grouped_mm_fallback_backward.default", "autoshard.grouped_mm_backward.default")
def looped_product_backward(node: Node) -> Rule:
    flops = 4 * node.operands[0].numel * node.operands[1].shape[-1]
    return Rule(einsum(node, "mk,_kn,_,mn->mk,_kn"), _emit_by_rows, "matmul", flops, cost=partial(_cost, flops))
