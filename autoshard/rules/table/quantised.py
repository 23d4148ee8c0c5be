"""Products in narrow dtypes: with quantised weights, which are gathered packed, and in float8."""

from __future__ import annotations

import dataclasses

import torch

from autoshard.graph.ir import KernelCost, Node, Value
from autoshard.graph.layout import SUM
from autoshard.graph.sizes import concrete
from autoshard.kernels.quantised import DEQUANTISE, LINEAR
from autoshard.kernels.quantised_formats import form_from
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, einsum, linear

_FLOAT8_TILE = 16  # a GPU's float8 kernels take only multiples of this in the second matrix's dimensions


@rule(LINEAR)
def quantised_linear(node: Node) -> Rule:
    form = form_from(node.argument("form"))
    flops = 2 * node.operands[0].shape[0] * form.rows * form.columns
    return Rule(einsum(node, "m_,__,__->m_") + linear(node, (0,)), kind="matmul", flops=flops, cost=_cost)


@rule(DEQUANTISE)
def dequantise(node: Node) -> Rule:
    return Rule(kind="other")


def _cost(ctx: EmitContext) -> KernelCost:
    """The weight is dequantised, cast if the input has another dtype, and read by the product."""
    form, x = form_from(ctx.node.argument("form")), ctx.operands[0]
    elements = form.rows * form.columns
    held = elements * (form.dtype.itemsize + form.scratch + x.dtype.itemsize * (x.dtype != form.dtype))
    return KernelCost(2 * concrete(x.shape[0]) * elements, 2 * held, held)


@rule(torch.ops.aten._scaled_mm.default)
def float8_product(node: Node) -> Rule:
    """The scales are the whole tensors' or the whole rows', so each part has the values that it has in one process."""
    scales = ["_" * v.ndim if v.numel == 1 else term for v, term in zip(node.operands[2:], ("m_", "_n"), strict=False)]
    if any(len(term) != value.ndim for term, value in zip(scales, node.operands[2:], strict=False)) or (
        len(node.operands) > 4 or any(value.dtype != torch.float32 for value in node.operands[2:])
    ):
        return Rule(kind="matmul", emit=_emit_float8, flops=2 * node.results[0].numel * node.operands[0].shape[1])
    factors = einsum(node, f"mk,kn,{','.join(scales)}->mn")
    if node.results[0].dtype.itemsize == 1:
        factors = tuple(factor for factor in factors if SUM not in factor.results)
    flops = 2 * node.results[0].numel * node.operands[0].shape[1]
    return Rule(tuple(map(_in_tiles, factors)), _emit_float8, "matmul", flops)


def _in_tiles(factor: Factor) -> Factor:
    if not isinstance(factor.operands[1], Dim) or type(factor.size) is not int or factor.size % _FLOAT8_TILE:
        return factor
    operands, results = (
        tuple(Dim(role.dim, role.scale * _FLOAT8_TILE) if isinstance(role, Dim) else role for role in roles)
        for roles in (factor.operands, factor.results)
    )
    return dataclasses.replace(factor, size=factor.size // _FLOAT8_TILE, operands=operands, results=results)


def _emit_float8(ctx: EmitContext) -> list[Value]:
    """The kernels take the first matrix in row-major order and the second in column-major order."""
    first, second, *others = ctx.operands
    second = ctx.builder.permute(ctx.contiguous(ctx.builder.permute(second, [1, 0])), [1, 0])
    ctx.operands = [ctx.contiguous(first), second, *map(ctx.contiguous, others)]
    return ctx.call()
