"""What a step keeps from one call to the next under `no_sync`: gathered weights, and gradients not yet reduced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.stand_ins import LazyGradient
from autoshard._torch.storage import WriteWatch
from autoshard.graph.ir import Value
from autoshard.lower.hoisting import Closing
from autoshard.runtime.microbatches import add_to
from autoshard.runtime.neighbours import blank
from autoshard.runtime.stage_graphs import OnceAStep
from autoshard.runtime.team import Team


class GatheredWeights:
    """The results of an opening graph, which runs again as soon as any rank has written to one of the shards."""

    def __init__(self, opening: OnceAStep, team: Team) -> None:
        self.opening, self._team = opening, team
        self._watch: WriteWatch | None = None
        self._weights: Sequence[Tensor] = ()

    def get(self, given: Mapping[Value, Tensor], shards: Sequence[Tensor]) -> Sequence[Tensor]:
        """All ranks must ask together."""
        if self._watch is None or any(self._team.gather(self._watch.has_changed(shards), "a call under no_sync")):
            self.drop()
            self._weights = self.opening(given)
            self._watch = WriteWatch(shards)
        return self._weights

    def drop(self) -> None:
        if self._watch is not None:
            self._watch.end()
        self._watch, self._weights = None, ()


class _Pending:
    """The source of a parameter's lazy `.grad`. Reading that has the gradients reduced, with the other ranks."""

    def __init__(self, parameter: Tensor, reduce: Callable[[], None]) -> None:
        self.parameter, self.earlier, self._reduce = parameter, parameter.grad, reduce
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        self.stand_in: Tensor | None = LazyGradient(self, like, parameter.device)
        parameter.grad = self.stand_in

    @property
    def was_cleared(self) -> bool:
        return self.parameter.grad is not self.stand_in

    def finish(self, gradient: Tensor) -> None:
        self.earlier = gradient.contiguous() if self.earlier is None else self.earlier.add_(gradient)
        if not self.was_cleared:
            self.parameter.grad = self.earlier
        self.stand_in = None

    def add(self, term: Tensor, alpha: float) -> None:
        if self.earlier is None:
            self.earlier = torch.zeros_like(self.parameter)
        self.earlier.add_(term, alpha=alpha)

    def read(self) -> Tensor:
        if self.stand_in is not None:
            self._reduce()
        assert self.earlier is not None
        return self.earlier

    def before_write(self) -> None:
        """Reading it comes first, and does all that is needed."""

    def after_write(self, whole: Tensor) -> None:
        """It is the gradient itself that was written to."""

    def attribute(self, name: str) -> Any:
        raise AttributeError(name)


class UnreducedGradients:
    """The sums that one closing graph reads. `parameters` has their owners by position."""

    def __init__(
        self,
        closing: Closing,
        graph: OnceAStep,
        given: Mapping[Value, Tensor],
        parameters: Mapping[int, Tensor],
        reduce: Callable[[], None],
    ) -> None:
        self.closing, self._graph, self._given = closing, graph, given
        self._sums: dict[Any, Tensor] = {}
        self._pending = {index: _Pending(parameters[index], reduce) for index in closing.targets}

    @property
    def was_cleared(self) -> bool:
        """Whether any `.grad` was taken off its parameter. The user may still hold it, so it is still reduced."""
        return any(pending.was_cleared for pending in self._pending.values())

    def add(self, position: int, term: Tensor) -> None:
        add_to(self._sums, self.closing.sums[position], term, self.closing.sums[position].dtype)

    def reduce(self) -> dict[int, Tensor]:
        """All ranks must call this together. It returns the gradients that it has finished."""
        kept = [index for index, pending in self._pending.items() if not pending.was_cleared]
        sums = {value: self._sums.pop(value, None) for value in self.closing.sums}
        filled = {value: blank(value).zero_() if total is None else total for value, total in sums.items()}
        del sums
        for index, gradient in zip(self.closing.targets, self._graph(self._given, filled), strict=True):
            self._pending[index].finish(gradient)
        return {index: self._pending[index].read() for index in kept}
