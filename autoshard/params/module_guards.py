"""Intercepts the calls of the original modules that would go wrong once their model is parallelized.

A guard is an attribute of a module that shadows one of its methods. Compiled steps never meet one.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autoshard._torch.dispatch import Watch
from autoshard._torch.tracing import is_fake
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.params.aliasing import refuse_stock_trainer
from autoshard.params.export import convert_state, to_host
from autoshard.params.quantised import KEYS, packed_layers
from autoshard.params.sharded_tensor import spec_of

_ELSEWHERE = "do this on all ranks inside `with model.unsharded():`"
CALL_INSTEAD = (
    f"Compute inside the model's forward and call the module that auto_parallelize returned, or {_ELSEWHERE}."
)
_REMEDIES = {
    "forward": CALL_INSTEAD,
    "state_dict": (
        "Use state_dict() or full_state_dict() of the module that auto_parallelize returned, as in "
        "model.save_pretrained(path, state_dict=model.full_state_dict())."
    ),
    "load_state_dict": "Use load_state_dict() of the module that auto_parallelize returned.",
}

_OPTIONAL = ("generate", "save_pretrained")  # frameworks call these on the original modules


def refuse_copy(*_: object) -> NoReturn:
    raise AutoshardError(
        "A parallelized model cannot be pickled, and its submodules cannot be copied, since they lie on many ranks. "
        "Use autoshard.save or full_state_dict(), or call copy.deepcopy on all ranks on the module that "
        "auto_parallelize returned."
    )


def is_guarded(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), _Guard)


def owner_of(module: nn.Module) -> Any:
    """The ParallelModule that has taken this module over, if it lives."""
    guard = vars(module).get("_apply")
    return guard._guards.owner() if isinstance(guard, _Guard) else None


class ModuleGuards:
    """The guards on one model's modules, which can be lifted together."""

    def __init__(self, alone: bool, dtensors: bool) -> None:
        self.alone, self.dtensors, self.lifted = alone, dtensors, False
        self.joins = True  # whether the ranks' batches are joined, so that their buffers must stay alike
        self.gathering: Callable[[], None] | None = None  # while a method has weights gathered for it, ends that
        self.owner: Callable[[], Any] = lambda: None  # gives the ParallelModule

    @contextlib.contextmanager
    def lift(self) -> Iterator[None]:
        before, self.lifted = self.lifted, True
        try:
            yield
        finally:
            self.lifted = before

    @contextlib.contextmanager
    def removed(self, model: nn.Module) -> Iterator[None]:
        found = [(vars(m), key, item) for m in model.modules() for key, item in vars(m).items() if type(item) is _Guard]
        for holder, key, guard in found:
            del holder[key]
            if guard._shadowed is not None:
                holder[key] = guard._shadowed
        try:
            yield
        finally:
            for holder, key, guard in found:
                holder[key] = guard

    def install(self, model: nn.Module, slots: Sequence[Slot], partial: Collection[Slot]) -> None:
        """`partial` has the slots that do not hold a plain whole tensor."""
        by_id = {id(slot.tensor): slot for slot in slots}
        for name, module in model.named_modules():
            if inside := [by_id[id(tensor)] for tensor in _tensors(module) if id(tensor) in by_id]:
                shard = next((slot.name for slot in inside if slot in partial), None)
                methods = _REMEDIES if self.dtensors else ["forward"]
                for method in (*methods, "_apply", *(name for name in _OPTIONAL if hasattr(type(module), name))):
                    vars(module)[method] = _Guard(self, module, name, method, shard)


def _make_whole(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook on the state dict, for `save_pretrained`. PEFT never saves a quantised base, so that is not gathered."""
    layers = {prefix + name: layer for name, layer in packed_layers(module).items() if prefix + name + KEYS[1] in state}
    while layers and hasattr(module, "peft_config"):
        name, _ = layers.popitem()
        for key in KEYS:
            del state[name + key]
    convert_state(state, {}, to_host)
    for name, layer in layers.items():
        layer.to_library(state, name)


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


class _Guard:
    """Stands in for one method of one module, and refuses the calls that would go wrong."""

    __reduce_ex__ = refuse_copy

    def __init__(self, guards: ModuleGuards, module: nn.Module, name: str, method: str, shard: str | None) -> None:
        self._guards, self._name, self._method, self._shard = guards, name, method, shard
        self._module: Any = weakref.ref(module)  # a cycle would keep the shards until the next collection
        self._counting: list[Any] | None = None
        earlier = vars(module).get(method)
        self._shadowed: Any = earlier._shadowed if isinstance(earlier, _Guard) else earlier

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self._module()
        return self._shadowed or inspect.getattr_static(type(module), self._method).__get__(module)

    def __getattr__(self, name: str) -> Any:
        """Libraries read `forward.__code__` and the like."""
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if self._method == "_apply":
            if not self._guards.alone:
                refuse_stock_trainer("_move_model_to_device")
            if not _is_cast(module, args[0], self._guards.dtensors):
                return module
        elif self._method == "save_pretrained":
            with module.register_state_dict_post_hook(_make_whole):
                return self.__wrapped__(*args, **kwargs)
        elif self._method == "generate":
            owner = self._guards.owner()
            with contextlib.nullcontext() if owner is None else owner._reading(self._method):
                return self.__wrapped__(*args, **kwargs)
        elif not self._guards.lifted and (risk := self._risk(module)) and not self._is_traced(module):
            name = self._name or type(module).__name__
            raise AutoshardError(f"{name}.{self._method} was called directly, {risk}. {_REMEDIES[self._method]}")
        return self.__wrapped__(*args, **kwargs)

    def _norms(self) -> list[nn.Module]:
        """Those inside the module that keep running statistics."""
        if self._counting is None:
            inside = self._module().modules()
            self._counting = [weakref.ref(inner) for inner in inside if getattr(inner, "track_running_stats", False)]
        return [norm for reference in self._counting if (norm := reference()) is not None]

    def _is_traced(self, module: nn.Module) -> bool:
        return self._method == "forward" and any(map(is_fake, _tensors(module)))

    def _risk(self, module: nn.Module) -> str | None:
        # The whole model would run without its plan, and on this rank's rows alone.
        is_unsafe = self._guards.dtensors or (not self._name and self._guards.joins)
        if is_unsafe and self._shard is not None and not (self._guards.gathering and self._method == "forward"):
            return f"but this rank holds only a shard of {self._shard}"
        if self._method != "forward" or self._guards.alone:
            return None
        if is_unsafe and torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            return "so it would not train as the parallelized model does"
        if self._guards.joins and any(inner.training for inner in self._norms()):
            return "so its running statistics would come to differ between ranks"
        return None


def _computes_on(tensor: Tensor) -> torch.device:
    """An offloaded parameter counts as being on the mesh's device."""
    return spec.comm.device if (spec := spec_of(tensor)) and spec.is_offloaded else tensor.device


def _is_cast(module: nn.Module, convert: Callable[[Tensor], Tensor], dtensors: bool) -> bool:
    """Whether `Module._apply` would change a dtype. It may not change a device, or drop the values."""
    changes = False
    for dtype, device in {(tensor.dtype, _computes_on(tensor)) for tensor in _tensors(module) if not tensor.is_meta}:
        probe, unfilled = torch.zeros(1, dtype=dtype, device=device), list[Tensor]()
        with Watch(lambda addresses: None, unfilled.append):
            converted = convert(probe)
        # "cpu:0" is the CPU under another name.
        stays = converted.device == device or converted.device.type == device.type == "cpu"
        if unfilled or not stays or (dtensors and converted.dtype != dtype):
            raise AutoshardError(
                f"A parallelized model cannot be moved{' or cast' * dtensors}: it is planned for {dtype} on {device}. "
                "Convert the model before auto_parallelize, or pass mixed_precision."
            )
        changes |= converted.dtype != dtype
    return changes
