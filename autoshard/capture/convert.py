"""Turns AOTAutograd's graph into ours, in a normal form: one spelling for each view and constant, and no repeats."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from autoshard._torch.symbols import SYMBOLIC, example_of
from autoshard._torch.tracing import is_backward
from autoshard.capture.blocks.boundary import BOUNDARY, EXIT
from autoshard.capture.blocks.instantiate import BlockCopy, template_subgraphs
from autoshard.capture.loops.rolled import ROLLED
from autoshard.capture.patterns import linear
from autoshard.capture.provenance import origin_of
from autoshard.capture.symbolic import SizeSymbols
from autoshard.errors import RUN_EAGERLY, AutoshardError, UntraceableError
from autoshard.graph.ir import Node, Origin, Value, freeze
from autoshard.graph.sizes import Size
from autoshard.kernels.seeded import is_random

aten = torch.ops.aten

_IDENTITIES = {aten.detach, aten.alias, aten.lift_fresh, aten.lift_fresh_copy, aten.detach_copy, aten.alias_copy}
_RESHAPES = {aten.view, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.squeeze, aten.unsqueeze}
_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor}
_ZEROS |= {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted}
_ONES = {aten.ones, aten.ones_like, aten.new_ones}
_FILL_POSITION = {aten.full: 1, aten.full_like: 1, aten.new_full: 2, aten.scalar_tensor: 0, aten.fill: 1}
_SLICE_WRITES = {aten.slice_backward.default: 0, aten.slice_scatter.default: 1}  # with the position of the slice
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}
_ARANGES = {aten.arange.default, aten.arange.start, aten.arange.start_step}


class DataDependent:
    """Stands for something whose shape or Python value is only known when the model runs."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin


class GraphConverter:
    """Converts one of AOTAutograd's graphs into ours. `zeros` are the placeholders that are known to be zero."""

    def __init__(
        self,
        module: fx.GraphModule,
        zeros: Sequence[fx.Node],
        symbols: SizeSymbols,
        copies: Mapping[int, BlockCopy],
        loops: Sequence[Any] = (),
    ) -> None:
        """`copies` are the calls of blocks that were not traced, and `loops` the LoweredLoops, both by number."""
        self.nodes: list[Node] = []
        self.constants: dict[Value, torch.Tensor] = {v: t for loop in loops for v, t in loop.constants.items()}
        self._module, self._symbols, self._loops = module, symbols, loops
        self._copies, self._subgraphs = copies, template_subgraphs(module.graph, copies)
        self._values: dict[fx.Node, Any] = {}
        self._copy_values: dict[int, dict[fx.Node, Any]] = {}  # each copy's values for the nodes of its template
        self._seen: dict[Any, Node] = {}
        self._views: set[tuple[Node, int]] = set()  # reshapes and permutations, with each block that asked for them
        self._origin, self._backward = Origin(), False
        for node in module.graph.nodes:
            if node.op == "placeholder":
                value = self._describe(node.meta["val"])
                self._values[node] = self._full(0, value) if node in zeros else value
            elif node.target is BOUNDARY:
                given = self._given(node)
                self._values[node] = self._instantiate(node, given) if node in self._subgraphs else given
                if node.args[2] != EXIT and node.args[3]:  # sums of gradients across blocks belong to none of them
                    self._origin = self._origin._replace(block=0)
            elif node.op != "output":
                self._take(node, origin_of(node))

    def _given(self, boundary: Any) -> list[Any]:
        return [self._values[source] for source in boundary.args[0]]

    def _take(self, node: Any, origin: Origin | None) -> None:
        if node.op == "get_attr":
            item = self._values[node] = functools.reduce(getattr, node.target.split("."), self._module)
            if isinstance(item, torch.Tensor):
                self._values[node] = self._describe(item)
                self.constants[self._values[node]] = item
        elif node.target is operator.getitem and node.args[0].target is BOUNDARY:
            self._values[node] = self._values[node.args[0]][node.args[1]]
        else:
            self._origin = origin or self._origin
            self._backward = self._backward or is_backward(node)
            self._values[node] = self._convert(node)

    def _instantiate(self, boundary: Any, given: list[Any]) -> list[Any]:
        """Converts the template's ops again, on a copy's inputs."""
        subgraph, copy = self._subgraphs[boundary], self._copies[boundary.args[1]]
        outer, self._values = self._values, self._copy_values.setdefault(boundary.args[1], {})
        self._values[subgraph.first] = given
        for node in subgraph.numbers:
            number = self._symbols.from_torch(node.meta["val"])
            self._values[node] = DataDependent(self._origin) if number is None else number
        own_origin = functools.cache(copy.origin)
        for node in subgraph.nodes:
            origin = origin_of(node)
            self._take(node, origin and own_origin(origin))
        results, self._values = self._given(subgraph.last), outer
        return results

    def value(self, node: fx.Node) -> Value:
        value = self._values[node]
        if isinstance(value, DataDependent):
            message = (
                f"The model computes a shape or a Python number from a tensor's values at "
                f"{value.origin.source or value.origin.module}, as nonzero(), .item() and boolean indexing do, and a "
                "graph cannot be planned for that. Keep shapes fixed, for example with torch.where and a mask. "
                f"{RUN_EAGERLY}"
            )
            raise UntraceableError(message, "a shape or a number comes from a tensor's values", *value.origin[:2])
        return value

    def _convert(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, SYMBOLIC) and (number := self._symbols.from_torch(example)) is not None:
            return number
        if type(example) in (int, float, bool) and not hasattr(node.target, "overloadpacket"):
            return example  # arithmetic on sizes, in which they cancel
        sources = [self._values[source] for source in node.all_input_nodes]
        if unknown := next((source for source in sources if isinstance(source, DataDependent)), None):
            return unknown
        given: Any = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        args, kwargs = given
        if node.target is operator.getitem:
            return args[0][args[1]]
        self._check(node.target, kwargs)
        if node.target in (linear.FORWARD, linear.BACKWARD):
            return linear.spell_out(node.target, tuple(args), self._add, self._reshape)
        if node.target is ROLLED:
            return self._loops[args[1]].spell_out(args[0], args[2], self._add)
        examples = list(example) if isinstance(example, list | tuple) else [example]
        results = [self._describe(item) for item in examples if isinstance(item, torch.Tensor)]
        if not results or any(size is None for value in results for size in value.shape):
            return DataDependent(self._origin)
        if isinstance(example, torch.Tensor):
            return self._single(node, tuple(args), dict(kwargs), results[0])
        slots = tuple(slot for slot, item in enumerate(examples) if isinstance(item, torch.Tensor))
        results = self._add(node.target, tuple(args), dict(kwargs), results, slots)
        return [results[slots.index(slot)] if slot in slots else item for slot, item in enumerate(examples)]

    def _describe(self, tensor: torch.Tensor) -> Value:
        if tensor.layout != torch.strided:
            raise AutoshardError(
                "The model uses a sparse tensor. Make it dense, or list its module in ignored_modules."
            )
        return Value(self._symbols.shape(tensor), tensor.dtype, tensor.device)

    def _check(self, target: Any, kwargs: Any) -> None:
        where = self._origin.source or self._origin.module
        if kwargs.get("generator") is not None:
            raise AutoshardError(f"A random op at {where} has a generator of its own. Leave it to torch's default one.")
        if target is aten.copy_.default:
            raise AutoshardError(
                f"The backward of an op near {where} changes a buffer or an input. Do that in forward."
            )

    def _single(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], result: Value) -> Value:
        target: Any = node.target
        family = getattr(target, "overloadpacket", None)
        source: Any = args[0] if args else None
        if family in _IDENTITIES or _changes_nothing(target, args, kwargs, result):
            return args[0]
        if target in _SLICE_WRITES:  # torch leaves out a slice of everything, but only where the size is fixed
            part, dim = args[_SLICE_WRITES[target]], args[2] if len(args) > 2 else 0
            if (part.shape, part.dtype) == (result.shape, result.dtype) and type(result.shape[dim]) is Size:
                return part
        if family in _RESHAPES and isinstance(source, Value) and source.dtype == result.dtype:
            return self._reshape(source, result.shape)
        if family in (aten.t, aten.transpose, aten.permute):
            return self._permute(args[0], _order(family, args))
        if family in _ZEROS or family in _ONES:
            return self._full(int(family in _ONES), result)
        if family in _FILL_POSITION and not isinstance(fill := args[_FILL_POSITION[family]], Value):
            return self._full(fill, result)
        if family in (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter):
            return self._strided(node, args, result)
        if target is aten.expand.default:
            args, result.counts_along = (source, list(result.shape)), _after_expand(source, result)
        elif target in _PRODUCTS:
            flips = tuple(self._is_transpose(value) for value in args[-2:])
            if any(flips):
                matrices = [v.node.operands[0] if flip else v for v, flip in zip(args[-2:], flips, strict=True)]
                args, kwargs = (*args[:-2], *matrices), {**kwargs, "transposed": flips}
        elif target in _ARANGES and (len(args) == 1 or (args[0], *args[2:]) in ((0,), (0, 1))):
            result.counts_along = 0 if result.dtype == torch.int64 else None
        return self._add(target, args, kwargs, [result])[0]

    def _add(self, target: Any, args: Any, kwargs: Any, results: list[Value], slots: Any = None) -> list[Value]:
        node = Node(target, args, kwargs, results, slots, self._backward, self._origin)
        first = node if is_random(node) else self._seen.setdefault((target, freeze(args, id), freeze(kwargs, id)), node)
        if first is node:
            self.nodes.append(node)
        elif self._origin.block not in (0, first.origin.block):  # blocks share it, so it belongs to none
            first.origin = first.origin._replace(block=0)
        if target is aten.reshape.default or target is aten.permute.default:
            self._views.add((first, self._origin.block))
        return first.results

    def _view(self, value: Value, target: Any) -> Node | None:
        """The view op that made the value. A block does not look into others, so that the first is like the rest."""
        node = value.node
        return (
            node if node is not None and node.target is target and (node, self._origin.block) in self._views else None
        )

    def _is_transpose(self, value: Value) -> bool:
        view = self._view(value, aten.permute.default)
        return view is not None and view.args[1] == [*range(value.ndim - 2), value.ndim - 1, value.ndim - 2]

    def _full(self, fill: Any, like: Value) -> Value:
        kwargs = {"dtype": like.dtype, "device": like.device}
        return self._add(aten.full.default, (list(like.shape), fill), kwargs, [like.like()])[0]

    def _reshape(self, source: Value, shape: Sequence[int]) -> Value:
        if view := self._view(source, aten.reshape.default):
            source = view.operands[0]
        if source.shape == tuple(shape):
            return source
        result = source.like(shape)
        if source.counts_along is not None and source.numel == source.shape[source.counts_along] in result.shape:
            result.counts_along = result.shape.index(source.numel)
        return self._add(aten.reshape.default, (source, list(shape)), {}, [result])[0]

    def _permute(self, source: Value, order: list[int]) -> Value:
        if view := self._view(source, aten.permute.default):
            order = [view.args[1][dim] for dim in order]
            source = view.operands[0]
        if order == sorted(order):
            return source
        result = source.like([source.shape[dim] for dim in order])
        result.counts_along = None if source.counts_along is None else order.index(source.counts_along)
        return self._add(aten.permute.default, (source, order), {}, [result])[0]

    def _strided(self, node: fx.Node, args: tuple[Any, ...], result: Value) -> Value:
        """Redistribution changes strides, so as_strided must work on a fresh copy in the traced memory order."""
        traced = node.all_input_nodes[0].meta["val"]
        order = sorted(range(traced.ndim), key=lambda dim: -example_of(traced.stride(dim)))
        if not traced.permute(order).is_contiguous():
            raise AutoshardError(
                f"as_strided at {self._origin.source} reads a tensor that has gaps or overlaps in memory. "
                "Call .contiguous() on the tensor first."
            )
        scatter = node.target is aten.as_strided_scatter.default
        size, stride, *rest = args[1 + scatter :]
        offset = rest[0] if rest else None
        offset = 0 if offset is None else offset - self._symbols.from_torch(traced.storage_offset())
        ordered = self._permute(args[0], order)
        view = sorted(range(len(size)), key=lambda dim: -stride[dim])
        shape = [size[dim] for dim in view]
        dense = all(size[dim] == 1 or stride[dim] == math.prod(shape[place + 1 :]) for place, dim in enumerate(view))
        if not offset and dense and math.prod(shape) == ordered.numel:  # a reshape and a permutation
            if scatter:
                return self._permute(self._reshape(self._permute(args[1], view), ordered.shape), _inverse(order))
            return self._permute(self._reshape(ordered, shape), _inverse(view))
        flat = self._reshape(ordered, [ordered.numel])
        add: Callable[..., Value] = lambda op, like, *rest, **kw: self._add(op, rest, kw, [like.like()])[0]  # noqa: E731
        flat = add(aten.clone.default, flat, flat, memory_format=torch.contiguous_format)
        if not scatter:
            return add(aten.as_strided_copy.default, result, flat, size, stride, offset)
        flat = add(node.target, flat, flat, args[1], size, stride, offset)
        return self._permute(self._reshape(flat, ordered.shape), _inverse(order))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _changes_nothing(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Value) -> bool:
    source = args[0] if args else None
    if not isinstance(source, Value):
        return False
    if (source.shape, source.dtype, source.device) != (result.shape, result.dtype, result.device):
        return False
    if target in (aten.expand.default, aten.slice.Tensor, aten._to_copy.default):
        return True
    if target in (aten.mul.Tensor, aten.mul.Scalar, aten.pow.Tensor_Scalar):
        return args[1] == 1
    return target is aten.add.Tensor and args[1] == 0 and not result.dtype.is_floating_point


def _order(family: Any, args: tuple[Any, ...]) -> list[int]:
    ndim = args[0].ndim
    if family is aten.permute:
        return [dim % ndim for dim in args[1]]
    order = list(range(ndim))
    if ndim > 1:
        first, second = args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    return order


def _after_expand(source: Value, result: Value) -> int | None:
    if source.counts_along is None:
        return None
    dim = source.counts_along + result.ndim - source.ndim
    return dim if result.shape[dim] == source.shape[source.counts_along] else None
