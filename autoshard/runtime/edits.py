"""Notices, without watching any op, that gradients have been changed since backward left them."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshard._torch.autograd import version_of
from autoshard._torch.dispatch import unobserved
from autoshard._torch.stand_ins import LazyGradient
from autoshard._torch.tensors import norms_of

_grad_of = operator.attrgetter("grad")


class GradientNotes:
    """A write through `.data` leaves the version alone, and only `by_value` sees it, by waiting for the device."""

    def __init__(self, parameters: Sequence[Tensor], by_value: bool) -> None:
        self._parameters = parameters
        grads = self._gradients()
        self._versions = _versions(grads)
        self._norms = _norms(grads) if by_value and grads else None

    def _gradients(self) -> list[Tensor]:
        return [grad for grad in map(_grad_of, self._parameters) if grad is not None and type(grad) is not LazyGradient]

    def are_outdated(self) -> bool:
        grads = self._gradients()
        if not grads:
            return False
        if _versions(grads) != self._versions:
            return True
        return self._norms is not None and not torch.allclose(_norms(grads), self._norms, equal_nan=True)


def _versions(grads: list[Tensor]) -> tuple[list[int], list[int]]:
    return list(map(id, grads)), list(map(version_of, grads))


def _norms(grads: list[Tensor]) -> Tensor:
    with unobserved(), torch.no_grad():
        return torch.stack(norms_of(grads, 2))
