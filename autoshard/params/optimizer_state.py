"""Finds the state that optimizers hold for parameters whose layout is about to change."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.params.optimizer_step import (
    parameters_of,
    shard_bound_state,
)
from autoshard.params.sharded_tensor import (
    spec_of,
)


class Entry(NamedTuple):
    """`state[key]` has one element for each of the parameter's."""

    state: dict[str, Any]
    key: str
    start: float | None  # what it is filled with, if it is on meta


def find_optimizers(parameters: Sequence[Slot]) -> list[Optimizer]:
    """Nothing leads from a parameter to its optimizers, so they are looked for among all objects."""
    ours = {id(slot.tensor) for slot in parameters}

    def search() -> list[Optimizer]:
        found = [item for item in gc.get_objects() if issubclass(type(item), Optimizer)]
        return [item for item in found if not ours.isdisjoint(map(id, parameters_of(item)))]

    found = search()
    if not any(optimizer.state for optimizer in found):
        return found
    del found
    gc.collect()  # an optimizer that is garbage may linger on some ranks only
    return sorted(search(), key=lambda item: type(item).__name__)


def hand_over(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
    """Make the optimizer train the replacements in place of the parameters that they replace."""
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
    for parameter in [parameter for parameter in optimizer.state if parameter in replacements]:
        optimizer.state[replacements[parameter]] = optimizer.state.pop(parameter)


def find_unmovable(parameters: Sequence[Slot]) -> str | None:
    """Names some state that depends on a parameter's layout, but does not lie as the parameter does."""
    for optimizer in find_optimizers(parameters):
        for slot in parameters:
            for key in shard_bound_state(optimizer, slot.tensor):
                return f"{type(optimizer).__name__}'s state {key!r} for {slot.name}"
    return None


def find_state(optimizers: Sequence[Optimizer], parameters: Sequence[Slot]) -> dict[Slot, list[Entry]]:
    entries: dict[Slot, list[Entry]] = {slot: [] for slot in parameters}
    for optimizer in optimizers:
        for slot in parameters:
            state, spec = optimizer.state.get(slot.tensor, {}), spec_of(slot.tensor)
            for key, value in state.items():
                if not isinstance(value, Tensor) or value.shape != slot.tensor.shape or key == "step":
                    continue
                if spec and spec.is_sharded and not spec_of(value):  # it is whole, and stays so
                    continue
                if value.is_meta and not isinstance(optimizer, torch.optim.Adagrad):
                    raise AutoshardError(
                        f"{type(optimizer).__name__} built its state for {slot.name} on meta. Create the optimizer "
                        "after auto_parallelize."
                    )
                start = optimizer.defaults["initial_accumulator_value"] if value.is_meta else None
                entries[slot].append(Entry(state, key, start))
    return entries
