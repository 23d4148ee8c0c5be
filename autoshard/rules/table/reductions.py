"""Reductions, scans, sorting and softmax."""

from __future__ import annotations

import math

import torch

from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import MAX, MIN, SUM
from autoshard.graph.sizes import is_uneven
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Factor, Rule, einsum, labelled, linear
from autoshard.rules.table.common import (
    apart_from,
    can_be_pending,
    contiguous_operands,
    described,
    dimensions,
    hiding,
    without,
)

aten = torch.ops.aten


def _reduced(node: Node) -> set[int]:
    has_dim = any(formal.name == "dim" for formal in node.target._schema.arguments)
    return dimensions(node.argument("dim") if has_dim else None, node.operands[0].ndim)


def _reduction(node: Node, pending: str | None = None) -> tuple[Factor, ...]:
    """The reduced dimensions split only if the ranks' results combine as `pending`."""
    ndim, dims = node.operands[0].ndim, _reduced(node)
    kept = hiding(ndim, dims) if node.results[0].ndim == ndim else without(ndim, dims)
    if pending and can_be_pending(node.results[0]):
        return labelled(node, [range(ndim)], [kept], reduce=pending)
    return labelled(node, [hiding(ndim, dims)], [kept] * len(node.results))


@rule(aten.sum.default, aten.sum.dim_IntList)
def total(node: Node) -> Rule:
    return Rule(_reduction(node, SUM) + linear(node, (0,)))


@rule(aten.nansum.default)
def total_of_numbers(node: Node) -> Rule:
    return Rule(_reduction(node, SUM))


@rule(aten.mean.default, aten.mean.dim)
def mean(node: Node) -> Rule:
    return Rule(total(node).factors, _emit_mean)


def _emit_mean(ctx: EmitContext) -> Value:
    """Shards are of one size, so each rank's mean counts equally. Padding is zero, and must not be counted."""
    whole, shard, dims = ctx.node.operands[0], ctx.operands[0], _reduced(ctx.node)
    if any(is_uneven(shard.shape[dim]) for dim in dims):
        (local,) = ctx.call()
        held, counted = (math.prod(value.shape[dim] for dim in dims) for value in (shard, whole))
        wide = ctx.builder.cast(local, torch.promote_types(local.dtype, torch.float32))
        wide = ctx.op(aten.div.Tensor, ctx.op(aten.mul.Tensor, wide, held), counted)
        return ctx.builder.cast(wide, local.dtype)
    (local,) = ctx.call()
    parts = math.prod(ctx.parts(ctx.strategy.operands[0], dim) for dim in dims)
    return local if parts == 1 else ctx.op(aten.div.Tensor, local, parts)


@rule(aten.amax.default, aten.max.default)
def largest(node: Node) -> Rule:
    return Rule(_reduction(node, MAX))


@rule(aten.amin.default, aten.min.default)
def smallest(node: Node) -> Rule:
    return Rule(_reduction(node, MIN))


@rule(
    aten.all.dim,
    aten.any.dim,
    aten.aminmax.default,
    aten.argmax.default,
    aten.argmin.default,
    aten.max.dim,
    aten.min.dim,
    aten.prod.default,
    aten.prod.dim_int,
)
def local_reduction(node: Node) -> Rule:
    return Rule(_reduction(node))


@rule(aten.all.dims, aten.any.dims)
def logical_reduction(node: Node) -> Rule:
    """To these two, an empty list of dimensions means none."""
    dims = node.argument("dim")
    return Rule(_reduction(node) if dims is None or dims else apart_from(node, ()))


@rule(aten.kthvalue.default, aten.median.default, aten.median.dim, aten.nanmedian.dim, aten.mode.default)
def order_statistic(node: Node) -> Rule:
    return Rule(_reduction(node), kind="other")


@rule(aten.cumsum.default, aten._softmax_backward_data.default)
def linear_scan(node: Node) -> Rule:
    return Rule(apart_from(node, _reduced(node)) + linear(node, (0,)))


@rule(aten.cumprod.default, aten.logcumsumexp.default, aten._softmax.default, aten._safe_softmax.default)
def scan(node: Node) -> Rule:
    return Rule(apart_from(node, _reduced(node)))


@rule(aten.sort.default, aten.sort.stable, aten.topk.default, aten.cummax.default, aten.cummin.default)
def ordering(node: Node) -> Rule:
    return Rule(apart_from(node, _reduced(node)), kind="other")


@rule(aten.histc.default)
def histogram(node: Node) -> Rule:
    """With no range given, the bins depend on all the data."""
    splits = node.argument("min") != node.argument("max") and node.results[0].dtype.itemsize >= 4
    return Rule(einsum(node, "...->_") if splits else (), kind="other")


@rule(aten._fft_r2c.default, aten._fft_c2r.default, aten._fft_c2c.default)
def fourier(node: Node) -> Rule:
    return Rule(apart_from(node, _reduced(node)), kind="other")


@rule(aten.searchsorted.Tensor)
def search(node: Node) -> Rule:
    sequence = "_" if node.operands[0].ndim == 1 else "..._"
    needles = "..." if sequence == "_" else "...n"
    return Rule(described(node, f"{sequence},{needles},{sequence}->{needles}"), contiguous_operands)


@rule(aten.bucketize.Tensor, aten.isin.Tensor_Tensor)
def look_up(node: Node) -> Rule:
    return Rule(einsum(node, f"...,{'_' * node.operands[1].ndim}->..."), contiguous_operands)


@rule("autoshard.ctc_loss.default")
def ctc_loss(node: Node) -> Rule:
    """Targets that are joined into one vector cannot be split by sample."""
    equation = "_n_,n_,n,n->n,_n_" if node.operands[1].ndim == 2 else "___,_,_,_->_,___"
    return Rule(einsum(node, equation), kind="other")
