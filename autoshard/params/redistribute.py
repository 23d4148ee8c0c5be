"""Cuts whole tensors into shards and joins them again, outside the compiled graphs."""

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
    is_held_at,
    local_shape,
    padded_shape,
    sharding_axes,
    within_stage,
)
from autoshard.graph.placements import is_plain
from autoshard.graph.sizes import Shape


def take_shard(whole: Tensor, layout: Layout, mesh: Shape, coordinate: Sequence[int]) -> Tensor:
    """A contiguous copy of one rank's part, padded with zeros. It has no rows on a stage that does not hold it."""
    if not is_held_at(layout, coordinate):
        return whole.new_empty((0, *whole.shape[1:]))
    layout = within_stage(layout)
    shape, axes = tuple(whole.shape), sharding_axes(layout)
    sizes, dims = expose_digits(shape, layout, mesh, axes)
    part = pad(whole, padded_shape(shape, layout, mesh)).reshape(sizes)
    for axis, dim in zip(axes, dims, strict=True):
        part = part.narrow(dim, coordinate[axis], 1)
    return part.clone(memory_format=torch.contiguous_format).view(local_shape(shape, layout, mesh))


def gather_whole(shard: Tensor, shape: Shape, layout: Layout, comm: MeshContext) -> Tensor:
    """The whole tensor, on every rank. It may share memory with a shard that is whole already."""
    if not sharding_axes(layout):
        return shard
    comm.barrier("gathering whole tensors, as for a state dict")
    return join_shards(shard, shape, layout, comm)


def join_shards(shard: Tensor, shape: Shape, layout: Layout, comm: MeshContext) -> Tensor:
    """As `gather_whole`, for ranks that are known to be in step."""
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


def _chunk(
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


def _wrap(part: Tensor, shape: Shape, layout: Layout, comm: MeshContext) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, comm.mesh, placements_of(layout), shape=torch.Size(shape), stride=stride)


def _chunk_shape(shape: Shape, layout: Layout, comm: MeshContext) -> Shape:
    return tuple(span.stop - span.start for span in _chunk(shape, layout, comm))


def empty_dtensor(shape: Shape, dtype: torch.dtype, layout: Layout, comm: MeshContext) -> DTensor:
    return _wrap(torch.empty(_chunk_shape(shape, layout, comm), dtype=dtype, device=comm.device), shape, layout, comm)


def to_dtensor(shard: Tensor, shape: Shape, layout: Layout, comm: MeshContext, dense: bool = False) -> DTensor:
    """In the original size and element order. All ranks must ask together.

    It is a view of the shard if the layout is plain, unless that has gaps and a `dense` one is wanted.
    """
    if is_plain(shape, layout, comm.shape):
        part = shard[tuple(map(slice, _chunk_shape(shape, layout, comm)))]
    else:
        part = gather_whole(shard, shape, layout, comm)[_chunk(shape, layout, comm)].clone()
    return _wrap(part.contiguous() if dense else part, shape, layout, comm)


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
    chunks = [_chunk(shape, layout, comm, place) for place in places]
    largest = tuple(span.stop - span.start for span in chunks[0])
    comm.barrier("gathering whole tensors, as for a state dict")
    data = comm.groups.all_gather(pad(local, largest).contiguous().view(-1).view(torch.uint8), axes)
    whole = local.new_empty(shape)
    for chunk, part in zip(chunks, data.view(local.dtype).view(-1, *largest), strict=True):
        whole[chunk] = part[tuple(map(slice, whole[chunk].shape))]
    return whole


def to_shard(value: Tensor, layout: Layout, comm: MeshContext) -> Tensor:
    """This rank's shard of a whole tensor, or of a DTensor, for which all ranks must ask together."""
    shape, value = tuple(value.shape), value.detach()
    if isinstance(value, DTensor):
        alike = (value.device_mesh, value.placements) == (comm.mesh, placements_of(layout))
        if alike and is_plain(shape, layout, comm.shape):
            return pad(value.to_local(), local_shape(shape, layout, comm.shape))
        value = whole_of(value, comm)
    return take_shard(value, layout, comm.shape, comm.coordinate).to(comm.device)
