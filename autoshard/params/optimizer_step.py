"""Runs optimizers' steps on a parallelized model's parameters.

Any optimizer is right as it is, since it sees whole tensors. Those that are known to be elementwise step on the plain
shards instead: that costs no Python call for each op, and suits kernels that take an address and a size.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from autoshard._torch.overrides import call_on_shards, local_shards, whole_tensors, wrap_steps
from autoshard.errors import AutoshardError
from autoshard.graph.layout import sharding_axes
from autoshard.params.redistribute import is_another_ranks
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import ShardedTensor, shard_like, spec_of, with_spec

LABEL = "autoshard_shards"  # in a state dict's parameter group: which rank's shards its plain tensors belong to
_TORCHS = {"SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"}
_FUSED = {"FusedAdam", "FusedSGD", "FusedAdagrad", "FusedLion"}
_REMEDY = "Have each rank save and load its own, or use autoshard.save and autoshard.load."


class StepListener(Protocol):
    """A parallelized model that wants to know when an optimizer steps."""

    def before_step(self, optimizer: Optimizer) -> None: ...


_listeners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # in the same order on all ranks
_hook: list[Any] = []
_adopted: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()  # their states, as last seen


def listen(listener: StepListener) -> None:
    _listeners[id(listener)] = listener
    if not _hook:
        _hook.append(register_optimizer_step_pre_hook(torch.compiler.disable(_wrap)))


def _wrap(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    wrap_steps(type(optimizer), _step)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]


def steps_on_shards(optimizer: Optimizer) -> bool:
    """Whether its step is that of an optimizer which updates each element by itself."""
    step = type(optimizer).step
    package, owner = step.__module__.split("."), step.__qualname__.partition(".")[0]
    if package[0] == "bitsandbytes":  # LAMB, LARS and percentile clipping take norms
        options = getattr(optimizer, "args", None)
        return not getattr(options, "max_unorm", 0) and getattr(options, "percentile_clipping", 100) == 100
    if package[:2] == ["torch", "optim"]:
        return owner in _TORCHS
    return package[:2] == ["torchao", "optim"] or (package[0] in ("apex", "deepspeed") and owner in _FUSED)


def _step(step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if not _before(optimizer) or not steps_on_shards(optimizer):
        return step(optimizer, *args, **kwargs)
    args = tuple(whole_tensors()(item) if callable(item) else item for item in args)  # a closure is the user's code
    kwargs = {key: whole_tensors()(item) if callable(item) else item for key, item in kwargs.items()}
    try:
        return call_on_shards(step, optimizer, *args, **kwargs)
    finally:
        _type_new_state(optimizer)


@torch.compiler.disable
@local_shards()
def _before(optimizer: Optimizer) -> bool:
    """Tell the models, and return whether the optimizer has parameters of any."""
    for listener in list(_listeners.values()):
        listener.before_step(optimizer)
    if not any(isinstance(parameter, ShardedTensor) for parameter in parameters_of(optimizer)):
        return False
    adopt_state(optimizer)
    return True


@torch.compiler.disable
@local_shards()
def _type_new_state(optimizer: Optimizer) -> None:
    """The state that a step has made from plain shards lies as its parameter does."""
    for parameter, state in optimizer.state.items():
        if (spec := spec_of(parameter)) and spec.is_sharded:
            for key, value in state.items():
                if type(value) is Tensor and key != "step" and value.shape == spec.local_shape and spec.shape:
                    with_spec(value, spec)


@local_shards()
def adopt_state(optimizer: Optimizer) -> None:
    """After a `load_state_dict`, make the state lie as the parameters do. All ranks must call this together.

    A file has whole tensors. Where a group has a label, the file is one rank's, and may have that rank's shards.
    """
    if _adopted.get(optimizer) is optimizer.state:
        return
    if not (specs := [spec for spec in map(spec_of, parameters_of(optimizer)) if spec and spec.is_sharded]):
        return
    if optimizer not in _adopted:
        optimizer.register_state_dict_post_hook(_label_state)
    specs[0].barrier("an optimizer's first use of the state")
    specs[0].comm.run_or_raise_on_all(lambda: _check_labels(optimizer))
    for group in optimizer.param_groups:
        has_shards = group.pop(LABEL, None) is not None
        for parameter in group["params"]:
            if (spec := spec_of(parameter)) and spec.is_sharded:
                state = optimizer.state.get(parameter, {})
                state.update({key: _adopt(spec, value, has_shards) for key, value in state.items() if key != "step"})
    _adopted[optimizer] = optimizer.state


def _adopt(spec: ShardSpec, value: Any, may_be_shard: bool) -> Any:
    if not isinstance(value, Tensor) or value.layout != torch.strided or not spec.shape:
        return value
    own = spec_of(value)
    if own is None and may_be_shard and value.shape == spec.local_shape:
        return with_spec(value.detach(), spec)
    return with_spec(shard_like(spec, value), spec) if (own or value).shape == spec.shape else value


def _label(group: Mapping[str, Any]) -> str | None:
    specs = [spec for spec in map(spec_of, group["params"]) if spec and spec.is_sharded]
    axes = sorted({axis for spec in specs for axis in sharding_axes(spec.layout)})
    digest = hashlib.sha1(repr([spec.layout for spec in specs]).encode()).hexdigest()[:8]
    return f"{[specs[0].comm.coordinate[axis] for axis in axes]} {digest}" if specs else None


@local_shards()
def shard_bound_state(optimizer: Optimizer, parameter: Tensor) -> list[str]:
    """The keys of state that was computed for this rank's shard and has no whole form, such as 8-bit Adam's scales."""
    if not steps_on_shards(optimizer):
        return []
    tensors = {key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, Tensor)}
    return [key for key, value in tensors.items() if value.numel() > 1 and value.shape != parameter.shape]


def require_whole_state(optimizer: Optimizer, parameter: Tensor) -> None:
    """For a file that must not depend on the layouts."""
    for key in shard_bound_state(optimizer, parameter):
        refuse_if_sharded(parameter, key)


def refuse_if_sharded(parameter: Tensor, key: str) -> None:
    if (spec := spec_of(parameter)) and spec.is_sharded:
        raise AutoshardError(
            f"The optimizer's {key!r} for {spec.name} belongs to one rank's shard, and has no whole form. Have each "
            f"rank save its optimizer's state_dict(), or put Replicate() on every axis in constraints[{spec.name!r}]."
        )


def _label_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        if any(shard_bound_state(optimizer, p) for p in group["params"] if (spec := spec_of(p)) and spec.is_sharded):
            saved[LABEL] = _label(group)


def _check_labels(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if LABEL in group and group[LABEL] != _label(group):
            raise AutoshardError(
                f"{type(optimizer).__name__} has loaded the state of other shards than this rank's: it was saved by "
                f"another rank, or under another plan. {_REMEDY}"
            )


def check_own_dtensors(optimizer: Optimizer) -> None:
    for state in optimizer.state.values():
        for key, value in state.items() if isinstance(state, dict) else ():
            if is_another_ranks(value):
                raise AutoshardError(f"{type(optimizer).__name__} has loaded another rank's {key!r}. {_REMEDY}")
