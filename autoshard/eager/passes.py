"""The forward and backward pass of a call that runs module by module, with lazy weights in the parameters' places."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.autograd import after_backward, hooks_of, in_backward, version_of
from autoshard._torch.distributed import before_collectives
from autoshard._torch.stand_ins import LazyWeight, as_parameter, redirected
from autoshard.eager.bundles import Bundles, Form
from autoshard.eager.exchange import Exchange, plainly
from autoshard.errors import AutoshardError
from autoshard.planner.budget import EagerRoom
from autoshard.runtime.dtensors import gradient_for
from autoshard.runtime.engine import Engine
from autoshard.runtime.shards import take_shard


class Passes:
    """Each parameter has one lazy weight. That is a leaf, and its gradient is taken from it to be averaged."""

    def __init__(self, engine: Engine, bundles: Bundles, exchange: Exchange) -> None:
        self._engine, self._weights, self._bundles, self._exchange = engine, engine.weights, bundles, exchange
        self._dtype = getattr(engine.options.mixed_precision, "param_dtype", None)
        self.phase = ""  # "forward" or "backward" while one runs
        self.forms: list[Form] = []
        self.room: EagerRoom
        self.on_read: Callable[[int], None] = lambda index: None  # told of each weight that eager code reads
        self._lazy: list[LazyWeight] = []
        self._hooked: set[int] = set()
        self._thread = 0
        self._held: dict[int, Tensor] | None = None  # gradients that wait for the end, where hooks are to see them

    def _refresh(self) -> None:
        self.forms = self._bundles.forms(self._dtype)
        self.room = self._bundles.room(self.forms)
        with torch.inference_mode(False):
            for index, form in enumerate(self.forms):
                if index == len(self._lazy):
                    like = torch.empty(form.slot.shape, dtype=form.dtype, device="meta")
                    self._lazy.append(
                        as_parameter(LazyWeight(_ParameterSource(self, index), like, self._weights.team.device))
                    )

    def _require_grad(self, index: int, wanted: bool) -> None:
        lazy = self._lazy[index].requires_grad_(wanted)
        if wanted and index not in self._hooked:
            self._hooked.add(index)
            lazy.register_post_accumulate_grad_hook(_ParameterSource(self, index).on_gradient)

    @contextlib.contextmanager
    def _entered(self, phase: str) -> Iterator[None]:
        room = self.room.training if torch.is_grad_enabled() or phase == "backward" else self.room.inference
        self._exchange.begin(phase, self.forms, room, self.room.bucket)
        self.phase, self._thread, forms = phase, threading.get_ident(), self.forms
        flags = [form.parameter.requires_grad for form in forms]
        with torch.inference_mode(False):
            for index, form in enumerate(forms):
                self._require_grad(index, flags[index])
                form.slot.assign(self._lazy[index])
        try:
            with self._weights.guards.lift(), before_collectives(self._let_pass):
                yield
        finally:
            self.phase = ""
            with torch.inference_mode(False):
                for index, (form, lazy) in enumerate(zip(forms, self._lazy, strict=True)):
                    if lazy.requires_grad != flags[index]:  # forward has frozen or thawed it
                        form.parameter.requires_grad_(lazy.requires_grad)
                    # A backward pass may be pending from before the parameter was frozen for this call.
                    self._require_grad(index, lazy.requires_grad or index in self._hooked)
                    for holder, key in form.slot.places:
                        if holder.get(key) is lazy:
                            holder[key] = form.parameter

    def _let_pass(self) -> None:
        is_ours = threading.get_ident() == self._thread or in_backward()
        if is_ours and not torch.compiler.is_compiling():
            self._exchange.let_pass()

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        self._refresh()
        # A list or a closure may hold a parameter itself. A DTensor there is right or fails, and needs no help.
        pairs = () if self._weights.dtensors else zip(self.forms, self._lazy, strict=True)
        redirects = {form.parameter: functools.partial(_always, lazy) for form, lazy in pairs}
        keeps = False
        try:
            with self._entered("forward"), redirected(redirects):
                yield
        except Exception as error:
            self._exchange.fail(error)
            raise
        else:
            self._exchange.finish()
            keeps = torch.is_grad_enabled()
        finally:
            if not keeps:
                self._exchange.drop()

    def watch(self, outputs: Sequence[Tensor]) -> bool:
        """Have backward begin as it reaches one of them. False if it cannot."""
        parameters = [form.parameter for form in self.forms]
        hook = functools.partial(self._on_output, parameters, list(map(version_of, parameters)))
        made = [tensor for tensor in outputs if tensor.grad_fn is not None]
        for tensor in made:
            tensor.register_hook(hook)
        return bool(made)

    def _on_output(self, parameters: Sequence[Tensor], versions: Sequence[int], gradient: Tensor) -> None:
        if self.phase:
            return
        for form, parameter, version in zip(self.forms, parameters, versions, strict=True):
            if version_of(parameter) != version:
                raise AutoshardError(
                    f"The parameter {form.slot.name} was changed between forward and backward, so its gradient would "
                    "be wrong. Call backward before the optimizer's step, or run forward again."
                )
        self._begin_backward()

    def _begin_backward(self) -> None:
        self._held = {} if any(hooks_of(form.parameter) for form in self.forms) else None
        self._exchange.deliver = self._deliver
        entered = contextlib.ExitStack()
        entered.enter_context(self._entered("backward"))
        end = functools.partial(self._end_backward, entered)
        # If backward fails, autograd drops the callback without calling it.
        weakref.finalize(end, entered.close)
        after_backward(end)

    def _end_backward(self, entered: contextlib.ExitStack) -> None:
        engine = self._engine
        entered.close()
        try:
            self._exchange.finish()
        finally:
            self._exchange.drop()
        held, self._held = self._held, None
        if held:
            engine.supervisor.on_gradients(held)
            parameters = [self.forms[index].parameter for index in held]
            torch.autograd.backward(parameters, list(map(self._as_gradient, held, held.values())))
        if not engine.deferred.active:
            engine.deferred.settle()
        engine.supervisor.on_backward()

    def _as_gradient(self, index: int, shard: Tensor) -> Tensor:
        return gradient_for(self.forms[index].parameter, shard) if self._weights.dtensors else shard

    def _deliver(self, shards: dict[int, Tensor]) -> None:
        for index, shard in shards.items():
            parameter = self.forms[index].parameter
            shard = shard.to(parameter.dtype)
            if self._held is not None:
                self._held[index] = self._held[index] + shard if index in self._held else shard
            elif parameter.grad is None:
                parameter.grad = self._as_gradient(index, shard)
            else:
                parameter.grad += self._as_gradient(index, shard)

    def _require_phase(self, index: int) -> None:
        if self.phase:
            return
        if not in_backward():
            raise AutoshardError(
                f"This tensor is a view of {self.forms[index].slot.name} that forward has left behind, and has no "
                "values outside the call. Keep a clone() of it instead."
            )
        self._begin_backward()  # from a tensor that a hook has kept, say

    def read(self, index: int) -> Tensor:
        self._require_phase(index)
        self.on_read(index)
        return self._exchange.whole(index)

    def take_gradient(self, index: int) -> None:
        self._require_phase(index)
        lazy = self._lazy[index]
        gradient, lazy.grad = lazy.grad, None
        if gradient is None or not self.forms[index].parameter.requires_grad:
            return
        if self.phase != "backward":
            raise AutoshardError("forward calls backward(), whose gradients cannot be averaged. Call it outside.")
        self._exchange.add_gradient(index, gradient)

    def write(self, index: int, whole: Tensor) -> None:
        """Each rank keeps its own part of what it has written."""
        (slot, parameter, _, is_sharded, _), team = self.forms[index], self._weights.team
        if is_sharded:
            with plainly():
                shard = take_shard(whole, self._weights.layout(slot), team.shape, team.coordinate)
                parameter.copy_(self._as_gradient(index, shard))


def _always(tensor: Tensor, function: Any) -> Tensor:
    return tensor


class _ParameterSource:
    """That of one parameter's lazy weight. It keeps no model alive."""

    def __init__(self, passes: Passes, index: int) -> None:
        self._passes: Any = weakref.proxy(passes)
        self._index = index

    def read(self) -> Tensor:
        return self._passes.read(self._index)

    def before_write(self) -> None:
        slot, parameter, dtype, *_ = self._passes.forms[self._index]
        if dtype != parameter.dtype:
            raise AutoshardError(
                f"forward changes {slot.name} in place, which under mixed_precision would round its master copy. "
                "Make that change outside forward."
            )

    def after_write(self, whole: Tensor) -> None:
        self._passes.write(self._index, whole)

    def attribute(self, name: str) -> Any:
        own = vars(self._passes.forms[self._index].parameter)
        if name not in own:
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return own[name]

    def on_gradient(self, weight: Tensor) -> None:
        self._passes.take_gradient(self._index)
