"""Lets a framework save and load whole tensors, as it does under DDP, so that its files are its usual ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoshard._torch.overrides import local_shards
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.module import ParallelModule
from autoshard.params.optimizer_step import (
    adopt_state,
    parameters_of,
    refuse_if_sharded,
    require_whole_state,
    steps_on_shards,
)
from autoshard.params.sharded_tensor import (
    ShardedTensor,
)
from autoshard.params.weights import ModelWeights

Owners = Mapping[Tensor, tuple[ModelWeights, Slot]]  # for each parameter
State = dict[str, Any]


@contextlib.contextmanager
def saving_models(models: Sequence[ParallelModule], keep: bool) -> Iterator[None]:
    """All ranks enter. Inside, the original modules' state dicts are whole where `keep`, and lack weights elsewhere."""
    with contextlib.ExitStack() as stack:
        for weights in (model._engine.weights for model in models):
            if weights.guards.converts_state or weights.is_unsharded:
                continue
            weights.comm.barrier("saving the model")
            wholes = {slot.tensor: _on_cpu(weights, slot, slot.tensor, keep) for slot in weights.parameters}
            stack.enter_context(_converting(weights))
            for module in _holders(weights):
                stack.enter_context(module.register_state_dict_post_hook(functools.partial(_put_whole, wholes)))
        yield


@contextlib.contextmanager
def saving_optimizers(models: Sequence[ParallelModule], optimizers: Sequence[Optimizer], keep: bool) -> Iterator[None]:
    """The same for the optimizers' state."""
    with contextlib.ExitStack() as stack:
        for model in models:
            model._engine.comm.barrier("saving the optimizer")
        for optimizer in optimizers:
            adopt_state(optimizer)
            for parameter in parameters_of(optimizer):
                require_whole_state(optimizer, parameter)
            whole = _converted(_owners(models), optimizer, optimizer.state_dict(), functools.partial(_gather, keep))
            stack.enter_context(optimizer.register_state_dict_post_hook(functools.partial(_instead, whole)))
        yield


@contextlib.contextmanager
def loading(models: Sequence[ParallelModule], optimizers: Sequence[Optimizer] = ()) -> Iterator[None]:
    """Inside, the original modules and the optimizers load whole tensors. Every rank must load the same."""
    owners = _owners(models)
    with contextlib.ExitStack() as stack:
        for weights in (model._engine.weights for model in models):
            weights.as_cut = None
            stack.enter_context(_converting(weights))
            for module in _holders(weights) if weights.dtensors else ():
                stack.enter_context(module.register_load_state_dict_pre_hook(functools.partial(_cut_weights, owners)))
        for optimizer in optimizers:
            hook = functools.partial(_converted, owners, convert=functools.partial(_cut, optimizer))
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(hook))
        yield


def _owners(models: Sequence[ParallelModule]) -> Owners:
    return {slot.tensor: (m._engine.weights, slot) for m in models for slot in m._engine.weights.parameters}


def _holders(weights: ModelWeights) -> list[nn.Module]:
    return [module for module in weights.model.modules() if module._parameters]


@contextlib.contextmanager
def _converting(weights: ModelWeights) -> Iterator[None]:
    before, weights.guards.converts_state = weights.guards.converts_state, True
    try:
        yield
    finally:
        weights.guards.converts_state = before


@local_shards()
def _on_cpu(weights: ModelWeights, slot: Slot, tensor: Tensor, keep: bool) -> Tensor | None:
    whole = weights.whole(slot, tensor)
    return whole.to("cpu", copy=True) if keep else None


def _put_whole(wholes: Mapping[Tensor, Tensor | None], module: nn.Module, state: State, prefix: str, _: Any) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None and parameter in wholes and prefix + name in state:
            state[prefix + name] = wholes[parameter]
            if wholes[parameter] is None:
                del state[prefix + name]


def _cut_weights(owners: Owners, module: nn.Module, state: State, prefix: str, *_: Any) -> None:
    for name, parameter in module._parameters.items():
        if parameter is not None and parameter in owners and prefix + name in state:
            weights, slot = owners[parameter]
            if (shape := tuple(state[prefix + name].shape)) != slot.shape:
                raise AutoshardError(f"{prefix}{name} is {shape} in the checkpoint, and {slot.shape} in the model.")
            state[prefix + name] = weights.cut(slot, state[prefix + name])


def _instead(whole: State, optimizer: Optimizer, state: State) -> State:
    return whole


def _converted(
    owners: Owners, optimizer: Optimizer, state: State, convert: Callable[[ModelWeights, Slot, str, Tensor], Any]
) -> State:
    """An optimizer's state dict, with `convert` applied to each tensor that is no counter."""
    parameters = {
        index: parameter
        for packed, group in zip(state["param_groups"], optimizer.param_groups, strict=False)
        for index, parameter in zip(packed["params"], group["params"], strict=False)
    }
    converted = {index: dict(values) for index, values in sorted(state["state"].items())}
    for index, values in converted.items():
        for key, value in values.items() if parameters.get(index) in owners else ():
            if isinstance(value, Tensor) and value.ndim:
                values[key] = convert(*owners[parameters[index]], key, value)
    return {**state, "state": converted}


def _gather(keep: bool, weights: ModelWeights, slot: Slot, key: str, value: Tensor) -> Tensor | None:
    is_shard = isinstance(value, ShardedTensor | DTensor) and value.shape == slot.shape
    return _on_cpu(weights, slot, value, keep) if is_shard else value


@local_shards()
@torch.no_grad()
def _cut(optimizer: Optimizer, weights: ModelWeights, slot: Slot, key: str, value: Tensor) -> Tensor:
    if tuple(value.shape) == slot.shape:
        return weights.cut(slot, value)
    if steps_on_shards(optimizer):
        refuse_if_sharded(slot.tensor, key)
    return value
