"""Attention: split by batch and by head, and by query position."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch

from autoshard.graph.ir import Effort, Node, Value
from autoshard.graph.layout import REPLICATE, SUM, digits
from autoshard.graph.sizes import concrete, concrete_shape
from autoshard.kernels import context_parallel, tiled_attention
from autoshard.kernels.attention import BACKWARD
from autoshard.kernels.math_attention import wide
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, einsum
from autoshard.rules.site import Site

_QUERY, _KEY, _MASK, _LSE = "bhq_", "bh__", "bhq_", "bhq"
_BYTES_PER_ENTRY = 10  # while a tile of a mask is built: some booleans, and the numbers made from them


@rule(torch.ops.autoshard.attention.default)
def attention(node: Node) -> Rule:
    mask = [] if node.argument("mask") is None else [_MASK]
    return _attention(node, [_QUERY, _KEY, _KEY, *mask], [_QUERY, _LSE], products=2)


@rule(torch.ops.autoshard.attention_backward.default)
def attention_backward(node: Node) -> Rule:
    mask = [] if node.argument("mask") is None else [_MASK]
    results = [_QUERY, _KEY, _KEY, _MASK][: len(node.results)]
    return _attention(node, [_QUERY, _QUERY, _KEY, _KEY, *mask, _QUERY, _LSE], results, products=5)


@rule(tiled_attention.FORWARD, tiled_attention.BACKWARD)
def attention_in_tiles(node: Node) -> Rule:
    """The mask's sources hold the queries' positions, so any split of those works."""
    triangular, masks = node.argument("triangular"), [_MASK] * (1 + len(node.argument("sources")))
    if node.target is tiled_attention.FORWARD:
        terms, products = ([_QUERY, _KEY, _KEY, *masks], [_QUERY, _LSE]), 2
    else:
        terms, products = ([_QUERY, _QUERY, _KEY, _KEY, _QUERY, _LSE, *masks], [_QUERY, _KEY, _KEY]), 5
    flops, factors = _flops(node, products, triangular), _factors(node, *terms, causal=triangular, splits=True)
    return Rule(factors, None, "attention", flops, effort=functools.partial(_tiles_effort, flops))


@rule(tiled_attention.SPANS)
def mask_spans(node: Node) -> Rule:
    factors = einsum(node, ",".join([_MASK] * len(node.operands)) + f"->{_MASK}", sequence="q")
    pairs = node.results[0].numel // 3 * node.argument("keys")
    return Rule(factors, lambda site: site.call(queries=site.results[0].shape[2]), "other", pairs, effort=_spans_effort)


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
    factors, effort = _factors(node, operands, results, causal, splits), functools.partial(_share_effort, flops)
    return Rule(factors, _emit, "attention", flops, random=random, zeros_add_nothing=True, effort=effort)


def _causal_split(site: Site) -> list[tuple[int, int]]:
    """(block, axis) for each axis that splits the positions of a causal attention, outermost first."""
    return digits(site.strategy.operands[0], 2) if site.node.argument("is_causal") else []


def _emit(site: Site) -> list[Value]:
    if not (split := _causal_split(site)):
        return site.call()
    node, builder = site.node, site.builder
    if len(split) > 1:
        site.digits(site.strategy.operands[0], 2)  # which refuses padding
    blocks, axes = map(list, zip(*split, strict=True))
    args = builder.seed, axes, [builder.mesh[axis] for axis in axes], blocks, *site.operands, node.argument("scale")
    hints = {name: node.argument(name) for name in ("kernels", "training")}
    target = context_parallel.BACKWARD if node.target is BACKWARD else context_parallel.FORWARD
    return builder.add(target, args, hints, site.results, node.slots)


def _busiest(flops: int, site: Site, split: list[tuple[int, int]]) -> int:
    """The last rank has the latest positions and so the most keys. Smaller blocks even that out, in more calls."""
    mesh, length = site.builder.mesh, concrete(site.node.argument("q").shape[2])
    later = sum(concrete(block) * (mesh[axis] - 1) for block, axis in split) / length
    return int(concrete(flops) * (1 + later) / math.prod(mesh[axis] for axis in site.strategy.split_axes))


def _in_runs(site: Site, flops: int, runs: int) -> Effort:
    """Each run of queries reads half of the keys on average, and in backward adds to their gradients."""
    q, k, v = (site.argument(name) for name in "qkv")
    widening = wide(q.dtype).itemsize // q.dtype.itemsize
    if len(site.results) == 2:
        traffic = runs * (k.nbytes + v.nbytes) // 2 + 6 * widening * q.nbytes
        return Effort(flops, traffic, 3 * widening * q.nbytes // runs)
    sums = widening * (q.nbytes + k.nbytes + v.nbytes)
    return Effort(flops, 2 * runs * widening * (k.nbytes + v.nbytes), sums if widening > 1 else 0)


def _share_effort(flops: int, site: Site) -> Effort | None:
    if not (split := _causal_split(site)):
        return None
    return _in_runs(site, _busiest(flops, site, split), concrete(site.argument("q").shape[2]) // concrete(split[-1][0]))


def _tile_entries(site: Site, spans: Value, keys: int) -> int:
    """Of the largest part of a mask that is built."""
    (rows, heads, queries, _), keys = concrete_shape(spans.shape), concrete(keys)
    height, width = tiled_attention.tile_shape(site.builder.device.type)
    if max(queries, keys) <= tiled_attention.SHORT:
        return rows * heads * queries * keys
    return rows * heads * min(queries, height) * min(keys, width)


def _tiles_effort(flops: int, site: Site) -> Effort:
    """What windows and documents skip beyond the triangle is not known before they run, and is not counted."""
    q, k, v = (site.argument(name) for name in "qkv")
    split = digits(site.strategy.operands[0], 2) if site.node.argument("triangular") else []
    runs = math.ceil(concrete(q.shape[2]) / tiled_attention.tile_shape(site.builder.device.type)[0])
    effort = _in_runs(site, _busiest(flops, site, split), runs)
    mask = _tile_entries(site, site.argument("spans"), k.shape[2]) * _BYTES_PER_ENTRY
    parts = 0 if len(site.results) == 2 else q.nbytes // runs + (k.nbytes + v.nbytes)
    return effort._replace(scratch=effort.scratch + mask + parts)


def _spans_effort(site: Site) -> Effort:
    (spans,), keys = site.results, site.node.argument("keys")
    pairs = concrete(spans.numel // 3 * keys)
    return Effort(pairs, 3 * _BYTES_PER_ENTRY * pairs, _BYTES_PER_ENTRY * _tile_entries(site, spans, keys))
