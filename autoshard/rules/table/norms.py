"""Layer, group and weight normalisation. Batch and RMS normalisation are decomposed into sums."""

from __future__ import annotations

import torch

from autoshard.graph.ir import Node, Value
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, labelled, linear
from autoshard.rules.table.common import apart_from, contiguous_operands, described

aten = torch.ops.aten


def _features(node: Node) -> str:
    return "abcdefgh"[: len(node.argument("normalized_shape"))]


@rule(aten.native_layer_norm.default)
def layer_norm(node: Node) -> Rule:
    f = _features(node)
    return Rule(described(node, f"...{f},{f},{f}->...{f},...{f},...{f}", whole=set(f)))


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(node: Node) -> Rule:
    f = _features(node)
    factors = described(node, f"...{f},...{f},...{f},...{f},{f},{f}->...{f},{f},{f}", whole=set(f))
    return Rule(factors + linear(node, (0,)), _emit_layer_norm_backward)


def _emit_layer_norm_backward(ctx: EmitContext) -> list[Value]:
    """The kernels read the statistics as if they were contiguous."""
    return ctx.call(**{name: ctx.contiguous(ctx.argument(name)) for name in ("mean", "rstd")})


@rule(aten.native_group_norm.default, aten.native_group_norm_backward.default)
def group_norm(node: Node) -> Rule:
    """Images and statistics have the batch and then the channels or groups; vectors have the channels."""
    groups = node.argument("group")
    labels, roles = [], []
    for values in (node.operands, node.results):
        labels.append([["n" if dim == 0 < v.ndim - 1 else None for dim in range(v.ndim)] for v in values])
        roles.append(tuple(Dim(min(1, v.ndim - 1), v.shape[:2][-1] // groups) for v in values))
    return Rule((*labelled(node, *labels), Factor(groups, roles[0], roles[1])), _emit_group_norm)


def _emit_group_norm(ctx: EmitContext) -> list[Value]:
    ctx.operands = [ctx.contiguous(operand) for operand in ctx.operands]
    rows, channels = ctx.operands[0].shape[:2]
    return ctx.call(N=rows, C=channels, group=ctx.node.argument("group") // ctx.parts(ctx.strategy.operands[0], 1))


@rule(aten._weight_norm_interface.default, aten._weight_norm_interface_backward.default)
def weight_norm(node: Node) -> Rule:
    ndim = node.operands[0].ndim
    if any(value.ndim != ndim for value in node.operands):
        return Rule()
    return Rule(apart_from(node, set(range(ndim)) - {node.argument("dim") % ndim}), contiguous_operands)
