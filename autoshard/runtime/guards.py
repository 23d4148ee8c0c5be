"""Keeps the original modules from computing on bare shards, or on replicas that nothing would keep in step.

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

from autoshard._torch.dispatch import Watch, address
from autoshard._torch.tracing import is_fake
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError

_ELSEWHERE = "load model.full_state_dict() into a fresh copy of the original model and use that"
_CALL = f"Compute inside the model's forward and call the module that auto_parallelize returned, or {_ELSEWHERE}."
_REMEDIES = {
    "forward": _CALL,
    "state_dict": (
        "Use state_dict() or full_state_dict() of the module that auto_parallelize returned, as in "
        "model.save_pretrained(path, state_dict=model.full_state_dict())."
    ),
    "load_state_dict": "Use load_state_dict() of the module that auto_parallelize returned.",
}


def refuse_copy(*_: object) -> NoReturn:
    raise AutoshardError(
        f"A parallelized model cannot be copied or pickled, since it lies on many ranks. Use autoshard.save, or "
        f"{_ELSEWHERE}."
    )


def is_guarded(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), _Guard)


class Guards:
    """The guards on one model's modules, which can be lifted together."""

    def __init__(self, alone: bool) -> None:
        self.alone, self.lifted = alone, False

    @contextlib.contextmanager
    def lift(self) -> Iterator[None]:
        before, self.lifted = self.lifted, True
        try:
            yield
        finally:
            self.lifted = before

    def install(self, model: nn.Module, slots: Sequence[Slot], partial: Collection[Slot]) -> None:
        """`partial` has the slots that do not hold a plain whole tensor."""
        by_id = {id(slot.tensor): slot for slot in slots}
        for name, module in model.named_modules():
            if inside := [by_id[id(tensor)] for tensor in _tensors(module) if id(tensor) in by_id]:
                shard = next((slot.name for slot in inside if slot in partial), None)
                for method in (*_REMEDIES, "_apply"):
                    vars(module)[method] = _Guard(self, module, name or type(module).__name__, method, shard)


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


class _Guard:
    """Stands in for one method of one module, and refuses the calls that would go wrong."""

    __reduce_ex__ = refuse_copy

    def __init__(self, guards: Guards, module: nn.Module, name: str, method: str, shard: str | None) -> None:
        self._guards, self._name, self._method, self._shard = guards, name, method, shard
        self._module: Any = weakref.ref(module)  # a cycle would keep the shards until the next collection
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
            return _check_conversion(module, *args[:1])
        traced = self._method == "forward" and any(map(is_fake, _tensors(module)))
        if not (self._guards.lifted or traced) and (risk := self._risk(module)):
            raise AutoshardError(f"{self._name}.{self._method} was called directly, {risk}. {_REMEDIES[self._method]}")
        return self.__wrapped__(*args, **kwargs)

    def _risk(self, module: nn.Module) -> str | None:
        if self._shard is not None:
            return f"but this rank holds only a shard of {self._shard}"
        if self._method != "forward" or self._guards.alone:
            return None
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()):
            return "so its gradients would not be averaged over the ranks"
        if any(inner.training and getattr(inner, "track_running_stats", False) for inner in module.modules()):
            return "so its running statistics would come to differ between ranks"
        return None


def _check_conversion(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    for dtype, device in {(tensor.dtype, tensor.device) for tensor in _tensors(module) if not tensor.is_meta}:
        probe, unfilled = torch.zeros(1, dtype=dtype, device=device), list[Tensor]()
        with Watch(lambda addresses: None, unfilled.append):
            converted = convert(probe)
        # "cpu:0" is the CPU under another name, for which torch makes a copy.
        renamed = converted.device.type == device.type == "cpu" and converted.dtype == dtype and not unfilled
        if converted is not probe and not renamed:
            raise AutoshardError(
                f"A parallelized model cannot be moved or cast: its plan is for {dtype} on {device}. Convert the "
                "model before auto_parallelize, or pass mixed_precision."
            )
    return module


@contextlib.contextmanager
def supervised(what: str, model: nn.Module, shards: Collection[Slot], replicas: Collection[Slot]) -> Iterator[None]:
    """Refuse any op on one of the shards, or that would give one of the replicas a gradient of its own."""
    risky = {address(slot.tensor): slot for slot in (*shards, *replicas) if address(slot.tensor)}
    trained = {slot for slot in replicas if slot.tensor.requires_grad}
    partial, before = set(shards), list(model.parameters())

    def check(addresses: list[int]) -> None:
        for slot in filter(None, map(risky.get, addresses)):
            if slot in partial:
                raise AutoshardError(f"{what} uses {slot.name}, of which this rank holds only a shard. {_CALL}")
            if slot in trained and torch.is_grad_enabled():
                raise AutoshardError(f"{what} uses {slot.name}, whose gradient would not be averaged. {_CALL}")

    with Watch(check):
        yield
    if list(map(id, model.parameters())) != list(map(id, before)):
        raise AutoshardError(
            f"{what} replaced, added or removed parameters, which the plan cannot follow. Build the model again, and "
            "do that before auto_parallelize."
        )
