"""Rewrites dropout's masks so that Inductor draws them inside its fused kernels."""

from __future__ import annotations

import copy

import torch
from torch import fx

from autoshard._torch.inductor import add_integers
from autoshard.kernels.seeded import parse, with_sizes

_LEVELS = 2**30  # of a draw, and so the resolution of the probability


def fuse_masks(module: fx.GraphModule) -> fx.GraphModule:
    """The masks are not those of eager mode, so either all of a step's graphs go through this, or none."""
    if not _masks(module.graph):
        return module
    graph = copy.deepcopy(module.graph)
    for (seed, axes, device), nodes in _masks(graph).items():
        with graph.inserting_before(nodes[0]):
            sites = [node.args[1] for node in nodes]
            keys = graph.call_function(torch.ops.autoshard.seeds.default, (seed, sites, list(axes), device))
        for index, node in enumerate(nodes):
            size, p = with_sizes(parse(str(node.args[3])).args, node.args[5])  # type: ignore[arg-type]
            with graph.inserting_before(node):
                draws = add_integers(graph, keys, index, size, _LEVELS)
                mask = graph.call_function(torch.ops.aten.ge.Scalar, (draws, round(p * _LEVELS)))
            for item in list(node.users):
                item.replace_all_uses_with(mask)
                graph.erase_node(item)
            graph.erase_node(node)
    return fx.GraphModule(module, graph)


def _masks(graph: fx.Graph) -> dict[tuple[fx.Node, tuple[int, ...], torch.device], list[fx.Node]]:
    """The ops that draw masks, grouped so that one call can make all the seeds of a group."""
    groups: dict[tuple[fx.Node, tuple[int, ...], torch.device], list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target is torch.ops.autoshard.seeded.default:
            seed, _, axes, call, *_ = node.args
            if parse(call).target is torch.ops.autoshard.dropout_mask.default:
                groups.setdefault((seed, tuple(axes), parse(call).kwargs["device"]), []).append(node)
    return groups
