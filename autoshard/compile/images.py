"""Rewrites a graph of convolutions and pooling so that one compilation by Inductor serves all sizes of image.

Two things stand in the way. Inductor's code for some of these ops is valid for one size only. And each layer's sides
are a longer formula of the input's, on which Inductor's algebra gets slow and then fails. So each side gets a symbol of
its own, and those ops run as torch's own kernels behind an op that just states the shapes of its results.
"""

from __future__ import annotations

import copy
import functools
import json
import operator
from collections.abc import Sequence
from typing import Any, cast

import sympy
import torch
from torch import Tensor, fx

from autoshard._torch.symbols import FloorDiv, add_arithmetic, example_of
from autoshard.compile.emit import erase_arithmetic
from autoshard.graph.ir import Node
from autoshard.graph.sizes import Size, concrete, hinted_sizes, map_sizes, sizes_in, symbol, symbols_of
from autoshard.kernels.seeded import describe, parse, with_sizes

aten = torch.ops.aten
_CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}
# With `ceil_mode`, Inductor divides the gradient of a window that sticks out by the size of a whole one.
_AVERAGE_GRADIENTS = {aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default}
# Inductor takes their results to be contiguous, also after it has put their operands' channels last.
_PADDING_GRADIENTS = {aten.replication_pad2d_backward.default, aten.replication_pad3d_backward.default}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_library = torch.library.Library("autoshard", "FRAGMENT")
# `results` has each result's dtype and number of dimensions, and `shapes` all their sizes, one result after the other.
_library.define(
    "shaped_call(str call, Tensor[] tensors, SymInt[] sizes, str results, SymInt[] shapes, bool channels_last)"
    " -> Tensor[]"
)
_loads = functools.lru_cache(maxsize=4096)(json.loads)


def _memory_format(ndim: int, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST.get(ndim, torch.contiguous_format) if channels_last else torch.contiguous_format


def _shaped_call(
    call: str, tensors: Sequence[Tensor], sizes: Sequence[int], results: str, shapes: Sequence[int], channels_last: bool
) -> list[Tensor]:
    node = parse(call)
    args, kwargs = with_sizes(node.bind(tensors), sizes)
    made = node.target(*args, **kwargs)
    made = [made] if isinstance(made, Tensor) else made
    return [
        made[slot].contiguous(memory_format=_memory_format(ndim, channels_last)) for slot, _, ndim in _loads(results)
    ]


def _fake_shaped_call(
    call: str, tensors: Sequence[Tensor], sizes: Sequence[Any], results: str, shapes: Sequence[Any], channels_last: bool
) -> list[Tensor]:
    lengths, device = iter(shapes), tensors[0].device
    return [
        torch.empty(
            [next(lengths) for _ in range(ndim)],
            dtype=getattr(torch, dtype),
            device=device,
            memory_format=_memory_format(ndim, channels_last),
        )
        for _, dtype, ndim in _loads(results)
    ]


_library.impl("shaped_call", _shaped_call, "CompositeExplicitAutograd")
torch.library.register_fake("autoshard::shaped_call", _fake_shaped_call, lib=_library)


def _in_operands_format(call: str, tensors: list[Tensor], sizes: list[Any], results: str, shapes: list[Any]) -> Any:
    """As in eager mode, the results have their channels last if an operand has."""
    strides = [list(map(example_of, tensor.stride())) for tensor in tensors if tensor.ndim in _CHANNELS_LAST]
    channels_last = any(steps[1] == 1 < steps[-1] for steps in strides)
    return torch.ops.autoshard.shaped_call.default(call, tensors, sizes, results, shapes, channels_last)


def _needs_torchs_kernel(op: Node) -> bool:
    """Whether Inductor would get it wrong, or compile it for one size, or for the sizes with one remainder."""
    name = str(op.target)
    if op.target in _PADDING_GRADIENTS:
        return True
    is_fixed = op.target in _CONVOLUTIONS or "adaptive" in name or "2d_aa" in name
    if not name.startswith("aten.") or not (is_fixed or "pool" in name):
        return False
    rounds_up = any(formal.name == "ceil_mode" and op.argument(formal.name) for formal in op.target._schema.arguments)
    if rounds_up and op.target in _AVERAGE_GRADIENTS:
        return True
    changes = bool(sizes_in([value.shape[2:] for value in (*op.operands, *op.results)]))
    return changes and (is_fixed or rounds_up)


def _op_of(node: fx.Node) -> Node | None:
    """The op of our graph that it was written for, unless a user's pass has made it another."""
    op = node.meta.get("op")
    return op if op is not None and op.target is node.target else None


def _shapes(module: fx.GraphModule) -> list[Any]:
    made = [value.shape for node in module.graph.nodes if "op" in node.meta for value in node.meta["op"].results]
    return [node.meta["shape"] for node in module.graph.nodes if "shape" in node.meta] + made


def needs_rewriting(module: fx.GraphModule) -> bool:
    """Whether it has such an op, or tensors whose sides come from one."""
    terms = {term for size in set(sizes_in(_shapes(module))) for term in size.terms}
    is_scaled_down = any(isinstance(term, sympy.Expr) and term.has(FloorDiv) for term in terms)
    ops = list(filter(None, map(_op_of, module.graph.nodes)))
    return any(map(_needs_torchs_kernel, ops)) or (is_scaled_down and any("pool" in str(op.target) for op in ops))


class SidesAsSymbols:
    """Rewrites a graph into `module`, which has a symbol for each side of an image. `sizes()` gives their values."""

    def __init__(self, module: fx.GraphModule) -> None:
        terms = dict.fromkeys(term for size in sizes_in(_shapes(module)) for term in size.terms)
        compound = [term for term in terms if not isinstance(term, sympy.Symbol)]
        self._symbols = {term: symbol(number) for number, term in enumerate(compound, len(hinted_sizes()))}
        self._graph = graph = copy.deepcopy(module.graph)
        erase_arithmetic(graph, self._renamed)
        for node in list(graph.nodes):
            if "shape" in node.meta:
                node.meta["shape"] = map_sizes(node.meta["shape"], self._renamed)
            elif (op := _op_of(node)) and _needs_torchs_kernel(op):
                with graph.inserting_before(node):
                    self._wrap(node, op)
        self._add_arithmetic()
        self.module = fx.GraphModule(module, graph)

    def sizes(self) -> tuple[int, ...]:
        return *hinted_sizes(), *(concrete(Size(1, (term,))) for term in self._symbols)

    def _renamed(self, size: Size) -> Any:
        return Size(size.coefficient, tuple(sorted((self._symbols.get(term, term) for term in size.terms), key=str)))

    def _wrap(self, node: fx.Node, op: Node) -> None:
        """On a GPU a bias is added, and its gradient summed, by ops that Inductor can fuse, as it would itself."""
        graph, args, bias = self._graph, list(node.args), None
        results = dict(zip(op.slots or (0,), op.results, strict=True))
        made: dict[int, fx.Node] = {}
        if op.target in _CONVOLUTIONS and op.results[0].device.type != "cpu":
            ndim = op.operands[0].ndim
            if op.target is aten.convolution.default:
                bias, args[2] = args[2], None
            elif results.pop(2, None):
                made[2] = graph.call_function(aten.sum.dim_IntList, (args[0], [0, *range(2, ndim)]))
                args[-1] = [*op.argument("output_mask")[:2], False]
        if results:
            tensors: list[fx.Node] = []
            fx.map_arg((args, node.kwargs), tensors.append)
            plain: Any = fx.map_arg((args, node.kwargs), lambda tensor: cast(Any, op.operands[0]))
            call = describe(Node(op.target, plain[0], plain[1], []))
            kinds = [[slot, str(value.dtype).removeprefix("torch."), value.ndim] for slot, value in results.items()]
            shapes = map_sizes([size for value in results.values() for size in value.shape], self._renamed)
            given: Any = call, tensors, sizes_in(plain), json.dumps(kinds), shapes
            listed = graph.call_function(_in_operands_format, given)
            made |= {slot: graph.call_function(operator.getitem, (listed, at)) for at, slot in enumerate(results)}
        if bias is not None:
            spread = graph.call_function(aten.reshape.default, (bias, [-1, *[1] * (ndim - 2)]))
            made[0] = graph.call_function(aten.add.Tensor, (made[0], spread))
        for item in [node] if op.slots is None else list(node.users):
            item.replace_all_uses_with(made[0 if op.slots is None else item.args[1]])  # type: ignore[index]
            if item is not node:
                graph.erase_node(item)
        graph.erase_node(node)

    def _add_arithmetic(self) -> None:
        """Gives the graph an input for each symbol, and ops that compute its sizes from those."""
        graph, nodes = self._graph, list(self._graph.nodes)
        used = sizes_in([(node.args, node.kwargs, node.meta.get("shape")) for node in nodes])
        symbols, computed = {}, {}
        with graph.inserting_before(next(node for node in nodes if node.op != "placeholder")):
            for number, name in symbols_of(used).items():
                symbols[name] = graph.placeholder(str(name))
                symbols[name].target, symbols[name].meta["symbol"] = symbols[name].name, number
            for size in dict.fromkeys(used):
                computed[size] = add_arithmetic(graph, symbols, size.expression)
                computed[size].meta["size"] = size
        for node in nodes:
            node.args, node.kwargs = map_sizes((node.args, node.kwargs), computed.__getitem__)
