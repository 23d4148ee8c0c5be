"""The state that optimizers hold for sharded parameters, when it is saved or loaded, or their layout changes."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError
from autoshard.params.export import Conversion, convert_state, parameter_spec
from autoshard.params.optimizer_step import is_per_element, parameters_of, shard_bound_state
from autoshard.params.shard_spec import ShardSpec
from autoshard.params.sharded_tensor import spec_of


class Entry(NamedTuple):
    """A tensor of an optimizer's state, `state[key]`, which has to move with its parameter."""

    state: dict[str, Any]
    key: str
    start: float | None  # what it is filled with, if it is on meta


def state_specs(optimizer: Optimizer, parameter: Tensor, state: Mapping[str, Any]) -> dict[str, ShardSpec]:
    """The spec of each entry that lies as the parameter does. One that has no whole form for a file is refused."""
    if (spec := parameter_spec(parameter)) is None:
        return {}
    if spec.is_sharded and spec_of(parameter) and (keys := shard_bound_state(optimizer, parameter, state)):
        raise AutoshardError(
            f"The optimizer's {keys[0]!r} for {spec.name} belongs to one rank's shard, and has no whole form. Have "
            "each rank save its optimizer's state_dict(), or put Replicate() on every axis in "
            f"constraints[{spec.name!r}]."
        )
    return {key: spec.of_state for key, value in state.items() if is_per_element(key, value, spec.shape)}


def convert_optimizer_state(optimizer: Optimizer, packed: dict[str, Any], convert: Conversion) -> dict[str, Any]:
    """Give `packed`, a state dict of the optimizer, a converted "state", and return it. All ranks must ask together."""
    parameters = {
        index: parameter
        for saved, group in zip(packed["param_groups"], optimizer.param_groups, strict=False)
        for index, parameter in zip(saved["params"], group["params"], strict=False)
    }
    packed["state"] = {index: dict(state) for index, state in sorted(packed["state"].items())}
    for index, state in packed["state"].items():
        if index in parameters:
            convert_state(state, state_specs(optimizer, parameters[index], state), convert)
    return packed


def find_optimizers(parameters: Sequence[Slot]) -> list[Optimizer]:
    """Nothing leads from a parameter to its optimizers, so they are looked for among all objects."""
    ours = {id(slot.tensor) for slot in parameters}

    def search() -> list[Optimizer]:
        everything = gc.get_objects()  # millions, so no Python code runs for each
        kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, Optimizer)}
        found = itertools.compress(everything, map(kinds.__contains__, map(type, everything)))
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
            for key, value in (state := optimizer.state.get(slot.tensor, {})).items():
                if not is_per_element(key, value, slot.shape):
                    continue
                if value.is_meta and not isinstance(optimizer, torch.optim.Adagrad):
                    raise AutoshardError(
                        f"{type(optimizer).__name__} built its state for {slot.name} on meta. Create the optimizer "
                        "after auto_parallelize."
                    )
                start = optimizer.defaults["initial_accumulator_value"] if value.is_meta else None
                entries[slot].append(Entry(state, key, start))
    return entries
