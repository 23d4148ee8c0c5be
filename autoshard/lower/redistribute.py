"""Emits the steps of a route."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from autoshard.graph.builder import RankBuilder
from autoshard.graph.ir import Value
from autoshard.graph.layout import SUM, Layout, Shard, expose_digits, local_shape
from autoshard.graph.route import COLLECTIVES, RedistributeStep
from autoshard.graph.sizes import Shape, is_uneven, period_of
from autoshard.lower.local import CollectiveOp

aten = torch.ops.aten
_NATIVE = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_NATIVE |= {torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}


def redistribute(builder: RankBuilder, value: Value, steps: Sequence[RedistributeStep]) -> Value:
    """Collectives reach only the mesh's device, so a tensor that is elsewhere goes there for them, and comes back."""
    home = value.device
    for step in steps:
        if step.kind in COLLECTIVES:
            value = builder.to(value, builder.device)
        value = _EMITTERS[step.kind](builder, value, step)
        value = _reshape(builder, value, local_shape(step.shape, step.after, builder.mesh))
    if any(step.kind in COLLECTIVES for step in steps):
        return builder.to(value, home)
    return value


def _reshape(builder: RankBuilder, value: Value, shape: Sequence[int]) -> Value:
    """From before an earlier reshape, so that most collectives need none at all."""
    if value.node is not None and value.node.target is aten.reshape.default and value.shape != tuple(shape):
        value = value.node.operands[0]
    return builder.reshape(value, shape)


def _uneven(layout: Layout, axes: Sequence[int]) -> dict[int, Shard]:
    """The placements on those axes whose blocks are rounded up."""
    return {axis: p for axis in axes if isinstance(p := layout[axis], Shard) and is_uneven(p.block)}


def _take(builder: RankBuilder, value: Value, dim: int, length: int, positions: Value) -> Value:
    """Those positions of each stretch of that length. Beyond its end, a stretch repeats its last entry."""
    positions = builder.op(aten.clamp_max.default, positions, length - 1)
    stretches = builder.stretches(value, dim, length)
    taken = builder.op(aten.index_select.default, stretches, dim + 1, positions)
    return builder.reshape(taken, (*value.shape[:dim], stretches.shape[dim] * positions.numel, *value.shape[dim + 1 :]))


def _restretch(builder: RankBuilder, value: Value, dim: int, old: int, new: int) -> Value:
    """Pad or trim each stretch."""
    return _take(builder, value, dim, old, builder.op(aten.arange.default, new, dtype=torch.int64, device=value.device))


def _slice(builder: RankBuilder, value: Value, step: RedistributeStep) -> Value:
    uneven = _uneven(step.after, step.axes)
    for axis, (dim, block) in uneven.items():
        value = _take(builder, value, dim, period_of(block, builder.mesh[axis]), builder.positions(axis, block, value))
    axes = [axis for axis in step.axes if axis not in uneven]
    sizes, dims = expose_digits(step.shape, step.after, builder.mesh, axes)
    value = _reshape(builder, value, sizes)
    for axis, dim in zip(axes, dims, strict=True):
        value = builder.op(aten.index_select.default, value, dim, builder.coordinate(axis, value))
    return value


def _mask(builder: RankBuilder, value: Value, step: RedistributeStep) -> Value:
    """The first rank keeps the value and the others hold zero, which is exact where dividing would round."""
    for axis in step.axes:
        first = builder.op(aten.eq.Scalar, builder.reshape(builder.coordinates[axis], ()), 0)
        value = builder.op(aten.where.self, first, value, builder.full(first.like(dtype=value.dtype), 0))
    return value


def _resize(builder: RankBuilder, value: Value, step: RedistributeStep) -> Value:
    for dim, size in enumerate(local_shape(step.shape, step.after, builder.mesh)):
        if size > value.shape[dim]:
            padding = [0, 0] * (value.ndim - dim - 1) + [0, size - value.shape[dim]]
            value = builder.op(aten.constant_pad_nd.default, value, padding)
        elif size < value.shape[dim]:
            value = builder.op(aten.slice.Tensor, value, dim, 0, size)
    return value


def _reorder(builder: RankBuilder, value: Value, order: Sequence[int]) -> Value:
    moved = [dim for dim in order if value.shape[dim] not in (0, 1)]
    return value if moved == sorted(moved) else builder.clone(builder.permute(value, order))


def _send(builder: RankBuilder, comm: CollectiveOp, value: Value, shape: Shape) -> Value:
    """Gloo and NCCL know only some dtypes. The others travel as their bits or, where that cannot be, in a wider one."""
    dtype = value.dtype
    if dtype in _NATIVE or dtype.is_complex:
        return builder.add(comm, [value], {}, [value.like(shape)])[0]
    if dtype.itemsize == 2 or "reduce" in comm.kind:
        wide = torch.float32 if dtype.is_floating_point else torch.int32 if dtype.itemsize == 2 else torch.int64
        return builder.cast(_send(builder, comm, builder.cast(value, wide), shape), dtype)
    bits = builder.op(aten.view.dtype, value, {1: torch.uint8, 4: torch.int32, 8: torch.int64}[dtype.itemsize])
    return builder.op(aten.view.dtype, _send(builder, comm, bits, shape), dtype)


def _collective(builder: RankBuilder, value: Value, step: RedistributeStep) -> Value:
    """The digits that are scattered go to the front beforehand, and those that are gathered go home afterwards."""
    mesh, ranks = builder.mesh, step.group_size(builder.mesh)
    shape = value.shape
    before, after, wide_mesh = step.before, step.after, mesh
    scattered, gathered = list(step.axes), list(step.axes)
    if step.kind == "all_to_all":  # as if the new digit were on an axis of its own
        (axis,) = step.axes
        before = after = (*step.before, step.after[axis])
        wide_mesh, scattered = (*mesh, ranks), [len(mesh)]
    if step.kind in ("reduce_scatter", "all_to_all"):
        for axis, (dim, block) in _uneven(step.after, step.axes).items():
            value = _restretch(builder, value, dim, period_of(block, mesh[axis]), block * mesh[axis])
        sizes, dims = expose_digits(step.shape, after, wide_mesh, scattered)
        value = _reorder(
            builder, _reshape(builder, value, sizes), dims + [d for d in range(len(sizes)) if d not in dims]
        )
        if value.numel != math.prod(shape) or shape[0] % ranks:
            shape = (value.numel,)
    if not shape or value.dtype.is_complex:
        shape = (value.numel,)
    rows = {"all_gather": shape[0] * ranks, "reduce_scatter": shape[0] // ranks}.get(step.kind, shape[0])
    reduce = step.before[step.axes[0]]
    comm = CollectiveOp(step.kind, step.axes, reduce if step.kind == "all_reduce" and isinstance(reduce, str) else SUM)
    value = _send(builder, comm, _reshape(builder, value, shape), (rows, *shape[1:]))
    if step.kind in ("all_gather", "all_to_all"):
        sizes, dims = expose_digits(step.shape, before, wide_mesh, gathered)
        order = dims + [dim for dim in range(len(sizes)) if dim not in dims]
        value = _reshape(builder, value, [sizes[dim] for dim in order])
        value = _reorder(builder, value, [order.index(dim) for dim in range(len(order))])
        value = _trim(builder, value, step)
    return value


def _trim(builder: RankBuilder, value: Value, step: RedistributeStep) -> Value:
    """Drop the padding that a gather has brought along."""
    uneven, mesh = _uneven(step.before, step.axes), builder.mesh
    padded = list(local_shape(step.shape, step.after, mesh))
    for axis, (dim, block) in uneven.items():
        padded[dim] = padded[dim] // period_of(block, mesh[axis]) * block * mesh[axis]
    value = _reshape(builder, value, padded)
    for axis, (dim, block) in uneven.items():
        value = _restretch(builder, value, dim, block * mesh[axis], period_of(block, mesh[axis]))
    return value


_EMITTERS = {"slice": _slice, "mask": _mask, "resize": _resize}
_EMITTERS |= dict.fromkeys(("all_gather", "reduce_scatter", "all_reduce", "all_to_all"), _collective)
