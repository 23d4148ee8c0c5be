"""Attention: split by batch and by head, and by query position."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch

from autoshard.graph.ir import Effort, Node, Value
from autoshard.graph.layout import REPLICATE, SUM, digits
from autoshard.graph.sizes import concrete
from autoshard.kernels import context_parallel
from autoshard.kernels.attention import BACKWARD
from autoshard.kernels.math_attention import wide
from autoshard.rules.registry import rule
from autoshard.rules.rule import Dim, Factor, Rule, einsum
from autoshard.rules.site import Site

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


def _attention(node: Node, operands: list[str], results: list[str], products: int) -> Rule:
    q, k, v, causal = (node.argument(name) for name in ("q", "k", "v", "is_causal"))
    equation = ",".join(operands) + "->" + ",".join(results)
    random = node.argument("dropout_p") > 0
    factors = einsum(node, equation, whole="q" if causal else "", sequence="q")
    if causal and not random and node.argument("mask") is None and q.shape[2] == k.shape[2]:
        factors = tuple(dataclasses.replace(f, whole=False, causal=True) if f.whole else f for f in factors)
    shares_heads = k.shape[1] == v.shape[1] and k.shape[1] not in (0, 1, q.shape[1]) and not q.shape[1] % k.shape[1]
    if shares_heads and q.shape[1]:  # the queries that share a KV head can be split too
        ins = tuple(Dim(1) if value.shape[1] == q.shape[1] else REPLICATE for value in node.operands)
        outs = tuple(Dim(1) if value.shape[1] == q.shape[1] else SUM for value in node.results)
        factors += (Factor(q.shape[1] // k.shape[1], ins, outs, sequence=True),)
    flops = products * q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2] * (q.shape[3] + v.shape[3])
    flops = flops // 2 if causal else flops
    effort = functools.partial(_effort, flops)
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


def _effort(flops: int, site: Site) -> Effort | None:
    """The last rank has the latest positions and so the most keys. Smaller blocks even that out, in more calls."""
    if not (split := _causal_split(site)):
        return None
    mesh, (q, k, v) = site.builder.mesh, (site.argument(name) for name in "qkv")
    later = sum(concrete(block) * (mesh[axis] - 1) for block, axis in split) / concrete(k.shape[2])
    flops = int(concrete(flops) * (1 + later) / math.prod(mesh[axis] for axis in site.strategy.split_axes))
    runs, widening = concrete(q.shape[2]) // concrete(split[-1][0]), wide(q.dtype).itemsize // q.dtype.itemsize
    if site.node.target is not BACKWARD:
        return Effort(
            flops, runs * (k.nbytes + v.nbytes) // 2 + 6 * widening * q.nbytes, 3 * widening * q.nbytes // runs
        )
    sums = widening * (q.nbytes + k.nbytes + v.nbytes)
    return Effort(flops, 2 * runs * sums, sums if widening > 1 else 0)
