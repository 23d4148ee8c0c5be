"""The weights that have been gathered for eager code, and for the programs that each rank runs by itself."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from autoshard._torch.storage import WriteWatch
from autoshard.eager import transfers
from autoshard.eager.transfers import internal_ops
from autoshard.eager.units import GatherUnits, ParamInfo
from autoshard.params.weights import ModelWeights
from autoshard.runtime.execute.dtensors import stored_in


class WeightCache:
    """Holds whole units of weights. All ranks gather and evict together, so it has the same units on each."""

    def __init__(self, weights: ModelWeights, units: GatherUnits) -> None:
        self._weights, self._units = weights, units
        self.infos: Sequence[ParamInfo] = ()
        self.claimed: set[int] = set()  # the units that this rank has asked for since they were gathered
        self._gathered: dict[int, transfers.Finish | dict[int, Tensor]] = {}  # the oldest first
        self._following: dict[tuple[Hashable, int], int] = {}  # the unit that came next the last time, to prefetch
        self._watches: dict[int, WriteWatch] = {}

    def begin(self, phase: Hashable, infos: Sequence[ParamInfo], room: int, evicts_oldest: bool) -> None:
        """Gathered weights may take `room` bytes. Those that were gathered in the same forms stay."""
        if infos is not self.infos:
            self.drop()
        self.infos, self._phase, self._room, self._previous, self._evicts_oldest = infos, phase, room, -1, evicts_oldest

    def shard(self, index: int) -> Tensor:
        """On the mesh's device, in the dtype in which it is used."""
        info = self.infos[index]
        with internal_ops():
            return self._weights.plain_shard(info.slot, info.parameter).to(self._weights.comm.device).to(info.dtype)

    def gather(self, unit: int) -> None:
        """Start gathering it, and the one that is likely to follow."""
        self._following[self._phase, self._previous], self._previous = unit, unit
        following = self._following.get((self._phase, unit), unit)
        wanted = [unit, following] if self._size(unit) + self._size(following) <= self._room else [unit]
        for new in wanted:
            if new in self._gathered:
                continue
            spare = [other for other in self._gathered if other not in wanted]
            while spare and sum(map(self._size, (*self._gathered, new))) > self._room:
                self._evict(spare.pop(0 if self._evicts_oldest else -1))
            shards = {index: self.shard(index) for index in self._sharded_in(new)}
            with internal_ops():
                self._gathered[new] = transfers.gather(self._weights, shards)

    def _sharded_in(self, unit: int) -> list[int]:
        return [index for index in self._units.members[unit] if self.infos[index].is_sharded]

    def _size(self, unit: int) -> int:
        return sum(self.infos[index].bytes for index in self._sharded_in(unit))

    def wait(self, unit: int) -> dict[int, Tensor]:
        found = self._gathered[unit]
        if callable(found):
            with internal_ops(), torch.inference_mode(False):
                found = self._gathered[unit] = found()
        return found

    def wait_for_all(self) -> None:
        for unit in self._gathered:
            self.wait(unit)

    def _evict(self, unit: int) -> None:
        self.wait(unit)
        del self._gathered[unit]
        self.claimed.discard(unit)
        if unit in self._watches:
            self._watches.pop(unit).end()

    def keep(self) -> None:
        """Keep the weights for the next call under `no_sync`, and notice writes to their shards until then."""
        for unit in self._gathered.keys() - self._watches.keys():
            with internal_ops():
                self._watches[unit] = WriteWatch([stored_in(self.infos[i].parameter) for i in self._sharded_in(unit)])

    def is_stale(self, parameters: Sequence[Tensor]) -> bool:
        with internal_ops():
            return any(
                watch.has_changed([stored_in(parameters[index]) for index in self._sharded_in(unit)])
                for unit, watch in self._watches.items()
            )

    def drop(self) -> None:
        for unit in list(self._gathered):
            self._evict(unit)
