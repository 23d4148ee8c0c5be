"""Finds each layer that sorts tokens by expert for grouped products, and makes it one op in each pass.

`expert_layer` says what such a layer may contain. Any other stays as it was traced.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from autoshard.capture.moe.bounds import ValueRangeAnalysis
from autoshard.capture.moe.layer import ExpertLayer, UnsupportedOp
from autoshard.capture.moe.sorting import SortAnalysis, is_sort_of_keys
from autoshard.capture.patterns.matching import PatternMismatch
from autoshard.graph.ir import Node, live_nodes, users_of
from autoshard.graph.joint import JointGraph
from autoshard.graph.mixture import Mixture, is_grouped_product

aten = torch.ops.aten


def fuse_experts(joint: JointGraph, across_own: bool) -> None:
    """`across_own` says that some ranks compute on their own inputs, and could still share out the experts."""
    sorts = list(filter(is_sort_of_keys, joint.nodes))
    if not sorts:
        return
    users, position = users_of(joint.nodes), {node: index for index, node in enumerate(joint.nodes)}
    layers, taken, bounds = [], set[Node](), ValueRangeAnalysis()
    for sort in sorts:
        sorting = SortAnalysis(sort, users, bounds)
        try:
            layer = ExpertLayer(sorting, users, position, joint)
        except UnsupportedOp as obstacle:
            products = (node for value in sorting.derived for node in users.get(value, ()) if is_grouped_product(node))
            joint.obstacles = {node.origin: obstacle.node for node in products} | joint.obstacles
            continue
        except PatternMismatch:
            continue
        replaced = [node for part in layer.passes for node in part.replaced]
        if layer.is_convex(joint.nodes, position) and taken.isdisjoint(replaced):
            layers.append(layer)
            taken.update(replaced)
    across_own = across_own and all(layer.has_plain_weights(joint) for layer in layers)
    mixtures: dict[str, Mixture] = {}
    instead: dict[Node, list[Node]] = {node: [] for node in taken}
    for layer in layers:
        mixture = layer.mixture(across_own)
        calls = layer.calls(mixtures.setdefault(mixture.name, mixture))
        for part, call in zip(layer.passes, calls, strict=False):
            instead[part.replaced[-1]] = [call]
            for old, *terms in part.sums:
                total = Node(aten.add.Tensor, tuple(terms), {}, old.results, None, old.backward, old.origin)
                instead[part.replaced[-1]].append(total)
        joint.twins.update((call, calls[0]) for call in calls[1:])
    nodes = [new for node in joint.nodes for new in instead.get(node, [node])]
    joint.nodes = live_nodes(_operands_first(nodes), joint.results())


def _operands_first(nodes: Sequence[Node]) -> list[Node]:
    """The same order, but that an op waits until its operands have been made."""
    unmade = {value for node in nodes for value in node.results}
    ordered: list[Node] = []
    waiting: list[Node] = []
    for node in nodes:
        waiting.append(node)
        while ready := next((other for other in waiting if unmade.isdisjoint(other.operands)), None):
            waiting.remove(ready)
            ordered.append(ready)
            unmade.difference_update(ready.results)
    assert not waiting
    return ordered
