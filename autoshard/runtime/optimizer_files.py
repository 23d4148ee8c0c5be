"""Keeps one rank's optimizer state from being taken for all ranks'."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoshard._torch.checkpoint import default_write_items
from autoshard.errors import AutoshardError, AutoshardWarning
from autoshard.graph.layout import sharding_axes
from autoshard.params.optimizer_state import parameters_of
from autoshard.params.redistribute import is_another_ranks
from autoshard.params.weights import ModelWeights

LABEL = "autoshard_shards"  # a key of each parameter group that has shards, in a state dict


class _StateShard(Tensor):
    """In all but its class a plain tensor. torch.distributed.checkpoint asks it how it is to be written."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    parameter: str

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __create_write_items__(self, key: str, tensor: Tensor) -> Any:
        message = (
            f"torch.distributed.checkpoint takes {key} for a whole tensor, and keeps one rank's for each key, but it "
            f"is this rank's shard of {self.parameter}. Use autoshard.save, or pass dtensor_params=True."
        )
        if f"{self.parameter}." in key:  # named after the parameter, as by get_state_dict, and so alike on all ranks
            raise AutoshardError(message)
        warnings.warn(message, AutoshardWarning, stacklevel=2)
        return default_write_items(key, self.detach())


def _labels(weights: ModelWeights, optimizer: Optimizer) -> list[str | None]:
    """For each parameter group, which shards this rank holds."""
    slots = {slot.tensor: slot for slot in weights.sharded()}
    labels: list[str | None] = []
    for group in optimizer.param_groups:
        layouts = [weights.layout(slots[parameter]) for parameter in group["params"] if parameter in slots]
        axes = sorted({axis for layout in layouts for axis in sharding_axes(layout)})
        digest = hashlib.sha1(repr(layouts).encode()).hexdigest()[:8]
        labels.append(f"{[weights.comm.coordinate[axis] for axis in axes]} {digest}" if layouts else None)
    return labels


def label_state(weights: ModelWeights, optimizer: Optimizer, state: dict[str, Any]) -> None:
    """For an optimizer's state dict, as it is made. Loading it puts the labels into the optimizer's groups."""
    if weights.dtensors:  # DTensors say so themselves
        return
    for group, label in zip(state.get("param_groups", ()), _labels(weights, optimizer), strict=False):
        if label is not None:
            group[LABEL] = label
    names = {slot.tensor: slot.name for slot in weights.bare_shards()}
    for index, parameter in enumerate(parameters_of(optimizer)):
        if parameter in names and index in state.get("state", ()):
            entries = state["state"][index] = dict(state["state"][index])
            for key, value in entries.items():
                if type(value) is Tensor and value.shape == parameter.shape and value.layout == torch.strided:
                    entries[key] = value.as_subclass(_StateShard)
                    entries[key].parameter = names[parameter]


def unlabelled(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != LABEL}


def check_loaded(weights: ModelWeights, optimizer: Optimizer) -> None:
    """Raises if the optimizer's state was saved by a rank with other shards."""
    remedy = "Have each rank save and load its own, or use autoshard.save and autoshard.load."
    for group, label in zip(optimizer.param_groups, _labels(weights, optimizer), strict=True):
        if label is not None and group.get(LABEL, label) != label:
            raise AutoshardError(
                f"{type(optimizer).__name__} has loaded the state of other shards than this rank's: it was saved by "
                f"another rank, or under another plan. {remedy}"
            )
    for entries in optimizer.state.values():
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if type(value) is _StateShard:
                entries[key] = value.detach()
            elif is_another_ranks(value):
                raise AutoshardError(f"{type(optimizer).__name__} has loaded another rank's {key!r}. {remedy}")
    for group in optimizer.param_groups:
        group.pop(LABEL, None)
