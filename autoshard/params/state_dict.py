"""State dicts, out of shards and into them. An entry that has no slot passes through untouched."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoshard._torch.overrides import whole_tensors
from autoshard.capture.state import Slot
from autoshard.errors import AutoshardError, show_names
from autoshard.graph.sizes import Shape
from autoshard.params.redistribute import is_another_ranks
from autoshard.params.sharded_tensor import (
    as_whole,
    spec_of,
)
from autoshard.params.weights import ModelWeights


def make_whole(slots: Sequence[Slot]) -> None:
    """Only parameters are sharded. A buffer that was computed from one, such as a mask, is replaced by the whole."""
    for slot in slots:
        holder, key = slot.places[0]
        if slot.kind == "buffer" and spec_of(holder.get(key)):
            slot.assign(as_whole(slot.tensor))


def entries(weights: ModelWeights, prefix: str = "") -> tuple[dict[str, Any], dict[str, Slot]]:
    """The model's own state dict, with its tensors as they are, and the slot of each key that has one."""
    with contextlib.suppress(AutoshardError):  # by then the parameters that an FSDP has swapped out are back
        weights.current_parameters()
    make_whole(weights.slots)
    with weights.guards.lift(), whole_tensors():  # a hook may compute on the parameters
        state = weights.model.state_dict(prefix=prefix, keep_vars=True)
    by_id = {id(slot.tensor): slot for slot in weights.slots}
    slots = {key: by_id[id(value)] for key, value in state.items() if id(value) in by_id}
    return state, slots


def convert(weights: ModelWeights, of_slot: Callable[[Slot], Any], prefix: str = "") -> dict[str, Any]:
    """The state dict with `of_slot` in place of each slot's tensor. Tied keys share one result."""
    state, slots = entries(weights, prefix)
    made = {slot: of_slot(slot) for slot in dict.fromkeys(slots.values())}
    for key, value in state.items():
        state[key] = (
            made[slots[key]] if key in slots else as_whole(value).detach() if isinstance(value, Tensor) else value
        )
    return state


def shape_of(value: Any, slot: Slot | None = None) -> Shape | None:
    """The whole shape, or None for an entry that is not a tensor."""
    if slot is not None and slot.kind == "parameter":
        return slot.shape
    return tuple((spec_of(value) or value).shape) if isinstance(value, Tensor) else None


def check_fit(
    source: str, wanted: Mapping[str, Shape | None], given: Mapping[str, Shape | None], strict: bool
) -> tuple[list[str], list[str]]:
    """The missing and the unexpected keys."""
    missing, unexpected = [key for key in wanted if key not in given], [key for key in given if key not in wanted]
    faults = [
        f"size mismatch for {key}, which is {given[key]} there and {shape} in the model"
        for key, shape in wanted.items()
        if shape is not None and given.get(key, shape) != shape
    ][:3]
    if strict:
        faults += [
            f"{kind} key(s) {show_names(keys)}"
            for kind, keys in (("Missing", missing), ("Unexpected", unexpected))
            if keys
        ]
    if faults:
        raise AutoshardError(f"{source} does not fit the model: {'; '.join(faults)}. Nothing was loaded.")
    return missing, unexpected


def check_own(given: Mapping[str, Any]) -> None:
    if foreign := [key for key, value in given.items() if is_another_ranks(value)]:
        raise AutoshardError(
            f"The state dict holds another rank's shards of {show_names(foreign)}: state_dict() gives each rank only "
            "its own. Save full_state_dict(), or use autoshard.save. Nothing was loaded."
        )


@torch.no_grad()
def load_state(weights: ModelWeights, given: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
    """Whole tensors and DTensors alike. All ranks must call this together."""
    weights.comm.barrier("load_state_dict")
    state, slots = entries(weights)

    def check() -> tuple[list[str], list[str]]:
        if not isinstance(given, Mapping):
            raise AutoshardError(f"A state dict must be a mapping, not a {type(given).__name__}.")
        if blank := [key for key in slots if getattr(given.get(key), "is_meta", False)]:
            raise AutoshardError(f"The state dict has no values for {show_names(blank)}: they are on meta.")
        check_own(given)
        wanted = {key: shape_of(value, slots.get(key)) for key, value in state.items()}
        return check_fit("The state dict", wanted, {key: shape_of(value) for key, value in given.items()}, strict)

    unmatched = weights.comm.run_or_raise_on_all(check)
    weights.as_cut = None
    for slot, key in {slot: key for key, slot in slots.items() if key in given}.items():
        slot.tensor.copy_(weights.cut(slot, given[key]))
    if rest := OrderedDict((key, given[key]) for key in state if key in given and key not in slots):
        rest._metadata = getattr(given, "_metadata", None)  # type: ignore[attr-defined]  # the modules' versions
        with weights.guards.lift(), whole_tensors():
            weights.model.load_state_dict(rest, strict=False)
    return unmatched
