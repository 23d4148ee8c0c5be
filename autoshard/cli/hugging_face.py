"""Builds a model from a Hugging Face config, with no weights and with no code but that of transformers itself."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any

import torch
from torch import nn

from autoshard.cli.examples import takes
from autoshard.errors import AutoshardError, AutoshardWarning, suggestion
from autoshard.files import read_json
from autoshard.limits import check_config

# These can name code or kernels on the hub, or describe stored weights, which are not read.
_DROPPED = re.compile(r"auto_map|custom_pipelines|quantization_config|.*(attn|experts)_implementation.*")
_HEADS = (
    *("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"),
    *("IMAGE_CLASSIFICATION", "CTC", "AUDIO_CLASSIFICATION", "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION"),
)


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise AutoshardError("Hugging Face models need transformers. Install autoshard[hf].") from error
    transformers.logging.set_verbosity_error()
    return transformers


def read_config(source: str) -> dict[str, Any]:
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        path = os.path.join(path, "config.json")
    elif not os.path.exists(path) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) and not source.endswith(".json"):
        path = _download(source)
    config = read_json(path, "config", "Pass a Hugging Face config.json.")
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise AutoshardError(f'{source} is not a Hugging Face config: it has no "model_type". Pass a config.json.')
    return config


def _download(name: str) -> str:
    _transformers()
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    huggingface_hub.utils.disable_progress_bars()
    try:
        return huggingface_hub.hf_hub_download(name, "config.json")
    except Exception as error:
        raise AutoshardError(
            f"{name} is not a file or a folder, and the Hugging Face hub gave no config.json for it "
            f"({type(error).__name__}). Check the name, log in if the model is gated, or pass a local config."
        ) from error


def _without_code(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _without_code(value) for key, value in item.items() if not _DROPPED.fullmatch(key)}
    return [_without_code(value) for value in item] if isinstance(item, list) else item


def build(fields: dict[str, Any], source: str, dtype: torch.dtype | None, planned: str = "") -> nn.Module:
    """The `planned` class, or the config's own if that computes a loss, or the first usual head that its type has."""
    check_config(fields)
    transformers, kind = _transformers(), fields["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        advice = " It needs remote code, which is never run." if "auto_map" in fields else ""
        raise AutoshardError(
            f"transformers {transformers.__version__} has no model_type {kind!r}."
            f"{advice or suggestion(kind, transformers.CONFIG_MAPPING.keys())} "
            "Upgrade transformers, or build the model yourself and pass module:factory."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(fields))
        named = [getattr(transformers, name, None) for name in (planned, *(config.architectures or ()))]
        usual = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING").get(type(config), None) for head in _HEADS]
        classes: list[Any] = [
            c for c in named + usual if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)
        ]
        if chosen := next((kind for kind in classes if takes(kind, "labels")), None):
            model = chosen._from_config(config, dtype=dtype or config.dtype or torch.float32).train()
            return _with_every_layer(model, config)
    except Exception as error:
        raise AutoshardError(f"Cannot build a model from {source}: {type(error).__name__}: {error}") from error
    raise AutoshardError(f"No {kind} model computes a loss from labels. Build one yourself and pass module:factory.")


def _with_every_layer(model: Any, config: Any) -> nn.Module:
    """Layerdrop and SpecAugment are turned off: neither can be traced, and the dearest step is one without them."""
    if type(model.config) is not type(config) and config.sub_configs:
        message = (
            f"{type(model).__name__} is only a part of this {config.model_type} model, so the other towers are left "
            'out. Name the whole model\'s class under "architectures" in the config.'
        )
        warnings.warn(message, AutoshardWarning, stacklevel=2)
    for module in model.modules():
        for holder in (module, getattr(module, "config", module)):
            vars(holder).update({name: 0.0 for name in vars(holder) if name.endswith("layerdrop")})
            if getattr(holder, "apply_spec_augment", False):
                holder.apply_spec_augment = False
    return model
