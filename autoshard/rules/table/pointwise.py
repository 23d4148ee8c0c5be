"""Elementwise ops that are linear, or that lack torch's pointwise tag. The tag alone covers the others."""

from __future__ import annotations

import cmath
from collections.abc import Collection

import torch

from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import Size
from autoshard.rules.registry import elementwise, rule
from autoshard.rules.rule import Rule, linear

aten = torch.ops.aten

rule(
    aten.hardswish.default,
    aten.floor_divide.default,
    aten.floor_divide.Scalar,
    aten.complex.default,
    aten.polar.default,
    aten._prelu_kernel.default,
    aten._prelu_kernel_backward.default,
    aten.__and__.Tensor,
    aten.__and__.Scalar,
    aten.__or__.Tensor,
    aten.__or__.Scalar,
    aten.isin.Tensor_Scalar,
)(elementwise)


def _linear_in(node: Node, *groups: Collection[int]) -> Rule:
    return Rule(elementwise(node).factors + linear(node, *groups))


@rule(
    aten.neg.default,
    aten.clone.default,
    aten._conj.default,
    aten.conj_physical.default,
    aten.elu_backward.default,
    aten.gelu_backward.default,
    aten.hardshrink_backward.default,
    aten.hardsigmoid_backward.default,
    aten.hardswish_backward.default,
    aten.hardtanh_backward.default,
    aten.leaky_relu_backward.default,
    aten.mish_backward.default,
    aten.native_dropout_backward.default,
    aten.sigmoid_backward.default,
    aten.silu_backward.default,
    aten.softplus_backward.default,
    aten.softshrink_backward.default,
    aten.tanh_backward.default,
    aten.threshold_backward.default,
)
def linear_in_first(node: Node) -> Rule:
    return _linear_in(node, (0,))


@rule(aten._to_copy.default)
def cast(node: Node) -> Rule:
    return _linear_in(node, (0,)) if node.operands[0].device == node.results[0].device else elementwise(node)


@rule(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.rsub.Tensor, aten.rsub.Scalar)
def add(node: Node) -> Rule:
    """Every rank would add a constant, so only zero passes."""
    if any(not isinstance(term, Value) and term != 0 for term in node.args[:2]):
        return elementwise(node)
    return _linear_in(node, range(len(node.operands)))


@rule(aten.mul.Tensor, aten.mul.Scalar)
def multiply(node: Node) -> Rule:
    if any(not isinstance(term, Value | Size) and not cmath.isfinite(term) for term in node.args):
        return elementwise(node)
    return _linear_in(node, *[(index,) for index in range(len(node.operands))])


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(node: Node) -> Rule:
    if node.kwargs.get("rounding_mode") or not isinstance(node.args[0], Value) or node.args[1] == 0:
        return elementwise(node)
    return _linear_in(node, (0,))


@rule(aten.where.self)
def where(node: Node) -> Rule:
    return _linear_in(node, (1, 2))


@rule(aten.masked_fill.Scalar)
def masked_fill(node: Node) -> Rule:
    return _linear_in(node, (0,)) if node.args[2] == 0 else elementwise(node)


@rule(aten.masked_fill.Tensor)
def masked_fill_with_tensor(node: Node) -> Rule:
    return _linear_in(node, (0, 2))


@rule(aten.copy.default, aten.fill.Tensor)
def overwrite(node: Node) -> Rule:
    return _linear_in(node, (0, 1))
