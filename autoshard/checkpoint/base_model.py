"""Shows a model as its pretrained files know it: without PEFT's wrappers, and with one key for a quantised weight."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoshard.checkpoint.target import CheckpointTarget
from autoshard.checkpoint.weight_files import StoredTensor
from autoshard.errors import AutoshardError
from autoshard.kernels.quantised_formats import bitsandbytes_weight, form_from, form_of
from autoshard.module import ParallelModule
from autoshard.params.export import from_any
from autoshard.params.quantised import KEYS, packed_layers

_WRAPPER = "base_model.model."
_INNER = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")


class _Prequantised(StoredTensor):
    """A weight that bitsandbytes has stored as several tensors. It has the dequantised weight's shape and dtype."""

    codes: StoredTensor
    others: list[StoredTensor]

    def read(self, with_codes: bool = True) -> Tensor:
        codes = self.codes.read() if with_codes else torch.empty(0, 1, dtype=self.codes.dtype)
        return bitsandbytes_weight(codes, {item.name: item.read() for item in self.others})  # type: ignore[no-any-return]


def _grouped(tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    by_name = {tensor.name: tensor for tensor in tensors}
    for name, marker, _ in [tensor.name.partition(".quant_state.bitsandbytes__") for tensor in tensors]:
        if marker and name in by_name:
            others = [by_name.pop(key) for key in list(by_name) if key.startswith(f"{name}.")]
            state = bitsandbytes_weight(torch.empty(0, 1), {item.name: item.read() for item in others}).quant_state
            group = _Prequantised(name, by_name[name].file, tuple(state.shape), state.dtype)
            group.codes, group.others, by_name[name] = by_name[name], others, group
    return list(by_name.values())


class BaseModel:
    """The part of a model that a set of pretrained tensors is for, under the names that it would have alone."""

    def __init__(self, subject: CheckpointTarget, tensors: Sequence[StoredTensor]) -> None:
        model: Any = subject.model._model if isinstance(subject.model, ParallelModule) else subject.model
        self._subject, self._layers = subject, {f"{key}weight": layer for key, layer in packed_layers(model).items()}
        self.tensors = _grouped(tensors) if self._layers else list(tensors)
        is_wrapped = hasattr(type(model), "get_base_model") and not any(t.name.startswith(_WRAPPER) for t in tensors)
        self.model: nn.Module = model.get_base_model() if is_wrapped else model
        self._keys: dict[str, list[str]] = {}  # the model's own for each name. PEFT may train a copy of a weight
        scales = {key.removesuffix(KEYS[0]) + KEYS[1] for key in self._layers}
        for key in (key for key, value in subject.state.items() if isinstance(value, Tensor) and key not in scales):
            name = _INNER.sub("", key.removeprefix(_WRAPPER)) if is_wrapped else key
            if not (is_wrapped and model.peft_config.keys() & name.split(".")):  # an adapter keeps its values
                self._keys.setdefault(name, []).append(key)
        self.written: list[str] = []

    def ties(self) -> list[list[str]]:
        """The names of each tensor."""
        names: dict[int, list[str]] = {}
        for name, keys in self._keys.items():
            names.setdefault(id(self._subject.state[keys[0]]), []).append(name)
        return list(names.values())

    def is_parameter(self, name: str) -> bool:
        return isinstance(self._subject.state[self._keys[name][0]], nn.Parameter)

    def blank(self, name: str) -> Tensor:
        key = self._keys[name][0]
        if key in self._layers:
            form = form_from(self._layers[key].form)
            return torch.empty(form.rows, form.columns, dtype=form.dtype, device="meta")
        return torch.empty(self._subject.shapes[key] or (), dtype=self._subject.state[key].dtype, device="meta")

    def check(self, name: str, tensor: StoredTensor) -> None:
        """Raise unless a stored tensor that is quantised has the form of the model's."""
        for key in self._keys[name] if isinstance(tensor, _Prequantised) else ():
            if key not in self._layers:
                raise AutoshardError(
                    f"{tensor.name} is quantised in {tensor.file}, and not in the model. Quantise the same layers, or "
                    "pass unquantised weights. Nothing was loaded."
                )
            self._layers[key].require_form(form_of(tensor.read(with_codes=False)), tensor.name)  # type: ignore[call-arg]

    def write(self, name: str, value: Tensor) -> None:
        """A weight is quantised on the mesh's device, as its library would."""
        device = getattr(self._subject.comm, "device", value.device)
        for key in self._keys[name]:
            parts = {key: value}
            if key in self._layers:
                packed = self._layers[key].pack(value if form_of(value) else value.to(device), name)
                parts = {key.removesuffix(KEYS[0]) + end: part for end, part in zip(KEYS, packed, strict=True)}
            for own, part in parts.items():
                spec = self._subject.specs.get(own)
                self._subject.state[own].copy_(from_any(part, spec) if spec else part)
            self.written += parts
