"""Changes a model on meta as fine-tuning scripts do: adapters, quantised weights and float8 products."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from autoshard.errors import AutoshardError
from autoshard.kernels.quantised_formats import Bitsandbytes, Form, TorchaoInt8
from autoshard.params.quantised import pack_layer

_FLOAT8_TILE = 16


def _import(name: str, flag: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise AutoshardError(f"{flag} needs {name.partition('.')[0]}. Install it.") from error


def _linears(model: nn.Module) -> dict[str, nn.Linear]:
    """All but the head."""
    found = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    last = next(reversed(found.values()), None)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else last  # type: ignore[operator]
    return {name: module for name, module in found.items() if module is not head}


def add_adapters(model: nn.Module, rank: int, targets: Sequence[str] | None) -> nn.Module:
    """The model as `get_peft_model` returns it, with float32 adapters, so that a saved plan fits such a script."""
    peft, names = _import("peft", "--lora"), [name for name, _ in model.named_modules()]
    for target in targets or ():
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in _linears(model)})
            raise AutoshardError(f"--lora-targets names {target!r}, and the model's layers are {', '.join(known)}.")
    if not (targets := targets or list(_linears(model))):
        raise AutoshardError("--lora finds no nn.Linear to adapt. Name the layers with --lora-targets.")
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=list(targets)))  # type: ignore[no-any-return]


def quantise(model: nn.Module, code: str) -> None:
    """The frozen linear layers, as bitsandbytes' NF4 with double quantisation or as torchao's int8."""
    frozen = [module for module in _linears(model).values() if not module.weight.requires_grad]
    if not frozen:
        raise AutoshardError("--quantize is for frozen linear layers, and the model has none. Pass --lora with it.")
    for module in frozen:
        about = module.out_features, module.in_features, module.weight.dtype
        form: Form = Bitsandbytes(code, *about, 64, 256) if code == "nf4" else TorchaoInt8(code, *about, about[1])
        pack_layer(module, form, form.blank())


def convert_to_float8(model: nn.Module) -> None:
    """With torchao's default recipe, which has one scale for each tensor."""
    fitting = [
        m for m in _linears(model).values() if not (m.in_features % _FLOAT8_TILE or m.out_features % _FLOAT8_TILE)
    ]
    if not fitting:
        raise AutoshardError(f"--float8 needs linear layers whose sizes are multiples of {_FLOAT8_TILE}.")
    convert = _import("torchao.float8", "--float8").convert_to_float8_training
    convert(model, module_filter_fn=lambda module, _: module in fitting)
