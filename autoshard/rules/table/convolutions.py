"""Convolutions, and the other ops that slide over an image: pooling, resampling and padding."""

from __future__ import annotations

import math
from typing import Any

import torch

from autoshard.graph.ir import Node, Value
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, einsum, labelled, linear
from autoshard.rules.table.common import contiguous_operands, described, hiding

aten = torch.ops.aten


def _terms(node: Node) -> tuple[str, str, str, str]:
    """The terms of the input, weight, bias and output. Grouped channels get their own factor instead."""
    space = "_" * (node.argument("weight").ndim - 2)
    i, o = "io" if node.argument("groups") == 1 else "__"
    return f"n{i}{space}", (i + o if node.argument("transposed") else o + i) + space, o, f"n{o}{space}"


def _by_group(node: Node, operand_dims: list[int], result_dims: list[int]) -> tuple[Factor, ...]:
    if (groups := node.argument("groups")) == 1:
        return ()
    operands, results = (
        tuple(Dim(dim, value.shape[dim] // groups) for value, dim in zip(values, dims, strict=False))
        for values, dims in ((node.operands, operand_dims), (node.results, result_dims))
    )
    return (Factor(groups, operands, results),)


def _flops(node: Node, output: Value) -> int:
    weight = node.argument("weight")
    return 2 * (node.argument("input") if node.argument("transposed") else output).numel * math.prod(weight.shape[1:])


def _emit_convolution(ctx: EmitContext) -> list[Value]:
    changes: dict[str, Any] = {}
    if (groups := ctx.node.argument("groups")) != 1:
        changes["groups"] = groups // ctx.parts(ctx.strategy.operands[0], 1)
    if ctx.node.target is aten.convolution_backward.default and ctx.node.argument("output_mask")[2]:
        changes["bias_sizes"] = [ctx.operands[0].shape[1]]
    return ctx.call(**changes)


@rule(aten.convolution.default)
def convolution(node: Node) -> Rule:
    image, weight, bias, output = _terms(node)
    factors = described(node, f"{image},{weight},{bias}->{output}", addends=(2,)) + _by_group(node, [1, 0, 0], [1])
    return Rule(
        factors + linear(node, (0, 2)[: len(node.operands) - 1]),
        _emit_convolution,
        "convolution",
        _flops(node, node.results[0]),
    )


@rule(aten.convolution_backward.default)
def convolution_backward(node: Node) -> Rule:
    image, weight, bias, output = _terms(node)
    slots = node.slots or ()
    unaffected = {"i": [index for index, slot in enumerate(slots) if slot == 2]}
    factors = described(node, f"{output},{image},{weight}->{image},{weight},{bias}", unaffected=unaffected)
    factors += _by_group(node, [1, 1, 0], [int(slot == 0) for slot in slots])
    flops = _flops(node, node.operands[0]) * sum(node.argument("output_mask")[:2])
    return Rule(factors + linear(node, (0,)), _emit_convolution, "convolution", flops)


def _sliding(spatial: int, is_linear: bool, *ops: Any) -> None:
    """Register ops that work on the last `spatial` dimensions of each channel of each sample."""

    @rule(*ops)
    def sliding(node: Node) -> Rule:
        ndim = node.results[0].ndim
        labels = hiding(ndim, range(ndim - spatial, ndim))
        factors = labelled(node, [labels] * len(node.operands), [labels] * len(node.results))
        return Rule(factors + (linear(node, (0,)) if is_linear else ()), _emit_sliding)


def _emit_sliding(ctx: EmitContext) -> list[Value]:
    if "pool3d" in str(ctx.node.target):  # these kernels misread or refuse some strides
        return contiguous_operands(ctx)
    names = {formal.name for formal in ctx.node.target._schema.arguments}
    return ctx.call(input_size=list(ctx.results[0].shape)) if "input_size" in names else ctx.call()


def _both_ways(*names: str) -> list[Any]:
    return [getattr(aten, name + suffix).default for name in names for suffix in ("", "_backward")]


_sliding(1, True, *_both_ways("reflection_pad1d", "replication_pad1d", "upsample_linear1d"))
_sliding(1, True, *_both_ways("upsample_nearest1d", "_upsample_nearest_exact1d"))
_sliding(2, True, *_both_ways("upsample_bicubic2d", "_upsample_bicubic2d_aa"))
_sliding(2, True, *_both_ways("upsample_bilinear2d", "_upsample_bilinear2d_aa"))
_sliding(3, True, *_both_ways("upsample_trilinear3d"))
for _n in (2, 3):
    _sliding(_n, True, *_both_ways(f"avg_pool{_n}d", f"_adaptive_avg_pool{_n}d"))
    _sliding(_n, True, *_both_ways(f"reflection_pad{_n}d", f"replication_pad{_n}d"))
    _sliding(_n, True, *_both_ways(f"upsample_nearest{_n}d", f"_upsample_nearest_exact{_n}d"))
    _sliding(_n, False, *_both_ways(f"max_pool{_n}d_with_indices", f"adaptive_max_pool{_n}d"))
    _sliding(_n, False, getattr(aten, f"max_unpool{_n}d").default)
_sliding(3, True, aten.pixel_shuffle.default, aten.pixel_unshuffle.default)


@rule(aten.im2col.default, aten.col2im.default)
def patches(node: Node) -> Rule:
    return Rule(
        einsum(node, "...___->...__" if node.target is aten.im2col.default else "...__->...___") + linear(node, (0,))
    )


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(node: Node) -> Rule:
    space = "_" * (node.results[0].ndim - 2)
    return Rule(einsum(node, f"nc{space},n{space}_->nc{space}") + linear(node, (0,)), kind="other")


@rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(node: Node) -> Rule:
    space = "_" * (node.operands[0].ndim - 2)
    return Rule(described(node, f"nc{space},nc{space},n{space}_->nc{space},n{space}_"), kind="other")
