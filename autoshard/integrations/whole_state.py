"""Lets a framework save and load whole tensors, as it does under DDP, so that its files are its usual ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autoshard._torch.tensors import inherit
from autoshard.capture.state import swapped_tensors
from autoshard.module import ParallelModule
from autoshard.params.export import convert_state, from_any, parameter_spec, to_host
from autoshard.params.optimizer_state import convert_optimizer_state
from autoshard.params.optimizer_step import adopt_state
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import ShardedTensor


@contextlib.contextmanager
def saving_models(models: Sequence[ParallelModule], keep: bool) -> Iterator[None]:
    """All ranks enter. Inside, the original modules have whole parameters on the host if `keep`, or else empty ones.

    So the rank that writes needs no other, even where it runs a module to save its result, as prompt tuning does.
    """
    with contextlib.ExitStack() as stack:
        for weights in (model._engine.weights for model in models):
            if weights.is_unsharded:
                continue
            weights.comm.barrier("saving the model")
            wholes = [_stand_in(slot.tensor, spec, keep) for slot, spec in weights.specs.items()]
            stack.enter_context(swapped_tensors(weights.model, list(weights.specs), wholes))
            stack.enter_context(weights.holding_whole())
        yield


def _stand_in(parameter: Tensor, spec: ShardSpec, keep: bool) -> Tensor:
    whole = nn.Parameter(to_host(parameter, spec, keep), parameter.requires_grad)
    inherit(whole, parameter)
    return whole


@contextlib.contextmanager
def saving_optimizer(optimizer: Optimizer, keep: bool) -> Iterator[None]:
    """All ranks enter. Inside, the optimizer's state dict has whole tensors if `keep`, and needs no other rank."""

    def gather(value: Tensor, spec: ShardSpec) -> Tensor:
        return to_host(value, spec, keep) if isinstance(value, ShardedTensor | DTensor) else value

    adopt_state(optimizer)
    whole = convert_optimizer_state(optimizer, optimizer.state_dict(), gather)
    with optimizer.register_state_dict_post_hook(lambda *_: whole):
        yield


@contextlib.contextmanager
def loading(models: Sequence[ParallelModule] = (), optimizers: Sequence[Optimizer] = ()) -> Iterator[None]:
    """Inside, the original modules and the optimizers load whole tensors. Every rank must load the same."""
    with contextlib.ExitStack() as stack:
        for weights in (model._engine.weights for model in models):
            weights.as_cut = None
            stack.enter_context(weights.guards.lift())
            for module in weights.model.modules() if weights.dtensors else ():  # which cannot copy from plain tensors
                stack.enter_context(module.register_load_state_dict_pre_hook(_fit_parameters))
        cut = functools.partial(convert_optimizer_state, convert=from_any)  # before torch moves it all to the device
        for optimizer in optimizers:
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(cut))
        yield


def _fit_parameters(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    convert_state(state, {prefix + name: spec for name, p in own if (spec := parameter_spec(p))}, from_any)
