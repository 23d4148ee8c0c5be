"""The stages of torch.distributed.checkpoint, one by one, so that they need no process group and can be made atomic."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.filesystem import _StoragePrefix

INDEX = ".metadata"


class _IndexWriter(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Torch's pickles the folder as a `Path`, which differs between systems and between versions of Python."""


class Writing:
    """One rank's part in a save of a flat dict."""

    def __init__(self, items: dict[str, Any]) -> None:
        self._planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        self._planner.set_up_planner(items)
        self.offer = self._planner.create_local_plan()

    def share_out(self, offers: Sequence[Any]) -> list[Any]:
        """On the first rank: what each rank is to write, with every replicated piece given to one of them."""
        shares, self._index = self._planner.create_global_plan(list(offers))
        return shares

    def write(self, share: Any, folder: Path, prefix: str) -> Any:
        share = dataclasses.replace(self._planner.finish_plan(share), storage_data=_StoragePrefix(prefix))
        return dcp.FileSystemWriter(folder).write_data(share, self._planner).wait()

    def write_index(self, receipts: list[Any], folder: Path) -> None:
        """On the first rank. The index names its files without a folder, so it may be moved to them afterwards."""
        _IndexWriter(folder).finish(self._index, receipts)


class Reading:
    def __init__(self, folder: Path) -> None:
        self._reader = dcp.FileSystemReader(folder)
        self._index = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._index, False)
        entries = self._index.state_dict_metadata
        self.tensors = {
            key: (tuple(entry.size), entry.properties.dtype)
            for key, entry in entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
        self.file_sizes: dict[str, int] = {}
        for piece in self._index.storage_data.values():
            end = piece.offset + piece.length
            self.file_sizes[piece.relative_path] = max(end, self.file_sizes.get(piece.relative_path, 0))

    def fill(self, tensors: dict[str, Any]) -> None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(tensors, self._index)
        self._reader.read_data(create_default_local_load_plan(tensors, self._index), planner).wait()
