"""Ops that cut, join, pad or rearrange tensors along fixed positions."""

from __future__ import annotations

from collections.abc import Collection

import torch

from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import REPLICATE
from autoshard.graph.sizes import Size, gcd
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, einsum, labelled, linear
from autoshard.rules.table.common import apart_from, dimensions, hiding, sized, without

aten = torch.ops.aten


def _all_linear(node: Node) -> tuple[Factor, ...]:
    return linear(node, range(len(node.operands)))


def _cut(node: Node, offsets: dict[int, Collection[int]]) -> tuple[Factor, ...]:
    """For an op that cuts or joins each dimension in `offsets` at those positions.

    Such a dimension is made of stretches as long as the gcd of the offsets and sizes. Every stretch can be split
    alike, which gives each rank its part of Q, of K and of V, and divides the offsets by the number of ranks.
    """
    ndim = node.results[0].ndim
    # torch.cat accepts an empty vector among tensors of any rank.
    operands = [hiding(ndim, offsets) if value.shape != (0,) else [None] for value in node.operands]
    factors = list(labelled(node, operands, [hiding(ndim, offsets)] * len(node.results)))
    for dim, positions in offsets.items():
        sizes = [value.shape[dim] if value.numel else 0 for value in (*node.operands, *node.results)]
        if (size := gcd(*positions, *sizes)) not in (0, 1):
            roles = [Dim(dim) if length else REPLICATE for length in sizes]
            factors.append(Factor(size, tuple(roles[: len(operands)]), tuple(roles[len(operands) :])))
    return tuple(factors)


def _whole_of(node: Node) -> Value:
    return node.operands[0] if node.target is aten.slice.Tensor else node.results[0]


def _span(node: Node) -> tuple[int, tuple[int, int] | None]:
    """The dimension of a slice, and its non-negative start and end unless they depend on a size that changes."""
    whole = _whole_of(node)
    dim = node.argument("dim") % whole.ndim
    if any(isinstance(item, Size) for item in (node.argument("start"), node.argument("end"), whole.shape[dim])):
        return dim, None
    start, end, _ = slice(node.argument("start"), node.argument("end")).indices(whole.shape[dim])
    return dim, (start, max(start, end))


@rule(aten.slice.Tensor, aten.slice_backward.default, aten.slice_scatter.default)
def stretch(node: Node) -> Rule:
    dim, ends = _span(node)
    offsets = ends if ends and node.argument("step") == 1 and ends[1] > ends[0] else (1,)
    kind = "view" if node.target is aten.slice.Tensor else "pointwise"
    return Rule(_cut(node, {dim: offsets}) + _all_linear(node), _emit_stretch, kind)


def _emit_stretch(ctx: EmitContext) -> list[Value]:
    dim, ends = _span(ctx.node)
    parts = ctx.parts(ctx.strategy.results[0], dim)
    sizes = {"input_sizes": list(ctx.results[0].shape)} if ctx.node.target is aten.slice_backward.default else {}
    if ends is None:
        return ctx.call(**sizes)
    return ctx.call(start=ends[0] // parts, end=ends[1] // parts, **sizes)


@rule(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def split(node: Node) -> Rule:
    dim = node.argument("dim") % node.operands[0].ndim

    def emit(ctx: EmitContext) -> list[Value]:
        args = (ctx.operands[0], [piece.shape[dim] for piece in ctx.results], dim)
        return ctx.builder.add(aten.split_with_sizes.default, args, {}, ctx.results, ctx.node.slots)

    return Rule(_cut(node, {dim: ()}) + _all_linear(node), emit, "view")


@rule(aten.cat.default)
def cat(node: Node) -> Rule:
    return Rule(_cut(node, {node.argument("dim") % node.results[0].ndim: ()}) + _all_linear(node))


def _margins(node: Node) -> dict[int, Collection[int]]:
    pad, last = node.args[1], node.results[0].ndim - 1
    return {last - i // 2: pad[i : i + 2] for i in range(0, len(pad), 2) if any(pad[i : i + 2])}


@rule(aten.constant_pad_nd.default)
def pad(node: Node) -> Rule:
    return Rule(_cut(node, _margins(node)) + (() if node.argument("value") else _all_linear(node)), _emit_pad)


def _emit_pad(ctx: EmitContext) -> list[Value]:
    layout, last = ctx.strategy.results[0], ctx.results[0].ndim - 1
    return ctx.call(pad=[width // ctx.parts(layout, last - i // 2) for i, width in enumerate(ctx.node.args[1])])


def _layers(node: Node, ndim: int, dims: Collection[int]) -> tuple[Factor, ...]:
    """For an op whose tensors either have `ndim` dimensions, or are layers that lack `dims`."""
    operands, results = (
        [hiding(ndim, dims) if value.ndim == ndim else without(ndim, dims) for value in values]
        for values in (node.operands, node.results)
    )
    return labelled(node, operands, results) + _all_linear(node)


@rule(aten.select.int, aten.unbind.int)
def take_layers(node: Node) -> Rule:
    ndim = node.operands[0].ndim
    return Rule(_layers(node, ndim, dimensions(node.argument("dim"), ndim)), kind="view")


@rule(aten.stack.default, aten.select_scatter.default, aten.select_backward.default)
def put_layers(node: Node) -> Rule:
    ndim = node.results[0].ndim
    emit = sized("input_sizes") if node.target is aten.select_backward.default else None
    return Rule(_layers(node, ndim, dimensions(node.argument("dim"), ndim)), emit)


@rule(aten.diagonal.default, aten.diagonal_backward.default, aten.diagonal_scatter.default)
def diagonal(node: Node) -> Rule:
    ndim = max(node.operands[0].ndim, node.results[0].ndim)
    dims = dimensions([node.argument("dim1"), node.argument("dim2")], ndim)
    operands, results = (
        [hiding(ndim, dims) if value.ndim == ndim else [*without(ndim, dims), None] for value in values]
        for values in (node.operands, node.results)
    )
    emit = sized("input_sizes") if node.target is aten.diagonal_backward.default else None
    kind = "view" if node.target is aten.diagonal.default else "pointwise"
    return Rule(labelled(node, operands, results) + _all_linear(node), emit, kind)


@rule(aten.unfold.default)
def windows(node: Node) -> Rule:
    ndim = node.operands[0].ndim
    labels = hiding(ndim, dimensions(node.argument("dimension"), ndim))
    return Rule(labelled(node, [labels], [[*labels, None]]) + _all_linear(node), kind="view")


@rule(aten.unfold_backward.default)
def windows_backward(node: Node) -> Rule:
    ndim = node.results[0].ndim
    labels = hiding(ndim, dimensions(node.argument("dim"), ndim))
    return Rule(labelled(node, [[*labels, None]], [labels]) + _all_linear(node), sized("input_sizes"))


@rule(aten.flip.default, aten.roll.default)
def reorder(node: Node) -> Rule:
    return Rule(apart_from(node, dimensions(node.argument("dims"), node.results[0].ndim)) + _all_linear(node))


@rule(aten.tril.default, aten.triu.default)
def triangle(node: Node) -> Rule:
    return Rule(einsum(node, "...ij->...ij", whole={"i", "j"}) + _all_linear(node))


@rule(aten.repeat.default)
def repeat(node: Node) -> Rule:
    """A dimension of the result is the copies, each of which holds the operand's dimension."""
    before, repeats = node.operands[0].shape, node.args[1]
    added = len(repeats) - len(before)
    factors = []
    for dim, (size, copies) in enumerate(zip((1,) * added + before, repeats, strict=True)):
        if size not in (0, 1) and copies:
            factors.append(Factor(size, (Dim(dim - added),), (Dim(dim),)))
        if copies not in (0, 1) and size:
            factors.append(Factor(copies, (REPLICATE,), (Dim(dim, size),)))

    def emit(ctx: EmitContext) -> list[Value]:
        sizes = zip((1,) * added + ctx.operands[0].shape, ctx.results[0].shape, strict=True)
        return ctx.call(repeats=[new // old if old else 1 for old, new in sizes])

    return Rule((*factors, *_all_linear(node)), emit)


@rule(aten.view_as_real.default)
def as_real(node: Node) -> Rule:
    return Rule(einsum(node, "...->..._"), kind="view")


@rule(aten.view_as_complex.default)
def as_complex(node: Node) -> Rule:
    return Rule(einsum(node, "..._->..."), _emit_on_copy)


def _emit_on_copy(ctx: EmitContext) -> list[Value]:
    """A view as wider elements needs an aligned offset and a last stride of 1, which only a copy is sure to have."""
    return ctx.call(self=ctx.builder.clone(ctx.operands[0]))


@rule(aten.view.dtype)
def reinterpret(node: Node) -> Rule:
    if node.operands[0].dtype.itemsize == node.results[0].dtype.itemsize:
        return Rule(einsum(node, "...->..."), kind="view")
    return Rule(einsum(node, "..._->..._"), _emit_on_copy)
