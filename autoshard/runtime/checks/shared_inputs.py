"""Checks that the inputs which a program takes to be the same on several ranks are so."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autoshard._torch.tensors import local_of
from autoshard.comm.checksums import Checksums, axes_that_differ
from autoshard.comm.mesh import MeshContext
from autoshard.comm.store_barrier import UNHARMED
from autoshard.comm.store_channel import M, Merged
from autoshard.errors import AutoshardError
from autoshard.graph.layout import REPLICATE, Layout
from autoshard.options import Options


class SharedInput(NamedTuple):
    """A shared input is a tensor that must not differ along some mesh axes."""

    name: str
    axes: tuple[int, ...]
    remedy: str  # for a difference along a batch axis


class _Check(NamedTuple):
    """A check holds one rank's checksums of a shared input."""

    shared: SharedInput
    tolerance: float
    summary: np.ndarray


def _tolerance(tensor: Tensor) -> float:
    """Ranks that computed the same input may have rounded it differently."""
    if tensor.is_floating_point() or tensor.is_complex():
        return max(2 * torch.finfo(tensor.dtype).eps, 1e-6) if tensor.ndim else 0.0
    return 1e-12


def _local(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [local_of(tensor) if isinstance(tensor, DTensor) else tensor for tensor in tensors]


class SharedInputCheck:
    """Compares shared inputs, on all ranks together. On a GPU it does so one barrier late, to avoid a sync."""

    def __init__(self, comm: MeshContext, options: Options) -> None:
        self._comm, self._batch_axes = comm, options.batch_axes
        self._axes = [axis for axis, ranks in enumerate(comm.shape) if ranks > 1 and axis not in options.own_axes]
        self._late = comm.device.type != "cpu"
        self._waiting: list[tuple[list[SharedInput], list[float], Checksums]] = []
        self._unequal: dict[str, _Check] | None = None  # this rank's, if the ranks' were not equal to the bit

    def shared_axes(self, layout: Layout) -> tuple[int, ...]:
        if not self._comm.has_others:
            return ()
        return tuple(axis for axis in self._axes if layout[axis] == REPLICATE)

    def survey(self, tensors: Sequence[Tensor]) -> list[set[int]]:
        """For each tensor, the axes along which it differs. This waits for the device."""
        comm = self._comm
        if not comm.has_others or not tensors or not self._axes:
            return [set() for _ in tensors]
        local = [t if t.layout == torch.strided and not t.is_nested else torch.zeros(()) for t in _local(tensors)]
        everyone = comm.to_first(comm.run_or_raise_on_all(lambda: Checksums(local, bounded=True).read()))
        found = []
        for index, tensor in enumerate(local) if comm.leads else ():
            by_rank = np.stack([summaries[index] for summaries in everyone])
            found.append(axes_that_differ(by_rank, comm.shape, _tolerance(tensor)))
        return comm.from_first(found)

    def require(self, shared: SharedInput, differing: set[int], late: bool = False) -> None:
        wrong = differing.intersection(shared.axes)
        if not wrong:
            return
        when = " in the latest call" if late else ""
        if not wrong.isdisjoint(self._batch_axes):
            raise AutoshardError(f"{shared.name} differs between ranks{when}, {shared.remedy} {UNHARMED}")
        axis = self._comm.axis_names[min(wrong)]
        raise AutoshardError(
            f"{shared.name} differs between ranks{when} along the mesh axis {axis!r}, which is not among batch_axes, "
            f"so they must pass the same. Give them the same rows and seed, or add that axis to batch_axes. {UNHARMED}"
        )

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def meet(
        self,
        value: M,
        activity: str,
        shared: Sequence[SharedInput] = (),
        tensors: Sequence[Tensor] = (),
        seed: int | None = None,
    ) -> Merged[M]:
        """Merge the ranks' values. The tensors' summaries travel in the same request, and `verify` judges them."""
        new = []
        if shared:
            local = _local(tensors)
            new.append((list(shared), list(map(_tolerance, local)), Checksums(local, bounded=True)))
        due, self._waiting = (self._waiting, new) if self._late else (new, [])
        checks = {
            item.name: _Check(item, tolerance, summary)
            for items, tolerances, summaries in due
            for item, tolerance, summary in zip(items, tolerances, summaries.read(), strict=True)
        }
        merged = self._comm.merge(value, activity, sum(map(self._balance, checks.values())), seed)
        self._unequal = None if merged.balanced else checks
        if self._late:
            self.verify()
        return merged

    def verify(self) -> None:
        """Raise if the latest meeting's tensors differ by more than rounding. Only the first rank reads them all."""
        checks, self._unequal = self._unequal, None
        if checks is None:
            return
        by_rank, found = self._comm.to_first(checks), []
        for name, (shared, tolerance, _) in checks.items() if self._comm.leads else ():
            if all(name in theirs for theirs in by_rank):
                summaries = np.stack([theirs[name].summary for theirs in by_rank])
                found.append((shared, axes_that_differ(summaries, self._comm.shape, tolerance)))
        try:
            for shared, axes in self._comm.from_first(found):
                self.require(shared, axes, self._late)
        except AutoshardError:
            self.forget()
            raise

    def forget(self) -> None:
        """For tensors that the call does not run with."""
        self._waiting, self._unequal = [], None

    def _balance(self, check: _Check) -> int:
        """A number whose sum over the ranks is 0 if the summary is the same along its axes."""
        total, coordinate = 0, self._comm.coordinate
        for axis in check.shared.axes:
            line: Any = check.shared.name, axis, coordinate[:axis], coordinate[axis + 1 :]
            digest = hashlib.blake2b(repr(line).encode() + check.summary.tobytes(), digest_size=8).digest()
            total += int.from_bytes(digest) * (1 if coordinate[axis] else 1 - self._comm.shape[axis])
        return total
