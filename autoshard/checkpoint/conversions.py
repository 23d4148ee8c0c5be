"""What `from_pretrained` would do to a file's tensors on their way into a model, by Transformers' own rules."""

from __future__ import annotations

import copy
import functools
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from autoshard._torch.overrides import whole_tensors
from autoshard.checkpoint.weight_files import StoredTensor

_DERIVED = r"(\.attn\.(masked_)?bias|\.inv_freq|\.position_ids)$"  # older files store these buffers


class Renamed(NamedTuple):
    """A stored tensor and the key that it is for. With a converter, it is one of the parts that make that key."""

    tensor: StoredTensor
    key: str
    converter: Any = None
    pattern: str | None = None  # the converter's, which says what part this is


def _has_conversions(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # imported already, if the model is one of theirs
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        return False
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


class Conversions:
    """A model's renamings and converters. One that is not from Transformers has none."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        self._order: Callable[[str], Any] = str
        if _has_conversions(model):
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightConverter, dot_natural_key

            self._order = dot_natural_key
            for transform in get_model_conversion_mapping(model):
                if isinstance(transform, WeightConverter):
                    self._converters.append(transform)
                else:
                    self._renamings.append(transform)

    def rename(self, tensors: Sequence[StoredTensor]) -> list[Renamed]:
        """In Transformers' order. That stacks expert 2 before expert 10, and some renamings depend on earlier keys."""
        return [self._rename(tensor) for tensor in sorted(tensors, key=lambda tensor: self._order(tensor.name))]

    def _rename(self, tensor: StoredTensor) -> Renamed:
        key = tensor.name
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        for converter in self._converters:
            converted, pattern = converter.rename_source_key(key)
            if pattern is not None:
                return Renamed(tensor, converted, converter, pattern)
        return Renamed(tensor, key)

    def convert(self, parts: Sequence[Renamed], get: Callable[[StoredTensor], Tensor]) -> dict[str, Tensor]:
        """The tensors that the parts of one key make: that key's, and those of any others that are split off."""
        first = parts[0]
        if first.converter is None:
            return {first.key: get(first.tensor)}
        converter = copy.deepcopy(first.converter)  # it collects the parts in itself
        for part in parts:
            converter.add_tensor(first.key, part.tensor.name, part.pattern, functools.partial(get, part.tensor))
        with whole_tensors():  # it may ask the model for a parameter's shape
            made = converter.convert(first.key, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def may_be_missing(self, key: str, is_parameter: bool) -> bool:
        """Whether the model computes it, so that files leave it out.

        Transformers also passes over some learned weights, which would stay random.
        """
        if key in self._listed("_keys_to_ignore_on_save"):
            return True
        patterns = self._listed("_keys_to_ignore_on_load_missing")
        return not is_parameter and any(re.search(pattern, key) for pattern in patterns)

    def may_be_unused(self, key: str) -> bool:
        return any(
            re.search(pattern, key) for pattern in (_DERIVED, *self._listed("_keys_to_ignore_on_load_unexpected"))
        )

    def _listed(self, attribute: str) -> Sequence[str]:
        return getattr(self._model, attribute, None) or ()
