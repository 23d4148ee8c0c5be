"""Lets a model's other methods, such as `generate`, read its sharded weights."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from autoshard._torch.distributed import before_collectives
from autoshard._torch.stand_ins import DETACHING, SET_DATA, LazyWeight, redirected
from autoshard.eager.exchange import Exchange, PassSummary
from autoshard.eager.transfers import internal_ops
from autoshard.eager.units import GatherUnits
from autoshard.errors import AutoshardError
from autoshard.params.module_guards import CALL_INSTEAD
from autoshard.params.weights import ModelWeights
from autoshard.runtime.flow import FLOW

# These are the usual readers. They neither write to a weight nor return a view of it, so they can have the real one.
_READERS = {F.linear, F.layer_norm, F.rms_norm, torch.addmm, Tensor.mul, Tensor.__mul__}


class MethodCall:
    """One call. A method that reads no sharded weight needs no other rank."""

    def __init__(self, what: str, weights: ModelWeights, units: GatherUnits, exchange: Exchange, gathers: bool) -> None:
        """Unless it `gathers`, any op on a shard is refused."""
        self.what, self._weights, self._exchange, self._gathers = what, weights, exchange, gathers
        self._infos = units.infos(None)
        room = units.room(self._infos, trains=False)
        self._room = room.weights + room.programs
        self._thread, self._has_begun, self._is_over = threading.get_ident(), False, False

    @contextlib.contextmanager
    def running(self, on_all_ranks: bool) -> Iterator[None]:
        """`on_all_ranks` says that others may wait for this rank even before it has read a weight."""
        weights, exchange = self._weights, self._exchange
        before = list(map(id, weights.model.parameters()))
        redirects = {info.parameter: functools.partial(self._instead, i) for i, info in enumerate(self._infos)}
        was_gathering, weights.guards.gathering = weights.guards.gathering, self._gathers
        try:
            with FLOW.aside(), redirected(redirects), before_collectives(self._let_pass):
                if on_all_ranks and weights.has_shards:
                    self._begin(is_recorded=True)
                yield
        except Exception as error:
            if self._has_begun:
                exchange.coordinator.fail(error)
            raise
        else:
            if self._has_begun:
                exchange.finish(PassSummary())
        finally:
            weights.guards.gathering, self._is_over = was_gathering, True
            if self._has_begun:
                exchange.cache.drop()
        if list(map(id, weights.model.parameters())) != before:
            raise AutoshardError(
                f"{self.what} replaced, added or removed parameters, which the plan cannot follow. Build the model "
                "again, and do that before auto_parallelize."
            )

    def _begin(self, is_recorded: bool = False) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._exchange.cache.drop()
            self._exchange.begin_method(self.what, self.what if is_recorded else None, self._infos, self._room)

    def _let_pass(self) -> None:
        if self._has_begun and threading.get_ident() == self._thread:
            self._exchange.before_users_collective()

    def _instead(self, index: int, function: Any) -> Tensor | None:
        slot, parameter, dtype, is_sharded, *_ = self._infos[index]
        needs_gradient = torch.is_grad_enabled() and parameter.requires_grad and function not in (*DETACHING, SET_DATA)
        refusal = ""
        if is_sharded and not self._gathers:
            if self._weights.dtensors:
                return None
            refusal = f"uses {slot.name}, of which this rank holds only a shard"
        elif needs_gradient and self._weights.comm.size > 1:
            refusal = f"uses {slot.name} with gradients on, and its gradient would not be averaged"
        if not is_sharded and not refusal and not self._weights.dtensors:
            return None
        source = _Reader(self, index, refusal)
        if function == SET_DATA:
            source.before_write()
        if function in _READERS and not refusal:
            return source.read()
        return LazyWeight(source, torch.empty(slot.shape, dtype=dtype, device="meta"), self._weights.comm.device)

    def whole(self, index: int) -> Tensor:
        if self._is_over:
            self.refuse(f"has let a view of {self.name(index)} escape, which has no values outside the call")
        if not self._infos[index].is_sharded:
            with internal_ops():
                return self._weights.plain_shard(self._infos[index].slot)
        self._begin()
        return self._exchange.whole(index)

    def name(self, index: int) -> str:
        return self._infos[index].slot.name

    def refuse(self, deed: str) -> NoReturn:
        raise AutoshardError(f"{self.what} {deed}. {CALL_INSTEAD}")


class _Reader:
    """The source of one lazy weight, which can only be read, and not even that if there is a `refusal`."""

    def __init__(self, call: MethodCall, index: int, refusal: str) -> None:
        self._call, self._index, self._refusal = call, index, refusal

    def read(self) -> Tensor:
        if self._refusal:
            self._call.refuse(self._refusal)
        return self._call.whole(self._index)

    def before_write(self) -> None:
        self._call.refuse(f"changes {self._call.name(self._index)}, of which this rank holds only a shard")

    def after_write(self, whole: Tensor) -> None:
        """It never gets that far."""

    def attribute(self, name: str) -> Any:
        raise AttributeError(name)
