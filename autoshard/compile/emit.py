"""Writes a scheduled graph as an FX module of aten ops and functional collectives."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from autoshard._torch.distributed import functional
from autoshard.graph.ir import Node, Value
from autoshard.graph.sizes import Shape
from autoshard.lower.local import IN_PLACE, WAIT, Graph, is_comm

aten = torch.ops.aten


class Style(NamedTuple):
    """How collectives are written."""

    group_name: Callable[[tuple[int, ...]], str]  # for some mesh axes
    in_place: bool  # whether an all-reduce may overwrite its operand; a compiler wants to decide that for itself
    gathers_into_buffer: bool  # whether an all-gather is handed its result's memory
    bools_as_bytes: bool = False  # Inductor promotes a boolean operand with the group's size, to int64


def to_module(graph: Graph, names: dict[Value, str], mesh: Shape, style: Style) -> fx.GraphModule:
    root, out = torch.nn.Module(), fx.Graph()
    made: dict[Value, fx.Node] = {}
    for value in graph.inputs:
        made[value] = out.create_node("placeholder", "input", name=names.get(value, "saved"))
        made[value].target = made[value].name

    def call(target: Any, *args: Any) -> fx.Node:
        return out.call_function(target, args)

    def attribute(item: Any) -> Any:
        if not isinstance(item, torch.nn.Module):
            return item
        root.add_module(name := f"subgraph_{len(list(root.children()))}", item)
        return out.create_node("get_attr", name)

    def start(node: Node) -> fx.Node:
        comm, (value,) = node.target, node.operands
        ranks, group = math.prod(mesh[axis] for axis in comm.axes), style.group_name(comm.axes)
        tensor = call(aten.contiguous.default, made[value])
        if value.dtype.is_complex:
            tensor = call(
                aten.view.default, call(aten.view_as_real.default, call(aten.resolve_conj.default, tensor)), [-1]
            )
        if value.dtype == torch.bool and style.bools_as_bytes:
            tensor = call(aten.to.dtype, tensor, torch.uint8)
        numel = 2 * value.numel if value.dtype.is_complex else value.numel
        if (comm.via or comm.kind) == "all_to_all":
            sizes = [numel // ranks] * ranks
            return call(functional.all_to_all_single.default, tensor, sizes, sizes, group)
        if comm.kind == "all_gather" and style.gathers_into_buffer:
            buffer = call(aten.new_empty.default, tensor, [ranks * numel])
            return out.call_function(
                functional.all_gather_into_tensor_out.default, (tensor, ranks, group), {"out": buffer}
            )
        if comm.kind == "all_gather":
            return call(functional.all_gather_into_tensor.default, tensor, ranks, group)
        if comm.kind == "reduce_scatter":
            return call(functional.reduce_scatter_tensor.default, tensor, comm.reduce, ranks, group)
        op = functional.all_reduce_ if style.in_place and comm.via == IN_PLACE else functional.all_reduce
        return call(op.default, tensor, comm.reduce, group)

    for node in graph.nodes:
        if is_comm(node):
            result = start(node)
        elif node.target is WAIT:
            result = call(functional.wait_tensor.default, made[node.operands[0]])
            if node.results[0].dtype.is_complex:
                result = call(aten.view_as_complex.default, call(aten.view.default, result, [-1, 2]))
            elif node.results[0].dtype == torch.bool and style.bools_as_bytes:
                result = call(aten.to.dtype, result, torch.bool)
        elif node.target is aten.reshape.default:
            source = made[node.operands[0]]
            result = call(node.target, source.args[0] if source.target is node.target else source, node.args[1])
        else:
            args, kwargs = node.bind(made[value] for value in node.operands)
            result = out.call_function(node.target, tuple(map(attribute, args)), kwargs)
        result.meta["origin"] = node.origin
        for slot, value in zip(node.slots or [None], node.results, strict=True):
            made[value] = result if slot is None else call(operator.getitem, result, slot)
    out.output(tuple(made[value] for value in graph.outputs))
    for unused in reversed(out.nodes):
        if unused.target in (aten.reshape.default, operator.getitem) and not unused.users:
            out.erase_node(unused)
    return fx.GraphModule(root, out)
