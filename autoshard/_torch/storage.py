"""Whether a tensor's memory is also another's, and whether it has been written to."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor


def has_aliases(tensor: Tensor, known: int = 0) -> bool:
    """Whether its memory is shared, as by a view or by `detach`, beyond its base and so many `known` tensors."""
    storage, base = tensor.untyped_storage(), tensor._base
    own = 2 + known  # references: the tensor's, and that of `storage`
    if base is not None and base.untyped_storage()._cdata == storage._cdata:
        own += 1
    return torch._C._storage_Use_Count(storage._cdata) > own


class WriteWatch:
    """Notices any write to some tensors, also one through `.data` or an alias, which leaves their versions alone.

    Their memory is marked copy-on-write with no other owner, so the first write takes the mark off and copies nothing.
    NumPy's writes do not, so memory that it has seen, which torch then no longer resizes, always counts as changed.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        for tensor in tensors:
            with contextlib.suppress(RuntimeError):  # shared or borrowed memory, which then always counts as changed
                torch._lazy_clone(tensor.detach())

    def has_changed(self, tensors: Sequence[Tensor]) -> bool:
        return not all(
            tensor.untyped_storage() is storage and storage.resizable() and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
            for tensor, storage in zip(tensors, self._storages, strict=True)
        )

    def end(self) -> None:
        for storage in self._storages:
            storage.data_ptr()  # which counts as a write
