"""Between our layouts and torch's placements, which apply axis by axis, each to what the earlier ones left."""

from __future__ import annotations

from collections.abc import Sequence

from torch.distributed import tensor as dtensor

from autoshard._torch.tensors import split_factor, strided_shard
from autoshard.graph.layout import PENDING, Layout, Shard, chunked, digits, padded_shape, sharding_axes
from autoshard.graph.sizes import Shape


def to_torch(shape: Shape, layout: Layout, mesh: Shape) -> tuple[dtensor.Placement, ...]:
    """The placements of the padded tensor."""
    placements: list[dtensor.Placement] = []
    padded = padded_shape(shape, layout, mesh)
    for axis, placement in enumerate(layout):
        if not isinstance(placement, Shard):
            placements.append(dtensor.Partial(str(placement)) if placement in PENDING else dtensor.Replicate())
            continue
        pieces = padded[placement.dim] // (placement.block * mesh[axis])
        for block, other in digits(layout, placement.dim):
            pieces //= mesh[other] if other < axis and block > placement.block else 1
        placements.append(dtensor.Shard(placement.dim) if pieces == 1 else strided_shard(placement.dim, pieces))
    return tuple(placements)


def from_torch(shape: Shape, placements: Sequence[dtensor.Placement], mesh: Shape) -> Layout:
    """The inverse of `to_torch`, for replicated and sharded placements."""
    dims = [None if p.is_replicate() or not shape else p.dim % len(shape) for p in placements]  # type: ignore[attr-defined]
    plain = chunked(shape, dims, mesh)
    left = list(padded_shape(shape, plain, mesh))
    layout = list(plain)
    taken: list[tuple[int, int, int]] = []
    for axis in sharding_axes(plain):
        dim = dims[axis]
        assert dim is not None
        left[dim] //= mesh[axis]
        block = local_block = left[dim] // split_factor(placements[axis])
        for other_dim, other_block, ranks in reversed(taken):
            block *= ranks if other_dim == dim and block >= other_block else 1
        taken.append((dim, local_block, mesh[axis]))
        layout[axis] = Shard(dim, block)
    return tuple(layout)


def is_plain(shape: Shape, layout: Layout, mesh: Shape) -> bool:
    """Whether each rank holds what torch's Shard and Replicate would give it, and at most some padding after that."""
    padded = padded_shape(shape, layout, mesh)
    nested_padding = any(padded[dim] != shape[dim] and len(digits(layout, dim)) > 1 for dim in range(len(shape)))
    dims = [p.dim if isinstance(p, Shard) else None for p in layout]
    return layout == chunked(shape, dims, mesh) and not nested_padding
