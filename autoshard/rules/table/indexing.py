"""Ops that read or write at positions given by tensors."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from autoshard.graph.ir import Node, Value
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Labels, Rule, einsum, labelled, linear
from autoshard.rules.table.common import can_be_pending, hiding

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)  # indices of these types select, and do not count


def _counts(index: Value, size: int) -> bool:
    """Whether the index visits each position of a dimension of that size, in order."""
    return index.counts_along is not None and index.shape[index.counts_along] == size


def _recount(ctx: EmitContext, whole: Value, shard: Value) -> Value:
    """In place of a shard of an index that counts, one that counts this rank's positions."""
    assert whole.counts_along is not None
    size = shard.shape[whole.counts_along]
    count = ctx.op(aten.arange.default, size, dtype=shard.dtype, device=shard.device)
    count = ctx.builder.reshape(count, [size if dim == whole.counts_along else 1 for dim in range(shard.ndim)])
    if count.shape != shard.shape:
        count = ctx.op(aten.expand.default, count, list(shard.shape))
    count.counts_along = whole.counts_along
    return count


def _advanced(node: Node) -> tuple[list[Hashable | None], list[Labels], list[Hashable | None]] | None:
    """The labels of x, of the indices, and of x[indices]. Negative labels are the indices' broadcast dimensions."""
    source = node.operands[0]
    indices = {dim: index for dim, index in enumerate(node.args[1]) if index is not None}
    first = min(indices)
    labels: list[Hashable | None] = list(range(source.ndim))
    if any(index.dtype in _MASKS for index in indices.values()):
        if len(indices) > 1:
            return None
        end = first + indices[first].ndim
        return labels, [labels[first:end]], [*labels[:first], None, *labels[end:]]
    others = [dim for dim in range(source.ndim) if dim not in indices]
    for dim, index in indices.items():
        along = index.counts_along - index.ndim if _counts(index, source.shape[dim]) else None
        labels[dim] = None if along in labels else along
    at = first if max(indices) - first < len(indices) else 0
    picked = range(-max(index.ndim for index in indices.values()), 0)
    return labels, [range(-index.ndim, 0) for index in indices.values()], [*others[:at], *picked, *others[at:]]


def _emit_advanced(ctx: EmitContext) -> list[Value]:
    indices = ctx.argument("indices")
    for dim, whole in enumerate(ctx.node.args[1]):
        if whole is not None and whole.counts_along is not None and ctx.parts(ctx.strategy.operands[0], dim) > 1:
            indices[dim] = _recount(ctx, whole, indices[dim])
    return ctx.call(indices=indices)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(node: Node) -> Rule | None:
    if any(value.dtype in _MASKS for value in node.operands[1:]) or (found := _advanced(node)) is None:
        return None
    source, indices, picked = found
    factors = labelled(node, [source, *indices], [picked]) + linear(node, (0,))
    return Rule(factors, _emit_advanced, gathers_from=0)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(node: Node) -> Rule | None:
    values = node.operands[-1]
    if (found := _advanced(node)) is None:
        return None
    target, indices, picked = found
    written = ([None] * values.ndim + picked)[len(picked) :]
    if any(label is None and size != 1 for label, size in zip(written, values.shape, strict=True)):
        return None  # a mask with one value for each position that it sets
    adds = node.argument("accumulate") and can_be_pending(values)
    if not adds:
        # Any of two writes to one place may win, so the writes stay together, and are not terms of a pending sum.
        written = [label if label in target else None for label in written]
        indices = [[label if label in target else None for label in term] for term in indices]
    factors = labelled(node, [target, *indices, written], [target], addends=(0,))
    return Rule(factors + (linear(node, (0, len(node.operands) - 1)) if adds else ()), _emit_advanced)


def _along(node: Node) -> tuple[int, list[Hashable | None], list[Hashable | None], list[Hashable | None]]:
    """For an op with `dim` and a vector `index`: that dimension, and the labels of x, the index and x[index]."""
    source, index = node.operands[:2]
    dim = node.argument("dim") % max(source.ndim, 1)
    picked: list[Hashable | None] = ["i" if other == dim else other for other in range(source.ndim)]
    counted = source.ndim and _counts(index, source.shape[dim])
    return dim, picked if counted else list(hiding(source.ndim, (dim,))), ["i"] * index.ndim, picked


def _emit_along(ctx: EmitContext) -> list[Value]:
    if ctx.parts(ctx.strategy.operands[0], _along(ctx.node)[0]) == 1:
        return ctx.call()
    return ctx.call(index=_recount(ctx, ctx.node.operands[1], ctx.operands[1]))


@rule(aten.index_select.default)
def index_select(node: Node) -> Rule:
    _, source, index, picked = _along(node)
    return Rule(labelled(node, [source, index], [picked]) + linear(node, (0,)), _emit_along, gathers_from=0)


@rule(aten.index_add.default, aten.index_copy.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_write(node: Node) -> Rule:
    _, target, index, picked = _along(node)
    adds = node.target is aten.index_add.default and can_be_pending(node.results[0])
    values = [picked if value.ndim == len(picked) else [None] * value.ndim for value in node.operands[2:]]
    whole = () if adds or "i" in target else ("i",)
    factors = labelled(node, [target, index, *values], [target], addends=(0,), whole=whole)
    factors = tuple(factor for factor in factors if not factor.whole)
    return Rule(factors + (linear(node, (0, 2)) if adds else ()), _emit_along)


def _aligned(node: Node) -> tuple[int, list[Hashable | None]] | None:
    """For gather and scatter: `dim`, and labels for the other dimensions, where all the tensors agree in size."""
    ndim = node.operands[0].ndim
    if not ndim or any(value.ndim != ndim for value in node.operands):
        return None
    uneven = {dim for dim in range(ndim) if len({value.shape[dim] for value in node.operands}) > 1}
    dim = node.argument("dim") % ndim
    return dim, list(hiding(ndim, uneven | {dim}))


def _with(labels: Labels, dim: int, label: str | None) -> Labels:
    return [*labels[:dim], label, *labels[dim + 1 :]]


@rule(aten.gather.default)
def gather(node: Node) -> Rule:
    """With the gathered dimension split, each rank gives the entries that it holds and zero for the others."""
    if (found := _aligned(node)) is None:
        return Rule()
    dim, labels = found
    source = _with(labels, dim, "v" if can_be_pending(node.results[0]) else None)
    picked = _with(labels, dim, "i")

    def emit(ctx: EmitContext) -> list[Value]:
        layout = ctx.strategy.operands[0]
        if ctx.parts(layout, dim) == 1:
            return ctx.call()
        index, mine = ctx.locate(ctx.operands[1], layout, dim)
        return [ctx.keep(ctx.call(index=index)[0], mine)]

    return Rule(labelled(node, [source, picked], [picked]) + linear(node, (0,)), emit, gathers_from=0)


@rule(aten.scatter_add.default)
def scatter_add(node: Node) -> Rule:
    if (found := _aligned(node)) is None:
        return Rule()
    dim, labels = found
    splits = node.operands[1].shape == node.operands[2].shape and can_be_pending(node.results[0])
    target, picked = (_with(labels, dim, label if splits else None) for label in "vi")

    def emit(ctx: EmitContext) -> list[Value]:
        layout = ctx.strategy.results[0]
        if ctx.parts(layout, dim) == 1:
            return ctx.call()
        index, mine = ctx.locate(ctx.operands[1], layout, dim)
        return ctx.call(index=index, src=ctx.keep(ctx.operands[2], mine))

    return Rule(labelled(node, [target, picked, picked], [target], addends=(0,)) + linear(node, (0, 2)), emit)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(node: Node) -> Rule:
    if (found := _aligned(node)) is None:
        return Rule()
    dim, labels = found
    target = _with(labels, dim, "v")
    return Rule(labelled(node, [target] + [labels] * (len(node.operands) - 1), [target], whole={"v"}))


@rule(aten.embedding.default)
def embedding(node: Node) -> Rule:
    equation = "vd,...->...d" if can_be_pending(node.results[0]) else "_d,...->...d"
    return Rule(einsum(node, equation) + linear(node, (0,)), _emit_embedding, gathers_from=0)


def _emit_embedding(ctx: EmitContext) -> list[Value]:
    layout = ctx.strategy.operands[0]
    if ctx.parts(layout, 0) == 1:
        return ctx.call()
    indices, mine = ctx.locate(ctx.operands[1], layout, 0)
    return [ctx.keep(ctx.call(indices=indices, padding_idx=-1)[0], mine)]


@rule(aten.embedding_dense_backward.default)
def embedding_backward(node: Node) -> Rule | None:
    if node.argument("scale_grad_by_freq"):
        return None  # the frequencies are global; a decomposition applies them beforehand
    return Rule(einsum(node, "...d,...->vd") + linear(node, (0,)), _emit_embedding_backward)


def _emit_embedding_backward(ctx: EmitContext) -> list[Value]:
    layout, (gradient, indices) = ctx.strategy.results[0], ctx.operands
    if ctx.parts(layout, 0) == 1:
        return ctx.call()
    local, mine = ctx.locate(indices, layout, 0)
    if (padding := ctx.node.argument("padding_idx")) >= 0:
        mine = ctx.op(aten.logical_and.default, mine, ctx.op(aten.ne.Scalar, indices, padding))
    rows = ctx.results[0].shape[0]
    return ctx.call(grad_output=ctx.keep(gradient, mine), indices=local, num_weights=rows, padding_idx=-1)
