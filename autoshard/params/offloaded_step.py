"""Steps an optimizer whose state or parameters lie in host memory, without bringing all of them to the device."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoshard._torch.overrides import local_shards
from autoshard.costs.optimizers import chunk_bytes, window_bytes
from autoshard.graph.layout import local_numel, within_stage
from autoshard.kernels import transfers
from autoshard.params.sharded_tensor import ShardedTensor, spec_of


def is_offloaded(parameter: Tensor) -> bool:
    """Whether it or its state lies on the host."""
    return (spec := spec_of(parameter)) is not None and spec.of_state.is_offloaded


def _size(parameter: Tensor) -> int:
    """The same on all ranks, also on a pipeline's stages that lack it, so that all make the same chunks."""
    if (spec := spec_of(parameter)) is None:
        return parameter.nbytes
    return local_numel(spec.shape, within_stage(spec.layout), spec.comm.shape) * parameter.itemsize


def _has_each_element(value: Any, parameter: Tensor) -> bool:
    return type(value) in (Tensor, ShardedTensor) and value.ndim > 0 and value.shape == parameter.shape


class _StepChunk:
    """A step chunk has some parameters that are stepped together, and the copies that take them there and back."""

    def __init__(self, gradients: dict[Tensor, Tensor], states: dict[Tensor, Any], fused: bool) -> None:
        """`states` is the whole optimizer's. Only a `fused` kernel wants its step counts on the device."""
        self._gradients, self._states, self._fused = gradients, states, fused
        self._devices = {p: p._shard_spec.comm.device for p in gradients if is_offloaded(p)}  # type: ignore[attr-defined]
        self.bytes = sum(map(_size, self._devices))
        self.is_loaded = False
        self._copies: list[tuple[transfers.Wait, Tensor, Tensor]] = []  # in flight, with both tensors
        self._state: dict[Tensor, dict[str, Tensor]] = {}  # on the device
        self._shards: dict[Tensor, tuple[Tensor, Tensor]] = {}  # offloaded parameters and gradients, on the device

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        self._copies.append((transfers.start_copy(target, source), target, source))
        return target

    def wait(self, on_host: bool = False) -> None:
        for wait, _, _ in self._copies:
            wait(on_host)
        self._copies = []

    def load(self) -> None:
        self.is_loaded = True
        for parameter, device in self._devices.items():
            state, self._state[parameter] = self._states.get(parameter, {}), {}
            for key, value in state.items():
                if _has_each_element(value, parameter):
                    state[key] = host = transfers.pinned(value, device)
                    self._state[parameter][key] = self._copy(torch.empty_like(host, device=device), host)
                elif isinstance(value, Tensor) and (key != "step" or self._fused):
                    state[key] = value.to(device)  # torch has loaded it next to a parameter on the host
            if parameter._shard_spec.is_offloaded:  # type: ignore[attr-defined]
                pair = parameter.data, self._gradients[parameter]
                self._shards[parameter] = tuple(self._copy(torch.empty_like(t, device=device), t) for t in pair)  # type: ignore[assignment]

    def step(self, optimizer: Optimizer, step: Callable[[], Any]) -> None:
        """Run the step with only this chunk's gradients and state in sight, and start storing what it has changed."""
        homes = {parameter: parameter.data for parameter in self._shards}
        for parameter, gradient in self._gradients.items():
            if parameter in self._shards:
                parameter.data, gradient = self._shards.pop(parameter)
            parameter.grad = gradient
            if parameter in self._states:
                optimizer.state[parameter] = self._states[parameter] | self._state.pop(parameter, {})
        try:
            step()
        finally:
            for parameter in self._gradients:
                parameter.grad = None
                self._store_state(parameter, optimizer.state.pop(parameter, None))
                if parameter in homes:
                    parameter.data = self._copy(homes[parameter], parameter.data)

    def _store_state(self, parameter: Tensor, stepped: dict[str, Any] | None) -> None:
        if stepped is None:
            return
        state = self._states.setdefault(parameter, {})
        for key, value in stepped.items():
            if parameter in self._devices and _has_each_element(value, parameter):
                host = state.get(key)
                if not _has_each_element(host, parameter) or host.dtype != value.dtype:
                    host = transfers.pinned_like(value, self._devices[parameter])
                value = self._copy(host, value)
            elif parameter in self._devices and hasattr(value, "__tensor_flatten__"):  # such as torchao's 8-bit state
                value = value.to("cpu")
            state[key] = value


def _in_chunks(gradients: Mapping[Tensor, Tensor], most: int) -> list[dict[Tensor, Tensor]]:
    chunks, size = list[dict[Tensor, Tensor]](), 0
    for parameter, gradient in gradients.items():
        size += _size(parameter)
        if not chunks or size > most:
            chunks, size = [*chunks, {}], _size(parameter)
        chunks[-1][parameter] = gradient
    return chunks


@local_shards()
@torch.no_grad()
def step_in_chunks(optimizer: Optimizer, parameters: Sequence[Tensor], step: Callable[[], Any]) -> None:
    """For an optimizer that treats each parameter by itself. While one chunk is stepped, its neighbours travel."""
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    states, settings = dict(optimizer.state), list(map(dict, optimizer.param_groups))
    fused = any(group.get("fused") or group.get("capturable") for group in settings)
    most = chunk_bytes(map(_size, gradients))
    window = window_bytes(most, [_size(parameter) for parameter in gradients if is_offloaded(parameter)])
    chunks = [_StepChunk(members, states, fused) for members in _in_chunks(gradients, most)]
    leaving: collections.deque[_StepChunk] = collections.deque()

    def load(chunk: _StepChunk, beside: int) -> None:
        if not chunk.is_loaded and (not beside or beside + chunk.bytes <= window):
            while leaving and beside + chunk.bytes + sum(other.bytes for other in leaving) > window:
                leaving.popleft().wait()
            chunk.load()

    optimizer.state.clear()
    for parameter in gradients:
        parameter.grad = None
    try:
        for index, chunk in enumerate(chunks):
            load(chunk, 0)
            chunk.wait()
            for following in chunks[index + 1 : index + 2]:
                load(following, chunk.bytes)
            for group, before in zip(optimizer.param_groups, settings, strict=True):
                group.update(before)  # Apex counts its steps there
            chunk.step(optimizer, step)
            leaving += [chunk] if chunk.bytes else []
    finally:
        for chunk in chunks:
            chunk.wait(on_host=True)
        optimizer.state.update(states)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def step_on_the_host(
    optimizer: Optimizer, parameters: Sequence[Tensor], step: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """For an optimizer of which nothing is known. The parameters go back to the device while a closure runs."""

    def run_closure(closure: Callable[..., Any], *given: Any, **named: Any) -> Any:
        stack.close()
        result = closure(*given, **named)
        stack.enter_context(_on_the_host(optimizer, parameters))
        return result

    def wrapped(item: Any) -> Any:
        return functools.partial(run_closure, item) if callable(item) else item

    with contextlib.ExitStack() as stack:
        stack.enter_context(_on_the_host(optimizer, parameters))
        return step(optimizer, *map(wrapped, args), **{key: wrapped(item) for key, item in kwargs.items()})


@contextlib.contextmanager
def _on_the_host(optimizer: Optimizer, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Inside, the parameters, their gradients and all state are CPU tensors, on which any optimizer can step."""
    with local_shards(), torch.no_grad():
        moved = {parameter: (parameter.data, parameter.grad) for parameter in parameters if not parameter.is_cpu}
        for parameter, (shard, gradient) in moved.items():
            parameter.grad, parameter.data = None, shard.cpu()
            parameter.grad = None if gradient is None else gradient.cpu()
    for state in optimizer.state.values():
        state.update({key: value.cpu() for key, value in state.items() if isinstance(value, Tensor)})
    try:
        yield
    finally:
        with local_shards(), torch.no_grad():
            for parameter, (shard, gradient) in moved.items():
                parameter.grad, parameter.data = None, shard.copy_(parameter.data)
                parameter.grad = gradient
