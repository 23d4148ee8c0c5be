"""Attention: split by batch and by head, and by query position unless it is causal."""

from __future__ import annotations

import torch

from autoshard import kernels as kernels
from autoshard.graph.ir import Node
from autoshard.graph.layout import REPLICATE, SUM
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


def _attention(node: Node, operands: list[str], results: list[str], products: int) -> Rule:
    q, k, v, causal = (node.argument(name) for name in ("q", "k", "v", "is_causal"))
    equation = ",".join(operands) + "->" + ",".join(results)
    factors = einsum(node, equation, whole="q" if causal else "", sequence="q")
    shares_heads = k.shape[1] == v.shape[1] and k.shape[1] not in (0, 1, q.shape[1]) and not q.shape[1] % k.shape[1]
    if shares_heads and q.shape[1]:  # the queries that share a KV head can be split too
        ins = tuple(Dim(1) if value.shape[1] == q.shape[1] else REPLICATE for value in node.operands)
        outs = tuple(Dim(1) if value.shape[1] == q.shape[1] else SUM for value in node.results)
        factors += (Factor(q.shape[1] // k.shape[1], ins, outs, sequence=True),)
    flops = products * q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2] * (q.shape[3] + v.shape[3])
    random = node.argument("dropout_p") > 0
    return Rule(factors, None, "attention", flops // 2 if causal else flops, random=random, zeros_add_nothing=True)
