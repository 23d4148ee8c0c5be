"""The stages of torch.distributed.checkpoint, one by one, so that they need no process group and can be made atomic.

A piece is one rank's part of one tensor, and the least that a load reads. The index records each piece's CRC-32, and is
followed by its own. Torch's reader ignores both.
"""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.filesystem import _StoragePrefix

INDEX = ".metadata"
_MARK = b"\nautoshard crc32 "
_FOOTER_BYTES = len(_MARK) + 8


class DamageError(Exception):
    """A file is not as it was written. The text names it, and says how that shows."""


def _footer(index: bytes) -> bytes:
    return _MARK + b"%08x" % zlib.crc32(index)


class _IndexWriter(dcp.FileSystemWriter):
    """Writes an index that opens on any machine."""

    def storage_meta(self) -> None:
        """Torch's pickles the folder as a `Path`, which differs between systems and between versions of Python."""


class _PieceStream:
    """Passes one piece on to its file, and sums it on the way."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.crc32 = 0

    def write(self, data: Any) -> int:
        self.crc32 = zlib.crc32(data, self.crc32)
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        """The file stays open for the next piece."""


class _PieceStreams(dict[Any, _PieceStream]):
    """Stands in for the transforms of torch's writer, and keeps each piece's stream by its key in the index."""

    def transform_save_stream(self, item: Any, file: IO[bytes]) -> tuple[_PieceStream, list[str]]:
        self[item.index] = _PieceStream(file)
        return self[item.index], []


class _StagedPlanner(dcp.DefaultSavePlanner):
    """Hands copies of the pieces to torch's writer, and keeps none that it has handed over."""

    def __init__(self, copies: dict[Any, torch.Tensor]) -> None:
        super().__init__(flatten_state_dict=False)
        self._copies = copies

    def resolve_data(self, write_item: Any) -> torch.Tensor:
        return self._copies.pop(write_item.index)


class Writing:
    """The writer of one rank's part of a flat dict of tensors."""

    def __init__(self, items: dict[str, Any]) -> None:
        self._planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        self._planner.set_up_planner(items)
        self.offer = self._planner.create_local_plan()
        self._is_staged = False

    def share_out(self, offers: Sequence[Any]) -> list[Any]:
        """On the first rank: what each rank is to write, with every replicated piece given to one of them."""
        shares, self._index = self._planner.create_global_plan(list(offers))
        return shares

    def stage(self, share: Any) -> None:
        """Copy this rank's share to host memory and let go of the tensors, which may then change."""
        copies = {
            item.index: self._planner.resolve_data(item).detach().to("cpu", copy=True)  # type: ignore[union-attr]
            for item in share.items
        }
        self._planner, self._is_staged = _StagedPlanner(copies), True

    def write(self, share: Any, folder: Path, prefix: str) -> Any:
        share = dataclasses.replace(self._planner.finish_plan(share), storage_data=_StoragePrefix(prefix))
        # Copying ahead from the GPU would give a new thread a CUDA context on the first device.
        writer: Any = dcp.FileSystemWriter(folder, **({"per_thread_copy_ahead": 0} if self._is_staged else {}))  # type: ignore[arg-type]
        writer.transforms = streams = _PieceStreams()
        receipts = writer.write_data(share, self._planner).wait()
        for receipt in receipts:
            receipt.storage_data.crc32 = streams[receipt.index].crc32
        return receipts

    def write_index(self, receipts: list[Any], folder: Path) -> None:
        """On the first rank. The index names its files without a folder, so it may be moved to them afterwards."""
        _IndexWriter(folder).finish(self._index, receipts)
        with open(folder / INDEX, "r+b") as file:
            file.write(_footer(file.read()))
            file.flush()
            os.fsync(file.fileno())


class Reading:
    """The reader of one rank's part of a checkpoint. Whatever has a checksum is checked before it is parsed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        data = (folder / INDEX).read_bytes()
        body, footer = data[:-_FOOTER_BYTES], data[-_FOOTER_BYTES:]
        self.has_checksums = footer.startswith(_MARK)
        if self.has_checksums:
            if footer != _footer(body):
                raise DamageError(f"its index, {INDEX}, does not match its checksum")
            self._take_index(body)
        else:
            try:
                self._take_index(data)
            except Exception as error:
                raise DamageError(f"its index, {INDEX}, is truncated or overwritten, and has no checksum") from error
            if any(hasattr(piece, "crc32") for piece in self._index.storage_data.values()):
                raise DamageError(f"its index, {INDEX}, has lost its checksum")

    def _take_index(self, data: bytes) -> None:
        self._index = pickle.loads(data)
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
        by_file: dict[str, list[Any]] = {}
        for request in create_default_local_load_plan(tensors, self._index).items:
            by_file.setdefault(self._index.storage_data[request.storage_index].relative_path, []).append(request)
        for name, requests in by_file.items():
            with open(self._folder / name, "rb") as file:
                for request in requests:
                    planner.resolve_tensor(request).detach().copy_(self._read(file, request))

    def _read(self, file: IO[bytes], request: Any) -> torch.Tensor:
        """The part of one piece that is asked for."""
        piece = self._index.storage_data[request.storage_index]
        file.seek(piece.offset)
        data = file.read(piece.length)
        if self.has_checksums and zlib.crc32(data) != piece.crc32:
            raise DamageError(f"{request.storage_index.fqn} in {piece.relative_path} does not match its checksum")
        tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        for dim, (start, length) in enumerate(zip(request.storage_offsets, request.lengths, strict=True)):
            tensor = tensor.narrow(dim, start, length)
        return tensor


def default_write_items(key: str, tensor: torch.Tensor) -> Any:
    """How torch writes a plain tensor."""
    return dcp.planner_helpers._create_write_items(key, tensor)
