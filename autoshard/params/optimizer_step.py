"""Runs optimizers' steps on a parallelized model's parameters.

Any optimizer is right as it is, since it sees whole tensors. Those that are known to be elementwise step on the plain
shards instead: that costs no Python call for each op, and suits kernels that take an address and a size.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from autoshard._torch.optimizers import keep_loaded_state_on_host
from autoshard._torch.overrides import call_on_shards, local_shards, whole_tensors, wrap_steps
from autoshard.errors import AutoshardError
from autoshard.graph.layout import sharding_axes
from autoshard.graph.sizes import Shape
from autoshard.params.export import from_any, shape_of
from autoshard.params.muon import is_distributable, step_muon
from autoshard.params.offloaded_step import is_offloaded, step_in_chunks, step_on_the_host
from autoshard.params.redistribute import is_another_ranks
from autoshard.params.sharded_tensor import ShardedTensor, spec_of, with_spec

LABEL = "autoshard_shards"  # in a state dict's parameter group: which rank's shards its plain tensors belong to
_TORCHS = {"SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"}
_FUSED = {"FusedAdam", "FusedSGD", "FusedAdagrad", "FusedLion"}
_COUNTERS = {"mu_product", "eta", "mu"}  # NAdam's and ASGD's, which have the shape of a scalar parameter
_REMEDY = "Have each rank save and load its own, or use autoshard.save and autoshard.load."


_listeners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # in the same order on all ranks
_hook: list[Any] = []
_adopted: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()  # their states, as last seen


def listen(listener: Any) -> None:
    """Have its `before_step` and `note_progress` called whenever an optimizer steps, for as long as it lives."""
    _listeners[id(listener)] = listener
    if not _hook:
        keep_loaded_state_on_host(_stays_on_host)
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
        return owner in _TORCHS and type(optimizer).__module__.startswith("torch.optim")
    return package[:2] == ["torchao", "optim"] or (package[0] in ("apex", "deepspeed") and owner in _FUSED)


def _step(step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    def wrapped(item: Any) -> Any:
        return functools.partial(_run_closure, optimizer, item) if callable(item) else item

    is_ours = _before(optimizer)
    is_local = is_ours and (steps_on_shards(optimizer) or is_distributable(optimizer))
    args, kwargs = tuple(map(wrapped, args)), {key: wrapped(item) for key, item in kwargs.items()}
    if is_local:
        _type_state(optimizer, are_shards=False)  # the user may have put whole tensors there
    try:
        _note_progress(optimizer, is_writing=True)
        result = _run(step, optimizer, is_local, args, kwargs) if is_ours else step(optimizer, *args, **kwargs)
        _note_progress(optimizer, is_writing=False, is_done=True)
        return result
    finally:
        if is_local:
            _type_state(optimizer, are_shards=True)


def _run(step: Callable[..., Any], optimizer: Optimizer, is_local: bool, args: Any, kwargs: Any) -> Any:
    parameters, is_muon = parameters_of(optimizer), is_local and type(optimizer) is torch.optim.Muon
    has_offloaded = any(map(is_offloaded, parameters))
    if not is_local:
        return (
            step_on_the_host(optimizer, parameters, step, args, kwargs)
            if has_offloaded
            else step(optimizer, *args, **kwargs)
        )
    if not (has_offloaded or is_muon):
        return call_on_shards(step, optimizer, *args, **kwargs)
    with torch.enable_grad():
        losses = [closure() for closure in (*args, *kwargs.values()) if callable(closure)]
    settings = {key: value for key, value in kwargs.items() if not callable(value)}
    run = functools.partial(step_muon, optimizer)
    if not is_muon:
        run = functools.partial(call_on_shards, step, optimizer, **settings)
    step_in_chunks(optimizer, parameters, run) if has_offloaded else run()
    return losses[0] if losses else None


def _stays_on_host(parameter: Tensor, loaded: Tensor) -> bool:
    return is_offloaded(parameter) and loaded.ndim > 0


def _run_closure(optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _note_progress(optimizer, is_writing=False)
    with whole_tensors():
        result = closure(*args, **kwargs)
    _note_progress(optimizer, is_writing=True)
    return result


@torch.compiler.disable
def _note_progress(optimizer: Optimizer, is_writing: bool, is_done: bool = False) -> None:
    for listener in list(_listeners.values()):
        listener.note_progress(optimizer, is_writing, is_done)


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


def is_per_element(key: str, value: Any, shape: Shape | None) -> bool:
    """Whether an entry of the state has an element for each of a parameter of this shape, and so lies as that does."""
    if key == "step" or (not shape and key in _COUNTERS):
        return False
    return shape_of(value) == shape and value.layout == torch.strided


@torch.compiler.disable
@local_shards()
def _type_state(optimizer: Optimizer, are_shards: bool) -> None:
    """Make the state's plain tensors, which are shards or whole, lie as their parameters do."""
    for parameter, state in optimizer.state.items():
        if (spec := spec_of(parameter)) and spec.is_sharded:
            for key, value in state.items():
                if type(value) is Tensor and is_per_element(key, value, spec.local_shape if are_shards else spec.shape):
                    state[key] = with_spec(value, spec) if are_shards else from_any(value, spec.of_state)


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
                for key, value in state.items():
                    if has_shards and not spec_of(value) and is_per_element(key, value, spec.local_shape):
                        state[key] = with_spec(value.detach(), spec)
                    elif is_per_element(key, value, spec.shape):
                        state[key] = from_any(value, spec.of_state)
    _adopted[optimizer] = optimizer.state


def _label(group: Mapping[str, Any]) -> str | None:
    specs = [spec for spec in map(spec_of, group["params"]) if spec and spec.is_sharded]
    axes = sorted({axis for spec in specs for axis in sharding_axes(spec.layout)})
    digest = hashlib.sha1(repr([spec.layout for spec in specs]).encode()).hexdigest()[:8]
    return f"{[specs[0].comm.coordinate[axis] for axis in axes]} {digest}" if specs else None


def shard_bound_state(optimizer: Optimizer, parameter: Tensor, state: Mapping[str, Any] | None = None) -> list[str]:
    """The keys of state that was computed for this rank's shard and has no whole form, such as 8-bit Adam's scales."""
    state = optimizer.state.get(parameter, {}) if state is None else state
    arrays = [key for key, value in state.items() if isinstance(value, Tensor) and value.numel() > 1]
    return [key for key in arrays if steps_on_shards(optimizer) and shape_of(state[key]) != shape_of(parameter)]


def _label_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        if any(shard_bound_state(optimizer, p) for p in group["params"] if (spec := spec_of(p)) and spec.is_sharded):
            saved.setdefault(LABEL, _label(group))  # state that was loaded and not yet used keeps its own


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
