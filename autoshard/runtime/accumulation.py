"""Finishes the gradient reductions that `no_sync` put off."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshard._torch.autograd import copy_all
from autoshard._torch.distributed import functional
from autoshard.runtime.flow import FLOW
from autoshard.runtime.team import Team

_BUCKET_BYTES = 2**25


class Deferred:
    """The parameters whose `.grad` is right only in the mean over some mesh axes."""

    def __init__(self, team: Team, check: bool) -> None:
        self.active = False  # inside `no_sync`
        self.axes: dict[Tensor, tuple[int, ...]] = {}
        self._team, self._check = team, check

    def add(self, parameter: Tensor, axes: tuple[int, ...]) -> None:
        self.axes[parameter] = tuple(sorted({*axes, *self.axes.get(parameter, ())}))

    @FLOW.aside()
    @torch.no_grad()
    def settle(self) -> None:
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
