"""Joins shards into whole tensors outside the compiled graphs, and relates layouts to the placements of DTensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from autoshard.comm.mesh import MeshContext
from autoshard.graph.layout import (
    REPLICATE,
    Layout,
    OnStages,
    Shard,
    expose_digits,
    local_shape,
    padded_shape,
    sharding_axes,
    within_stage,
)
from autoshard.graph.sizes import Shape


def join_shards(shard: Tensor, shape: Shape, layout: Layout, comm: MeshContext) -> Tensor:
    """The whole tensor, on every rank. The ranks must be known to be in step."""
    for axis, placement in enumerate(layout):
        if isinstance(placement, OnStages):
            if comm.coordinate[axis] != placement.ranks[0]:
                shard = shard.new_empty(local_shape(shape, layout, comm.shape))
            shard = comm.groups.broadcast_along(axis, placement.ranks[0], shard)
    layout = within_stage(layout)
    if not (axes := sharding_axes(layout)):
        return shard
    data = comm.groups.all_gather(shard.contiguous().view(-1).view(torch.uint8), tuple(axes))
    return from_rows(data.view(shard.dtype), shape, layout, comm.shape)


def _digits_first(shape: Shape, layout: Layout, mesh: Shape) -> tuple[Shape, list[int]]:
    """A view of the padded tensor, and the order of its dimensions in which the ranks' shards follow one another."""
    sizes, dims = expose_digits(shape, layout, mesh, sharding_axes(layout))
    return sizes, dims + [dim for dim in range(len(sizes)) if dim not in dims]


def from_rows(shards: Tensor, shape: Shape, layout: Layout, mesh: Shape) -> Tensor:
    """The whole tensor from its shards, which follow one another in row-major order of the axes that shard it."""
    sizes, order = _digits_first(shape, layout, mesh)
    whole = shards.reshape([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
    return trim(whole.reshape(padded_shape(shape, layout, mesh)), shape).contiguous()


def to_rows(whole: Tensor, layout: Layout, mesh: Shape) -> Tensor:
    """The inverse of `from_rows`, as a matrix with one flat shard in each row."""
    shape = tuple(whole.shape)
    sizes, order = _digits_first(shape, layout, mesh)
    shards = pad(whole, padded_shape(shape, layout, mesh)).reshape(sizes).permute(order)
    return shards.reshape(math.prod(mesh[axis] for axis in sharding_axes(layout)), -1)


def placements_of(layout: Layout) -> tuple[dtensor.Placement, ...]:
    """The plain placements that shard the same dimensions. They describe the layout only if it `is_plain`."""
    return tuple(dtensor.Shard(p.dim) if isinstance(p, Shard) else dtensor.Replicate() for p in _by_rows(layout))


def _by_rows(layout: Layout) -> Layout:
    """A DTensor cannot lie on some stages alone, so it has its rows shared out among all of them."""
    return tuple(Shard(0, 1) if isinstance(placement, OnStages) else placement for placement in layout)


def chunk_of(
    shape: Shape, layout: Layout, comm: MeshContext, coordinate: Sequence[int] | None = None
) -> tuple[slice, ...]:
    """This rank's part of the whole tensor under `placements_of(layout)`, or that of the rank at `coordinate`."""
    spans = [range(size) for size in shape]
    for placement, ranks, place in zip(_by_rows(layout), comm.shape, coordinate or comm.coordinate, strict=True):
        if isinstance(placement, Shard):
            step = -(-len(spans[placement.dim]) // ranks)
            spans[placement.dim] = spans[placement.dim][place * step : (place + 1) * step]
    return tuple(slice(span.start, span.stop) for span in spans)


def trim(shard: Tensor, shape: Shape) -> Tensor:
    return shard if shard.shape == shape else shard[tuple(map(slice, shape))].contiguous()


def pad(part: Tensor, shape: Shape) -> Tensor:
    if part.shape == shape:
        return part
    shard = part.new_zeros(shape)
    shard[tuple(map(slice, part.shape))] = part
    return shard


def is_another_ranks(value: object) -> bool:
    """Whether it is a DTensor from a file that a rank with another part wrote. Its mesh still says which."""
    if not isinstance(value, DTensor):
        return False
    mesh = value.device_mesh
    here, saved = (mesh.mesh == torch.distributed.get_rank()).nonzero().tolist(), mesh.get_coordinate()
    if saved is None:
        return False
    return not here or any(
        a != b and not p.is_replicate() for a, b, p in zip(here[0], saved, value.placements, strict=True)
    )


def whole_of(value: DTensor, comm: MeshContext) -> Tensor:
    """`full_tensor()` crashes where gloo carries CUDA tensors, so those on our mesh are gathered our own way."""
    kinds = set(map(type, value.placements))
    if value.device_mesh != comm.mesh or not kinds <= {dtensor.Shard, dtensor.Replicate}:
        return value.full_tensor()
    shape, local = tuple(value.shape), value.to_local()
    layout = tuple(Shard(p.dim, 1) if isinstance(p, dtensor.Shard) else REPLICATE for p in value.placements)
    axes = tuple(sharding_axes(layout))
    if not axes or not value.numel():
        return local if not axes else local.new_empty(shape)
    places = itertools.product(*(range(ranks if axis in axes else 1) for axis, ranks in enumerate(comm.shape)))
    chunks = [chunk_of(shape, layout, comm, place) for place in places]
    largest = tuple(span.stop - span.start for span in chunks[0])
    comm.barrier("gathering whole tensors, as for a state dict")
    data = comm.groups.all_gather(pad(local, largest).contiguous().view(-1).view(torch.uint8), axes)
    whole = local.new_empty(shape)
    for chunk, part in zip(chunks, data.view(local.dtype).view(-1, *largest), strict=True):
        whole[chunk] = part[tuple(map(slice, whole[chunk].shape))]
    return whole
