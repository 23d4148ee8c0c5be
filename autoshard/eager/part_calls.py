"""Calls of submodules' programs among eager code, and how ranks meet for the backward pass of a collective one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autoshard.comm.mesh import MeshContext
from autoshard.comm.store_barrier import SAME_ORDER
from autoshard.eager.coordinator import Ask, Need
from autoshard.eager.exchange import Exchange
from autoshard.eager.forward_backward import EagerForwardBackward
from autoshard.errors import AutoshardError
from autoshard.runtime.checks.call_summary import BackwardSummary
from autoshard.runtime.execute.autograd_driver import run_for_others


class LocalCall:
    """A call of a program that this rank runs by itself."""

    is_collective = False

    def __init__(self, recompute: bool) -> None:
        self.recompute = recompute

    def agree(self, summary: BackwardSummary) -> BackwardSummary:
        return summary

    def recorded(self, outputs: Sequence[Tensor]) -> None:
        pass


class CollectiveCall:
    """A call of a program that all ranks run together."""

    is_collective = True

    def __init__(self, calls: CollectiveCalls, module: int, number: int, recompute: bool) -> None:
        self._calls, self._module, self._number, self.recompute = calls, module, number, recompute

    def agree(self, summary: BackwardSummary) -> BackwardSummary:
        return self._calls.agree(self._module, self._number, summary)

    def recorded(self, outputs: Sequence[Tensor]) -> None:
        self._calls.remember(self._number, outputs)


class CollectiveCalls:
    """Numbers one model's collective calls, alike on all ranks.

    If any rank's loss reaches a call, all must run its backward graph. So the latest forward pass's calls are kept
    alive, also where eager code has dropped their outputs.
    """

    def __init__(self, comm: MeshContext, exchange: Exchange, passes: EagerForwardBackward) -> None:
        self._comm, self._exchange, self._passes = comm, exchange, passes
        self._numbers = itertools.count()
        self._nodes = weakref.WeakValueDictionary[int, Any]()
        self._kept: list[Tensor] = []
        exchange.before_backward = self._serve

    def new(self, module: int, recompute: bool) -> CollectiveCall:
        return CollectiveCall(self, module, next(self._numbers), recompute)

    def remember(self, number: int, outputs: Sequence[Tensor]) -> None:
        if made := [tensor for tensor in outputs if tensor.grad_fn is not None]:
            self._nodes[number] = made[0].grad_fn
            self._kept.append(min(made, key=Tensor.numel))

    def forget(self) -> None:
        """At the end of backward, and before the next forward pass."""
        self._kept = []

    def agree(self, module: int, number: int, summary: BackwardSummary) -> BackwardSummary:
        """Autograd goes through the calls from the last to the first, so the latest that any rank asks for is next."""
        self._passes.begin_backward()
        return self._exchange.ask_to_run(Need.BACKWARD, module, -number, summary).payload  # type: ignore[no-any-return]

    def _serve(self, ask: Ask, is_own: bool) -> None:
        if ask.is_unanimous:
            return
        node = self._nodes.get(-ask.order)
        self._comm.run_or_raise_on_all(lambda: None if is_own else _require_saved(node))
        if not is_own:
            assert self._exchange.reducer is not None
            position = {id(info.parameter): index for index, info in enumerate(self._passes.infos)}
            for parameter, gradient in run_for_others(node, ask.payload).items():
                self._exchange.reducer.receive_from_program(position[id(parameter)], gradient)


def _require_saved(node: Any) -> None:
    if node is None or getattr(node, "is_spent", False):
        raise AutoshardError(
            "Other ranks run backward through an earlier call of a submodule, whose result this rank has dropped. Keep "
            f"that result in the loss on all ranks, if need be with a weight of 0. {SAME_ORDER}"
        )
