"""Makes all parameters whole for a while, and takes the first rank's edits back into the shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from autoshard._torch.overrides import local_shards, whole_tensors
from autoshard._torch.tensors import leave_earlier_graphs
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.params.export import from_any, to_whole
from autoshard.params.sharded_tensor import ShardedParameter
from autoshard.params.weights import ModelWeights
from autoshard.runtime.engine import Engine


@contextlib.contextmanager
def unsharded(engine: Engine) -> Iterator[None]:
    weights, comm = engine.weights, engine.comm
    if weights.is_unsharded:
        yield
        return
    with local_shards(), contextlib.ExitStack() as stack:
        comm.barrier("entering unsharded()")
        engine.accumulator.settle()
        held, failure = [], None
        gradients = comm.from_first([slot.tensor.grad is not None for slot in weights.parameters])
        for slot, has_gradient in zip(weights.parameters, gradients, strict=True):
            held.append(_WholeParameter(weights, slot, has_gradient))
            stack.callback(held[-1].put_back)
        try:
            with weights.holding_whole(), comm.busy(), whole_tensors():
                yield
        except Exception as error:
            failure = error
        failures = comm.gather(failure and f"{type(failure).__name__}: {failure}", "leaving unsharded()")
        if failure is not None:
            raise failure
        for rank, text in enumerate(failures):
            if text:
                raise AutoshardError(f"Rank {rank} failed inside unsharded(), with {text}. No edit was kept.")
        _take_edits(weights, held)


class _WholeParameter:
    """A parameter while it is whole, with the shards that it had. Even a replica is copied, so edits can be dropped."""

    @torch.inference_mode(False)
    @whole_tensors()
    def __init__(self, weights: ModelWeights, slot: Slot, has_gradient: bool) -> None:
        self.slot, self.spec, self.parameter = slot, weights.specs[slot], slot.tensor
        self.data, self.grad = slot.tensor.data, slot.tensor.grad
        values, gradient = to_whole(self.data, self.spec).to(weights.comm.device, copy=True), None
        if has_gradient:
            gradient = to_whole(torch.zeros_like(self.data) if self.grad is None else self.grad, self.spec).to(
                values.device, copy=True
            )
        if weights.dtensors:  # which cannot hold a plain tensor
            slot.assign(nn.Parameter(values, self.parameter.requires_grad))
        else:
            self.parameter.grad, self.parameter.__class__, self.parameter.data = None, nn.Parameter, values
            leave_earlier_graphs(self.parameter)
        self.whole = slot.tensor
        self.whole.grad = gradient

    @torch.inference_mode(False)
    def put_back(self) -> None:
        if self.whole is self.parameter:
            self.parameter.grad, self.parameter.data, self.parameter.__class__ = None, self.data, ShardedParameter
            leave_earlier_graphs(self.parameter)
        for holder, key in self.slot.places:
            if holder.get(key) is self.whole:
                holder[key] = self.parameter
        self.parameter.requires_grad_(self.whole.requires_grad).grad = self.grad


@torch.inference_mode(False)
@torch.no_grad()
def _take_edits(weights: ModelWeights, held: list[_WholeParameter]) -> None:
    comm, edited = weights.comm, []
    changed = [p.slot.name for p in held if (p.whole.shape, p.whole.dtype) != (p.slot.shape, p.data.dtype)]
    if names := comm.from_first(changed):
        raise AutoshardError(f"{names[0]} got another shape or dtype inside unsharded(), so no edit was kept.")
    for p, has_gradient in zip(held, comm.from_first([p.whole.grad is not None for p in held]), strict=True):
        shard = from_any(weights.broadcast(p.whole, p.slot.shape, p.data.dtype), p.spec)
        edited.append(not torch.equal(weights.plain_shard(p.slot, shard), weights.plain_shard(p.slot, p.data)))
        p.data.copy_(shard)
        grad = from_any(weights.broadcast(p.whole.grad, p.slot.shape, p.data.dtype), p.spec) if has_gradient else None
        p.grad = grad if grad is None or p.grad is None else p.grad.copy_(grad)
    # So that a backward pass that is still pending refuses to run, on all ranks.
    anywhere = map(any, zip(*comm.gather(edited), strict=True))
    torch.autograd.graph.increment_version([p.parameter for p, flag in zip(held, anywhere, strict=True) if flag])
    weights.as_cut = None
    for slot in weights.slots[len(weights.parameters) :] if weights.guards.joins else ():
        if slot.registered and slot.tensor.is_contiguous():  # eager calls may have changed them on one rank
            comm.groups.broadcast(slot.tensor.data)
