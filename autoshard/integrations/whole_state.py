"""Lets a framework save and load whole tensors, as it does under DDP, so that its files are its usual ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.graph.layout import sharding_axes
from autoshard.module import ParallelModule
from autoshard.params.state_dict import entries
from autoshard.params.weights import ModelWeights
from autoshard.runtime.flow import FLOW
from autoshard.runtime.optimizer_files import unlabelled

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
            entries(weights)  # which refuses hooks that copy shards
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
            whole = _converted(_owners(models), optimizer, optimizer.state_dict(), functools.partial(_gather, keep))
            stack.enter_context(optimizer.register_state_dict_post_hook(functools.partial(_instead, whole)))
        yield


@contextlib.contextmanager
def loading(models: Sequence[ParallelModule], optimizers: Sequence[Optimizer] = ()) -> Iterator[None]:
    """Inside, the original modules and the optimizers load whole tensors. Every rank must load the same."""
    owners = _owners(models)
    with contextlib.ExitStack() as stack:
        for weights in (model._engine.weights for model in models):
            stack.enter_context(_converting(weights))
            for module in _holders(weights):
                stack.enter_context(module.register_load_state_dict_pre_hook(functools.partial(_cut_weights, owners)))
        for optimizer in optimizers:
            hook = functools.partial(_converted, owners, convert=_cut)
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(hook))
        with FLOW.aside():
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


@FLOW.aside()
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
            weights.as_cut = None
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
    return {**state, "state": converted, "param_groups": list(map(unlabelled, state["param_groups"]))}


def _gather(keep: bool, weights: ModelWeights, slot: Slot, key: str, value: Tensor) -> Tensor | None:
    if value.shape == slot.tensor.shape:
        return _on_cpu(weights, slot, value, keep)
    _require_whole(weights, slot, key)
    return value


@torch.no_grad()
def _cut(weights: ModelWeights, slot: Slot, key: str, value: Tensor) -> Tensor:
    if tuple(value.shape) == slot.shape:
        return weights.cut(slot, value)
    _require_whole(weights, slot, key)
    return value


def _require_whole(weights: ModelWeights, slot: Slot, key: str) -> None:
    if sharding_axes(weights.layout(slot)):
        raise AutoshardError(
            f"The optimizer's {key!r} for {slot.name} is not elementwise, so it has no meaning for a shard. Keep the "
            f"parameter whole, with Replicate() on every axis in constraints[{slot.name!r}]."
        )
