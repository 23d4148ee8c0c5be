"""The weights that have been gathered for eager code, and for the programs that each rank runs by itself."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from autoshard._torch.storage import WriteWatch
from autoshard.eager import transfers
from autoshard.eager.bundles import Bundles, Form
from autoshard.eager.transfers import plainly
from autoshard.runtime.dtensors import stored_in
from autoshard.runtime.weights import Weights


class WeightCache:
    """Holds whole bundles of weights. All ranks gather and evict together, so it has the same bundles on each."""

    def __init__(self, weights: Weights, bundles: Bundles) -> None:
        self._weights, self._bundles = weights, bundles
        self.forms: Sequence[Form] = ()
        self.claimed: set[int] = set()  # the bundles that this rank has asked for since they were gathered
        self._gathered: dict[int, transfers.Finish | dict[int, Tensor]] = {}  # the oldest first
        self._following: dict[tuple[Hashable, int], int] = {}  # the bundle that came next the last time, to prefetch
        self._watches: dict[int, WriteWatch] = {}

    def begin(self, phase: Hashable, forms: Sequence[Form], room: int, evicts_oldest: bool) -> None:
        """Gathered weights may take `room` bytes. Those that were gathered in the same forms stay."""
        if forms is not self.forms:
            self.drop()
        self.forms, self._phase, self._room, self._previous, self._evicts_oldest = forms, phase, room, -1, evicts_oldest

    def shard(self, index: int) -> Tensor:
        """In the dtype in which it is used."""
        form = self.forms[index]
        with plainly():
            return self._weights.plain_shard(form.slot, form.parameter).to(form.dtype)

    def gather(self, bundle: int) -> None:
        """Start gathering it, and the one that is likely to follow."""
        self._following[self._phase, self._previous], self._previous = bundle, bundle
        following = self._following.get((self._phase, bundle), bundle)
        wanted = [bundle, following] if self._size(bundle) + self._size(following) <= self._room else [bundle]
        for new in wanted:
            if new in self._gathered:
                continue
            spare = [other for other in self._gathered if other not in wanted]
            while spare and sum(map(self._size, (*self._gathered, new))) > self._room:
                self._evict(spare.pop(0 if self._evicts_oldest else -1))
            shards = {index: self.shard(index) for index in self._sharded_in(new)}
            with plainly():
                self._gathered[new] = transfers.gather(self._weights, shards)

    def _sharded_in(self, bundle: int) -> list[int]:
        return [index for index in self._bundles.members[bundle] if self.forms[index].is_sharded]

    def _size(self, bundle: int) -> int:
        return sum(self.forms[index].bytes for index in self._sharded_in(bundle))

    def wait(self, bundle: int) -> dict[int, Tensor]:
        found = self._gathered[bundle]
        if callable(found):
            with plainly(), torch.inference_mode(False):
                found = self._gathered[bundle] = found()
        return found

    def wait_for_all(self) -> None:
        for bundle in self._gathered:
            self.wait(bundle)

    def _evict(self, bundle: int) -> None:
        self.wait(bundle)
        del self._gathered[bundle]
        self.claimed.discard(bundle)
        if bundle in self._watches:
            self._watches.pop(bundle).end()

    def keep(self) -> None:
        """Keep the weights for the next call under `no_sync`, and notice writes to their shards until then."""
        for bundle in self._gathered.keys() - self._watches.keys():
            with plainly():
                self._watches[bundle] = WriteWatch(
                    [stored_in(self.forms[i].parameter) for i in self._sharded_in(bundle)]
                )

    def is_stale(self, parameters: Sequence[Tensor]) -> bool:
        with plainly():
            return any(
                watch.has_changed([stored_in(parameters[index]) for index in self._sharded_in(bundle)])
                for bundle, watch in self._watches.items()
            )

    def drop(self) -> None:
        for bundle in list(self._gathered):
            self._evict(bundle)
