"""Proves from the graph between which numbers the entries of an integer or boolean tensor lie.

For example, the indices that `topk` returns lie within the dimension that it searched, whatever the scores are.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from autoshard.graph.ir import Node, Value

aten = torch.ops.aten
# The first result of these ops holds only entries of the first operand. So do all results of those that split it.
_SELECTING = {
    *(aten.reshape, aten.clone, aten.expand, aten.permute, aten.slice, aten.select, aten.split, aten.split_with_sizes),
    *(aten.unbind, aten.index, aten.index_select, aten.gather, aten.sort, aten.topk, aten._to_copy),
}
_WITH_INDICES = (aten.sort.default, aten.sort.stable, aten.topk.default, aten.max.dim, aten.min.dim)


class Interval(NamedTuple):
    """An interval is the integers from `low` to `high`, both included. Either end may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    def contains(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high

    def intersection(self, other: Interval) -> Interval:
        return Interval(max(self.low, other.low), min(self.high, other.high))


UNBOUNDED, ALWAYS_FALSE, ALWAYS_TRUE = Interval(), Interval(0, 0), Interval(1, 1)


def satisfying_interval(comparison: Any, number: int) -> Interval | None:
    """The integers x for which `comparison(x, number)` is true, if the op is a comparison and they form an interval."""
    return {
        aten.eq: Interval(number, number),
        aten.le: Interval(high=number),
        aten.lt: Interval(high=number - 1),
        aten.ge: Interval(low=number),
        aten.gt: Interval(low=number + 1),
    }.get(comparison)


def clamp_limits(node: Node) -> Interval | None:
    """The interval to which the op clamps its operand, if it is a clamp to fixed integers."""
    names = {
        aten.clamp.default: ("min", "max"),
        aten.clamp_min.default: ("min", None),
        aten.clamp_max.default: (None, "max"),
    }.get(node.target)
    if names is None:
        return None
    low, high = (None if name is None else node.argument(name) for name in names)
    if not all(limit is None or type(limit) is int for limit in (low, high)):
        return None
    return Interval(-math.inf if low is None else low, math.inf if high is None else high)


class ValueRangeAnalysis:
    """Gives an interval that is sure to hold all entries of a value. It knows the ops that routers use."""

    def __init__(self) -> None:
        self._known: dict[Value, Interval] = {}

    def of(self, item: Any) -> Interval:
        """`item` is a value of the graph, or any other argument of an op."""
        if not isinstance(item, Value):
            return Interval(item, item) if type(item) in (int, bool) else UNBOUNDED
        if item.dtype.is_floating_point or item.dtype.is_complex:
            return UNBOUNDED
        if item not in self._known:
            found = UNBOUNDED if item.node is None else self._derive(item.node, item)
            if item.dtype == torch.bool:
                found = found if Interval(0, 1).contains(found) else Interval(0, 1)
            elif not _fits(found, item.dtype):  # the entries may have wrapped around
                found = UNBOUNDED
            self._known[item] = found
        return self._known[item]

    def _derive(self, node: Node, value: Value) -> Interval:
        family = getattr(node.target, "overloadpacket", None)
        are_indices = node.target in _WITH_INDICES and node.slots and node.slots[node.results.index(value)] == 1
        if are_indices or family in (aten.argmax, aten.argmin):
            source, dim = node.operands[0], node.argument("dim")
            length = source.numel if dim is None or not source.ndim else source.shape[dim]
            return Interval(0, length - 1 if type(length) is int else math.inf)
        if family in _SELECTING:
            found = self.of(node.operands[0])
            narrows = value.dtype.itemsize < node.operands[0].dtype.itemsize or not value.dtype.is_signed
            return UNBOUNDED if family is aten._to_copy and narrows and math.isinf(found.high - found.low) else found
        if family is aten.full:
            return self.of(node.args[1])
        if family in (aten.cat, aten.stack):
            return self._union(*node.operands)
        if node.target is aten.where.self:
            return self._union(*node.args[1:])
        if family is aten.masked_fill:
            return self._union(node.args[0], node.args[2])
        if limits := clamp_limits(node):
            return Interval(*(min(max(end, limits.low), limits.high) for end in self.of(node.args[0])))
        if len(node.args) != 2 or type(node.args[1]) is not int:
            return UNBOUNDED
        if family is aten.remainder and node.args[1] > 0:
            return Interval(0, node.args[1] - 1)
        if true := satisfying_interval(family, node.args[1]):
            given = self.of(node.args[0])
            low, high = true.intersection(given)
            return ALWAYS_TRUE if true.contains(given) else ALWAYS_FALSE if low > high else UNBOUNDED
        return UNBOUNDED

    def _union(self, *items: Any) -> Interval:
        lows, highs = zip(*map(self.of, items), strict=True)
        return Interval(min(lows), max(highs))


def _fits(interval: Interval, dtype: torch.dtype) -> bool:
    limits = torch.iinfo(dtype)
    return all(math.isinf(end) or limits.min <= end <= limits.max for end in interval)
