"""Writes a scheduled graph as an FX module of aten ops and functional collectives."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from autoshard._torch.distributed import functional
from autoshard._torch.symbols import add_arithmetic
from autoshard.graph.ir import GroupName, Node, Value
from autoshard.graph.joint import GraphResizer
from autoshard.graph.sizes import Shape, Size, concrete, concrete_shape, map_sizes, sizes_in, symbols_of
from autoshard.kernels import transfers
from autoshard.lower.local import IN_PLACE, LOAD, OFFLOAD, WAIT, Graph, is_comm

aten = torch.ops.aten


class CollectiveStyle(NamedTuple):
    """Says how collectives are written in an FX module, for one backend."""

    group_name: Callable[[tuple[int, ...]], str]  # for some mesh axes
    in_place: bool  # whether an all-reduce may overwrite its operand; a compiler wants to decide that for itself
    gathers_into_buffer: bool  # whether an all-gather is handed its result's memory
    bools_as_bytes: bool = False  # Inductor promotes a boolean operand with the group's size, to int64


def to_module(graph: Graph, names: dict[Value, str], mesh: Shape, style: CollectiveStyle) -> fx.GraphModule:
    """If the graph has sizes that change, the module takes an int for each of their symbols after the tensors."""
    root, out = torch.nn.Module(), fx.Graph()
    made: dict[Value, fx.Node] = {}
    for value in graph.inputs:
        made[value] = out.create_node("placeholder", "input", name=names.get(value, "saved"))
        made[value].target = made[value].name
        made[value].meta["shape"] = value.shape
    sizes = sizes_in([[value.shape for value in graph.inputs], [(node.args, node.kwargs) for node in graph.nodes]])
    symbols = {}
    for number, symbol in symbols_of(sizes).items():
        symbols[symbol] = out.placeholder(str(symbol))
        symbols[symbol].target, symbols[symbol].meta["symbol"] = symbols[symbol].name, number

    @functools.cache
    def computed(size: Size) -> Any:
        result = add_arithmetic(out, symbols, size.expression)
        if isinstance(result, fx.Node):
            result.meta["size"] = size
        return result

    def call(target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        if symbols:
            args, kwargs = map_sizes((args, kwargs), computed)
        return out.call_function(target, args, kwargs)

    def attribute(item: Any) -> Any:
        if isinstance(item, GroupName):
            return style.group_name(item.axes)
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
        rows = 2 * value.numel if value.dtype.is_complex else value.shape[0]  # a complex tensor is flat
        if (comm.via or comm.kind) == "all_to_all":
            sizes = [rows // ranks] * ranks
            return call(functional.all_to_all_single.default, tensor, sizes, sizes, group)
        if comm.kind == "all_gather" and style.gathers_into_buffer:
            buffer = call(aten.new_empty.default, tensor, [ranks * rows, *value.shape[1:]])
            return call(functional.all_gather_into_tensor_out.default, tensor, ranks, group, out=buffer)
        if comm.kind == "all_gather":
            return call(functional.all_gather_into_tensor.default, tensor, ranks, group)
        if comm.kind == "reduce_scatter":
            return call(functional.reduce_scatter_tensor.default, tensor, comm.reduce, ranks, group)
        op = functional.all_reduce_ if style.in_place and comm.via == IN_PLACE else functional.all_reduce
        return call(op.default, tensor, comm.reduce, group)

    for node in graph.nodes:
        if node.target is LOAD:
            result = call(transfers.load, made[node.operands[0]], node.results[0].device)
        elif node.target is OFFLOAD:
            result = call(transfers.offload, made[node.operands[0]])
        elif node.target is WAIT and len(node.args) > len(node.operands):  # it says whether the host waits too
            result = call(transfers.wait, *node.bind(made[value] for value in node.operands)[0])
        elif is_comm(node):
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
            result = call(node.target, *map(attribute, args), **kwargs)
        result.meta["origin"], result.meta["op"] = node.origin, node
        for slot, value in zip(node.slots or [None], node.results, strict=True):
            made[value] = result if slot is None else call(operator.getitem, result, slot)
    out.output(tuple(made[value] for value in graph.outputs))
    for unused in reversed(out.nodes):
        if unused.target in (aten.reshape.default, operator.getitem) and not unused.users:
            out.erase_node(unused)
    return fx.GraphModule(root, out)


def symbol_numbers(module: fx.GraphModule) -> list[int]:
    """The symbols whose values the module takes after its tensors."""
    return [node.meta["symbol"] for node in module.graph.find_nodes(op="placeholder") if "symbol" in node.meta]


def input_shapes(module: fx.GraphModule) -> list[Shape]:
    return [node.meta["shape"] for node in module.graph.find_nodes(op="placeholder") if "shape" in node.meta]


def stride_shapes(module: fx.GraphModule) -> list[Shape]:
    """The shapes from which the inputs' strides follow. Those of a window do not change with its lengths."""
    inputs = [node.meta for node in module.graph.find_nodes(op="placeholder") if "shape" in node.meta]
    return [
        tuple(1 if dim in meta.get("window_dims", ()) else size for dim, size in enumerate(meta["shape"]))
        for meta in inputs
    ]


def at_assumed_sizes(module: fx.GraphModule) -> fx.GraphModule:
    """The module with a number in place of each size that changes. It takes only tensors."""
    if not symbol_numbers(module):
        return module
    graph = copy.deepcopy(module.graph)
    erase_arithmetic(graph, concrete)
    for node in graph.nodes:
        if "shape" in node.meta:
            node.meta["shape"] = concrete_shape(node.meta["shape"])
        if "op" in node.meta:
            node.meta["op"] = GraphResizer(concrete).node(node.meta["op"])
    return fx.GraphModule(module, graph)


def erase_arithmetic(graph: fx.Graph, change: Callable[[Size], Any]) -> None:
    """Removes the symbols and what is computed from them. Each op gets `change(size)` for a size that it reads."""

    def number(node: fx.Node) -> Any:
        return change(node.meta["size"]) if "size" in node.meta else node

    arithmetic: dict[fx.Node, None] = {}
    for node in graph.nodes:
        sources = node.all_input_nodes
        is_op = "origin" in node.meta or node.op == "output"
        if "symbol" in node.meta or (sources and not is_op and all(source in arithmetic for source in sources)):
            arithmetic[node] = None
        else:
            node.args, node.kwargs = fx.map_arg(node.args, number), fx.map_arg(node.kwargs, number)
    for node in reversed(arithmetic):
        graph.erase_node(node)
