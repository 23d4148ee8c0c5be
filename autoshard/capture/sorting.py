"""Tells what a model has computed from the keys that it sorts, by trying its integer ops on sample keys.

Models spell the order, its inverse and the groups' offsets in many ways, and only their values matter.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoshard.capture.bands import run_on_cpu
from autoshard.capture.constants import is_repeatable, recipe
from autoshard.graph.ir import Node, Value, call_signature
from autoshard.graph.joint import Resizer
from autoshard.graph.sizes import concrete

aten = torch.ops.aten
ORDER, INVERSE, SORTED, OFFSETS = "order", "inverse", "sorted keys", "offsets"
_SAME_KEYS = (aten.reshape.default, aten.clone.default, aten._to_copy.default)
_SMALL, _ENOUGH_KEYS = 2**12, 2**15  # a limit up to the first shows on samples as long as the second
_WIDE_INTEGERS = (torch.int64, torch.int32, torch.int16)
# Samples have one size. Where that changes, only ops that cannot hide a limit, such as a capacity, are trusted.
_ALIKE_AT_ALL_SIZES = {
    *(aten.sort, aten.arange, aten.full, aten.eq, aten.sum, aten.cumsum, aten.histc, aten.searchsorted),
    *(aten.reshape, aten.expand, aten.permute, aten.clone, aten._to_copy, aten.floor_divide, aten.div),
    *(aten.index, aten.index_select, aten.gather, aten.scatter, aten.scatter_add),
    *(aten.index_put, aten.index_copy, aten.index_add),
}


class Meaning(NamedTuple):
    """What a vector of integers is."""

    kind: str
    divisor: int = 1  # of the order, which then counts tokens that have so many slots each


def is_sort_of_keys(node: Node) -> bool:
    if node.target not in (aten.sort.default, aten.sort.stable) or node.backward:
        return False
    keys = node.operands[0]
    return keys.ndim == 1 and keys.dtype in _WIDE_INTEGERS and concrete(keys.numel) > 1


class Sorting:
    """One sort, and the values that follow from its keys alone. `known` holds verdicts that other sorts can share."""

    def __init__(
        self, sort: Node, users: Mapping[Value, Sequence[Node]], known: dict[Hashable, Meaning | None]
    ) -> None:
        self._sort, self._known = sort, known
        self.keys = self._root = sort.operands[0]
        while (node := self._root.node) and node.target in _SAME_KEYS and node.operands[0].dtype in _WIDE_INTEGERS:
            self._root = node.operands[0]
        self.derived = {self._root: None}
        stack = [self._root]
        while stack:
            for node in users.get(stack.pop(), ()):
                if node.results[0] in self.derived or not is_repeatable(node):
                    continue
                if all(value in self.derived or _is_constant(value) for value in node.operands):
                    self.derived.update(dict.fromkeys(node.results))
                    stack += node.results

    def meaning(self, value: Value, experts: int) -> Meaning | None:
        if value not in self.derived or value.ndim != 1 or value.dtype not in _WIDE_INTEGERS:
            return None
        nodes = self._recipe(value)
        if type(self.keys.numel) is not int and any(n.target.overloadpacket not in _ALIKE_AT_ALL_SIZES for n in nodes):
            return None
        number = {item: index for index, item in enumerate([self._root, *(v for n in nodes for v in n.results)])}
        wiring = [(call_signature(n.target, n.args, n.kwargs), *map(number.get, n.operands)) for n in nodes]
        if (key := (experts, number[value], *wiring)) not in self._known:
            with torch.device("cpu"):
                resized = _resized(self._root, nodes)
                samples = _samples(resized[self._root].numel, experts)
                found = set.intersection(*(self._meanings(nodes, resized, value, keys, experts) for keys in samples))
            self._known[key] = found.pop() if len(found) == 1 else None
        return self._known[key]

    def _recipe(self, wanted: Value) -> list[Node]:
        """The ops that make it and the sort's results from the keys, in order."""
        nodes: dict[Node, None] = {}

        def visit(value: Value) -> None:
            if value is not self._root and value.node is not None and value.node not in nodes:
                for operand in value.node.operands:
                    visit(operand)
                nodes[value.node] = None

        visit(self._sort.results[1])
        visit(wanted)
        return list(nodes)

    def _meanings(
        self, nodes: Sequence[Node], resized: Mapping[Any, Any], wanted: Value, keys: Tensor, experts: int
    ) -> set[Meaning]:
        tensors = {self._root: keys.to(self._root.dtype).view(resized[self._root].shape)}
        for node in nodes:
            operands = [tensors[value] for value in node.operands]
            if node.target is aten.histc.default:  # which takes integers only on a GPU
                operands = [operands[0].double()]
            try:
                made = run_on_cpu(resized[node], operands)
            except (RuntimeError, IndexError, TypeError):
                return set()
            for value, tensor in zip(node.results, [made] if node.slots is None else made, strict=False):
                tensors[value] = tensor.to(value.dtype)
        order, found = tensors[self._sort.results[1]], tensors[wanted].long()
        if not torch.equal(keys[order], keys.sort().values):
            return set()
        divisor = len(keys) // (max(int(found.max()), 0) + 1) or 1
        candidates = {
            Meaning(ORDER, divisor): order // divisor,
            Meaning(INVERSE): order.argsort(),
            Meaning(SORTED): keys[order],
            Meaning(OFFSETS): keys.bincount(minlength=experts).cumsum(0),
        }
        return {meaning for meaning, tensor in candidates.items() if torch.equal(found, tensor)}


def _samples(count: int, experts: int) -> list[Tensor]:
    """Even and lopsided ones. A capacity that drops tokens shows when all go to one expert."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randint(experts, (count,), generator=generator) for _ in range(4 if count < 64 else 1)]
    falling = torch.arange(count - 1, -1, -1) * experts // count
    return [*drawn, falling, torch.zeros_like(falling), torch.full_like(falling, experts - 1)]


def _resized(root: Value, nodes: Sequence[Node]) -> dict[Any, Any]:
    """The keys and the ops with numbers for their sizes, which for a large batch are those of a smaller one.

    A large number that is no tensor's size may be a limit that fewer keys would not reach, so it rules that out.
    """
    fixed = Resizer(concrete)
    resized: dict[Any, Any] = {root: fixed.value(root), **{node: fixed.node(node) for node in nodes}}
    values = [resized[root], *(value for node in nodes for value in resized[node].results)]
    large = {size for value in values for size in value.shape if size > _SMALL}
    numbers = [item for node in nodes for item in (*resized[node].args, *resized[node].kwargs.values())]
    limits = {item for item in numbers if type(item) in (int, float) and _SMALL < abs(item) < sys.maxsize} - large
    factor = math.gcd(*large, 1 << (min(large, default=0) // _ENOUGH_KEYS).bit_length() >> 1 or 1)
    if limits or factor == 1:
        return resized

    def shrunk(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(shrunk, item))
        return item // factor if type(item) is int and item in large else item

    for value in values:
        value.shape = shrunk(value.shape)
    for node in nodes:
        resized[node].args = shrunk(resized[node].args)
    return resized


def _is_constant(value: Value) -> bool:
    return recipe(value) is not None
