"""Attention: split by batch and by head, and by query position."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch

from autoshard.costs.attention import expected_calls
from autoshard.graph.ir import KernelCost, Node, Value
from autoshard.graph.layout import REPLICATE, SUM, digits
from autoshard.graph.sizes import concrete, concrete_shape
from autoshard.kernels import context_parallel, mask_spans, tiled_attention
from autoshard.kernels.attention import BACKWARD
from autoshard.kernels.math_attention import accumulation_dtype
from autoshard.rules.emit_context import EmitContext
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, einsum

_QUERY, _KEY, _MASK, _LSE = "bhq_", "bh__", "bhq_", "bhq"


@rule(torch.ops.autoshard.attention.default)
def attention(node: Node) -> Rule:
    mask = [] if node.argument("mask") is None else [_MASK]
    return _attention(node, [_QUERY, _KEY, _KEY, *mask], [_QUERY, _LSE], products=2)


@rule(torch.ops.autoshard.attention_backward.default)
def attention_backward(node: Node) -> Rule:
    mask = [] if node.argument("mask") is None else [_MASK]
    results = [_QUERY, _KEY, _KEY, _MASK][: len(node.results)]
    return _attention(node, [_QUERY, _QUERY, _KEY, _KEY, *mask, _QUERY, _LSE], results, products=5)


def _source_terms(node: Node) -> list[str]:
    return [_MASK.ljust(source.ndim, "_") for source in node.argument("sources")]


@rule(tiled_attention.FORWARD, tiled_attention.BACKWARD)
def attention_in_tiles(node: Node) -> Rule:
    """The mask's sources hold the queries' positions, so any split of those works."""
    triangular, masks = node.argument("triangular"), [_MASK, *_source_terms(node)]
    if node.target is tiled_attention.FORWARD:
        terms, products = ([_QUERY, _KEY, _KEY, *masks], [_QUERY, _LSE]), 2
    else:
        terms, products = ([_QUERY, _QUERY, _KEY, _KEY, _QUERY, _LSE, *masks], [_QUERY, _KEY, _KEY]), 5
    flops, factors = _flops(node, products, triangular), _factors(node, *terms, causal=triangular, splits=True)
    useful = int(flops * _window_share(node)) if type(flops) is int else flops
    cost = functools.partial(_tiles_cost, flops)
    return Rule(factors, None, "attention", useful, random=node.argument("dropout_p") > 0, cost=cost)


@rule(mask_spans.SPANS)
def spans_of_mask(node: Node) -> Rule:
    factors = einsum(node, ",".join(_source_terms(node)) + f"->{_MASK}", sequence="q")
    pairs = node.results[0].numel // 3 * node.argument("keys")
    return Rule(factors, lambda ctx: ctx.call(queries=ctx.results[0].shape[2]), "other", pairs, cost=_spans_cost)


def _factors(node: Node, operands: list[str], results: list[str], causal: bool, splits: bool) -> tuple[Factor, ...]:
    """`splits` says whether causal positions can be split."""
    q, k, v = (node.argument(name) for name in "qkv")
    factors = einsum(node, ",".join(operands) + "->" + ",".join(results), whole="q" if causal else "", sequence="q")
    if splits:
        factors = tuple(dataclasses.replace(f, whole=False, causal=True) if f.whole else f for f in factors)
    shares_heads = k.shape[1] == v.shape[1] and k.shape[1] not in (0, 1, q.shape[1]) and not q.shape[1] % k.shape[1]
    if shares_heads and q.shape[1]:  # the queries that share a KV head can be split too
        ins = tuple(Dim(1) if value.shape[1] == q.shape[1] else REPLICATE for value in node.operands)
        outs = tuple(Dim(1) if value.shape[1] == q.shape[1] else SUM for value in node.results)
        factors += (Factor(q.shape[1] // k.shape[1], ins, outs, sequence=True),)
    return factors


def _flops(node: Node, products: int, causal: bool) -> int:
    q, k, v = (node.argument(name) for name in "qkv")
    flops: int = products * q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2] * (q.shape[3] + v.shape[3])
    return flops // 2 if causal else flops


def _attention(node: Node, operands: list[str], results: list[str], products: int) -> Rule:
    q, k, causal = (node.argument(name) for name in ("q", "k", "is_causal"))
    random, flops = node.argument("dropout_p") > 0, _flops(node, products, causal)
    splits = not random and node.argument("mask") is None and q.shape[2] == k.shape[2]
    factors, cost = _factors(node, operands, results, causal, splits), functools.partial(_share_cost, flops)
    return Rule(factors, _emit, "attention", flops, random=random, zeros_add_nothing=True, cost=cost)


def _causal_split(ctx: EmitContext) -> list[tuple[int, int]]:
    """(block, axis) for each axis that splits the positions of a causal attention, outermost first."""
    return digits(ctx.strategy.operands[0], 2) if ctx.node.argument("is_causal") else []


def _emit(ctx: EmitContext) -> list[Value]:
    if not (split := _causal_split(ctx)):
        return ctx.call()
    node, builder = ctx.node, ctx.builder
    if len(split) > 1:
        ctx.digits(ctx.strategy.operands[0], 2)  # which refuses padding
    blocks, axes = map(list, zip(*split, strict=True))
    args = builder.seed, axes, [builder.mesh[axis] for axis in axes], blocks, *ctx.operands, node.argument("scale")
    hints = {name: node.argument(name) for name in ("kernels", "training")}
    target = context_parallel.BACKWARD if node.target is BACKWARD else context_parallel.FORWARD
    return builder.add(target, args, hints, ctx.results, node.slots)


def _busiest(flops: int, ctx: EmitContext, split: list[tuple[int, int]]) -> int:
    """The last rank has the latest positions and so the most keys. Smaller blocks even that out, in more calls."""
    mesh, length = ctx.builder.mesh, concrete(ctx.node.argument("q").shape[2])
    later = sum(concrete(block) * (mesh[axis] - 1) for block, axis in split) / length
    return int(concrete(flops) * (1 + later) / math.prod(mesh[axis] for axis in ctx.strategy.split_axes))


def _in_runs(ctx: EmitContext, flops: int, runs: int) -> KernelCost:
    """Each run of queries reads half of the keys on average, and in backward adds to their gradients."""
    q, k, v = (ctx.argument(name) for name in "qkv")
    widening = accumulation_dtype(q.dtype).itemsize // q.dtype.itemsize
    if len(ctx.results) == 2:
        traffic = runs * (k.nbytes + v.nbytes) // 2 + 6 * widening * q.nbytes
        return KernelCost(flops, traffic, 3 * widening * q.nbytes // runs)
    sums = widening * (q.nbytes + k.nbytes + v.nbytes)
    return KernelCost(flops, 2 * runs * widening * (k.nbytes + v.nbytes), sums if widening > 1 else 0)


def _share_cost(flops: int, ctx: EmitContext) -> KernelCost | None:
    if not (split := _causal_split(ctx)):
        return None
    return _in_runs(ctx, _busiest(flops, ctx, split), concrete(ctx.argument("q").shape[2]) // concrete(split[-1][0]))


def _window_share(node: Node) -> float:
    """The share of the triangle, or of the square, that the mask's window leaves at the sizes that are assumed."""
    seen = min((node.argument("window") or math.inf) / concrete(node.argument("k").shape[2]), 1.0)
    return seen * (2 - seen) if node.argument("triangular") else seen


def _tiles_cost(flops: int, ctx: EmitContext) -> KernelCost:
    """This is for rows of one document without padding, since a mask's values are not known before it runs."""
    node, share, queries = ctx.node, _window_share(ctx.node), concrete(ctx.argument("q").shape[2])
    split = digits(ctx.strategy.operands[0], 2) if node.argument("triangular") and share == 1 else []
    kernels = expected_calls(node)
    if kernels == "dense":  # which skips nothing
        return KernelCost(_busiest(2 * flops if node.argument("triangular") else flops, ctx, []))
    flops = int(share * _busiest(flops, ctx, split))
    if kernels == "tiles":
        runs = math.ceil(queries / mask_spans.tile_shape(ctx.builder.device.type)[0])
    elif kernels == "causal" and split:
        runs = queries // concrete(split[-1][0])
    else:
        return KernelCost(flops)
    return KernelCost(flops, _in_runs(ctx, flops, runs).traffic)


def _spans_cost(ctx: EmitContext) -> KernelCost:
    (rows, heads, queries, _), keys = concrete_shape(ctx.results[0].shape), concrete(ctx.node.argument("keys"))
    height, width = mask_spans.tile_shape(ctx.builder.device.type)
    pairs, tile = rows * heads * queries * keys, rows * heads * min(queries, height) * min(keys, width)
    return KernelCost(pairs, 2 * mask_spans.BYTES_PER_ENTRY * pairs, mask_spans.BYTES_PER_ENTRY * tile)
