"""Views that keep every element. Capture spells them all as reshape, permute or expand."""

from __future__ import annotations

import math

import torch

from autoshard.graph.ir import Node
from autoshard.graph.sizes import Shape, gcd, lcm
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, einsum, labelled, linear

aten = torch.ops.aten


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


@rule(aten.reshape.default)
def reshape(node: Node) -> Rule:
    """Each range of strides that lies within one dimension on both sides is a factor."""
    before, after = node.operands[0].shape, node.results[0].shape
    factors = []
    for old, old_stride in enumerate(_strides(before) if all(before) else ()):
        for new, new_stride in enumerate(_strides(after)):
            low = lcm(old_stride, new_stride)
            high = gcd(old_stride * before[old], new_stride * after[new])
            if high % low == 0:
                size, scales = high // low, (low // old_stride, low // new_stride)
            elif math.prod(before[:old]) == math.prod(after[:new]):
                # Strides such as n and 2 * (n // 2) do not look equal, but dimensions that begin alike still match.
                size = gcd(before[old], after[new])
                scales = before[old] // size, after[new] // size
            else:
                continue
            if size != 1:
                # Leading dimensions that merge into rows are batch and sequence, in the view-matmul-view of a Linear.
                rows = len(after) == 2 < len(before) and new == 0 and before[-1] == after[-1]
                factors.append(Factor(size, (Dim(old, scales[0]),), (Dim(new, scales[1]),), sequence=rows))
    return Rule(
        (*factors, *linear(node, (0,))),
        lambda ctx: ctx.builder.reshape(ctx.operands[0], ctx.results[0].shape),
        "view",
    )


@rule(aten.permute.default)
def permute(node: Node) -> Rule:
    ndim = node.operands[0].ndim
    order = [dim % ndim for dim in node.args[1]]
    return Rule(labelled(node, [range(ndim)], [order]) + linear(node, (0,)), kind="view")


@rule(aten.expand.default)
def expand(node: Node) -> Rule:
    return Rule(
        einsum(node, "...->...") + linear(node, (0,)),
        lambda ctx: ctx.call(size=list(ctx.results[0].shape)),
        "view",
    )
