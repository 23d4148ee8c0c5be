"""Builds a model from a Hugging Face config, with no weights and with no code but that of transformers itself."""

from __future__ import annotations

import inspect
import os
import re
from typing import Any

import torch
from torch import nn

from autoshard.errors import AutoshardError, suggestion
from autoshard.files import read_json
from autoshard.limits import check_layers

_DEFAULT_SEQ = 2048
# These can name code or kernels on the hub, or describe stored weights, which are not read.
_DROPPED = re.compile(r"auto_map|custom_pipelines|quantization_config|.*(attn|experts)_implementation.*")
_ONE_LABEL_PER_ROW = ("SequenceClassification", "ImageClassification")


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


def _takes_labels(kind: Any) -> bool:
    return "labels" in inspect.signature(kind.forward).parameters


def build(fields: dict[str, Any], source: str, dtype: torch.dtype | None) -> nn.Module:
    """The config's own architecture if that computes a loss, and otherwise the first usual head that its type has."""
    check_layers(fields)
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
        named = [getattr(transformers, name, None) for name in config.architectures or ()]
        heads = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
        usual = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING").get(type(config), None) for head in heads]
        classes: list[Any] = [
            c for c in named + usual if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)
        ]
        if chosen := next(filter(_takes_labels, classes), None):
            return chosen._from_config(config, dtype=dtype or config.dtype or torch.float32).train()
    except Exception as error:
        raise AutoshardError(f"Cannot build a model from {source}: {type(error).__name__}: {error}") from error
    raise AutoshardError(f"No {kind} model computes a loss from labels. Build one yourself and pass module:factory.")


def inputs(model: nn.Module, rows: int, seq: int | None, masked: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One rank's arguments for a training step, for a model that came without any."""
    config, main = getattr(model, "config", None), getattr(model, "main_input_name", None)
    per_row = type(model).__name__.endswith(_ONE_LABEL_PER_ROW)
    if main == "pixel_values" and per_row:
        size = getattr(config, "image_size", 224)
        shape = rows, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
        return (), {main: torch.empty(shape, dtype=next(model.parameters()).dtype), "labels": _integers(rows)}
    limit = getattr(config, "max_position_embeddings", None)
    tokens = _integers(rows, seq or (min(limit, _DEFAULT_SEQ) if limit and limit > 0 else _DEFAULT_SEQ))
    if main == "input_ids":
        tables = [item for item in model.modules() if isinstance(item, nn.Embedding) and item.num_embeddings == limit]
        if tokens.shape[1] > (limit or 0) and any(table is not model.get_input_embeddings() for table in tables):  # type: ignore[operator]
            raise AutoshardError(f"--seq {seq} is more than the {limit} positions that the model has. Lower it.")
        labels = {"labels": _integers(rows) if per_row else tokens} if _takes_labels(model) else {}
        return (), {main: tokens, **labels, **({"attention_mask": tokens} if masked else {})}
    if main is None and any(isinstance(module, nn.Embedding) for module in model.modules()):
        return (tokens,), {}
    raise AutoshardError(
        f"The inputs of {type(model).__name__} are not known. Pass a module:factory that returns (model, args, kwargs)."
    )


def _integers(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int64)
