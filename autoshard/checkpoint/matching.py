"""Decides which stored tensors make which of a model's, from their names and shapes alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from autoshard.checkpoint.conversions import Conversions, Renamed
from autoshard.checkpoint.weight_files import StoredTensor
from autoshard.errors import AutoshardError, show_names

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class TensorSource(NamedTuple):
    """Stored tensors that are read together, and a meta tensor for each of the model's keys that they give."""

    parts: list[Renamed]
    gives: dict[str, Tensor]

    @property
    def names(self) -> list[str]:
        return [part.tensor.name for part in self.parts]


class _Keys:
    """Finds the model's key for a stored name.

    Hugging Face files hold a base model or one with a head, and either loads into the other.
    """

    def __init__(self, keys: Collection[str], stored: Collection[str], base: str) -> None:
        self._keys, self._prefix = keys, f"{base}."
        self._model_has_head = any(key.startswith(self._prefix) for key in keys)
        self._file_has_head = any(name.startswith(self._prefix) for name in stored)

    def find(self, name: str) -> tuple[int, str] | None:
        """How far down the list of guesses the name's key is, and that key."""
        guesses = [name, name.removeprefix(self._prefix), self._prefix + name]
        # A head may use a name that the base model uses too, such as "layernorm.weight".
        if self._model_has_head and not self._file_has_head:
            guesses = [self._prefix + name, name]
        elif self._file_has_head and not self._model_has_head and not name.startswith(self._prefix):
            return (len(guesses), name) if name in self._keys else None
        guesses += [guess.replace(old, new) for guess in guesses for old, new in _OLD_NAMES.items()]
        return next(((place, guess) for place, guess in enumerate(guesses) if guess in self._keys), None)


def match(
    tensors: Sequence[StoredTensor], blanks: Mapping[str, Tensor], conversions: Conversions, base: str
) -> tuple[list[TensorSource], list[Renamed]]:
    """At most one source for each key in `blanks`, and the tensors that are in none. `base` names the base model."""
    renamed = conversions.rename(tensors)
    keys = _Keys(blanks, [item.key for item in renamed], base)
    rivals: dict[str, dict[tuple[int, bool, str], list[Renamed]]] = {}
    for item in renamed:
        found = keys.find(item.key)
        if found is None:  # the file may have the model's own names
            item = Renamed(item.tensor, item.tensor.name)
            found = keys.find(item.key)
        if found is not None:
            place, key = found
            # A converter's parts stay together. Of several candidates for one key, the nearest name wins.
            rank = place, item.key != item.tensor.name, "" if item.converter else item.tensor.name
            rivals.setdefault(key, {}).setdefault(rank, []).append(item._replace(key=key))
    sources, taken = [], set[str]()
    for candidates in rivals.values():
        parts = candidates[min(candidates)]
        gives = {key: made for key, made in _try_out(parts, conversions).items() if key in blanks and key not in taken}
        if gives:
            sources.append(TensorSource(parts, gives))
            taken.update(gives)
    used = {name for source in sources for name in source.names}
    return sources, [item for item in renamed if item.tensor.name not in used]


def _try_out(parts: list[Renamed], conversions: Conversions) -> dict[str, Tensor]:
    try:
        return conversions.convert(parts, StoredTensor.blank)
    except Exception as error:
        raise AutoshardError(
            f"{show_names([part.tensor.name for part in parts])} of {parts[0].tensor.file.parent} cannot be made into "
            f"{parts[0].key} ({type(error).__name__}: {error}). Nothing was loaded. Pass all the files, and build the "
            "model from their config."
        ) from error
