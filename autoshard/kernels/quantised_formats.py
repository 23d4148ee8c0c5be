"""The formats of quantised weights, which are bitsandbytes' and torchao's own.

A weight is held as two tensors of bytes: its codes, with a row for each of the weight's, and its scales and tables, one
after another. Bytes can be sharded, gathered and offloaded like any parameter, and no cast can corrupt them. To
compute, a format wraps them in the library's objects again, without a copy, and calls the library's kernels.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from autoshard.errors import AutoshardError

Packed = tuple[Tensor, Tensor]  # the codes and the scales
_ALIGNMENT = 16  # bytes, for kernels that read vectors


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise AutoshardError(f"These quantised weights need {package}. Install autoshard[{package}].") from error


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.storage_offset() % _ALIGNMENT else tensor


@dataclass(frozen=True)
class Form:
    """A form is a format with one weight's shape and settings. Its `str` names it in a graph."""

    code: str  # "nf4", "fp4" or "int8"
    rows: int
    columns: int
    dtype: torch.dtype  # of the weight when it is dequantised
    block: int  # the elements that share a scale
    group: int = 0  # the scales that share a scale of their own, if they are quantised too

    bits: ClassVar[int] = 4
    scratch: ClassVar[int] = 0  # the bytes for each element that dequantising holds besides its result

    def __str__(self) -> str:
        return " ".join(map(str, (type(self).__name__, *astuple(self)))).replace("torch.", "")

    @property
    def blocks(self) -> int:
        return -(-self.rows * self.columns // self.block)

    def fields(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and the length of each array among the scales."""
        raise NotImplementedError

    def wrap(self, codes: Tensor, scales: Tensor) -> Any:
        """The library's own object."""
        raise NotImplementedError

    def pack(self, weight: Any) -> Packed:
        """From the library's own tensor, which must have this form."""
        raise NotImplementedError

    def quantise(self, weight: Tensor) -> Packed:
        raise NotImplementedError

    def dequantise(self, codes: Tensor, scales: Tensor) -> Tensor:
        raise NotImplementedError

    def linear(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return F.linear(x, self.dequantise(codes, scales).to(x.dtype))

    def entries(self, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """What the library puts in a state dict, by what follows the weight's name in each key."""
        return {"": self.wrap(codes, scales)}

    def blank(self) -> Packed:
        """On meta."""
        size, scales = -(-self.rows * self.columns * self.bits // 8), sum(map(_room, self.fields()))
        codes = (size, 1) if size % self.rows else (self.rows, size // self.rows)
        empty = functools.partial(torch.empty, dtype=torch.uint8, device="meta")
        return empty(codes), empty(scales // _ALIGNMENT, _ALIGNMENT)

    def _packed(self, codes: Tensor, arrays: Sequence[Tensor]) -> Packed:
        shapes = [tensor.shape for tensor in self.blank()]
        parts = []
        for array, field in zip(arrays, self.fields(), strict=True):
            own = array.detach().to(codes.device, field[0]).flatten().view(torch.uint8)
            parts.append(F.pad(own, (0, _room(field) - len(own))))
        return codes.detach().flatten().view(torch.uint8).view(shapes[0]), torch.cat(parts).view(shapes[1])

    def _arrays(self, scales: Tensor) -> list[Tensor]:
        parts = _aligned(scales.flatten()).split(list(map(_room, self.fields())))
        return [part.view(dtype)[:length] for part, (dtype, length) in zip(parts, self.fields(), strict=True)]


def _room(field: tuple[torch.dtype, int]) -> int:
    return -(-field[0].itemsize * field[1] // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class Bitsandbytes(Form):
    """This is bitsandbytes' 4-bit format, with or without double quantisation."""

    storage: torch.dtype = torch.uint8  # as which the library presents the codes

    @classmethod
    def of(cls, weight: Any) -> Bitsandbytes:
        if (state := weight.quant_state) is not None:
            return cls.of_state(state, weight.dtype)
        settings = weight.blocksize, 256 * weight.compress_statistics, weight.quant_storage
        return cls(weight.quant_type, weight.shape[0], weight.shape[1], weight.dtype, *settings)

    @classmethod
    def of_state(cls, state: Any, storage: torch.dtype) -> Bitsandbytes:
        (rows, columns), group = state.shape, state.state2.blocksize if state.nested else 0
        return cls(state.quant_type, rows, columns, state.dtype, state.blocksize, group, storage)

    def fields(self) -> list[tuple[torch.dtype, int]]:
        if not self.group:
            return [(torch.float32, 16), (torch.float32, self.blocks)]
        nested = [(torch.float32, length) for length in (256, -(-self.blocks // self.group), 1)]
        return [(torch.float32, 16), (torch.uint8, self.blocks), *nested]

    def wrap(self, codes: Tensor, scales: Tensor) -> Any:
        make, (table, absmax, *nested) = _library("bitsandbytes.functional").QuantState, self._arrays(scales)
        second = make(nested[1], None, nested[0], self.group, None, torch.float32) if nested else None
        shape, offset = torch.Size((self.rows, self.columns)), nested[2][0] if nested else None
        state = make(absmax, shape, table, self.block, self.code, self.dtype, offset, second)
        return _aligned(codes.flatten())[:, None], state

    def pack(self, weight: Any) -> Packed:
        if weight.quant_state is None:  # the library quantises it when it is moved to a device
            return self.quantise(weight.data)
        return self._from_state(weight.data, weight.quant_state)

    def _from_state(self, codes: Tensor, state: Any) -> Packed:
        nested = [state.state2.code, state.state2.absmax, state.offset] if self.group else []
        return self._packed(codes, [state.code, state.absmax, *nested])

    def quantise(self, weight: Tensor) -> Packed:
        settings = {"blocksize": self.block, "compress_statistics": bool(self.group), "quant_type": self.code}
        quantise = _library("bitsandbytes.functional").quantize_4bit
        return self._from_state(*quantise(weight.to(self.dtype).contiguous(), **settings))

    def dequantise(self, codes: Tensor, scales: Tensor) -> Tensor:
        weight: Tensor = _library("bitsandbytes.functional").dequantize_4bit(*self.wrap(codes, scales))
        return weight.reshape(self.rows, self.columns)

    def linear(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        codes, state = self.wrap(codes, scales)
        return _library("bitsandbytes").matmul_4bit(x, codes.t(), state)  # type: ignore[no-any-return]

    def entries(self, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
        codes, state = self.wrap(codes, scales)
        others = {f".{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
        return {"": codes.flatten().view(self.storage)[:, None], **others}


def bitsandbytes_weight(codes: Tensor, others: Mapping[str, Tensor]) -> Any:
    """The library's parameter, from the entries of a state dict. `others` have the keys that follow the weight's."""
    return _library("bitsandbytes.nn").Params4bit.from_prequantized(codes, dict(others), device=codes.device)


@dataclass(frozen=True)
class TorchaoInt8(Form):
    """This is torchao's format for int8 weights and unquantised activations."""

    bits = 8

    @classmethod
    def of(cls, weight: Any) -> TorchaoInt8 | None:
        is_symmetric = weight.zero_point is None or weight.zero_point.is_meta or not weight.zero_point.any()
        if weight.act_quant_kwargs is not None or weight.act_pre_scale is not None or not is_symmetric:
            return None
        if weight.block_size[0] != 1 and tuple(weight.block_size) != tuple(weight.shape):
            return None
        return cls("int8", weight.shape[0], weight.shape[1], weight.dtype, math.prod(weight.block_size))

    def fields(self) -> list[tuple[torch.dtype, int]]:
        return [(torch.float32, self.blocks)]

    def wrap(self, codes: Tensor, scales: Tensor) -> Any:
        block = [-(-self.block // self.columns), min(self.block, self.columns)]
        scale = self._arrays(scales)[0].view(self.rows // block[0], -1)
        zero = torch.zeros_like(scale, dtype=torch.int8)
        return _library("torchao.quantization").Int8Tensor(codes.view(torch.int8), scale, block, self.dtype, zero)

    def pack(self, weight: Any) -> Packed:
        return self._packed(weight.qdata, [weight.scale])

    def quantise(self, weight: Tensor) -> Packed:
        library = _library("torchao.quantization")
        granularity = library.PerTensor() if self.block > self.columns else library.PerGroup(self.block)
        return self.pack(library.Int8Tensor.from_hp(weight.to(self.dtype), granularity))

    def dequantise(self, codes: Tensor, scales: Tensor) -> Tensor:
        blocks = codes.view(torch.int8).reshape(self.blocks, -1)
        weight = torch.empty_like(blocks, dtype=self.dtype)
        return torch.mul(blocks, self._arrays(scales)[0][:, None], out=weight).view(self.rows, self.columns)

    def linear(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return F.linear(x, self.wrap(codes, scales))


@dataclass(frozen=True)
class TorchaoNF4(Form):
    """This is torchao's NF4 format, whose scales are always quantised too."""

    scratch = 16  # it looks the codes up as int64

    @classmethod
    def of(cls, weight: Any) -> TorchaoNF4:
        return cls("nf4", weight.shape[0], weight.shape[1], weight.dtype, weight.block_size, weight.scaler_block_size)

    def fields(self) -> list[tuple[torch.dtype, int]]:
        return [(torch.int8, self.blocks), *((self.dtype, n) for n in (self.blocks // self.group, 1, 16))]

    def wrap(self, codes: Tensor, scales: Tensor) -> Any:
        kind, (scalers, factors, mean, table) = _library("torchao.quantization").NF4Tensor, self._arrays(scales)
        about = torch.Size((self.rows, self.columns)), (self.columns, 1), 0, self.dtype, codes.device, False
        meta = _library(kind.__module__).SubclassTensorArgs(*about)
        return kind(meta, self.block, self.blocks, self.group, scalers, factors, mean[0], codes.flatten(), table)

    def pack(self, weight: Any) -> Packed:
        arrays = weight.quantized_scalers, weight.quantization_factor, weight.scaler_mean, weight.nf4
        return self._packed(weight.quantized_data, arrays)

    def quantise(self, weight: Tensor) -> Packed:
        kind = _library("torchao.quantization").NF4Tensor
        return self.pack(kind.from_tensor(weight.to(self.dtype), self.block, self.group))

    def dequantise(self, codes: Tensor, scales: Tensor) -> Tensor:
        return self.wrap(codes, scales).get_original_weight()  # type: ignore[no-any-return]


_BY_TYPE: dict[tuple[str, str], Any] = {
    ("bitsandbytes", "Params4bit"): Bitsandbytes,
    ("torchao", "Int8Tensor"): TorchaoInt8,
    ("torchao", "NF4Tensor"): TorchaoNF4,
}
SUPPORTED = "bitsandbytes' Linear4bit, and torchao's symmetric int8 weight-only and NF4 matrices"


def form_of(weight: Any) -> Form | None:
    """None unless it is a library's quantised matrix in one of these formats."""
    kind = _BY_TYPE.get((type(weight).__module__.partition(".")[0], type(weight).__name__))
    return kind.of(weight) if kind and weight.ndim == 2 else None


@functools.cache
def form_from(text: str) -> Form:
    name, code, *words = text.split()
    kind = next(kind for kind in _BY_TYPE.values() if kind.__name__ == name)
    return kind(code, *(int(word) if word.isdecimal() else getattr(torch, word) for word in words))  # type: ignore[no-any-return]
