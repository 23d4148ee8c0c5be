"""The collectives that gather some weights or average some gradients. Each starts at once, and is waited for later."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor

from autoshard._torch.autograd import without_autocast
from autoshard._torch.dispatch import unobserved
from autoshard._torch.distributed import functional
from autoshard._torch.overrides import local_shards
from autoshard.graph.layout import local_shape, sharding_axes, within_stage
from autoshard.params.redistribute import from_rows, join_shards, to_rows
from autoshard.params.weights import ModelWeights

_ALONE_BYTES = 2**22  # from this size on, copying a tensor into a bucket costs more than a collective of its own
Finish = Callable[[], dict[int, Tensor]]  # waits, and gives the results by their positions among the parameters


@contextlib.contextmanager
def internal_ops() -> Iterator[None]:
    """For our own ops in the middle of the user's."""
    with unobserved(), local_shards(), without_autocast(), torch.no_grad():
        yield


def _buckets(weights: ModelWeights, tensors: Mapping[int, Tensor]) -> list[tuple[tuple[int, ...], list[int]]]:
    """Each with the axes that shard its members."""
    buckets: dict[tuple[tuple[int, ...], Hashable], list[int]] = {}
    for index, tensor in tensors.items():
        slot = weights.parameters[index]
        is_alone = math.prod(slot.shape) * tensor.itemsize >= _ALONE_BYTES
        key = tuple(sharding_axes(weights.layout(slot))), index if is_alone else tensor.dtype
        buckets.setdefault(key, []).append(index)
    return [(axes, members) for (axes, _), members in buckets.items()]


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors, dim)


def gather(weights: ModelWeights, shards: Mapping[int, Tensor]) -> Finish:
    comm, started, wholes = weights.comm, [], {}
    for index, shard in shards.items():
        slot = weights.parameters[index]
        if (layout := weights.layout(slot)) != within_stage(layout):  # it comes from one stage, and at once
            wholes[index] = join_shards(shard, slot.shape, layout, comm)
    for axes, members in _buckets(weights, {index: shards[index] for index in shards if index not in wholes}):
        data, group = _joined([shards[i].reshape(-1) for i in members], 0).view(torch.uint8), comm.groups.along(axes)
        out = data.new_empty(group.size() * data.numel())
        out = functional.all_gather_into_tensor_out(data, group.size(), comm.groups.name(axes), out=out)
        started.append((members, group.size(), data, out))

    def finish() -> dict[int, Tensor]:
        while started:
            members, ranks, _, out = started.pop()
            table = functional.wait_tensor(out).view(shards[members[0]].dtype).view(ranks, -1)
            for index, rows in zip(members, table.split([shards[i].numel() for i in members], 1), strict=True):
                slot = weights.parameters[index]
                wholes[index] = from_rows(rows, slot.shape, weights.layout(slot), comm.shape)
        return wholes

    return finish


def average(weights: ModelWeights, gradients: dict[int, Tensor]) -> Finish:
    """Over all ranks, and into the parameters' layouts. It empties the dict, so that each gradient is freed early."""
    comm, started = weights.comm, []
    for axes, members in _buckets(weights, gradients):
        layouts = [weights.layout(weights.parameters[index]) for index in members]
        rows = [to_rows(gradients.pop(i), layout, comm.shape) for i, layout in zip(members, layouts, strict=True)]
        data, ranks = _joined(rows, 1), len(rows[0])
        dtype, widths = data.dtype, [part.shape[1] for part in rows]
        data = torch.view_as_real(data.resolve_conj()).flatten(1) if data.is_complex() else data
        if comm.size == 1:
            out = data
        elif not axes:
            out = functional.all_reduce(data, "sum", comm.groups.name(comm.axes))
        elif comm.groups.backend == "gloo":  # whose own reduce-scatter is an all-reduce and a slice
            out = functional.all_to_all_single(data, [1] * ranks, [1] * ranks, comm.groups.name(axes))
        else:
            out = functional.reduce_scatter_tensor(data, "sum", ranks, comm.groups.name(axes))
        started.append((axes, members, widths, dtype, data, out))

    def finish() -> dict[int, Tensor]:
        shards = {}
        while started:
            axes, members, widths, dtype, _, out = started.pop(0)
            total = functional.wait_tensor(out).sum(0)
            others = tuple(axis for axis, ranks in enumerate(comm.shape) if ranks > 1 and axis not in axes)
            if axes and others:
                total = functional.wait_tensor(functional.all_reduce(total, "sum", comm.groups.name(others)))
            for index, part in zip(members, total.view(dtype).split(widths), strict=True):
                slot = weights.parameters[index]
                shards[index] = (part / comm.size).view(local_shape(slot.shape, weights.layout(slot), comm.shape))
        return shards

    return finish
