"""The four collectives on contiguous CPU tensors, as exchanges in which each rank talks to every other."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autoshard.errors import AutoshardError
from autoshard.transport.wires import Wires

Fold = Callable[..., Tensor]
FOLDS: dict[str, Fold] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_SCRATCH_BYTES = 2**18  # a reduction receives this much at a time, and adds it while it is in the cache
_ONE_ROUND_BYTES = 2**17  # up to this much traffic, an all-reduce sends everything to everyone


class Collectives:
    def __init__(self, wires: Wires, members: Sequence[int]) -> None:
        """`members` are ranks of the wires, in the group's order."""
        self._wires, self._size = wires, len(members)
        self._place = list(members).index(wires.rank)
        self._peers = {rank: place for place, rank in enumerate(members) if rank != wires.rank}

    def all_gather(self, result: Tensor, source: Tensor) -> None:
        parts = self._parts(result)
        self._exchange("all_gather", result, [_memory(source)] * self._size, parts)
        parts[self._place][:] = _memory(source)

    def all_to_all(self, result: Tensor, source: Tensor) -> None:
        outgoing, incoming = self._parts(source), self._parts(result)
        self._exchange("all_to_all", result, outgoing, incoming)
        incoming[self._place][:] = outgoing[self._place]

    def reduce_scatter(self, result: Tensor, source: Tensor, fold: Fold) -> None:
        own = source.view(self._size, result.numel())[self._place]
        self._reduce("reduce_scatter", source, self._parts(source), own, result.view(-1), fold)

    def all_reduce(self, tensor: Tensor, fold: Fold) -> None:
        """In place. Every rank gets the same bits."""
        flat = tensor.view(-1)
        if self._size == 2 or self._size * tensor.nbytes <= _ONE_ROUND_BYTES:
            self._reduce("all_reduce", tensor, [_memory(tensor)] * self._size, flat, flat, fold)
            return
        parts, own = self._parts(tensor), flat[slice(*self._bounds(tensor)[self._place])]
        self._reduce("all_reduce", tensor, parts, own, own, fold)
        self._exchange("all_reduce", tensor, [parts[self._place]] * self._size, parts)

    def _reduce(
        self, kind: str, whole: Tensor, parts: Sequence[memoryview], own: Tensor, result: Tensor, fold: Fold
    ) -> None:
        """Send each rank its part, and fold those that arrive with `own`, in the order of the ranks."""
        longest, itemsize = max(map(len, parts)) // own.itemsize, own.itemsize
        step = max(1, min(longest, _SCRATCH_BYTES // itemsize // len(self._peers)))
        rows = [own if place == self._place else own.new_empty(step) for place in range(self._size)]
        memories = list(map(_memory, rows))
        for start in range(0, longest, step):
            mine, target = (
                (own, result) if step == longest else (own[start : start + step], result[start : start + step])
            )
            outgoing = [part[start * itemsize : (start + step) * itemsize] for part in parts]
            self._exchange(kind, whole, outgoing, [memory[: mine.nbytes] for memory in memories])
            count = mine.numel()
            terms = [mine if row is own else row if count == step else row[:count] for row in rows]
            total, spare = terms[0], terms[self._place == 0]
            for term in terms[1:-1]:
                total = fold(total, term, out=spare)
            fold(total, terms[-1], out=target)

    def _bounds(self, tensor: Tensor) -> list[tuple[int, int]]:
        return list(itertools.pairwise(tensor.numel() * place // self._size for place in range(self._size + 1)))

    def _parts(self, tensor: Tensor) -> list[memoryview]:
        memory, itemsize = _memory(tensor), tensor.itemsize
        return [memory[start * itemsize : end * itemsize] for start, end in self._bounds(tensor)]

    def _exchange(
        self, kind: str, whole: Tensor, outgoing: Sequence[memoryview], incoming: Sequence[memoryview]
    ) -> None:
        peers = self._peers.items()
        self._wires.exchange(
            kind, whole.nbytes, {rank: outgoing[at] for rank, at in peers}, {rank: incoming[at] for rank, at in peers}
        )


def _memory(tensor: Tensor) -> memoryview:
    """Valid while the tensor lives. `numpy()` lacks bfloat16, and would forbid resizing the storage for good."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise AutoshardError("A collective between CPU ranks was given a tensor that is not contiguous on the CPU.")
    if not tensor.nbytes:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
