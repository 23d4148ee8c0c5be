"""The ways to store a parameter: as an op wants it, and sharded further along any axes that would replicate it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from autoshard.graph.layout import REPLICATE, Layout, Shard, digits, local_numel, replace
from autoshard.graph.sizes import Shape


def storage_choices(shape: Shape, uses: Iterable[Layout], mesh: Shape) -> list[tuple[Layout, Layout]]:
    """(stored as, used as) pairs."""
    pairs: dict[tuple[Layout, Layout], None] = {}
    for use in uses:
        spare = [axis for axis, placement in enumerate(use) if placement == REPLICATE and mesh[axis] > 1]
        for count in range(len(spare) + 1):
            for axes in itertools.combinations(spare, count):
                stored = _shard_further(shape, use, axes, mesh)
                pairs[stored, use] = None
                # Inside the rows that a rank uses, the shards can be gathered without being reordered.
                strided = _nest(shape, use, 0, axes, mesh) if axes and digits(use, 0) else None
                if strided is not None:
                    pairs[strided, use] = None
    return list(pairs)


def _shard_further(shape: Shape, layout: Layout, axes: Sequence[int], mesh: Shape) -> Layout:
    """The smallest shard. Among equals, one that needs no padding or stride, on the earliest dimension."""
    if not axes or not math.prod(shape):
        return layout
    ranked = [((local_numel(shape, layout, mesh), 0, 0), layout)]
    for dims in itertools.product(range(len(shape)), repeat=len(axes)):
        result: Layout | None = layout
        for dim in set(dims):
            result = result and _nest(
                shape, result, dim, [a for a, d in zip(axes, dims, strict=True) if d == dim], mesh
            )
        if result is not None:
            strided = any(digits(layout, dim) for dim in dims)
            ranked.append(((local_numel(shape, result, mesh), strided, len(set(dims))), result))
    return min(ranked, key=lambda pair: pair[0])[1]


def _nest(shape: Shape, layout: Layout, dim: int, axes: Sequence[int], mesh: Shape) -> Layout | None:
    taken = digits(layout, dim)
    room = taken[-1][0] if taken else shape[dim]
    padding = -room % math.prod(mesh[axis] for axis in axes)
    if padding and taken:
        return None
    room += padding
    for axis in axes:
        room //= mesh[axis]
        layout = replace(layout, axis, Shard(dim, room))
    return layout
