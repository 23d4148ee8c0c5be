"""Shares the default memory budget among the models that one process has on a device."""

from __future__ import annotations

import gc
import math
import weakref

import torch

from autoshard.options import Options
from autoshard.params.weights import ModelWeights
from autoshard.planner.fit.budget import with_state

_NOTICEABLE = 0.01  # the share of its budget that a model must lose before it acts
_shares: weakref.WeakSet[DeviceShare] = weakref.WeakSet()


class DeviceShare:
    """A device share is one model's claim on its device: its largest planned peak, or its weights if it has no plan.

    A model without a `memory_budget` gets what the others leave. If it cannot make its first plan in that, it takes
    the least that it needs, and the others plan again in what is then left.
    """

    def __init__(self, weights: ModelWeights, options: Options) -> None:
        self._device, self._options, self._whole = weights.comm.device, options, options.memory_budget
        sizes = [math.prod(slot.shape) * slot.tensor.itemsize // weights.comm.size for slot in weights.parameters]
        self._stored = sum(sizes)
        self._trained = sum(n for n, slot in zip(sizes, weights.parameters, strict=True) if slot.tensor.requires_grad)
        self.peak = 0
        _shares.add(self)

    def _left(self) -> int:
        if self._options.budget_given or len(_shares) == 1:
            return self._whole
        others = [share for share in _shares if share is not self and share._device == self._device]
        left = self._whole - sum(share.peak or share._stored for share in others)
        least = with_state(self._options, self._stored, self._trained) if torch.is_grad_enabled() else self._stored
        return max(left, 1 if self.peak else min(2 * least, self._whole), 1)

    def has_shrunk(self, budget: int) -> bool:
        """Whether the others have come to leave less than that budget."""
        return self._left() < (1 - _NOTICEABLE) * budget

    def budget(self) -> int:
        gc.collect()  # a model that has been dropped may still be waiting for the collector
        return self._left()

    def may_take(self, needed: int) -> bool:
        return not self._options.budget_given and not self.peak and needed <= self._whole
