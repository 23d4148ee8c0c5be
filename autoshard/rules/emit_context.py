"""A strategy says which factor of an op each mesh axis takes. Under one, a rule's `emit` builds a rank's ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Node, Value
from autoshard.graph.layout import Layout, Shard, digits, local_shape
from autoshard.graph.sizes import is_uneven, period_of

aten = torch.ops.aten
Pick = tuple[int, int] | None  # (index of a factor, block), or None to repeat the work along the axis


class Strategy(NamedTuple):
    """A strategy is one way to run an op on a mesh: each axis's factor, and the layouts that follow."""

    picks: tuple[Pick, ...]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    @property
    def split_axes(self) -> list[int]:
        """The axes along which ranks do different parts of the work."""
        return [axis for axis, pick in enumerate(self.picks) if pick is not None and pick[1]]


class EmitContext:
    """Helps a rule's `emit` to add one op, under one strategy, to a rank's graph.

    `node` is the whole op. `operands` are this rank's shards, and `results` describe the shards to produce.
    """

    def __init__(self, builder: RankBuilder, node: Node, strategy: Strategy, operands: Sequence[Value]) -> None:
        self.builder, self.node, self.strategy = builder, node, strategy
        self.op = builder.op
        self.operands = list(operands)
        self.results = [
            value.like(local_shape(value.shape, layout, builder.mesh))
            for value, layout in zip(node.results, strategy.results, strict=True)
        ]

    def call(self, /, **changes: Any) -> list[Value]:
        """The same op on the shards, with the named arguments changed."""
        args, kwargs = self.node.bind(self.operands)
        if changes:
            names = [formal.name for formal in self.node.target._schema.arguments]
            args = tuple(changes.pop(name, arg) for name, arg in zip(names, args, strict=False))
            kwargs.update(changes)
        return self.builder.add(self.node.target, args, kwargs, [v.like() for v in self.results], self.node.slots)

    def argument(self, name: str) -> Any:
        """The named argument, with this rank's shards in place of its tensors."""
        return Node(self.node.target, *self.node.bind(self.operands), []).argument(name)

    def contiguous(self, value: Value) -> Value:
        """The value with row-major strides, copied only if it has others."""
        return self.builder.add(aten.contiguous.default, (value,), {}, [value.like()])[0]

    def keep(self, value: Value, mask: Value) -> Value:
        """The value where the mask is set and zero elsewhere. The mask covers the leading dimensions."""
        mask = self.builder.reshape(mask, mask.shape + (1,) * (value.ndim - mask.ndim))
        return self.op(aten.masked_fill.Scalar, value, self.op(aten.logical_not.default, mask), 0)

    def parts(self, layout: Layout, dim: int) -> int:
        """Among how many ranks `layout` divides the dimension."""
        return math.prod(self.builder.mesh[axis] for _, axis in self.digits(layout, dim))

    def digits(self, layout: Layout, dim: int) -> list[tuple[int, int]]:
        """(block, axis) for each axis that shards the dimension, outermost first. They must divide it evenly."""
        found = digits(layout, dim)
        if any(is_uneven(block) for block, _ in found):
            raise NotImplementedError(f"{self.node.target} cannot work along a dimension that is padded")
        return found

    def zero_padding(self, axis: int) -> None:
        """Set to zero what this rank's operands hold beyond the end of a stretch that the axis splits unevenly."""
        for index, layout in enumerate(self.strategy.operands):
            value, placement = self.operands[index], layout[axis]
            if not isinstance(placement, Shard) or not value.dtype.is_floating_point:
                continue
            dim, block = placement
            positions = self.builder.positions(axis, block, value)
            beyond = self.op(aten.ge.Scalar, positions, period_of(block, self.builder.mesh[axis]))
            beyond = self.builder.reshape(beyond, [block] + [1] * (value.ndim - dim - 1))
            stretches = self.builder.stretches(value, dim, block)
            self.operands[index] = self.builder.reshape(
                self.op(aten.masked_fill.Scalar, stretches, beyond, 0), value.shape
            )

    def locate(self, index: Value, layout: Layout, dim: int) -> tuple[Value, Value]:
        """Turn non-negative indices into a sharded dimension into local ones, and tell which this rank holds.

        An index that another rank holds becomes some valid local index, so it is safe to use and then mask.
        """
        mine = None
        for block, axis in self.digits(layout, dim):
            ranks = self.builder.mesh[axis]
            outer = self.op(aten.div.Tensor_mode, index, block, rounding_mode="floor")
            coordinate = self.builder.reshape(self.builder.coordinate(axis, index), ())
            here = self.op(aten.eq.Tensor, self.op(aten.remainder.Scalar, outer, ranks), coordinate)
            mine = here if mine is None else self.op(aten.logical_and.default, mine, here)
            above = self.op(aten.div.Tensor_mode, outer, ranks, rounding_mode="floor")
            index = self.op(aten.add.Tensor, self.op(aten.remainder.Scalar, index, block), above, alpha=block)
        assert mine is not None, "the dimension is not sharded"
        return index, mine
