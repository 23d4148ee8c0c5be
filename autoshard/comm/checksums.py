"""A few numbers that stand for a tensor when ranks compare theirs, and a way to read them without waiting."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autoshard._torch.autograd import without_autocast
from autoshard._torch.dispatch import unobserved

PROJECTION, NORM, TOTAL = range(3)
_WIDTH = 1021  # a prime, so that the rows of a tensor do not line up with those that it is cut into


def _weights(count: int, like: Tensor) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.float64, device=like.device).square_().sin_().to(like.dtype)


def _summary(tensor: Tensor, bounded: bool) -> Tensor:
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    if not flat.is_floating_point() or flat.itemsize == 1:
        flat = flat.float() if flat.itemsize == 1 else flat.double()
    elif bounded or flat.dtype == torch.float16:
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32)).clamp(-1e12, 1e12).nan_to_num_()
    rows, rest = divmod(flat.numel(), _WIDTH)
    projection = flat[rows * _WIDTH :] @ _weights(rest, flat)
    if rows:
        projection += _weights(rows, flat) @ (flat[: rows * _WIDTH].view(rows, _WIDTH) @ _weights(_WIDTH, flat))
    return torch.stack([projection, torch.linalg.vector_norm(flat), flat.sum()]).double()


class Checksums:
    """A random projection, the norm and the sum of each of some tensors.

    They are on their way to the host at once. Reading them waits only for what the device was given before.
    """

    def __init__(self, tensors: Sequence[Tensor], bounded: bool = False) -> None:
        """`bounded` is for tensors such as masks, whose huge entries would hide the others."""
        self._done: dict[torch.device, torch.Event] = {}
        self._parts = []
        with unobserved(), torch.no_grad(), without_autocast():
            for tensor in tensors:
                if tensor.is_meta:
                    self._parts.append(torch.zeros(3, dtype=torch.float64, device="cpu"))
                else:
                    self._parts.append(_summary(tensor.detach(), bounded).to("cpu", non_blocking=True))
        for device in {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}:
            self._done[device] = torch.Event(device)
            self._done[device].record()

    def read(self) -> np.ndarray:
        for event in self._done.values():
            if not event.query():
                event.synchronize()
        with unobserved():
            return np.nan_to_num(np.array([part.tolist() for part in self._parts]).reshape(-1, 3), nan=0.0)


def axes_that_differ(by_rank: np.ndarray, mesh: Sequence[int], tolerance: float, least: float = 0.0) -> set[int]:
    """Given one tensor's summary from each rank. `tolerance` is a share of its norm, or of `least` if that is more."""
    grid = by_rank.reshape(*mesh, 3)[..., :TOTAL]
    allowed = tolerance * max(least, float(grid[..., NORM].max()))
    return {axis for axis in range(len(mesh)) if (np.abs(grid - grid.take([0], axis)) > allowed).any()}
