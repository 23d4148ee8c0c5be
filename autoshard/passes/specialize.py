"""Picks the fastest way to run each collective on the backend."""

from __future__ import annotations

import math
from collections import Counter

import torch

from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Node
from autoshard.graph.sizes import Shape
from autoshard.lower.local import IN_PLACE, Graph, is_comm, view_bases

aten = torch.ops.aten


def specialize(graph: Graph, mesh: Shape, gloo: bool) -> list[Node]:
    if not any(is_comm(node) and (gloo or node.target.kind == "all_reduce") for node in graph.nodes):
        return graph.nodes
    owner = view_bases(graph.nodes)
    last_use = {owner.get(v, v): node for node in graph.nodes for v in node.operands}
    kept = {owner.get(value, value) for value in (*graph.inputs, *graph.outputs)}
    sent = Counter(owner.get(v, v) for node in graph.nodes if is_comm(node) for v in node.operands)
    kept |= {base for base, count in sent.items() if count > 1}  # an earlier collective may still be reading it
    builder = GraphBuilder(torch.device("cpu"))  # every op takes its device from its operand
    out = builder.nodes
    for node in graph.nodes:
        if not is_comm(node):
            out.append(node)
            continue
        (operand,), comm = node.operands, node.target
        base = owner.get(operand, operand)
        builder.backward, builder.origin, builder.note = node.backward, node.origin, node.note
        if comm.kind == "all_reduce" and base not in kept and last_use[base] is node and base.numel == operand.numel:
            builder.add(comm._replace(via=IN_PLACE), node.args, {}, node.results)
        elif gloo and comm.kind == "reduce_scatter":  # gloo's own is an all-reduce and a slice
            (parts,) = builder.add(comm._replace(via="all_to_all"), node.args, {}, [operand.like()])
            rows = builder.reshape(parts, (math.prod(mesh[axis] for axis in comm.axes), *node.results[0].shape))
            builder.add(aten.sum.dim_IntList, (rows, [0]), {"dtype": operand.dtype}, node.results)
        else:
            out.append(node)
    return out
