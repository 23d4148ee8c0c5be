"""Finishes the gradient reductions that `no_sync` put off, and drops the weights that it kept gathered."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from autoshard._torch.autograd import copy_all, without_autocast
from autoshard._torch.distributed import functional
from autoshard.runtime.between_calls import GatheredWeights, UnreducedGradients
from autoshard.runtime.flow import FLOW
from autoshard.runtime.team import Team

_BUCKET_BYTES = 2**25


class Deferred:
    """`axes` has the parameters whose `.grad` is right only in the mean over some mesh axes.

    Where a reduction scatters, the gradient waits in `unreduced`, which takes memory. Only one step has any at a time.
    """

    def __init__(self, team: Team, check: bool, number: int) -> None:
        """`number` tells the model from others on the mesh."""
        self.active = False  # inside `no_sync`
        self.axes: dict[Tensor, tuple[int, ...]] = {}
        self.is_everywhere = True  # whether all ranks were alike in `active` at the latest call
        self.unreduced: UnreducedGradients | None = None
        self.gathered: GatheredWeights | None = None
        self.on_reduced: Callable[[Mapping[int, Tensor]], None] = lambda gradients: None
        self._team, self._check = team, check
        self._reducing = f"the gradient reduction of model {number} that no_sync put off, which reading a .grad needs"

    @contextlib.contextmanager
    def no_sync(self, active: bool = True) -> Iterator[None]:
        before, self.active = self.active, self.active or active
        try:
            yield
        finally:
            self.active = before

    @property
    def is_pending(self) -> bool:
        return bool(self.axes or self.unreduced or self.gathered)

    @property
    def is_accumulating(self) -> bool:
        """Whether this call is one of several whose gradients are added up, on all ranks."""
        return (self.active and self.is_everywhere) or self.gathered is not None

    @FLOW.aside()
    @torch.no_grad()
    def release(self) -> None:
        """Give up the memory that a step holds between its calls."""
        if self.gathered is not None:
            self.gathered.drop()
        self.gathered = None
        self.reduce()

    def hold(self, unreduced: UnreducedGradients) -> None:
        self.unreduced = unreduced
        self._team.offer(self._reducing, self.reduce)

    @FLOW.aside()
    @torch.inference_mode(False)
    @torch.no_grad()
    def reduce(self) -> None:
        """A rank that reads a gradient may call this alone, so it leaves `axes` and `gathered` as they are."""
        if self.unreduced is not None:
            self._team.meet(self._reducing)
            self._team.withdraw(self._reducing)
            unreduced, self.unreduced = self.unreduced, None
            with without_autocast():
                self.on_reduced(unreduced.reduce())

    def meet_readers(self, activity: str) -> None:
        """For work that has no meeting of its own, before which another rank may be waiting to read a gradient."""
        if self.gathered is not None:
            self._team.meet(activity)

    def add(self, parameter: Tensor, axes: tuple[int, ...]) -> None:
        self.axes[parameter] = tuple(sorted({*axes, *self.axes.get(parameter, ())}))

    @FLOW.aside()
    @torch.no_grad()
    def settle(self) -> None:
        self.release()
        if self.axes and self._check:
            self._team.meet("the gradient reduction that no_sync put off")
        pending, self.axes = self.axes, {}
        buckets: dict[tuple[tuple[int, ...], torch.dtype], list[list[Tensor]]] = {}
        for parameter, axes in pending.items():
            if (grad := parameter.grad) is not None:
                lists = buckets.setdefault((axes, grad.dtype), [[]])
                if lists[-1] and sum(t.nbytes for t in lists[-1]) + grad.nbytes > _BUCKET_BYTES:
                    lists.append([])
                lists[-1].append(grad)
        for (axes, _), lists in buckets.items():
            for grads in lists:
                flat = torch.cat([grad.reshape(-1) for grad in grads]).div_(
                    math.prod(self._team.shape[a] for a in axes)
                )
                functional.wait_tensor(functional.all_reduce_(flat, "sum", self._team.groups.name(axes)))
                parts = flat.split([grad.numel() for grad in grads])
                copy_all(grads, [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)])
