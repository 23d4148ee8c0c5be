"""Makes up one rank's inputs for a model that came without any: text, images, sound, or text with images."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoshard.capture.call import CallReader, flatten_call, show_arguments
from autoshard.capture.state import find_slots
from autoshard.capture.trace import Tracer
from autoshard.cli.factories import BuiltModel
from autoshard.costs import for_planning
from autoshard.errors import AutoshardError, AutoshardWarning, UntraceableError
from autoshard.options import check_options

_DEFAULT_SEQ = 2048
_SAMPLES, _FRAMES, _TRANSCRIPT = 160_000, 1000, 128  # ten seconds of sound at 16 kHz, and tokens for what is said
_SIDE, _DETECTION_SIDE = 224, 800
_ONE_LABEL_PER_ROW = ("SequenceClassification", "ImageClassification", "AudioClassification")
_WORTH_NAMING = 0.01  # the share of the parameters from which a module that is left out gets a warning
Inputs = dict[str, Tensor]


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def example_for(
    model: nn.Module, rows: int, seq: int | None, masked: bool, like: Sequence[str] | None = None
) -> BuiltModel:
    """With the fullest inputs that can be traced, or with those that a plan was made for."""
    if not hasattr(model, "main_input_name") and any(isinstance(module, nn.Embedding) for module in model.modules()):
        return BuiltModel(model, (_tokens(model, rows, seq),), {})
    found = list(candidates(model, rows, seq, masked))
    if not found:
        raise AutoshardError(
            f"The inputs of {type(model).__name__} are not known. Pass a module:factory that returns "
            "(model, args, kwargs)."
        )
    for kwargs in found if like is not None else ():
        if show_arguments(*flatten_call((), kwargs)) == list(like or ()):
            return BuiltModel(model, (), kwargs)
    has_towers = any(name.startswith(("vision", "audio")) for name in getattr(model.config, "sub_configs", ()))
    if len(found) == 1 and not has_towers and takes(model, "labels") == ("labels" in found[0]):
        return BuiltModel(model, (), found[0])
    return BuiltModel(model, (), _first_traceable(model, found))


def candidates(model: nn.Module, rows: int, seq: int | None, masked: bool) -> Iterator[Inputs]:
    """The keywords that models of its kind take for a training step, the fullest first. All are zeros."""
    main, config, dtype = getattr(model, "main_input_name", None), getattr(model, "config", None), _dtype(model)
    per_row = type(model).__name__.endswith(_ONE_LABEL_PER_ROW)
    if main == "input_ids":
        tokens = _tokens(model, rows, seq)
        text = {main: tokens, **({"attention_mask": tokens} if masked else {})}
        if takes(model, "labels"):
            text["labels"] = _integers(rows) if per_row else tokens
        vision = getattr(config, "vision_config", None)
        if vision is not None and takes(model, "pixel_values"):
            yield text | {"pixel_values": torch.zeros(rows, *_image(vision, _SIDE), dtype=dtype)}
            yield text | {"pixel_values": torch.zeros(rows, 1, *_image(vision, _SIDE), dtype=dtype)}
        yield text
        return
    is_detector = type(model).__name__.endswith("ObjectDetection")
    for shape in _shapes(main, config, _DETECTION_SIDE if is_detector else _SIDE):
        given = {str(main): torch.zeros(rows, *shape, dtype=dtype)}
        if per_row:
            yield given | {"labels": _integers(rows)}
        elif type(model).__name__.endswith("SemanticSegmentation"):
            yield given | {"labels": _integers(rows, *shape[1:])}
        elif not is_detector:  # whose labels are matched to the boxes on the host
            words = _integers(rows, seq or min(_TRANSCRIPT, getattr(config, "max_target_positions", _TRANSCRIPT)))
            yield given | {"labels": words} | ({"input_ids": words} if takes(model, "input_ids") else {})
        yield given


def _shapes(main: str | None, config: Any, side: int) -> list[tuple[int, ...]]:
    """Those that one row of an image or a sound may have."""
    towers = [getattr(config, name, None) for name in ("vision_config", "encoder", "encoder_config", "audio_config")]
    config = next((tower for tower in towers if hasattr(tower, "model_type")), config)
    if main == "pixel_values":
        return [_image(config, side)]
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    bins = next((getattr(config, name) for name in names if hasattr(config, name)), 80)
    if main == "input_features":
        frames = 2 * getattr(config, "max_source_positions", _FRAMES // 2)
        return [(bins, frames), (min(frames, _FRAMES), bins)]
    if main == "input_values":
        is_spectrogram = hasattr(config, "frequency_stride")
        return [(config.max_length, bins) if is_spectrogram else (_SAMPLES,)]
    return []


def _image(config: Any, side: int) -> tuple[int, ...]:
    size = getattr(config, "image_size", None) or side
    return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)


def _tokens(model: nn.Module, rows: int, seq: int | None) -> Tensor:
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    length = seq or (min(limit, _DEFAULT_SEQ) if limit and limit > 0 else _DEFAULT_SEQ)
    tables = [item for item in model.modules() if isinstance(item, nn.Embedding) and item.num_embeddings == limit]
    if length > (limit or 0) and any(table is not model.get_input_embeddings() for table in tables):  # type: ignore[operator]
        raise AutoshardError(f"--seq {seq} is more than the {limit} positions that the model has. Lower it.")
    return _integers(rows, length)


def _integers(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int64)


def _dtype(model: nn.Module) -> torch.dtype:
    return next((parameter.dtype for parameter in model.parameters()), torch.float32)


def _first_traceable(model: nn.Module, found: Sequence[Inputs]) -> Inputs:
    """It warns of what those inputs leave out of the plan."""
    errors: list[UntraceableError] = []
    for kwargs in found:
        try:
            unused = _without_gradient(model, kwargs)
        except UntraceableError as error:
            errors.append(error)
            continue
        left_out = _modules_of(unused, model) + ["the loss"] * (takes(model, "labels") and "labels" not in kwargs)
        if left_out:
            cause = f" Fuller inputs cannot be traced: {errors[0].reason}." if errors else ""
            message = (
                f"The plan is for {', '.join(kwargs)}, and leaves out the work and the activations of "
                f"{' and '.join(left_out)}.{cause} For other inputs, pass a module:factory that returns them."
            )
            warnings.warn(message, AutoshardWarning, stacklevel=2)
        return kwargs
    raise errors[-1]


def _without_gradient(model: nn.Module, kwargs: Inputs) -> set[Tensor]:
    """The trainable parameters that a step on these inputs does not reach."""
    slots = find_slots(model)
    parameters = [slot for slot in slots if slot.kind == "parameter"]
    options = check_options({"cost_model": for_planning()}, (1,), ("dp",), [(s.names, s.shape) for s in parameters], ())
    reader = CallReader(model, options)
    with torch.device("cpu"), warnings.catch_warnings(action="ignore"):  # planning warns again
        tracer = Tracer(model, slots, reader.describe(*reader.flatten((), kwargs)), torch.device("cpu"), options)
        traced = tracer.capture().joint.parameters
    pairs = zip(parameters, traced, strict=True)
    return {slot.tensor for slot, item in pairs if slot.tensor.requires_grad and item.gradient is None}


def _modules_of(unused: set[Tensor], model: nn.Module) -> list[str]:
    """The outermost modules that have only such parameters, and many."""
    total, names = sum(parameter.numel() for parameter in model.parameters()), list[str]()
    for name, module in model.named_modules():
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        is_large = sum(parameter.numel() for parameter in trained) >= _WORTH_NAMING * total
        if is_large and unused.issuperset(trained) and not any(name.startswith(f"{outer}.") for outer in names):
            names.append(name)
    return names
