"""Matrix products and linear algebra."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from autoshard.graph.ir import Node, Value
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Factor, Rule, einsum, labelled, linear
from autoshard.rules.table.common import contiguous_operands, hiding, without

aten = torch.ops.aten


@rule(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
def product(node: Node) -> Rule:
    """Capture folds a transpose of either matrix into `kwargs["transposed"]`.

    A tensor and its transpose are then one value, and share their redistributions.
    """
    flips = node.kwargs.get("transposed", (False, False))
    batch = "b" * (node.results[0].ndim - 2)
    terms = [batch + (term[::-1] if flip else term) for term, flip in zip(("mk", "kn"), flips, strict=True)]
    result = batch + "mn"
    bias = [result[len(result) - value.ndim :] for value in node.operands[:-2]]
    factors = einsum(node, ",".join(bias + terms) + "->" + result, addends=range(len(bias)))
    groups = [(0, 1), (0, 2)] if bias else [(0,), (1,)]
    depth = node.operands[-1].shape[-1 if flips[1] else -2]
    return Rule(factors + linear(node, *groups), _emit_product, "matmul", 2 * node.results[0].numel * depth)


def _emit_product(ctx: EmitContext) -> list[Value]:
    kwargs = dict(ctx.node.kwargs)
    operands = ctx.operands
    for index, flip in zip((-2, -1), kwargs.pop("transposed", ()), strict=False):
        if flip:
            ndim = operands[index].ndim
            operands[index] = ctx.builder.permute(operands[index], [*range(ndim - 2), ndim - 1, ndim - 2])
    return ctx.builder.add(ctx.node.target, operands, kwargs, ctx.results)


_CONTRACTIONS = {
    aten.dot.default: "k,k->",
    aten.vdot.default: "k,k->",
    aten.mv.default: "mk,k->m",
    aten._int_mm.default: "mk,kn->mn",
}


def _terms_multiplied(factors: Sequence[Factor]) -> int:
    return 2 * math.prod(factor.size for factor in factors)


@rule(*_CONTRACTIONS)
def contraction(node: Node) -> Rule:
    factors = einsum(node, _CONTRACTIONS[node.target])
    return Rule(factors + linear(node, (0,), (1,)), kind="matmul", flops=_terms_multiplied(factors))


@rule(aten._trilinear.default)
def trilinear(node: Node) -> Rule:
    """Each argument lists the dimensions of the joint index space that a tensor lacks."""
    ndim = node.operands[0].ndim + len(node.args[3])
    *operands, result = (without(ndim, [dim % ndim for dim in lacking]) for lacking in node.args[3:7])
    factors = labelled(node, operands, [result])
    return Rule(factors + linear(node, (0,), (1,), (2,)), kind="matmul", flops=_terms_multiplied(factors))


@rule(aten._cdist_forward.default)
def distances(node: Node) -> Rule:
    flops = 3 * node.results[0].numel * node.operands[0].shape[-1]
    return Rule(einsum(node, "...m_,...n_->...mn"), contiguous_operands, "other", flops)


@rule(aten._cdist_backward.default)
def distances_backward(node: Node) -> Rule:
    flops = 3 * node.operands[0].numel * node.operands[1].shape[-1]
    return Rule(einsum(node, "...mn,...m_,...n_,...mn->...m_"), contiguous_operands, "other", flops)


@rule(
    aten._linalg_det.default,
    aten._linalg_eigh.default,
    aten._linalg_slogdet.default,
    aten._linalg_solve_ex.default,
    aten._linalg_svd.default,
    aten.cholesky_inverse.default,
    aten.cholesky_solve.default,
    aten.linalg_cholesky_ex.default,
    aten.linalg_inv_ex.default,
    aten.linalg_lu_factor_ex.default,
    aten.linalg_lu_solve.default,
    aten.linalg_matrix_exp.default,
    aten.linalg_qr.default,
    aten.linalg_solve_triangular.default,
)
def batched_linear_algebra(node: Node) -> Rule:
    """Splits the dimensions before the matrices, unless the operands broadcast there."""
    first = node.operands[0]
    batch = first.shape[:-2]
    if any(v.shape[: len(batch)] != batch or (v.ndim != first.ndim and v.dtype != torch.int32) for v in node.operands):
        return Rule(kind="other")
    operands, results = (
        [
            hiding(value.ndim, range(len(batch) if value.shape[: len(batch)] == batch else 0, value.ndim))
            for value in values
        ]
        for values in (node.operands, node.results)
    )
    return Rule(labelled(node, operands, results), contiguous_operands, "other", first.numel * first.shape[-1])
