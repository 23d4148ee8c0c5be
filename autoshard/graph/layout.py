"""How a tensor lies on a mesh: one placement for each mesh axis.

`Shard(dim, block)` on an axis of n ranks gives index i of that dimension to rank `(i // block) % n`. The axis so owns
one digit of the index, whatever the other axes do, and can be gathered or scattered without regard to them. Two axes
may share a dimension as long as their digits do not overlap. With `block = size // n` this is the usual split into
chunks; smaller blocks describe a sequence merged with the batch, fused QKV, and FSDP inside tensor parallelism.

A parameter's storage may have `n * block > size`. The dimension is then padded with zeros at its end.

A size that changes between calls is split into blocks that are rounded up. Each stretch of the dimension is then padded
with copies of its last entry, so that every op can run on the padding, and only sums have to leave it out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from autoshard.graph.sizes import Shape, concrete, is_uneven, period_of


class Shard(NamedTuple):
    """This placement splits `dim` into blocks of length `block`, which go to the ranks in turn."""

    dim: int
    block: int


class OnStages(NamedTuple):
    """This placement, along a pipeline's axis, gives a parameter to `ranks` and an empty tensor to the others."""

    ranks: tuple[int, ...]


REPLICATE = "replicate"
SUM, MAX, MIN = "sum", "max", "min"  # pending: the tensor is this reduction of what the ranks hold
PENDING = (SUM, MAX, MIN)

Placement = Shard | OnStages | str
Layout = tuple[Placement, ...]


def replicated(mesh: Shape) -> Layout:
    return (REPLICATE,) * len(mesh)


def replace(layout: Layout, axis: int, placement: Placement) -> Layout:
    return (*layout[:axis], placement, *layout[axis + 1 :])


def sharding_axes(layout: Layout, dim: int | None = None) -> list[int]:
    """The mesh axes that shard `dim`, or else all those along which the ranks hold different parts."""
    if dim is None:
        return [axis for axis, p in enumerate(layout) if isinstance(p, Shard | OnStages)]
    return [axis for axis, p in enumerate(layout) if isinstance(p, Shard) and p.dim == dim]


def within_stage(layout: Layout) -> Layout:
    """How it lies among the ranks of a stage that holds it."""
    return tuple(REPLICATE if isinstance(placement, OnStages) else placement for placement in layout)


def is_held_at(layout: Layout, coordinate: Sequence[int]) -> bool:
    return all(place in p.ranks for p, place in zip(layout, coordinate, strict=True) if isinstance(p, OnStages))


def digits(layout: Layout, dim: int) -> list[tuple[int, int]]:
    """(block, axis) for each axis that shards `dim`, outermost first."""
    found = [(p.block, axis) for axis, p in enumerate(layout) if isinstance(p, Shard) and p.dim == dim]
    return sorted(found, reverse=True)


def is_valid(shape: Shape, layout: Layout, mesh: Shape) -> bool:
    """Whether the digits nest and divide their dimensions, without padding."""
    for dim in {p.dim for p in layout if isinstance(p, Shard)}:
        room = shape[dim]
        for block, axis in digits(layout, dim):
            if not room or room % period_of(block, mesh[axis]):
                return False
            room = block
    return True


def padded_shape(shape: Shape, layout: Layout, mesh: Shape) -> Shape:
    sizes = list(shape)
    for placement, ranks in zip(layout, mesh, strict=True):
        if isinstance(placement, Shard):
            sizes[placement.dim] = max(sizes[placement.dim], period_of(placement.block, ranks))
    return tuple(sizes)


def local_shape(shape: Shape, layout: Layout, mesh: Shape) -> Shape:
    sizes = list(padded_shape(shape, layout, mesh))
    for placement, ranks in zip(layout, mesh, strict=True):
        if isinstance(placement, Shard) and is_uneven(placement.block):
            sizes[placement.dim] = sizes[placement.dim] // period_of(placement.block, ranks) * placement.block
        elif isinstance(placement, Shard):
            sizes[placement.dim] //= ranks
    return tuple(sizes)


def uneven_axes(layout: Layout) -> list[int]:
    """The mesh axes whose blocks are rounded up."""
    return [axis for axis, p in enumerate(layout) if isinstance(p, Shard) and is_uneven(p.block)]


def local_numel(shape: Shape, layout: Layout, mesh: Shape) -> int:
    """At the sizes that are assumed."""
    return concrete(math.prod(local_shape(shape, layout, mesh)))


def chunked(shape: Shape, dims: Sequence[int | None], mesh: Shape) -> Layout:
    """The layout in which each axis in turn cuts its entry of `dims` into chunks, padding where it must."""
    rest = list(shape)
    for dim in set(dims) - {None}:
        assert dim is not None
        parts = math.prod(ranks for ranks, other in zip(mesh, dims, strict=True) if other == dim)
        rest[dim] += -rest[dim] % parts
    layout: list[Placement] = []
    for dim, ranks in zip(dims, mesh, strict=True):
        if dim is None or ranks == 1 or not rest[dim]:
            layout.append(REPLICATE)
        else:
            rest[dim] //= ranks
            layout.append(Shard(dim, rest[dim]))
    return tuple(layout)


def expose_digits(shape: Shape, layout: Layout, mesh: Shape, axes: Sequence[int]) -> tuple[Shape, list[int]]:
    """A view in which the digit of each of `axes` is a dimension of its own, and the positions of those dimensions.

    The view is of a tensor that lies as `layout` on the other axes and is whole along `axes`, with its padding.
    """
    sizes: list[int] = []
    position = {}
    for dim, size in enumerate(padded_shape(shape, layout, mesh)):
        outer = 1
        for block, axis in digits(layout, dim):
            outer *= size // period_of(block, mesh[axis])
            size = block
            if axis in axes:
                sizes += [outer] if outer not in (0, 1) else []
                position[axis] = len(sizes)
                sizes.append(mesh[axis])
                outer = 1
        sizes.append(outer * size)
    return tuple(sizes), [position[axis] for axis in axes]
