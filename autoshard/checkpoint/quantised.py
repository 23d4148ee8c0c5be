"""Finds quantised weights, whose stored numbers mean nothing without scales that the model has no place for.

Each library names these its own way, so they are told by their dtypes and by what is left over beside them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from autoshard.checkpoint.conversions import Renamed
from autoshard.checkpoint.matching import TensorSource
from autoshard.checkpoint.weight_files import StoredTensor
from autoshard.errors import AutoshardError


def _is_narrow(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype.itemsize <= 4 and dtype != torch.bool


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _by_module(named: Iterable[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """For each module, one of the tensors at any depth inside it. The root gets only its own."""
    inside: dict[str, StoredTensor] = {}
    for name, tensor in named:
        name = _module(name)
        inside.setdefault(name, tensor)
        while name := _module(name):
            inside.setdefault(name, tensor)
    return inside


def _refuse(tensor: StoredTensor, sign: str) -> NoReturn:
    raise AutoshardError(
        f"{tensor.name} of {tensor.file} is quantised: it is stored as {tensor.dtype}, {sign}. load_pretrained cannot "
        "scale it, and nothing was loaded. Pass the model's unquantised weights, or dequantise these with the library "
        "that made them and save the result."
    )


def refuse_packed(missing: Iterable[str], unused: Sequence[Renamed], base: str) -> None:
    """For weights that look missing because they are stored under other names, such as `qweight`."""
    narrow = [item for item in unused if _is_narrow(item.tensor.dtype)]
    inside = _by_module((item.key.removeprefix(f"{base}."), item.tensor) for item in narrow)
    for key in missing:
        name = key.removeprefix(f"{base}.")
        if tensor := inside.get(name) or inside.get(_module(name)):
            _refuse(tensor, f"in place of {key}")


def refuse_unscaled(
    sources: Iterable[TensorSource],
    unused: Sequence[Renamed],
    blanks: Mapping[str, Tensor],
    parameters: Collection[str],
) -> list[str]:
    """For weights that are stored under their own names. Returns the names of those that leave doubt."""
    inside = _by_module((item.tensor.name, item.tensor) for item in unused)
    scales = [item.tensor for item in unused if "scale" in item.tensor.name.lower()]
    scale_of = {tensor.name.rpartition("scale")[0].rstrip("._"): tensor for tensor in scales}
    doubtful = []
    for source in sources:
        for key, made in source.gives.items():
            if not blanks[key].is_floating_point():
                continue
            is_cast = _is_narrow(made.dtype) and made.dtype != blanks[key].dtype
            for tensor in (part.tensor for part in source.parts):
                beside = scale_of.get(tensor.name) or inside.get(tensor.name)
                if not _is_narrow(tensor.dtype):
                    if beside:  # training for quantisation leaves scales beside weights that need none
                        doubtful.append(tensor.name)
                    continue
                if key in parameters:  # a buffer may be a mask or a count
                    beside = beside or inside.get(_module(tensor.name))
                    if is_cast and scales:
                        beside = beside or scales[0]
                if beside:
                    _refuse(tensor, f"and the model has no place for {beside.name}")
                if is_cast and made.is_floating_point():
                    doubtful.append(tensor.name)
                elif is_cast and key in parameters:
                    _refuse(tensor, f"and the model has {blanks[key].dtype}")
    return list(dict.fromkeys(doubtful))
