"""The output projection with its cross-entropy, in chunks: split by row and by class."""

from __future__ import annotations

import math

from autoshard.graph.ir import KernelCost, Node, Value
from autoshard.graph.layout import sharding_axes
from autoshard.graph.sizes import concrete, concrete_shape
from autoshard.kernels.logits import BACKWARD, FORWARD, chunk_width
from autoshard.kernels.math_attention import accumulation_dtype
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Rule, einsum


def _given(node: Node) -> str:
    return "n_,v_,n_" if node.argument("bias") is None else "n_,v_,v,n_"


def _products(node: Node) -> int:
    return 1 if node.target is FORWARD else 1 + sum(node.argument("wanted")[:2])


def _flops(node: Node, hidden: Value, weight: Value) -> int:
    return 2 * _products(node) * hidden.shape[0] * weight.numel


@rule(FORWARD)
def logit_sums(node: Node) -> Rule:
    """Ranks that split the classes each fill some columns of the first result, so they need no collective here."""
    factors = einsum(node, f"{_given(node)}->nv,n_", whole="v" if node.argument("parts") == 1 else "")
    return Rule(factors, _emit_forward, "matmul", _flops(node, *node.operands[:2]), cost=_cost)


@rule(BACKWARD)
def logit_sums_backward(node: Node) -> Rule:
    results = [term for term, flag in zip(("n_", "v_", "v"), node.argument("wanted"), strict=True) if flag]
    factors = einsum(node, f"{_given(node)},n_,n_,n_->{','.join(results)}")
    flops = 2 * (_products(node) - 1) * node.operands[0].shape[0] * node.operands[1].numel  # without what it redoes
    return Rule(factors, _emit_backward, "matmul", flops, zeros_add_nothing=True, cost=_cost)


def _local_labels(ctx: EmitContext) -> tuple[Value, Value | None]:
    """And which of them are among this rank's classes, unless all are."""
    labels, layout = ctx.argument("labels"), ctx.strategy.operands[1]
    return ctx.locate(labels, layout, 0) if sharding_axes(layout) else (labels, None)


def _emit_forward(ctx: EmitContext) -> list[Value]:
    labels, mine = _local_labels(ctx)
    sums, picked = ctx.call(labels=labels, parts=ctx.results[0].shape[1])
    return [sums, picked if mine is None else ctx.keep(picked, mine)]


def _emit_backward(ctx: EmitContext) -> list[Value]:
    labels, mine = _local_labels(ctx)
    return ctx.call() if mine is None else ctx.call(labels=labels, at_label=ctx.keep(ctx.argument("at_label"), mine))


def _cost(ctx: EmitContext) -> KernelCost:
    node, (hidden, weight) = ctx.node, ctx.operands[:2]
    (rows, depth), classes = concrete_shape(hidden.shape), concrete(weight.shape[0])
    width, caps = chunk_width(rows, classes, ctx.builder.device.type), len(node.argument("scales")) - 1
    size = accumulation_dtype(hidden.dtype).itemsize
    narrow = hidden.dtype.itemsize if hidden.dtype.itemsize < size else 0
    # Beside the widened chunk's four passes, the product is written and read twice. Backward rounds it again.
    passes = 4 + (0 if node.argument("scales") == [1] else 3) + 6 * caps
    traffic = rows * classes * ((4 if node.target is BACKWARD else 3) * hidden.dtype.itemsize + passes * size)
    scratch = rows * width * (narrow + (1 + caps) * size) + 64 * rows
    if node.target is BACKWARD and node.argument("wanted")[0]:
        traffic += math.ceil(classes / width) * rows * depth * 2 * (narrow + size)
        scratch += rows * depth * size if narrow else 0
    return KernelCost(concrete(_flops(node, hidden, weight)), traffic, scratch, fusible=rows * classes * passes * size)
