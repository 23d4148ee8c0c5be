"""Compares the ranks' parameters and buffers: replicas must be alike, and shards must not."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from autoshard.capture.state import Slot
from autoshard.comm.checksums import NORM, TOTAL, Checksums, axes_that_differ
from autoshard.errors import AutoshardError
from autoshard.graph.layout import sharding_axes
from autoshard.params.weights import ModelWeights
from autoshard.runtime.execute.dtensors import stored_in

# A share of a tensor's norm. A GPU's kernels are not deterministic, and Adam makes a whole step of a rounding error.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-4, 1e-2


class ReplicaChecksums:
    """Holds the checksums of some parameters and buffers. All ranks take and compare them together."""

    def __init__(self, weights: ModelWeights, slots: Sequence[Slot]) -> None:
        local = [stored_in(slot.tensor) for slot in slots]
        self._comm, self._summaries = weights.comm, Checksums(local)
        self._names = [slot.name for slot in slots]
        self._axes = [set(sharding_axes(weights.layout(slot))) for slot in slots]
        self._sizes = [max(tensor.numel(), 1) for tensor in local]
        least = _CPU_TOLERANCE if weights.comm.device.type == "cpu" else _GPU_TOLERANCE
        self._tolerances = [max(least, 8 * torch.finfo(t.dtype).eps) if t.is_floating_point() else least for t in local]

    def gather(self) -> list[dict[str, np.ndarray]]:
        """Every rank's summaries by name on the first rank, and nothing on the others."""
        return self._comm.to_first(dict(zip(self._names, self._summaries.read(), strict=True)))

    def _by_rank(self, everyone: Sequence[dict[str, np.ndarray]]) -> dict[int, np.ndarray]:
        common = [index for index, name in enumerate(self._names) if all(name in theirs for theirs in everyone)]
        return {index: np.stack([theirs[self._names[index]] for theirs in everyone]) for index in common if everyone}

    def drifted(self, everyone: Sequence[dict[str, np.ndarray]]) -> str | None:
        """A tensor that differs between ranks that hold the same part of it."""
        found = self._by_rank(everyone)
        # A tensor that is zero in theory, such as a key bias's gradient, holds only noise.
        scales = [rows[:, NORM].max() / math.sqrt(self._sizes[index]) for index, rows in found.items()]
        typical = statistics.median_high([scale for scale in scales if scale] or [0.0])
        for index, rows in found.items():
            floor = 0.03 * typical * math.sqrt(self._sizes[index])
            if axes_that_differ(rows, self._comm.shape, self._tolerances[index], floor) - self._axes[index]:
                return self._names[index]
        return None

    def copied(self, everyone: Sequence[dict[str, np.ndarray]]) -> str | None:
        """A sharded tensor, if all of those that are not constant hold the same numbers on every rank."""
        names = []
        for index, rows in self._by_rank(everyone).items():
            spread = rows[:, NORM] ** 2 - rows[:, TOTAL] ** 2 / self._sizes[index]
            if self._axes[index] and (spread > self._tolerances[index] * rows[:, NORM] ** 2).any():
                if (rows != rows[0]).any():
                    return None
                names.append(self._names[index])
        return names[0] if names else None


class ReplicaDriftCheck:
    """Compares the ranks' weights on the first call, and after 1, 2, 4, 8 and so on calls."""

    def __init__(self, weights: ModelWeights) -> None:
        self._weights, self._calls = weights, 0
        self._waiting: ReplicaChecksums | None = None

    def on_call(self, buffers: Sequence[Slot]) -> None:
        """All ranks must call this together. Only the first call waits for a GPU, whose summaries are read one late."""
        weights, earlier = self._weights, self._calls
        self._calls += 1
        due, self._waiting = self._waiting, None
        if earlier.bit_count() <= 1:
            self._waiting = ReplicaChecksums(weights, [*weights.parameters, *buffers])
            if not earlier or weights.comm.device.type == "cpu":
                due, self._waiting = self._waiting, None
        if due is not None:
            self._judge(due)

    def _judge(self, checksums: ReplicaChecksums) -> None:
        comm, everyone = self._weights.comm, checksums.gather()
        copied, drifted = comm.from_first((checksums.copied(everyone), checksums.drifted(everyone)))
        before, self._weights.as_cut = self._weights.as_cut, None
        if copied and before is not None:
            earlier = comm.to_first(dict(zip([s.name for s in self._weights.parameters], before.read(), strict=True)))
            if comm.from_first(any((theirs[copied] != earlier[0][copied]).any() for theirs in earlier)):
                raise AutoshardError(_copied(copied))
        if drifted:
            raise AutoshardError(_drifted(drifted))


def _drifted(name: str) -> str:
    return (
        f"{name} has come to differ between ranks that hold the same copy of it. It or its gradient was changed by "
        "something that depends on the rank. Change it alike on all ranks, and go on from a checkpoint or from "
        "load_state_dict(full_state_dict())."
    )


def _copied(name: str) -> str:
    return (
        f"Every rank now holds the same numbers in its shard of {name}, so one rank's were copied over the others', as "
        "by a broadcast. Remove that, since auto_parallelize has given all ranks the first rank's weights already, and "
        "load the weights again with load_state_dict."
    )
