"""Lists and reads the tensors in safetensors files."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from autoshard.errors import AutoshardError
from autoshard.files import read_json
from autoshard.graph.sizes import Shape

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file, before it is read."""

    name: str
    file: Path
    shape: Shape
    dtype: torch.dtype

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self) -> Tensor:
        # Opened anew each time, so that the pages of earlier tensors do not stay mapped.
        with safe_open(self.file, "pt") as handle:
            return handle.get_tensor(self.name)


def list_tensors(path: Path) -> list[StoredTensor]:
    """Those of a file, an index, or the folder that holds either."""
    tensors: dict[str, StoredTensor] = {}
    for file in _files(path):
        try:
            with safe_open(file, "pt") as handle:
                names = handle.keys()
                for name in names:
                    part = handle.get_slice(name)
                    dtype = _DTYPES.get(part.get_dtype(), torch.uint8)  # the others are packed into bytes
                    tensors[name] = StoredTensor(name, file, tuple(part.get_shape()), dtype)
        except (OSError, SafetensorError) as error:
            raise AutoshardError(f"{file} is missing, truncated or not a safetensors file: {error}") from error
    return list(tensors.values())


def files_in_index(path: Path) -> list[str]:
    index = read_json(path, "safetensors index", "Copy it again.")
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise AutoshardError(f'{path} is not a safetensors index: it has no "weight_map" of files. Pass its folder.')
    return sorted(set(files.values()))


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        patterns = (INDEX, SINGLE, "*.safetensors.index.json", "*.safetensors")
        found = next(filter(None, (list(path.glob(pattern)) for pattern in patterns)), [])
        if len(found) != 1:
            raise AutoshardError(f"{path} has {len(found)} safetensors files and no index. Pass a file or an index.")
        path = found[0]
    if path.suffix != ".json":
        return [path]
    return [path.parent / name for name in files_in_index(path)]
