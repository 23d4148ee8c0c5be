"""Counts the arithmetic of an op."""

from __future__ import annotations

import math

import torch
from torch.utils.flop_counter import flop_registry

from autoshard.graph.ir import Node
from autoshard.graph.sizes import Shape, concrete, concrete_shape, map_sizes
from autoshard.rules.emit_context import Strategy
from autoshard.rules.rule import Rule


def flops_of(node: Node, rule: Rule) -> int:
    """Of the whole op, at the sizes that are assumed."""
    if rule.flops is not None:
        return concrete(rule.flops)
    if rule.kind == "view":
        return 0
    formula = flop_registry.get(getattr(node.target, "overloadpacket", None))
    if formula is not None:
        args, kwargs = node.bind(
            torch.empty(concrete_shape(v.shape), dtype=v.dtype, device="meta") for v in node.operands
        )
        args, kwargs = map_sizes((args, kwargs), concrete)
        results = [torch.empty(concrete_shape(value.shape), device="meta") for value in node.results]
        return int(formula(*args, **kwargs, out_val=results[0] if node.slots is None else results))
    read = [value for index, value in enumerate(node.operands) if index != rule.gathers_from]
    return max(concrete(value.numel) for value in (*read, *node.results))


def split_flops(flops: int, strategy: Strategy, mesh: Shape) -> int:
    """One rank's even share of them."""
    return flops // math.prod(mesh[axis] for axis in strategy.split_axes)
