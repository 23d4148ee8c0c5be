"""Lets a framework save and load whole tensors, as it does under DDP, so that its files are its usual ones."""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoshard._torch.tensors import inherit
from autoshard.capture.state import swapped_tensors
from autoshard.module import ParallelModule
from autoshard.params.export import convert_state, from_any, parameter_spec, shape_of, to_host
from autoshard.params.optimizer_state import convert_optimizer_state
from autoshard.params.optimizer_step import adopt_state, parameters_of
from autoshard.params.quantised import packed_slots
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import ShardedTensor

_LEAST_MAPPED = 2**20  # bytes


@contextlib.contextmanager
def saving_models(models: Sequence[ParallelModule], keep: bool, through_peft: bool = False) -> Iterator[None]:
    """All ranks enter. Inside, the original modules have whole parameters on the host if `keep`, or else empty ones.

    So the rank that writes needs no other, even where it runs a module to save its result, as prompt tuning does.
    """
    with contextlib.ExitStack() as stack:
        for weights in (model._engine.weights for model in models):
            if weights.is_unsharded:
                continue
            weights.steps.require_same(weights.comm, "saving the model")
            room = _room_for([slot.tensor for slot in weights.parameters])
            unsaved = packed_slots(weights.model, weights.parameters) if through_peft else ()
            slots = [slot for slot in weights.specs if slot not in unsaved]  # PEFT never saves a quantised base
            wholes = [_stand_in(slot.tensor, weights.specs[slot], keep, room) for slot in slots]
            stack.enter_context(swapped_tensors(weights.model, slots, wholes))
            stack.enter_context(weights.holding_whole())
        yield


def _room_for(parameters: Sequence[Tensor]) -> int:
    """The disk space to leave free for a checkpoint of these, with an optimizer's state."""
    return 4 * sum(math.prod(shape_of(parameter) or ()) * parameter.itemsize for parameter in parameters)


def _on_disk(tensor: Tensor, room: int) -> Tensor:
    """The same values, mapped from a temporary file if that leaves `room`.

    The frameworks' formats need all tensors at once. The system can drop a mapped file's pages when memory is short.
    """
    with contextlib.suppress(OSError):
        if tensor.nbytes >= _LEAST_MAPPED and shutil.disk_usage(tempfile.gettempdir()).free > room + tensor.nbytes:
            with tempfile.NamedTemporaryFile(prefix="autoshard-") as file:
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
                file.flush()
                return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype, device="cpu").view(
                    tensor.shape
                )
    return tensor


def unmapped(state: Any, most: float = _LEAST_MAPPED) -> Any:
    """Copy the small tensors in nested dicts and lists in place, since the file that they map may be overwritten."""
    for key, value in state.items() if isinstance(state, dict) else enumerate(state if isinstance(state, list) else ()):
        if type(value) is Tensor and value.nbytes < most:
            state[key] = value.clone()
        else:
            unmapped(value, most)
    return state


def _stand_in(parameter: Tensor, spec: ShardSpec, keep: bool, room: int) -> Tensor:
    whole = nn.Parameter(_on_disk(to_host(parameter, spec, keep), room), parameter.requires_grad)
    inherit(whole, parameter)
    return whole


@contextlib.contextmanager
def saving_optimizer(optimizer: Optimizer, keep: bool) -> Iterator[None]:
    """All ranks enter. Inside, the optimizer's state dict has whole tensors if `keep`, and needs no other rank."""

    def gather(value: Tensor, spec: ShardSpec) -> Tensor:
        is_whole = not isinstance(value, ShardedTensor | DTensor)
        return value if is_whole and (value.is_cpu or not keep) else _on_disk(to_host(value, spec, keep), room)

    adopt_state(optimizer)
    room = _room_for(parameters_of(optimizer))
    whole = convert_optimizer_state(optimizer, optimizer.state_dict(), gather)
    with optimizer.register_state_dict_post_hook(lambda *_: whole):
        yield


@contextlib.contextmanager
def loading(models: Sequence[ParallelModule] = (), optimizers: Sequence[Optimizer] = ()) -> Iterator[None]:
    """Inside, the original modules and the optimizers load whole tensors. Every rank must load the same."""
    with contextlib.ExitStack() as stack:
        for weights in (model._engine.weights for model in models):
            weights.note_loaded(())
            stack.enter_context(weights.guards.lift())
            for module in weights.model.modules() if weights.dtensors else ():  # which cannot copy from plain tensors
                stack.enter_context(module.register_load_state_dict_pre_hook(_fit_parameters))
        for optimizer in optimizers:
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(_cut_state))
        yield


def _cut_state(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    """Before torch moves it all to the device. What is not cut is copied out of the file."""
    given = {id(value) for state in packed["state"].values() for value in state.values()}
    for state in convert_optimizer_state(optimizer, packed, from_any)["state"].values():
        state.update(unmapped({key: value for key, value in state.items() if id(value) in given}, math.inf))
    return packed


def _fit_parameters(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    convert_state(state, {prefix + name: spec for name, p in own if (spec := parameter_spec(p))}, from_any)
