"""The forward and backward pass of a call with eager parts, during which lazy weights are in the parameters' places."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from autoshard._torch.autograd import (
    accumulates_all,
    after_backward,
    backward_id,
    has_gradient_hooks,
    hooks_skip_none,
    in_backward,
    version_of,
)
from autoshard._torch.distributed import before_collectives
from autoshard._torch.overrides import local_shards
from autoshard._torch.stand_ins import LazyWeight, redirected
from autoshard.eager.exchange import Exchange, PassSummary
from autoshard.eager.gradients import EAGER_CODE, GradientReducer
from autoshard.eager.lazy_weights import LazyWeights
from autoshard.eager.transfers import internal_ops
from autoshard.eager.units import GatherUnits, ParamInfo
from autoshard.errors import AutoshardError
from autoshard.planner.fit.budget import EagerRoom
from autoshard.runtime.engine import Engine
from autoshard.runtime.execute.dtensors import gradient_for

FORWARD, BACKWARD = "forward", "backward"
_REMEMBERED_CALLS = 4  # of those since the last backward pass, which together decide what the next one repeats


class EagerForwardBackward:
    """Brackets each pass of eager code: it swaps the weights in and out, and begins and finishes the exchange.

    Forward is a context manager. Backward begins when autograd first reaches the call, and ends in a callback.
    """

    def __init__(self, engine: Engine, units: GatherUnits, exchange: Exchange) -> None:
        self._engine, self._weights, self._units, self._exchange = engine, engine.weights, units, exchange
        self._accumulator, self._name = engine.accumulator, f"model {engine.accumulator.number}"
        self._dtype = getattr(engine.options.mixed_precision, "param_dtype", None)
        self._maker = LazyWeights(self, engine.comm.device, units.heads if engine.options.loss_only else ())
        self.phase = ""  # FORWARD or BACKWARD while one runs
        self.infos: list[ParamInfo] = []
        self.read_so_far: set[int] = set()  # the parameters that this rank has read in this forward pass
        self.on_read: Callable[[int], None] = lambda index: None
        self.backward_summary: Callable[[], PassSummary] = PassSummary  # what this rank says at the end of backward
        self.after_backward: Callable[[PassSummary], None] = lambda summary: None
        self._lazy: dict[int, LazyWeight] = {}
        self._room: EagerRoom
        self._paths: list[int | None] = []  # of the forward passes that no backward pass has followed yet
        self._backward_key: Hashable = None
        self._deferring = False  # whether the latest forward pass with gradients was under no_sync
        self._thread = self._backward_id = 0
        self._backward: contextlib.ExitStack | None = None  # until a backward pass has finished

    def refresh(self) -> list[ParamInfo]:
        self.infos = self._units.infos(self._dtype)
        return self.infos

    # The weights in the modules

    def _swap_in(self) -> None:
        for index, info in enumerate(self.infos):
            info.slot.assign(self._lazy[index])

    def _swap_out(self) -> None:
        for index, info in enumerate(self.infos):
            for holder, key in info.slot.places:
                if holder.get(key) is self._lazy[index]:
                    holder[key] = info.parameter

    @contextlib.contextmanager
    def _entered(self, phase: str) -> Iterator[None]:
        self.phase, self._thread = phase, threading.get_ident()
        self._swap_in()
        try:
            with self._weights.guards.lift(), before_collectives(self._before_users_collective):
                yield
        finally:
            self.phase = ""
            self._swap_out()

    def _redirects(self) -> contextlib.AbstractContextManager[None]:
        """A list or a closure may hold a parameter itself. A DTensor there is right or fails, and needs no help."""
        infos = () if self._weights.dtensors else self.infos
        return redirected({info.parameter: functools.partial(self._lazy_for, i) for i, info in enumerate(infos)})

    def _lazy_for(self, index: int, function: object) -> Tensor:
        return self._lazy[index]

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside forward, for planning a submodule's program, which needs the real parameters and may move them."""
        self._redirecting.close()
        self._swap_out()
        try:
            yield
        finally:
            if self.infos is not self.refresh():
                self._lazy = self._maker.make(self._units.members)
                self._exchange.cache.drop()
                self._exchange.cache.infos = self.infos
            self._swap_in()
            self._redirecting.enter_context(self._redirects())

    def _before_users_collective(self) -> None:
        is_ours = threading.get_ident() == self._thread or in_backward()
        if is_ours and not torch.compiler.is_compiling():
            self._exchange.before_users_collective()

    # Forward

    @local_shards()
    def finish_failed_backward(self) -> None:
        """If this rank's last backward pass raised, the others are still in it. They get an error too."""
        if self._backward is not None and not self.phase:
            entered, self._backward = self._backward, None
            entered.close()
            self._exchange.coordinator.fail(AutoshardError("an error that its caller has caught"))
            self._exchange.cache.drop()

    @contextlib.contextmanager
    def forward(self, key: Hashable, room: EagerRoom) -> Iterator[None]:
        """The caller must finish the exchange before it leaves."""
        exchange, accumulator, trains = self._exchange, self._accumulator, torch.is_grad_enabled()
        holds = trains and room.keeps_weights and accumulator.is_accumulating
        accumulator.hold_weights(EAGER_CODE, exchange.cache if holds else None)
        if not holds:
            exchange.cache.drop()
        self._lazy, self.read_so_far = self._maker.make(self._units.members), set()
        exchange.begin_forward(f"the forward pass of {self._name}", key, self.infos, room.weights)
        try:
            with self._entered(FORWARD), contextlib.ExitStack() as self._redirecting:
                self._redirecting.enter_context(self._redirects())
                yield
        except BaseException as error:
            if isinstance(error, Exception):
                exchange.coordinator.fail(error)
                exchange.cache.drop()
            raise
        if trains:
            self._room, self._deferring = room, accumulator.active and accumulator.is_everywhere
            self._paths = [*self._paths[1 - _REMEMBERED_CALLS :], exchange.coordinator.path]
        self._leave_weights(for_backward=trains)

    def _leave_weights(self, for_backward: bool) -> None:
        if EAGER_CODE in self._accumulator.weights:
            self._exchange.cache.keep()
        elif not for_backward:
            self._exchange.cache.drop()

    def watch(self, outputs: Sequence[Tensor]) -> None:
        """Have backward begin as it reaches one of them."""
        parameters = [info.parameter for info in self.infos]
        hook = functools.partial(self._on_output, parameters, list(map(version_of, parameters)))
        for tensor in outputs:
            if tensor.grad_fn is not None:
                tensor.register_hook(hook)

    # Backward

    @local_shards()
    def _on_output(self, parameters: Sequence[Tensor], versions: Sequence[int], gradient: Tensor) -> None:
        if self.phase:
            return
        for info, parameter, version in zip(self.infos, parameters, versions, strict=True):
            if version_of(parameter) != version:
                raise AutoshardError(
                    f"The parameter {info.slot.name} was changed between forward and backward, so its gradient would "
                    "be wrong. Call backward before the optimizer's step, or run forward again."
                )
        self.begin_backward()

    @local_shards()
    def begin_backward(self) -> None:
        if self.phase:
            return
        self.finish_failed_backward()
        accumulator, infos = self._accumulator, self.refresh()
        if any(self._lazy[index].requires_grad != info.parameter.requires_grad for index, info in enumerate(infos)):
            self._lazy = self._maker.make(self._units.members)  # for the code that a checkpoint runs again
        # torch.autograd.grad and hooks must get the gradients through autograd, and finished.
        is_direct = accumulates_all() and not any(has_gradient_hooks(info.parameter) for info in infos)
        self._settles = not (self._deferring and accumulator.active)
        accumulates = (accumulator.is_pending or not self._settles) and not self._weights.dtensors
        defers = accumulates and is_direct
        if self._paths:
            self._backward_key = BACKWARD, *self._paths
        if accumulator.was_cleared:
            accumulator.reduce()
        reducer = GradientReducer(
            self._weights, self._engine.options, accumulator, infos, self._room, defers, is_direct
        )
        activity = f"the backward pass of {self._name}{'' if self._settles else ' under no_sync'}"
        activity += " with hooks or given inputs" * (accumulates and not is_direct)
        self._exchange.begin_backward(activity, self._backward_key, infos, self._room, reducer)
        self._backward, self._backward_id, self._is_direct = contextlib.ExitStack(), backward_id(), is_direct
        self._backward.enter_context(self._entered(BACKWARD))
        self._backward.enter_context(hooks_skip_none([] if is_direct else [info.parameter for info in infos]))
        end = functools.partial(self._end_backward)
        # If backward fails, autograd drops the callback without calling it.
        weakref.finalize(end, self._backward.close)
        after_backward(end)

    @local_shards()
    def _end_backward(self) -> None:
        entered, self._backward, exchange = self._backward, None, self._exchange
        assert entered is not None and exchange.reducer is not None
        entered.close()
        try:
            summary = exchange.finish(self.backward_summary())
        except BaseException:
            exchange.cache.drop()
            raise
        self._paths = []
        self._leave_weights(for_backward=False)
        if (left := exchange.reducer.take_all()) and accumulates_all():  # this rank's own loss has reached no weight
            torch.autograd.backward(list(left), list(left.values()))
        if self._settles:
            self._accumulator.settle(in_step=True)
        self.after_backward(summary)
        self._engine.comm.set_landmark((self._accumulator.number, not self._settles))

    # What the lazy weights ask

    def _require_phase(self, index: int) -> None:
        if not self.phase and not in_backward():
            raise AutoshardError(
                f"This tensor is a view of {self.infos[index].slot.name} that forward has left behind, and has no "
                "values outside the call. Keep a clone() of it instead."
            )
        self.begin_backward()  # from a tensor that a hook has kept, say

    def read(self, index: int) -> Tensor:
        self._require_phase(index)
        self.read_so_far.add(index)
        self.on_read(index)
        return self._exchange.whole(index)

    def write(self, index: int, whole: Tensor) -> None:
        """Each rank keeps its own part of what it has written."""
        slot, parameter, _, is_sharded, *_ = self.infos[index]
        if is_sharded or self.infos[index].is_offloaded:
            with internal_ops():
                shard = self._weights.specs[slot].cut(whole)
                parameter.copy_(gradient_for(parameter, shard) if self._weights.dtensors else shard)

    def set_trainable(self, index: int, mode: bool) -> Tensor:
        info = self.infos[index]
        with local_shards():
            info.parameter.requires_grad_(mode)
            if self._lazy[index].requires_grad != mode:
                self._lazy |= self._maker.make([[index]])
        if self.phase:
            info.slot.assign(self._lazy[index])
        return self._lazy[index]

    @local_shards()
    def on_gradients(self, indices: tuple[int, ...], gradients: Mapping[int, Tensor]) -> None:
        self._require_phase(indices[0])
        if self.phase != BACKWARD:
            raise AutoshardError("forward calls backward(), whose gradients cannot be averaged. Call it outside.")
        self._exchange.reduce(indices, gradients)

    @local_shards()
    def reduced_gradients(self, infos: Sequence[ParamInfo], indices: Sequence[int]) -> list[Tensor | None]:
        """`infos` are those of the call. A parameter that has moved since gets its gradient from a later node."""
        reducer = self._exchange.reducer
        if self.phase != BACKWARD or self._is_direct or backward_id() != self._backward_id or reducer is None:
            return [None] * len(indices)
        self._exchange.finish(PassSummary(is_final=False))
        return [reducer.take(index) if infos[index][3:] == self.infos[index][3:] else None for index in indices]
