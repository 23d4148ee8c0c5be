"""Lets initialisers work on whole tensors, while only about one module's worth of them is in memory.

Every tensor gets a stand-in of its whole shape, on address space that takes no memory until it is touched. An op that
uses a stand-in pages it in, and the ones used least recently are paged out, into the ranks' shards. Only the first
rank's values count. It leads, by telling the others which tensor to store or to send back.
"""

from __future__ import annotations

import contextlib
import mmap
from collections import OrderedDict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from autoshard._torch.dispatch import Watch, address
from autoshard.capture.state import Slot
from autoshard.comm.mesh import MeshContext
from autoshard.params.export import to_shard
from autoshard.params.shard_spec import ShardSpec

_DONE, _STORE, _FETCH = range(3)
_MARK = 0xA5  # fills the bytes of integers and booleans that have no value yet; floats hold NaN


def _poison(tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(_MARK)


def _is_poisoned(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return any(part.isnan().any() for part in tensor.view(-1).split(2**22))  # in parts, to keep the mask small
    marked = (tensor.view(-1).view(torch.uint8) == _MARK).view(-1, tensor.itemsize).all(1)
    # One narrow integer may equal the mark by chance.
    run = 1 if tensor.dtype == torch.bool or tensor.itemsize >= 4 else min(8 // tensor.itemsize, len(marked))
    return bool(marked.unfold(0, run, 1).all(1).any())


class Pager:
    """Lends initialisers whole tensors, and cuts them into shards again when room is needed."""

    def __init__(self, specs: Mapping[Slot, ShardSpec], comm: MeshContext, room: int) -> None:
        """`room` is how many bytes may be paged in, unless one op needs more."""
        self.writable: set[Slot] = set()  # what is written to the others is dropped
        self.touched: set[Slot] = set()
        self.complete: set[Slot] = set()  # known on the first rank only
        self.shards: dict[Slot, Tensor] = {}
        self._slots, self._specs, self._comm, self._room = list(specs), specs, comm, room
        self._real = {slot: slot.tensor.detach() for slot in specs if not slot.tensor.is_meta}
        self._memory = {slot: mmap.mmap(-1, slot.tensor.nbytes or 1, flags=mmap.MAP_PRIVATE) for slot in specs}
        self.wholes = {slot: self._whole(slot) for slot in specs}
        self._at = {address(whole): slot for slot, whole in self.wholes.items() if whole.numel()}
        self._resident: OrderedDict[Slot, int] = OrderedDict()

    def _whole(self, slot: Slot) -> Tensor:
        if not slot.tensor.numel():
            return torch.empty(slot.shape, dtype=slot.tensor.dtype)
        return torch.frombuffer(self._memory[slot], dtype=slot.tensor.dtype).view(slot.shape)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Stand-ins may be used inside. All ranks must enter together, and none is left waiting if one fails."""
        try:
            with Watch(self._page_in, _poison):
                yield
        finally:
            self._finish()

    def flush(self) -> None:
        for slot in list(self._resident):
            self._page_out(slot)
        self._finish()

    def _page_in(self, addresses: list[int]) -> None:
        needed = [self._at[place] for place in addresses if place in self._at]
        for slot in needed:
            if slot in self._resident:
                self._resident.move_to_end(slot)
                continue
            whole = self.wholes[slot]
            for other in [other for other in self._resident if other not in needed]:
                if sum(self._resident.values()) + whole.nbytes <= self._room:
                    break
                self._page_out(other)
            if slot in self._real:
                whole.copy_(self._real[slot])
            elif slot not in self.touched:
                _poison(whole)
            elif self._comm.leads and slot in self.shards:
                whole.copy_(self._order(_FETCH, slot))
            self.touched.add(slot)
            self._resident[slot] = whole.nbytes

    def _page_out(self, slot: Slot) -> None:
        if self._comm.leads and slot in self.writable:
            (self.complete.discard if _is_poisoned(self.wholes[slot]) else self.complete.add)(slot)
            self._order(_STORE, slot)
        del self._resident[slot]
        self._memory[slot].madvise(mmap.MADV_DONTNEED)

    def _order(self, action: int, slot: Slot) -> Tensor:
        self._comm.from_first((action, self._slots.index(slot)))
        return self._obey(action, slot)

    def _obey(self, action: int, slot: Slot) -> Tensor:
        if action == _FETCH:
            return self._specs[slot].gather(self.shards[slot], "the initialisation")
        whole = self.wholes[slot]
        self._comm.groups.broadcast(whole)
        self.shards[slot] = to_shard(whole, self._specs[slot])
        return whole

    def _finish(self) -> None:
        """The other ranks follow the first one's orders here, once their own run, which counts for nothing, is over."""
        while True:
            action, index = self._comm.from_first((_DONE, 0))
            if action == _DONE:
                return
            slot = self._slots[index]
            self._obey(action, slot)
            self._resident.pop(slot, None)
            self._memory[slot].madvise(mmap.MADV_DONTNEED)
