"""Proves what a model has computed from the keys that it sorts: the order, its inverse, and the groups' offsets.

A key is the expert that the router chose for one slot. Models spell these vectors in many ways. Each integer op has a
rule here that gives the meaning of its result from those of its operands, and that holds for all keys and all sizes.
A value that no rule covers has no meaning, and the layer that needs it stays as it was traced.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from autoshard.capture.masks.bands import build
from autoshard.capture.masks.constants import constant_subgraph, evaluate, is_repeatable
from autoshard.capture.moe.bounds import UNBOUNDED, Interval, ValueRangeAnalysis, clamp_limits, satisfying_interval
from autoshard.capture.moe.row_indexing import RowIndexing, row_indexing
from autoshard.graph.ir import Node, Value, is_free, is_zero
from autoshard.graph.sizes import concrete, sizes_in

aten = torch.ops.aten
_COPIES = (aten.reshape.default, aten.clone.default, aten._to_copy.default)
_SORTS = (aten.sort.default, aten.sort.stable)
_KEY_DTYPES = (torch.int64, torch.int32, torch.int16)
_WIDE_DTYPES = (torch.int64, torch.int32, torch.float64, torch.float32)  # these can count the slots of any real batch
_MIRRORED = {aten.eq: aten.eq, aten.le: aten.ge, aten.lt: aten.gt, aten.ge: aten.le, aten.gt: aten.lt}


# All meanings but KeyCounts describe a tensor's entries in row-major order, whatever its shape.
@dataclass(frozen=True)
class RouterKeys:
    """Marks a tensor as the keys themselves, as the router gave them or sorted."""

    is_sorted: bool


@dataclass(frozen=True)
class SlotNumbers:
    """Marks a tensor whose entry i is `i // divisor`: each slot's token, if a token has `divisor` slots."""

    divisor: int


@dataclass(frozen=True)
class SortOrder:
    """Marks a tensor that has, for each sorted row, the slot that it came from, divided by `divisor`."""

    divisor: int


@dataclass(frozen=True)
class InverseSortOrder:
    """Marks a tensor that has, for each slot, the sorted row that it became."""


@dataclass(frozen=True)
class KeyCounts:
    """Marks a tensor whose entry j, summed over all dimensions but `dim`, is the number of keys in `bins[j]`.

    That covers a one-hot encoding, a histogram and its cumulative sum. The ops that made it fail for a key outside
    `allowed`.
    """

    bins: tuple[Interval, ...]
    dim: int = 0
    allowed: Interval = UNBOUNDED


Meaning = RouterKeys | SlotNumbers | SortOrder | InverseSortOrder | KeyCounts


def is_sort_of_keys(node: Node) -> bool:
    if node.target not in _SORTS or node.backward or node.argument("descending"):
        return False
    keys = node.operands[0]
    return keys.ndim == 1 and keys.dtype in _KEY_DTYPES and concrete(keys.numel) > 1


class SortAnalysis:
    """Finds the values, in `derived`, that follow from one sort's keys and constants alone, and what each means."""

    def __init__(self, sort: Node, users: Mapping[Value, Sequence[Node]], bounds: ValueRangeAnalysis) -> None:
        self._sort, self.bounds = sort, bounds
        self.keys = root = sort.operands[0]
        while (node := root.node) and node.target in _COPIES and node.operands[0].dtype in _KEY_DTYPES:
            root = node.operands[0]
        self._meanings: dict[Value, Meaning | None] = {root: RouterKeys(is_sorted=False)}
        self.derived, stack = {root: None}, [root]
        while stack:
            for node in users.get(stack.pop(), ()):
                if node.results[0] in self.derived or not is_repeatable(node):
                    continue
                if all(value in self.derived or constant_subgraph(value) is not None for value in node.operands):
                    self.derived.update(dict.fromkeys(node.results))
                    stack += node.results

    def meaning(self, value: Value) -> Meaning | None:
        if value not in self._meanings:
            node = value.node
            follows = node is not None and (value in self.derived or constant_subgraph(value) is not None)
            found = self._derive(node, value) if node and follows else None
            dtypes = {RouterKeys: (*_KEY_DTYPES, *_WIDE_DTYPES), KeyCounts: (torch.bool, *_WIDE_DTYPES)}
            is_exact = found is not None and value.dtype in dtypes.get(type(found), (torch.int64, torch.int32))
            self._meanings[value] = found if is_exact else None
        return self._meanings[value]

    def _derive(self, node: Node, value: Value) -> Meaning | None:
        family = node.target.overloadpacket
        if family is aten.arange:
            starts = node.target is aten.arange.default or node.args[0] == 0
            return SlotNumbers(1) if starts and (len(node.args) < 3 or node.args[2] == 1) else None
        if indexing := row_indexing(node):
            return self._indexed(indexing) if value.ndim == 1 else None
        if family in _MIRRORED:
            return self._compared(node) if len(node.operands) == 2 else None
        source = self.meaning(node.operands[0]) if node.operands else None
        if isinstance(source, KeyCounts):
            return _from_counts(node, source)
        if source is None or node.target in _COPIES:
            return source
        if isinstance(source, RouterKeys):
            return self._from_keys(node, source, value)
        if source == SortOrder(1) and node.target in _SORTS and node.operands[0].ndim == 1:
            return InverseSortOrder() if _gives_indices(node, value) and not node.argument("descending") else None
        factor = _divisor(node) or (_repeats(node) if isinstance(source, SlotNumbers) else None)
        if factor and isinstance(source, SortOrder | SlotNumbers):
            return type(source)(source.divisor * factor)
        return None

    def _from_keys(self, node: Node, source: RouterKeys, value: Value) -> Meaning | None:
        keys = node.operands[0]
        if is_sort_of_keys(node):
            if not _gives_indices(node, value):
                return RouterKeys(is_sorted=True)
            # Equal keys may come out in any order, so only the very same sort is known to give the same one.
            same = (node.target, node.kwargs, keys.dtype) == (self._sort.target, self._sort.kwargs, self.keys.dtype)
            return SortOrder(1) if same and not source.is_sorted else None
        if limits := clamp_limits(node):
            return source if limits.contains(self.bounds.of(keys)) else None
        if node.target is aten.histc.default:
            return _histogram(*map(node.argument, ("bins", "min", "max")))
        if node.target is aten.searchsorted.Tensor and source.is_sorted and keys.ndim == value.ndim == 1:
            ends = _integers(node.operands[1]) if node.argument("sorter") is None else None
            is_right = node.argument("right") or node.argument("side") == "right"
            return KeyCounts(tuple(Interval(high=end - (not is_right)) for end in ends)) if ends else None
        return None

    def _indexed(self, indexing: RowIndexing) -> Meaning | None:
        table, indices, written, adds = indexing
        index, slots = self.meaning(indices), self.keys.numel
        if written is None:
            source = self.meaning(table)
            if isinstance(index, SortOrder) and isinstance(source, SlotNumbers):
                return SortOrder(source.divisor * index.divisor)
            return (
                RouterKeys(is_sorted=True) if index == SortOrder(1) and source == RouterKeys(is_sorted=False) else None
            )
        if adds and not is_zero(table):
            return None
        if index == SortOrder(1) and self.meaning(written) == SlotNumbers(1) and table.numel == slots:
            return InverseSortOrder()
        if isinstance(index, RouterKeys) and adds and _is_one(written) and type(bins := table.numel) is int:
            counts = KeyCounts(tuple(Interval(key, key) for key in range(bins)), allowed=Interval(0, bins - 1))
            return None if table.dtype == torch.bool else counts
        return None

    def _compared(self, node: Node) -> KeyCounts | None:
        """Each key beside each number of a constant vector."""
        (keys, constant), comparison, result = node.operands, node.target.overloadpacket, node.results[0]
        if not isinstance(self.meaning(keys), RouterKeys):
            keys, constant, comparison = constant, keys, _MIRRORED[comparison]
        if not isinstance(self.meaning(keys), RouterKeys) or not (numbers := _integers(constant)):
            return None
        shapes = [(1,) * (result.ndim - value.ndim) + value.shape for value in (keys, constant)]
        dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if sizes == (1, len(numbers))]
        bins = tuple(interval for number in numbers if (interval := satisfying_interval(comparison, number)))
        return KeyCounts(bins, dims[-1]) if dims else None


def _from_counts(node: Node, counts: KeyCounts) -> KeyCounts | None:
    (source, *_), (result, *_), dim = node.operands, node.results, counts.dim
    if result.dtype == torch.bool and source.dtype != torch.bool:
        return None
    if node.target in _COPIES:
        before, size = math.prod(source.shape[:dim]), len(counts.bins)
        dims = [d for d in range(result.ndim) if result.shape[d] == size and math.prod(result.shape[:d]) == before]
        return dataclasses.replace(counts, dim=dims[0]) if dims else None
    if node.target is aten.permute.default:
        return dataclasses.replace(counts, dim=[d % source.ndim for d in node.args[1]].index(dim))
    if node.target is aten.sum.dim_IntList:
        summed = {d % source.ndim for d in node.args[1] or range(source.ndim)}
        dropped = 0 if node.argument("keepdim") else sum(d < dim for d in summed)
        return None if dim in summed else dataclasses.replace(counts, dim=dim - dropped)
    if node.target not in (aten.cumsum.default, aten.slice.Tensor) or node.argument("dim") % source.ndim != dim:
        return None
    if node.target is aten.slice.Tensor:
        part = [node.argument(name) for name in ("start", "end", "step")]
        return None if sizes_in(part) else dataclasses.replace(counts, bins=counts.bins[slice(*part)])
    if any(later.low != earlier.high + 1 for earlier, later in itertools.pairwise(counts.bins)):
        return None
    return dataclasses.replace(counts, bins=tuple(Interval(counts.bins[0].low, high) for _, high in counts.bins))


def _histogram(bins: Any, low: Any, high: Any) -> KeyCounts | None:
    """The integers in each of `histc`'s bins. The last includes its upper edge."""
    if sizes_in([bins, low, high]):
        return None
    if low == high:  # torch then takes the range from the data
        return KeyCounts((UNBOUNDED,)) if bins == 1 and low == 0 else None
    starts = [math.ceil(Fraction(low) + (Fraction(high) - Fraction(low)) * index / bins) for index in range(bins)]
    ends = [start - 1 for start in starts[1:]] + [math.floor(high)]
    return KeyCounts(tuple(map(Interval, starts, ends)))


def _gives_indices(sort: Node, value: Value) -> bool:
    return sort.slots is not None and sort.slots[sort.results.index(value)] == 1


def _divisor(node: Node) -> int | None:
    """The number by which the op divides, rounding down what is not negative."""
    family = node.target.overloadpacket
    rounds = family is aten.floor_divide or (family is aten.div and node.kwargs.get("rounding_mode"))
    return node.args[1] if rounds and type(node.args[1]) is int and node.args[1] > 0 else None


def _repeats(node: Node) -> int | None:
    """How many times in a row an `expand` repeats each entry, if that is all that it does."""
    if node.target is not aten.expand.default:
        return None
    source, result = node.operands[0], node.results[0]
    is_last = source.ndim == result.ndim > 0 and source.shape == (*result.shape[:-1], 1)
    return result.shape[-1] if is_last and type(result.shape[-1]) is int else None


def _is_one(value: Value) -> bool:
    return value.node is not None and is_free(value) and value.node.args[1] == 1


def _integers(value: Value) -> list[int] | None:
    """The entries of a constant vector of integers that is the same at all sizes."""
    nodes = constant_subgraph(value)
    if nodes is None or value.dtype not in _KEY_DTYPES or value.numel not in value.shape:
        return None
    if sizes_in([(node.args, node.kwargs) for node in nodes]):
        return None
    with torch.device("cpu"):
        form = evaluate(nodes, value)
        return None if form is None else build(form, value.shape).expand(value.shape).flatten().tolist()
