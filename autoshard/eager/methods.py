"""Gathers weights in units, ahead of time, for a model's other methods, such as `generate`.

Sharded tensors would give the same results by themselves, but they gather for every op, and need all ranks in step.
"""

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
from autoshard._torch.overrides import local_shards
from autoshard._torch.stand_ins import DETACHING, SET_DATA, LazyWeight, redirected
from autoshard.eager.exchange import Exchange, PassSummary
from autoshard.eager.transfers import internal_ops
from autoshard.eager.units import GatherUnits
from autoshard.errors import AutoshardError
from autoshard.params.module_guards import CALL_INSTEAD
from autoshard.params.ops import attributes
from autoshard.params.ops.gathered import ShardSource
from autoshard.params.sharded_tensor import ShardedTensor
from autoshard.params.weights import ModelWeights

# These are the usual readers. They neither write to a weight nor return a view of it, so they can have the real one.
_READERS = {F.linear, F.layer_norm, F.rms_norm, torch.addmm, Tensor.mul, Tensor.__mul__}


class MethodCall:
    """A call of one of the model's methods. It needs no other rank unless it reads a sharded weight."""

    def __init__(self, what: str, weights: ModelWeights, units: GatherUnits, exchange: Exchange) -> None:
        self.what, self._weights, self._exchange = what, weights, exchange
        with local_shards():
            self._infos = units.infos(None)
            room = units.room(self._infos, trains=False)
        self._room = room.weights + room.programs
        self._thread, self._has_begun, self.only_reads = threading.get_ident(), False, True

    @contextlib.contextmanager
    def running(self, on_all_ranks: bool) -> Iterator[None]:
        """`on_all_ranks` says that others may wait for this rank even before it has read a weight."""
        weights, exchange = self._weights, self._exchange
        redirects = {info.parameter: functools.partial(self._instead, i) for i, info in enumerate(self._infos)}
        was_gathering, weights.guards.gathering = weights.guards.gathering, self._finish
        try:
            with redirected(redirects), before_collectives(self._let_pass):
                if on_all_ranks and weights.has_shards:
                    self._begin(is_recorded=True)
                yield
        except Exception as error:
            if self._has_begun:
                exchange.coordinator.fail(error)
            raise
        else:
            self._finish()
        finally:
            weights.guards.gathering, self.only_reads = was_gathering, False
            if self._has_begun:
                exchange.cache.drop()

    def _finish(self) -> None:
        if self._has_begun:
            self._exchange.finish(PassSummary())
            self._exchange.cache.drop()
        self._has_begun = self.only_reads = False

    def stop_gathering(self, index: int) -> None:
        """For a write or a gradient. From then on, the parameters see to their collectives themselves."""
        if self._weights.dtensors:
            self.refuse(f"changes {self.name(index)}, or uses it with gradients on, and it is a DTensor")
        self._finish()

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
        if not self.only_reads or (function not in (*DETACHING, SET_DATA) and attributes.rule(function)):
            return None
        needs_gradient = torch.is_grad_enabled() and parameter.requires_grad and function not in DETACHING
        if function == SET_DATA or (needs_gradient and (self._weights.comm.size > 1 or not self._weights.dtensors)):
            self.stop_gathering(index)
            return None
        if function in _READERS:
            return self.whole(index)
        if not (is_sharded or self._weights.dtensors or self._infos[index].is_offloaded):
            return None
        like = torch.empty(slot.shape, dtype=dtype, device="meta")
        return LazyWeight(_Reader(self, index, parameter), like, self._weights.comm.device)

    def whole(self, index: int) -> Tensor:
        if not self._infos[index].is_sharded:
            with internal_ops():
                return self._weights.plain_shard(self._infos[index].slot).to(self._weights.comm.device)
        self._begin()
        return self._exchange.whole(index)

    def name(self, index: int) -> str:
        return self._infos[index].slot.name

    def refuse(self, deed: str) -> NoReturn:
        raise AutoshardError(f"{self.what} {deed}. {CALL_INSTEAD}")


class _Reader(ShardSource):
    """The source of one lazy weight. It reads from the call's gathered units for as long as the call has those."""

    def __init__(self, call: MethodCall, index: int, parameter: Any) -> None:
        self._call, self._index = call, index
        if isinstance(parameter, ShardedTensor):
            super().__init__(parameter, call.what.removesuffix("()"))

    def read(self) -> Tensor:
        if self._call.only_reads:
            return self._call.whole(self._index)
        if not hasattr(self, "spec"):
            self._call.refuse(f"has let a view of {self._call.name(self._index)} escape, which is a DTensor")
        return super().read()

    def before_write(self, is_recorded: bool) -> None:
        self._call.stop_gathering(self._index)
        super().before_write(is_recorded)
