"""Makes all parameters whole for a while, and takes the first rank's edits back into the shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoshard._torch.overrides import local_shards, whole_tensors
from autoshard._torch.tensors import leave_earlier_graphs
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.params.export import from_any, to_whole
from autoshard.params.sharded_tensor import (
    ShardedParameter,
)
from autoshard.params.weights import ModelWeights
from autoshard.runtime.engine import Engine


class _Kept(NamedTuple):
    """What a parameter held before."""

    slot: Slot
    parameter: Tensor
    data: Tensor
    grad: Tensor | None
    whole: Tensor  # the parameter that the modules have meanwhile


@contextlib.contextmanager
def unsharded(engine: Engine) -> Iterator[None]:
    weights, comm = engine.weights, engine.comm
    if weights.is_unsharded:
        yield
        return
    with local_shards():
        comm.barrier("entering unsharded()")
        engine.accumulator.settle()
        has_gradient = _has_gradient(weights, [slot.tensor for slot in weights.parameters])
        kept: list[_Kept] = []
        try:
            with torch.inference_mode(False), torch.no_grad():
                for slot, wanted in zip(weights.parameters, has_gradient, strict=True):
                    kept.append(_make_whole(weights, slot, wanted))
            weights.is_unsharded = True
            failure = None
            try:
                with weights.guards.lift(), comm.busy(), whole_tensors():
                    yield
            except Exception as error:
                failure = error
            failures = comm.gather(failure and f"{type(failure).__name__}: {failure}", "leaving unsharded()")
            if failure is not None:
                raise failure
            for rank, text in enumerate(failures):
                if text:
                    raise AutoshardError(f"Rank {rank} failed inside unsharded(), with {text}. No edit was kept.")
            with torch.inference_mode(False), torch.no_grad():
                _take_edits(weights, kept)
        finally:
            weights.is_unsharded = False
            with torch.inference_mode(False):
                for item in kept:
                    _put_back(item)


def _has_gradient(weights: ModelWeights, parameters: list[Tensor]) -> list[bool]:
    """On the first rank."""
    return weights.comm.from_first([parameter.grad is not None for parameter in parameters])


def _make_whole(weights: ModelWeights, slot: Slot, has_gradient: bool) -> _Kept:
    """It is a copy, also of a replica, so that a rank's edits can be dropped."""
    parameter = whole = slot.tensor
    data, grad = parameter.data, parameter.grad
    values = to_whole(parameter, weights.specs[slot]).clone()
    shard = weights.plain_shard(slot, torch.zeros_like(data) if grad is None else grad)
    gradient = weights.specs[slot].gather(shard, "unsharded()").clone() if has_gradient else None
    if weights.dtensors:  # which cannot hold a plain tensor
        whole = nn.Parameter(values, parameter.requires_grad)
        slot.assign(whole)
    else:
        parameter.grad, parameter.data, parameter.__class__ = None, values, nn.Parameter
        leave_earlier_graphs(parameter)
    whole.grad = gradient
    return _Kept(slot, parameter, data, grad, whole)


def _take_edits(weights: ModelWeights, kept: list[_Kept]) -> None:
    comm = weights.comm
    changed = [
        item.slot.name for item in kept if (item.whole.shape, item.whole.dtype) != (item.slot.shape, item.data.dtype)
    ]
    if names := comm.from_first(changed):
        raise AutoshardError(f"{names[0]} got another shape or dtype inside unsharded(), so no edit was kept.")

    def firsts(slot: Slot, tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(slot.shape, dtype=dtype, device=comm.device)
        if comm.leads and tensor is not None:
            whole.copy_(tensor.to_dense())
        comm.groups.broadcast(whole)
        return from_any(whole, weights.specs[slot])

    gradients, edited = _has_gradient(weights, [item.whole for item in kept]), []
    for position, (item, has_gradient) in enumerate(zip(kept, gradients, strict=True)):
        shard = firsts(item.slot, item.whole, item.data.dtype)
        edited.append(not torch.equal(weights.plain_shard(item.slot, shard), weights.plain_shard(item.slot, item.data)))
        item.data.copy_(shard)
        grad = firsts(item.slot, item.whole.grad, item.data.dtype) if has_gradient else None
        if grad is None or item.grad is None:
            kept[position] = item._replace(grad=grad)
        else:
            item.grad.copy_(grad)
    # So that a backward pass that is still pending refuses to run, on all ranks.
    anywhere = map(any, zip(*comm.gather(edited), strict=True))
    torch.autograd.graph.increment_version([item.parameter for item, flag in zip(kept, anywhere, strict=True) if flag])
    weights.as_cut = None
    for slot in weights.slots[len(weights.parameters) :] if weights.guards.joins else ():
        if slot.registered and slot.tensor.is_contiguous():  # eager calls may have changed them on one rank
            comm.groups.broadcast(slot.tensor.data)


def _put_back(item: _Kept) -> None:
    slot, parameter, data, grad, whole = item
    if whole is parameter:
        parameter.grad, parameter.data, parameter.__class__ = None, data, ShardedParameter
        leave_earlier_graphs(parameter)
    for holder, key in slot.places:
        if holder.get(key) is whole:
            holder[key] = parameter
    parameter.requires_grad_(whole.requires_grad).grad = grad
